"""One contestant's bulk cases, with their median seconds; and how a table shows them."""

import re
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from contestants import Contestant, NixlApi, PlainSocket, meet
from harness.partner import Partner
from harness.rounds import MIB, median_of, median_seconds, medians, repeat, timed
from harness.table import size_label, time_label

ROUNDS = 7
Figures = Iterator[tuple[str, float]]
SET_UP_CASES = [
    "registering 10,000 regions",
    "loading their metadata",
    "preparing a million blocks",
    "a request of 16,384 indices",
]


def blocks_per_request(size: int) -> int:
    return min(max(64 * MIB // size, 1), 16384)


def block_size(case: str) -> int | None:
    size, _, operation = case.partition(" ")
    return int(size) if operation in ("READ", "WRITE") else None


def gb_per_second(size: int, seconds: float) -> float:
    return size * blocks_per_request(size) / seconds / 1e9


def label(case: str) -> str:
    """Gives a unit to the block size before READ or WRITE."""
    return re.sub(r"\d+(?= READ| WRITE)", lambda size: size_label(int(size[0])), case)


def cell(case: str, seconds: float | None) -> str:
    size = block_size(case)
    return f"{gb_per_second(size, seconds):.2f} GB/s" if size and seconds else time_label(seconds)


def throughput(ours: Contestant, target: Partner, size: int) -> Figures:
    move, count = ours.prepare(size), blocks_per_request(size)

    def one_round(operation: str) -> float:
        here, there = ours.choose(size, count), ours.choose(size, count)
        ours.spoil(size, here)
        target.call("spoil", size, there)
        if isinstance(ours, PlainSocket):
            target.begin("serve_one")
        time.sleep(0.002)  # both ends start from rest, as between an engine's steps
        seconds = timed(move, operation, here, there)
        if isinstance(ours, PlainSocket):
            target.finish()
        target.check(ours, size, here, there)
        return seconds

    for operation in ("READ", "WRITE"):
        yield f"{size} {operation}", median_of(partial(one_round, operation), ROUNDS)


def latency(ours: NixlApi, target: Partner) -> Figures:
    yield "8 B WRITE", median_seconds(ours.small_write(), 1, seconds=1)
    target.begin("echo_until", b"last")
    yield "notification round trip", median_seconds(ours.round_trip, 1, seconds=1)
    ours.round_trip(b"last")
    target.finish()


def setting_up(ours: NixlApi) -> Figures:
    """Between two more agents in this process; no data moves."""
    from nixl._api import nixl_agent, nixl_agent_config

    regions = [(ours.base + 8192 * number, 4096, 0, "") for number in range(10_000)]
    rows = np.zeros((1 << 20, 3), np.uint64)
    rows[:, 0], rows[:, 1] = ours.other_base + 512 * np.arange(len(rows), dtype=np.uint64), 512
    local, remote = ours.both_prepared(512)

    def one_round() -> list[float]:
        config = nixl_agent_config(enable_prog_thread=False)
        owner, user = nixl_agent("owner", config), nixl_agent("user", config)
        request = "READ", local, ours.choose(512, 16384), remote, ours.choose(512, 16384)
        return [
            timed(owner.register_memory, regions, "DRAM"),
            timed(user.add_remote_agent, owner.get_agent_metadata()),
            timed(ours.agent.prep_xfer_dlist, ours.other, rows, "DRAM"),
            timed(ours.agent.make_prepped_xfer, *request),
        ]

    return zip(SET_UP_CASES, medians(repeat(one_round, ROUNDS, 0)), strict=True)


def bulk_cases(make: Callable[[str], Contestant], sizes: list[int], sets_up: bool) -> Figures:
    ours, target = meet(make)
    for size in sizes:
        yield from throughput(ours, target, size)
    if isinstance(ours, NixlApi):
        yield from latency(ours, target)
        yield from setting_up(ours) if sets_up else ()
