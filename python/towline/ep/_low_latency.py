"""Dispatch and combine for decoding: fixed shapes, and nothing that the host waits for on a GPU."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from towline._errors import DisconnectedError, InvalidError, LimitError, TowlineError
from towline.ep._arrays import Array, Arrays
from towline.ep._member import Member, Stream

Fp8 = Literal["plain", "rounded", "ue8m0"] | None

_FORMATS = {None: 0, "plain": 1, "rounded": 2, "ue8m0": 3}
_MOST_TOKENS = 16384


class Handle(NamedTuple):
    """Where each row came from. Rows are in order of rank, then of token."""

    sources: Array  # int32 [experts, rows]: the token's number at its own rank
    ranges: Array  # int64 [experts, ranks]: first row << 32 | rows
    max_tokens: int
    hidden: int


class Dispatched(NamedTuple):
    """Each local expert has room for `ranks * max_tokens` rows, and `counts` of them are valid."""

    rows: Array  # [experts, rows, hidden]
    scales: Array  # None, or [experts, rows, groups], with the rows adjacent in memory
    counts: Array
    handle: Handle


def _row_stride(arrays: Arrays, rows: Array, shape: tuple[int, int, int]) -> tuple[int, int]:
    """The address, and the bytes from one row to the next."""
    address, (per_expert, per_row, per_channel) = arrays.check("rows", rows, arrays.bf16, shape)
    experts, count, hidden = shape
    if count <= 1:
        per_row = per_expert if experts > 1 and count else hidden
    elif experts > 1 and per_expert != count * per_row:
        per_row = 0
    if (per_channel != 1 and count) or per_row < hidden:
        raise InvalidError("`rows` must be contiguous, but for equal gaps between its rows")
    return address, 2 * per_row


class LowLatency(Member):
    _unreceived: list[tuple[object, ...]]  # a call's result and inputs, until its second half

    def _send(
        self,
        call: Callable[..., None],
        arguments: tuple[object, ...],
        stream: Stream,
        kept: tuple[object, ...],
    ) -> None:
        """Keeps `kept` from before the call, because a signal's handler can raise just after it."""
        on = self._stream(stream)
        self._unreceived.append(kept)
        try:
            call(*arguments, on)
        except TowlineError as error:
            # Only an error that the library itself raised means that nothing is pending.
            if error.__traceback__ and not error.__traceback__.tb_next:
                self._unreceived.pop()
            raise

    def dispatch(
        self,
        tokens: Array,
        experts: Array,
        *,
        fp8: Fp8 = None,
        max_tokens: int | None = None,
        ranks: int | None = None,
        totals: Array = None,
        waits: Array = None,
        send_only: bool = False,
        stream: Stream = None,
    ) -> Dispatched:
        """Send bf16 `tokens` to the ranks of their `experts`, of which negative ones are unused.

        The result has room for `ranks`, which by default reaches the highest that is unmasked.
        The counts are added to `totals`, and the nanoseconds waited for each rank to `waits`.
        With `send_only`, the result is filled by `receive()`.
        """
        arrays, local = self._arrays_like(tokens), self.experts
        count, hidden = shape = arrays.shape("tokens", tokens, "tokens, hidden")
        source = arrays.address("tokens", tokens, arrays.bf16, shape)
        routing = arrays.routing(experts, count)
        most = self.max_tokens if max_tokens is None else max_tokens
        ranks = self._handle.span() if ranks is None else ranks
        if fp8 not in _FORMATS:
            raise InvalidError(f"`fp8` is {fp8!r}; it takes None, 'plain', 'rounded' or 'ue8m0'")
        if not 0 <= most <= _MOST_TOKENS:
            raise LimitError(f"`max_tokens` is {most}, and must be from 0 to {_MOST_TOKENS}")
        if not 1 <= ranks <= self.ranks:
            raise InvalidError(f"the call is for {ranks} ranks, and the group has {self.ranks}")

        room, start = ranks * most, arrays.start
        rows = arrays.empty((local, room, hidden), arrays.fp8 if fp8 else arrays.bf16)
        counts = arrays.empty((local,), arrays.int32)
        sources = arrays.empty((local, room), arrays.int32)
        ranges = arrays.empty((local, ranks), arrays.int64)
        scales = None
        if fp8:
            group, dtype = (512, arrays.int32) if fp8 == "ue8m0" else (128, arrays.float32)
            scales = arrays.empty((local, hidden // group, room), dtype).swapaxes(1, 2)
        result = Dispatched(rows, scales, counts, Handle(sources, ranges, most, hidden))
        arguments = (
            source,
            routing,
            _FORMATS[fp8],
            bool(send_only),
            (ranks, most, hidden, start(sources), start(ranges)),
            start(rows),
            0 if scales is None else start(scales),
            start(counts),
            arrays.optional("totals", totals, arrays.int32, (local,)),
            arrays.optional("waits", waits, arrays.int64, (ranks,)),
        )
        if send_only:
            self._send(self._handle.dispatch, arguments, stream, (result, experts, totals, waits))
        else:
            self._call(self._handle.dispatch, arguments, stream, result)
        return result

    def combine(
        self,
        rows: Array,
        experts: Array,
        weights: Array,
        handle: Handle,
        *,
        out: Array = None,
        waits: Array = None,
        send_only: bool = False,
        stream: Stream = None,
    ) -> Array:
        """Return the experts' bf16 `rows`, and give each of our tokens' weighted sum.

        `experts` is what this rank dispatched with. Experts on masked ranks are left out.
        """
        arrays, local = self._arrays_like(rows), self.experts
        sources, ranges, most, hidden = handle
        ranks = arrays.shape("the handle's ranges", ranges, "experts, ranks")[1]
        routing = arrays.routing(experts)
        count, top_k = routing[2:]
        if out is None:
            out = arrays.empty((count, hidden), arrays.bf16)
        arguments = (
            *_row_stride(arrays, rows, (local, ranks * most, hidden)),
            routing,
            arrays.address("weights", weights, arrays.float32, (count, top_k)),
            bool(send_only),
            (
                ranks,
                most,
                hidden,
                arrays.address(
                    "the handle's sources", sources, arrays.int32, (local, ranks * most)
                ),
                arrays.address("the handle's ranges", ranges, arrays.int64, (local, ranks)),
            ),
            arrays.address("out", out, arrays.bf16, (count, hidden), True),
            arrays.optional("waits", waits, arrays.int64, (ranks,)),
        )
        if send_only:
            self._send(self._handle.combine, arguments, stream, (out, experts, weights, waits))
        else:
            self._call(self._handle.combine, arguments, stream, out)
        return out

    def receive(self, stream: Stream = None) -> None:
        """Finish the call that was made with `send_only`."""
        kept = self._unreceived[:]  # a signal's handler may close the group during the call
        try:
            self._call(self._handle.receive, (), stream, kept[-1][0] if kept else None)
        except DisconnectedError:
            del self._unreceived[: len(kept)]
            raise
        del self._unreceived[: len(kept)]

    def barrier(self, stream: Stream = None) -> None:
        """Meet every active rank, and mask those that do not come."""
        self._call(self._handle.barrier, (), stream, None)

    def check(self) -> None:
        """On a GPU, raise what the kernels have found so far. Each call does this too."""
        try:
            self._handle.check()
        except DisconnectedError as error:
            vars(error)["result"] = None
            raise
