"""Boxes of a larger tensor: those that the caller names, and those that a DTensor holds."""

from __future__ import annotations

from itertools import accumulate, product
from operator import index

from towline._errors import InvalidError, UnsupportedError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any


class Shard:
    """`tensor` is the box that starts at `offset` in a full tensor of that `shape`."""

    __slots__ = ("offset", "shape", "tensor")

    def __init__(self, tensor: Any, shape: Iterable[int], offset: Iterable[int]) -> None:
        self.tensor = tensor
        self.shape, self.offset = tuple(map(index, shape)), tuple(map(index, offset))

    def __repr__(self) -> str:
        return f"<Shard at {self.offset} of {self.shape}>"


def _chunk(ranges: list[range], count: int, number: int) -> list[range]:
    """That one of torch.chunk()'s `count` parts of the ranges, end to end. It may be empty."""
    size = -(-sum(map(len, ranges)) // count)
    start, chunk = number * size, []
    for each in ranges:
        chunk.append(each[max(start, 0) : max(start + size, 0)])
        start -= len(each)
    return [each for each in chunk if each]


def _own_ranges(tensor: Any) -> list[list[range]]:
    """For each dimension, which of the full tensor's indices this rank has, in their order here."""
    mesh = tensor.device_mesh
    ranges = [[range(size)] if size else [] for size in tensor.shape]
    for axis, (placement, number) in enumerate(
        zip(tensor.placements, mesh.get_coordinate(), strict=True)
    ):
        if placement.is_replicate():
            continue
        if type(placement).__name__ not in ("Shard", "_StridedShard"):
            raise UnsupportedError(f"it has the placement {placement!r}; redistribute it first")
        factor, own = getattr(placement, "split_factor", 1), ranges[placement.dim]
        parts = (_chunk(own, factor, part) for part in range(factor))
        ranges[placement.dim] = [r for part in parts for r in _chunk(part, mesh.size(axis), number)]
    return ranges


def dtensor_shards(tensor: Any) -> Iterator[Shard]:
    """Gives at least one shard, so that the name and the shape are known even if it is empty."""
    local, shape = tensor._local_tensor, tensor.shape
    is_member = tensor.device_mesh.get_coordinate() is not None
    ranges = _own_ranges(tensor) if is_member else [[]]
    if not all(ranges):
        yield Shard(local.new_empty([0] * len(shape)), shape, [0] * len(shape))
        return
    if (expected := tuple(sum(map(len, each)) for each in ranges)) != local.shape:
        raise InvalidError(
            f"its placements give this rank {expected}, but it has {tuple(local.shape)}; "
            "say where that lies with weights.Shard"
        )
    starts = [accumulate(map(len, each), initial=0) for each in ranges]
    for box in product(*map(zip, starts, ranges)):
        cut = tuple(slice(start, start + len(each)) for start, each in box)
        is_whole = all(len(each) == 1 for each in ranges)
        yield Shard(local if is_whole else local.detach()[cut], shape, [r.start for _, r in box])
