"""The baseline for syncing: casting, gathering and broadcasting with torch.distributed's gloo."""

import math
import os
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from weight_rows.models import Box, Split, StateDict

WIRE_DTYPE = torch.bfloat16
IN_FLIGHT = 3  # buckets, so that packing and unpacking overlap the broadcasts


@dataclass
class Bucket:
    """`wire` has each trainer's shards in turn. `packed` and `own` are pairs of views to copy."""

    wire: Any
    packed: list[Any] = field(default_factory=list)
    own: list[Any] = field(default_factory=list)


def extent(box: Box) -> list[int]:
    return [cut.stop - cut.start for cut in box]


def overlap(box: Box, other: Box) -> Box:
    """The part of `box` that is also in `other`, counted from the corner of `box`."""
    return tuple(
        slice(max(theirs.start - ours.start, 0), max(theirs.stop - ours.start, 0))
        for ours, theirs in zip(box, other, strict=True)
    )


class Broadcast:
    """The first ranks are trainers, with equal shards of dimension 0, and the rest receive.

    Trainers cast before they gather, which halves those bytes, and gather by send and recv, which
    copy less than gloo's gather. Buffers and views are made once. A tensor that is alone in its
    bucket is broadcast in place, where both sides have all of it.
    """

    def __init__(self, state: StateDict, file: str, rank: int, trainers: int, ranks: int) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)  # as torchrun does
        dist.init_process_group("gloo", init_method=f"file://{file}", rank=rank, world_size=ranks)
        self.audience = dist.new_group([0, *range(trainers, ranks)])
        self.state, self.rank, self.trainers = state, rank, trainers
        self.is_same_layout = trainers == 1 and ranks == 2

    def prepare(self, bucket_bytes: int) -> None:
        groups: list[list[str]] = []
        sizes: list[int] = []
        for name, shape in self.state.shapes.items():
            if not groups or (sizes[-1] + math.prod(shape)) * WIRE_DTYPE.itemsize > bucket_bytes:
                groups.append([])
                sizes.append(0)
            groups[-1].append(name)
            sizes[-1] += math.prod(shape)
        buffers = [torch.empty(max(sizes), dtype=WIRE_DTYPE) for _ in range(IN_FLIGHT)]
        self.buckets = [
            self.make_bucket(names, buffers[number % IN_FLIGHT][:size])
            for number, (names, size) in enumerate(zip(groups, sizes, strict=True))
        ]

    def make_bucket(self, names: list[str], wire: Any) -> Bucket:
        if self.is_same_layout and len(names) == 1:
            return Bucket(self.state.tensors[names[0]])
        bucket, start = Bucket(wire), 0
        for trainer in range(self.trainers):
            for name in names:
                shape = self.state.shapes[name]
                theirs = Split(trainer, self.trainers).box(name, shape)
                ours, size = self.state.split.box(name, shape), math.prod(extent(theirs))
                packed = wire[start : start + size].view(extent(theirs))[overlap(theirs, ours)]
                start += size
                if packed.numel():
                    bucket.packed.append(packed)
                    bucket.own.append(self.state.tensors[name][overlap(ours, theirs)])
        return bucket

    def run(self) -> None:
        in_flight: deque[tuple[Any, Bucket]] = deque()
        for bucket in self.buckets:
            if len(in_flight) == IN_FLIGHT:
                self.finish(*in_flight.popleft())
            in_flight.append((self.start(bucket), bucket))
        while in_flight:
            self.finish(*in_flight.popleft())

    def start(self, bucket: Bucket) -> Any:
        if self.rank < self.trainers and bucket.packed:
            parts = bucket.wire.chunk(self.trainers)
            gathers = [dist.irecv(parts[n], n) for n in range(1, self.trainers) if self.rank == 0]
            torch._foreach_copy_(bucket.packed, bucket.own)
            if self.rank > 0:
                return dist.isend(parts[self.rank], 0)
            for gather in gathers:
                gather.wait()
        return dist.broadcast(bucket.wire, 0, self.audience, async_op=True)

    def finish(self, work: Any, bucket: Bucket) -> None:
        work.wait()
        if self.rank >= self.trainers and bucket.packed:
            torch._foreach_copy_(bucket.own, bucket.packed)
