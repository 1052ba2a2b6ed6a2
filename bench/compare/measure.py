"""One contestant's figures, from two processes, as JSON: {case: median seconds}."""

import argparse
import json
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from contestants import CONTESTANTS, MIB, Contestant, Indices, NixlApi, PlainSocket

ROUNDS = 7
Figures = Iterator[tuple[str, float]]
Kind = TypeVar("Kind", bound=Contestant)


def blocks_per_request(size: int) -> int:
    return min(max(64 * MIB // size, 1), 16384)


def serve(pipe: Connection, make: Callable[[str, bool], Contestant], polled: bool) -> None:
    """Unless polled, the target makes no library call while it is read and written."""
    if polled:
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    target = make("target", polled)
    while True:
        while polled and not pipe.poll():
            target.poll()
        try:
            method, arguments = pipe.recv()
        except EOFError:
            os._exit(0)
        pipe.send(getattr(target, method)(*arguments))


class Target:
    def __init__(self, make: Callable[[str, bool], Contestant], polled: bool) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, make, polled), daemon=True)
        self.process.start()
        theirs.close()

    def begin(self, method: str, *arguments: object) -> None:
        self.pipe.send((method, arguments))

    def call(self, method: str, *arguments: object) -> Any:
        self.begin(method, *arguments)
        return self.pipe.recv()

    def meet(self, make: Callable[[str, bool], Kind], polled: bool) -> Kind:
        """Makes the initiator, in this process, and introduces the two to each other."""
        if polled:
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        ours = make("initiator", polled)
        theirs = self.call("introduce")
        self.call("meet", ours.introduce())
        ours.meet(theirs)
        return ours

    def check(self, ours: Contestant, size: int, here: Indices, there: Indices) -> None:
        self.begin("digest", size, there)
        if ours.digest(size, here) != self.pipe.recv():
            raise RuntimeError(f"WRONG BYTES in blocks of {size} B")


def timed(action: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def throughput(ours: Contestant, target: Target, size: int) -> Figures:
    move, count = ours.prepare(size), blocks_per_request(size)
    for operation in ("READ", "WRITE"):
        times = []
        for _ in range(1 + ROUNDS):
            here, there = ours.choose(size, count), ours.choose(size, count)
            ours.spoil(size, here)
            target.call("spoil", size, there)
            if isinstance(ours, PlainSocket):
                target.begin("serve_one")
            time.sleep(0.002)  # both ends start from rest, as between an engine's steps
            times.append(timed(move, operation, here, there))
            if isinstance(ours, PlainSocket):
                target.pipe.recv()
            target.check(ours, size, here, there)
        yield f"{size} {operation}", statistics.median(times[1:])


def for_a_second(action: Callable[[], object]) -> float:
    times, end, now = [], time.perf_counter() + 1, time.perf_counter
    while (start := now()) < end:
        action()
        times.append(now() - start)
    return statistics.median(times)


def latency(ours: NixlApi, target: Target) -> Figures:
    yield "8 B WRITE", for_a_second(ours.small_write())
    target.begin("echo_until", b"last")
    yield "notification round trip", for_a_second(ours.round_trip)
    ours.round_trip(b"last")
    target.pipe.recv()


def setting_up(ours: NixlApi) -> Iterator[list[tuple[str, float]]]:
    """Between two more agents in this process; no data moves."""
    from nixl._api import nixl_agent, nixl_agent_config

    regions = [(ours.base + 8192 * number, 4096, 0, "") for number in range(10_000)]
    rows = np.zeros((1 << 20, 3), np.uint64)
    rows[:, 0], rows[:, 1] = ours.other_base + 512 * np.arange(len(rows), dtype=np.uint64), 512
    near = ours.prepared("NIXL_INIT_AGENT", ours.base, 512)
    far = ours.prepared(ours.other, ours.other_base, 512)
    for _ in range(ROUNDS):
        config = nixl_agent_config(enable_prog_thread=False)
        owner, user = nixl_agent("owner", config), nixl_agent("user", config)
        request = "READ", near, ours.choose(512, 16384), far, ours.choose(512, 16384)
        yield [
            ("registering 10,000 regions", timed(owner.register_memory, regions, "DRAM")),
            ("loading their metadata", timed(user.add_remote_agent, owner.get_agent_metadata())),
            (
                "preparing a million blocks",
                timed(ours.agent.prep_xfer_dlist, ours.other, rows, "DRAM"),
            ),
            ("a request of 16,384 indices", timed(ours.agent.make_prepped_xfer, *request)),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=CONTESTANTS)
    parser.add_argument("output", type=Path)
    parser.add_argument("sizes", type=int, nargs="*")
    parser.add_argument("--polled", action="store_true", help="no progress threads; pinned cores")
    parser.add_argument("--moves-only", action="store_true", help="leave out the cost of set-up")
    options = parser.parse_args()
    target = Target(CONTESTANTS[options.kind], options.polled)
    ours = target.meet(CONTESTANTS[options.kind], options.polled)

    figures = dict(figure for size in options.sizes for figure in throughput(ours, target, size))
    if isinstance(ours, NixlApi):
        figures.update(latency(ours, target))
    if isinstance(ours, NixlApi) and not options.moves_only:
        for case in zip(*setting_up(ours), strict=True):
            figures[case[0][0]] = statistics.median(seconds for _, seconds in case)
    options.output.write_text(json.dumps(figures))
    target.process.kill()
    os._exit(0)  # some contestants take long to close


if __name__ == "__main__":
    main()
