"""One batch of reads or writes, from its post to its end."""

import threading
from bisect import bisect_right
from collections import defaultdict
from contextlib import ExitStack
from time import monotonic
from typing import NamedTuple

import towline
from mooncake.engine._memory import Memory
from mooncake.engine._peers import Peers
from mooncake.engine._types import FAILED, CodedError, Column

SECONDS_PER_BYTE = 1e-9  # which Mooncake adds to its timeout
# The peer has registered or deregistered memory since its metadata came, or has been forgotten.
OUTDATED = towline.RangeError, towline.StaleError, towline.NotFoundError


class Request(NamedTuple):
    target: str
    local: Column
    remote: Column
    sizes: Column
    is_write: bool
    notification: str | None


def _gpus_of(addresses: Column, regions: list[towline.Region]) -> list[int | None]:
    regions = sorted(regions, key=lambda region: region.address)
    starts = [region.address for region in regions]
    return [regions[bisect_right(starts, address) - 1].gpu for address in addresses]


class Batch:
    """Posts when it is made. Once `advance` has returned True or raised, no memory is in use."""

    def __init__(
        self, agent: towline.Agent, memory: Memory, peers: Peers, timeout: float, request: Request
    ) -> None:
        counts = len(request.local), len(request.remote), len(request.sizes)
        if len(set(counts)) != 1:
            raise CodedError(FAILED, f"the two lists of addresses and the lengths count {counts}")
        self._agent, self._peers, self._request = agent, peers, request
        self._peer = peers.get(request.target)
        self._may_refresh = True
        self._lock = threading.Lock()
        with ExitStack() as self._cleanup:
            # Made once, so that a second post fails on memory that was unregistered meanwhile.
            self._local = memory.blocks(request.local, request.sizes, self._cleanup)
            self._deadline = monotonic() + timeout + self._local.nbytes * SECONDS_PER_BYTE
            try:
                self._post()
            except towline.TowlineError as error:
                self._recover(error)
            self._cleanup = self._cleanup.pop_all()

    def _parts(self) -> list[list[int]]:
        """The blocks' numbers, split so that each side of a part is on the host or on one GPU."""
        local = _gpus_of(self._request.local, self._agent.regions)
        remote = _gpus_of(self._request.remote, self._peer.regions)
        parts = defaultdict(list)
        for number, places in enumerate(zip(local, remote, strict=True)):
            parts[places].append(number)
        return list(parts.values())

    def _post(self) -> None:
        request = self._request
        remote = self._peer.blocks_at(request.remote, request.sizes)
        source, into = (self._local, remote) if request.is_write else (remote, self._local)
        start = self._agent.write if request.is_write else self._agent.read
        notify, deadline = request.notification, max(self._deadline - monotonic(), 0)
        try:  # Mooncake waits for no GPU stream, hence after=None
            self._transfer = start(source, into, notify, deadline, after=None)
        except towline.InvalidError:
            if not source.nbytes or len(parts := self._parts()) == 1:
                raise
            sources, destinations = ([side[part] for part in parts] for side in (source, into))
            self._transfer = start(sources, destinations, notify, deadline, after=None)
        self._cleanup.enter_context(self._transfer)

    def _recover(self, error: towline.TowlineError) -> None:
        """Posts again if newer metadata may help, once. Otherwise raises `error`."""
        if isinstance(error, towline.LinkError):
            self._peers.forget(self._request.target, self._peer)
        if not (isinstance(error, OUTDATED) and self._may_refresh):
            raise error
        self._may_refresh = False
        self._peer = self._peers.refresh(self._request.target, self._peer)
        self._post()

    def advance(self, waits: bool) -> bool:
        """Returns whether the batch has succeeded, and raises if it has failed."""
        if not self._lock.acquire(blocking=waits):
            return False  # another thread is checking this batch
        is_running = False
        try:
            while True:
                try:
                    is_running = not (self._transfer.wait() if waits else self._transfer.poll())
                    return not is_running
                except towline.TowlineError as error:
                    self._recover(error)
        finally:
            self._lock.release()
            if not is_running:
                self.cancel()

    def cancel(self) -> None:
        self._cleanup.close()
