"""A rank's side of a group: its lifetime, and who else is in it."""

import threading
from collections.abc import Iterable
from time import monotonic
from typing import TYPE_CHECKING

from towline import _native
from towline._agent import Agent
from towline._errors import InvalidError
from towline._exit import Closing, open_groups
from towline._memory import region_flags
from towline.ep import _member, _rendezvous
from towline.ep._arrays import Array
from towline.ep._bulk import Bulk
from towline.ep._low_latency import LowLatency
from towline.ep._member import State, Stream

if TYPE_CHECKING:
    from towline._agent import Option

_GONE = (State.LEFT, State.DEAD)


class Group(LowLatency, Bulk, Closing):
    """One rank of up to `ranks`, each of which holds `experts` experts.

    Give `max_tokens` and `hidden`, or a `buffer_size`. Its arrays are on the host, or on `gpu`. A
    rank that does not answer within `timeout` seconds is masked. The first call that goes without
    a rank's experts raises DisconnectedError, with its outputs in `result`, unless
    `allow_missing_ranks` is set. Up to `threads` threads share a large call on the host; by
    default, this rank's share of its cores. Other keywords are its agent's options.
    """

    _is_open = False

    def __init__(
        self,
        rank: int,
        ranks: int,
        experts: int,
        *,
        max_tokens: int = 128,
        hidden: int | None = None,
        top_k: int = 16,
        buffer_size: int | None = None,
        gpu: int | None = None,
        timeout: float = 30,
        allow_missing_ranks: bool = False,
        threads: int | None = None,
        **options: "Option",
    ) -> None:
        if buffer_size is None:
            if hidden is None:
                raise InvalidError("give the hidden size, or a `buffer_size`")
            buffer_size = _member.buffer_size(ranks, experts, max_tokens, hidden, top_k)
        self.rank, self.ranks, self.experts, self.max_tokens = rank, ranks, experts, max_tokens
        self.buffer_size, self.gpu, self.timeout = buffer_size, gpu, timeout
        self._arrays, self._unreceived, self._connecting = {}, [], threading.RLock()
        self.agent = Agent(_rendezvous.agent_name(rank), **options)
        try:
            shape = rank, ranks, experts, region_flags(False, gpu), buffer_size
            handle = _native.Group(self.agent, *shape, timeout, allow_missing_ranks, threads or 0)
        except BaseException:
            self.agent.close()
            raise
        self._handle, self._is_open = handle, True
        open_groups.add(self)

    @property
    def contact(self) -> bytes:
        """For others' `connect`. Whoever has it may ask to join."""
        return self.agent.metadata([])

    @property
    def span(self) -> int:
        """One more than the highest rank that has been unmasked. Losing one does not change it."""
        return self._handle.span()

    def connect(
        self,
        ranks: Iterable[int],
        meeting: _rendezvous.Meeting,
        *,
        activate: bool = True,
        timeout: float = 300,
    ) -> None:
        """Meet ranks that make the same call and name this one, replacing any that have gone.

        `meeting` is a torch store, a Directory of this group's agent, or a mapping of ranks to
        their contacts. Without `activate` they stay masked, and calls may run meanwhile.
        """
        until = monotonic() + timeout
        with self._connecting:
            states = {rank: self.state(rank) for rank in ranks if rank != self.rank}
            self.disconnect(rank for rank, state in states.items() if state in _GONE)
            new = [rank for rank, state in states.items() if state in (State.ABSENT, *_GONE)]
            try:
                if new:
                    self._meet(new, meeting, until)
            finally:
                # The ranks that connected count on this one, even if others never came.
                for rank in states:
                    if activate and self.state(rank) != State.ABSENT:
                        self.unmask(rank)

    def _meet(self, ranks: list[int], meeting: _rendezvous.Meeting, until: float) -> None:
        timeout = max(until - monotonic(), 0)
        with _rendezvous.find(self.agent, self.rank, ranks, meeting, timeout) as peers:
            members = tuple((rank, peer._owner if peer else None) for rank, peer in peers.items())
            try:
                self._handle.connect(members, round(max(until - monotonic(), 0), 3))
            finally:
                for peer in filter(None, peers.values()):
                    if not peer.is_self:
                        peer.remove()

    def disconnect(self, ranks: Iterable[int]) -> None:
        """Forget connected ranks. This needs nothing from them, and waits for this rank's GPU."""
        for rank in ranks:
            self._await_gpu()
            self._handle.disconnect(rank, self._stream(None))

    def mask(self, rank: int, stream: Stream = None) -> None:
        """Leave a rank out of later calls. It must mask this rank between the same two calls."""
        self._handle.set_masked(rank, True, self._stream(stream))

    def unmask(self, rank: int, stream: Stream = None) -> None:
        """Include a connected rank. After a timeout, it must unmask this one too."""
        self._handle.set_masked(rank, False, self._stream(stream))

    def write_mask(self, mask: Array, stream: Stream = None) -> None:
        """Fill an int32 array with 0 for each rank that is active, and 1 for the others."""
        arrays = self._arrays_like(mask)
        address = arrays.address("mask", mask, arrays.int32, (self.ranks,), True)
        self._handle.write_mask(address, self._stream(stream))

    def state(self, rank: int) -> State:
        return State(self._handle.describe_rank(rank)[0])

    def transport(self, rank: int) -> str | None:
        """What carries that rank's messages: "self", "mapped" or a transport."""
        return self._handle.describe_rank(rank)[1]

    def lost(self) -> dict[int, State]:
        """The connected ranks that have failed or gone, and how."""
        states = ((rank, self.state(rank)) for rank in range(self.ranks))
        return {rank: state for rank, state in states if state.value > State.MASKED.value}

    def close(self) -> None:
        """Let the last messages arrive, tell the peers, and free everything."""
        try:
            if self._is_open:
                self._is_open = False
                self._await_gpu()
        finally:
            self._handle.close()
            self.agent.close()
            self._arrays.clear()
            self._unreceived.clear()

    def __del__(self) -> None:
        if self._is_open:  # before its agent's own finaliser cuts the links
            self.close()

    def __repr__(self) -> str:
        place = "the host" if self.gpu is None else f"GPU {self.gpu}"
        return f"<Group: rank {self.rank} of {self.ranks}, {self.experts} experts on {place}>"
