"""Dispatch and combine for prefill: any number of tokens, and one row for each that comes."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from towline._errors import InvalidError, LimitError
from towline.ep._arrays import Array, Arrays
from towline.ep._member import Member, Stream

_MOST_EXPERTS = 1024


class Plan(NamedTuple):
    """Where a rank's tokens go."""

    is_in_rank: Array  # bool [tokens, ranks]
    per_rank: Array  # int32 [ranks]
    per_expert: Array  # int32 [ranks * experts]


class BulkHandle(NamedTuple):
    """Where each row came from. Rows are in order of rank, then of token."""

    is_in_rank: Array
    ends: Array  # int32 [ranks]: the row after each one's last
    sources: Array  # int32 [rows]: the token's number at its own rank
    experts: int
    most_tokens: int


class BulkDispatched(NamedTuple):
    """What was not sent is None."""

    rows: Array
    scales: Array
    experts: Array  # local numbers, and -1 for other ranks' experts
    weights: Array
    per_expert: list[int] | None  # None if a handle was given
    handle: BulkHandle


class Bulk(Member):
    def plan(self, experts: Array, *, per_rank: int | None = None, stream: Stream = None) -> Plan:
        """Count where tokens go. `per_rank` is each rank's experts, if not the group's number."""
        arrays = self._arrays_like(experts)
        routing = arrays.routing(experts)
        local = self.experts if per_rank is None else per_rank
        if not 1 <= local <= _MOST_EXPERTS:
            raise LimitError(f"a rank has from 1 to {_MOST_EXPERTS} experts, not {local}")
        plan = Plan(
            arrays.empty((routing[2], self.ranks), arrays.boolean),
            arrays.empty((self.ranks,), arrays.int32),
            arrays.empty((self.ranks * local,), arrays.int32),
        )
        fields = (routing[2], local, *map(arrays.start, plan))
        self._call(self._handle.make_plan, (routing, fields), stream, plan)
        return plan

    def _locate_plan(self, arrays: Arrays, is_in_rank: Array, local: int) -> tuple[int, int, int]:
        count = arrays.shape("is_in_rank", is_in_rank, "tokens, ranks")[0]
        shape = (count, self.ranks)
        return count, local, arrays.address("is_in_rank", is_in_rank, arrays.boolean, shape)

    def _locate_handle(self, arrays: Arrays, handle: BulkHandle) -> tuple[int, int, int, int]:
        (rows,) = arrays.shape("the handle's sources", handle.sources, "rows")
        return (
            rows,
            handle.most_tokens,
            arrays.address("the handle's ends", handle.ends, arrays.int32, (self.ranks,)),
            arrays.address("the handle's sources", handle.sources, arrays.int32, (rows,), True),
        )

    def _count(self, arrays: Arrays, plan: Plan, stream: Stream) -> tuple[BulkHandle, list[int]]:
        local = arrays.shape("per_expert", plan.per_expert, "experts")[0] // self.ranks
        fields = (
            *self._locate_plan(arrays, plan.is_in_rank, local),
            arrays.address("per_rank", plan.per_rank, arrays.int32, (self.ranks,)),
            arrays.address("per_expert", plan.per_expert, arrays.int32, (self.ranks * local,)),
        )
        ends = arrays.empty((self.ranks,), arrays.int32)
        rows, most_tokens, counts = self._call(
            self._handle.bulk_count, (fields, arrays.start(ends)), stream, None
        )
        sources = arrays.empty((rows,), arrays.int32)
        handle = BulkHandle(plan.is_in_rank, ends, sources, local, most_tokens)
        return handle, array("i", counts).tolist()

    def bulk_dispatch(
        self,
        tokens: Array,
        plan: Plan | BulkHandle,
        *,
        scales: Array = None,
        experts: Array = None,
        weights: Array = None,
        stream: Stream = None,
    ) -> BulkDispatched:
        """Send each token once to each of its ranks, as it is, with its scales and its picks.

        With a plan, this waits to learn how many will come. A handle repeats its dispatch.
        """
        arrays = self._arrays_like(tokens)
        count = arrays.shape("is_in_rank", plan.is_in_rank, "tokens, ranks")[0]
        hidden = arrays.shape("tokens", tokens, "tokens, hidden")[1]
        source = arrays.address("tokens", tokens, tokens.dtype, (count, hidden))
        if getattr(tokens.dtype, "hasobject", False):
            raise InvalidError("`tokens` holds Python objects, which cannot be sent as bytes")
        if not hidden or hidden * tokens.dtype.itemsize % 16:
            raise InvalidError(f"a row of {hidden} {tokens.dtype} is not a multiple of 16 bytes")
        groups, scales_at, strides = 0, 0, (0, 0)
        if scales is not None:
            groups = arrays.shape("scales", scales, "tokens, groups")[1]
            dtype = arrays.int32 if scales.dtype == arrays.int32 else arrays.float32
            scales_at, (by_token, by_group) = arrays.check("scales", scales, dtype, (count, groups))
            strides = by_token, by_group
        if (experts is None) != (weights is None):
            raise InvalidError("give both `experts` and `weights`, or neither")
        routing, weights_at = (0, 0, 0, 0), 0
        if experts is not None:
            routing = arrays.routing(experts, count)
            weights_at = arrays.address("weights", weights, arrays.float32, experts.shape)

        handle, per_expert = (
            (plan, None) if isinstance(plan, BulkHandle) else self._count(arrays, plan, stream)
        )
        located = self._locate_handle(arrays, handle)

        def for_each_row(like: Array) -> tuple[Any, int]:
            if like is None:
                return None, 0
            made = arrays.empty((located[0], like.shape[1]), like.dtype)
            return made, arrays.start(made)

        outputs, addresses = zip(
            *map(for_each_row, (tokens, scales, experts, weights)), strict=True
        )
        arguments = (
            self._locate_plan(arrays, handle.is_in_rank, handle.experts),
            located,
            source,
            hidden * tokens.dtype.itemsize,
            addresses[0],
            (scales_at, groups, *strides, addresses[1]),
            (routing, weights_at, addresses[2], addresses[3]),
        )
        rows, row_scales, row_experts, row_weights = outputs
        result = BulkDispatched(rows, row_scales, row_experts, row_weights, per_expert, handle)
        self._call(self._handle.bulk_dispatch, arguments, stream, result)
        return result

    def bulk_combine(
        self,
        rows: Array,
        handle: BulkHandle,
        *,
        weights: Array = None,
        biases: Sequence[Array] = (),
        stream: Stream = None,
    ) -> tuple[Array, Array]:
        """Each token's bf16 rows and up to two biases, summed; and its rows' `weights`, summed."""
        arrays = self._arrays_like(rows)
        plan = self._locate_plan(arrays, handle.is_in_rank, handle.experts)
        located = self._locate_handle(arrays, handle)
        shape = plan[0], arrays.shape("rows", rows, "rows, hidden")[1]
        if len(biases) > 2:
            raise InvalidError(f"there are {len(biases)} biases, and at most 2 are added")
        biases_at = [arrays.address("biases", bias, arrays.bf16, shape) for bias in biases]
        sums, summed_weights, weights_at = arrays.empty(shape, arrays.bf16), None, (0, 0, 0)
        if weights is not None:
            top_k = arrays.shape("weights", weights, "rows, top-k")[1]
            summed_weights = arrays.empty((plan[0], top_k), arrays.float32)
            source = arrays.address("weights", weights, arrays.float32, (located[0], top_k))
            weights_at = source, top_k, arrays.start(summed_weights)
        arguments = (
            plan,
            located,
            arrays.address("rows", rows, arrays.bf16, (located[0], shape[1])),
            shape[1],
            (*biases_at, 0, 0)[:2],
            arrays.start(sums),
            weights_at,
        )
        self._call(self._handle.bulk_combine, arguments, stream, (sums, summed_weights))
        return sums, summed_weights
