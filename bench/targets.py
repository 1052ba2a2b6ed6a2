"""Measure Towline against each of its speed and size targets, on default settings.

Runs `towline bench` for the throughput ratios, and measures the rest from Python. Exits with 1 if a
target is missed.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from harness.pair import Host, Pair
from harness.partner import Partner
from harness.rounds import GIB, KIB, MIB, median_of, median_seconds, medians, memory_bytes, repeat
from harness.table import conclude, heading, judged, row

import towline

# For each path: (from this block size, the least ratio to the ceiling).
LEAST_RATIOS = {
    "shm": [(4 * KIB, 0.9), (512, 0.8)],
    "shm-alloc": [(4 * KIB, 1.1), (512, 0.8)],
    "tcp": [(32 * KIB, 0.9), (4 * KIB, 0.7), (512, 0.5)],
}


def at_most(name: str, value: float, unit: str, bound: float) -> None:
    row(name, f"{value:.3f} {unit}", judged(f"at most {bound:g}", value > bound))


def at_least(name: str, value: float, unit: str, bound: float) -> None:
    row(name, f"{value:.3f} {unit}", judged(f"at least {bound:g}", value < bound))


class ArrayHost(Host):
    """Its pool is a numpy array, from Towline's allocator on the path shm-alloc."""

    def __init__(self, number: int, path: str = "", size: int = GIB) -> None:
        def fill(seed: int) -> Any:
            pool = np.random.default_rng(seed).bit_generator.random_raw(size // 8).view(np.uint8)
            if path != "shm-alloc":
                return pool
            shareable = np.frombuffer(towline.allocate(size), np.uint8)
            shareable[:] = pool
            return shareable

        super().__init__(number, fill, **({"transports": path[:3]} if path else {}))

    def digest(self, size: int, indices: Any) -> int:
        return zlib.crc32(self.memory.reshape(-1, size)[indices])

    def grant(self, size: int, indices: Any) -> bytes:
        self.lease = self.agent.lease(self.pool.blocks(size)[indices], 60, "rw")
        return self.lease.ticket

    def read_and_write(self, metadata: bytes) -> None:
        theirs = self.agent.connect(metadata)["pool"][: 64 * MIB]
        self.agent.read(theirs, into=self.pool[: 64 * MIB]).wait()
        self.agent.write(self.pool[: 64 * MIB], into=theirs).wait()


class Round(NamedTuple):
    making: float  # the seconds to choose the blocks and make the request
    speed: float  # from the same start to the transfer's end
    check: Callable[[], None]


class ArrayPair(Pair):
    def __init__(self, remote: Partner, path: str) -> None:
        super().__init__(remote, partial(ArrayHost, path=path))
        self.generator = np.random.default_rng(5)

    def ids(self, count: int, total: int) -> list[Any]:
        return [self.generator.choice(total, count, replace=False) for _ in range(2)]

    def move(self, operation: str, sides: Callable[[], Any], check: Callable[[], None]) -> Round:
        """`sides` chooses our blocks and theirs."""
        start = time.perf_counter()
        ours, theirs = sides()
        read, write = self.agent.read, self.agent.write
        transfer = read(theirs, into=ours) if operation == "read" else write(ours, into=theirs)
        making = time.perf_counter() - start
        return Round(making, transfer.wait().nbytes / (time.perf_counter() - start), check)

    def scattered(self, operation: str, size: int, count: int, leased: bool = False) -> Round:
        here, there = self.ids(count, GIB // size)
        ticket = leased and self.remote.call("grant", size, there)

        def sides() -> Any:
            theirs = self.peer.redeem(ticket) if ticket else self.theirs.blocks(size)[there]
            return self.ours.blocks(size)[here], theirs

        return self.move(operation, sides, partial(self.check, size, here, there))

    def head_slice(self, operation: str, page: int) -> Round:
        """One of two heads, of 8,192 tokens in 160 layers: 1,310,720 pieces of 256 B."""
        pages = 13_056 // page
        there, here = self.ids(8192 // page, pages)
        here = 2 * here + self.generator.integers(2, size=len(here))
        narrow, wide = (160, 2 * pages, page), (160, pages, page, 2)
        size = 256 * math.prod(wide)
        ours, theirs = self.ours.tensor(-1, 1)[:size], self.theirs.tensor(-1, 1)[:size]

        def sides() -> Any:
            return ours.reshape(*narrow, 256)[:, here], theirs.reshape(*wide, 256)[:, there, :, 1]

        def check() -> None:
            pieces = np.arange(size // 256)
            heads = pieces.reshape(wide)[..., 1]
            self.check(256, pieces.reshape(narrow)[:, here].ravel(), heads[:, there].ravel())

        return self.move(operation, sides, check)


@contextmanager
def pair_on(path: str) -> Iterator[ArrayPair]:
    with Partner() as remote, (pair := ArrayPair(remote, path)).agent:
        yield pair


def compare(
    baseline: Callable[[], Round], case: Callable[[], Round], count: int
) -> tuple[str, float, float]:
    """The two take turns. Gives both speeds, their ratio, and the time to make the request."""
    baseline().check()
    case().check()
    turns = repeat(lambda: (baseline(), case()), count, 0)
    turns[-1][1].check()
    ours, plain, ratio, making = medians(
        (second.speed, first.speed, second.speed / first.speed, second.making)
        for first, second in turns
    )
    return f"{ours / 1e9:.1f} beside {plain / 1e9:.1f} GB/s", ratio, making


def throughput() -> None:
    program = Path(sys.executable).with_name("towline")
    output = subprocess.check_output([program, "bench", "--json", "--time=3s", "--scaling=off"])
    for result in json.loads(output)["results"]:
        if ceiling := result["ceiling"]:
            path, size, speed = result["path"], result["block_bytes"], result["gb_per_s"]
            least = next(ratio for start, ratio in LEAST_RATIOS[path] if size >= start)
            name = f"{path} {size} B {result['operation']}, {speed:.1f} GB/s"
            at_least(name, speed / ceiling["gb_per_s"], f"x {ceiling['name']}", least)


def start_up() -> None:
    script = (
        "from time import perf_counter as now; a = now(); import towline; b = now();"
        "agent = towline.Agent('first'); print(b - a, now() - b)"
    )
    runs = repeat(lambda: subprocess.check_output([sys.executable, "-c", script]).split(), 9, 0)
    importing, creating = medians(list(map(float, run)) for run in runs)
    at_most("import towline", importing * 1e3, "ms", 30)
    at_most("a first agent", creating * 1e3, "ms", 10)


def preparing(pair: ArrayPair) -> None:
    rows, per_row, size = 200, 40_000, 128
    starts = pair.ours.address + np.arange(rows, dtype=np.uint64) * np.uint64(per_row * size)
    prepare = partial(pair.agent.blocks_at, starts, size // 2, size + 1, per_row)
    name = "preparing 8 million blocks as 200 rows"
    at_most(name, median_seconds(prepare, 99) * 1e3, "ms", 1)
    before, kept = memory_bytes("RssAnon"), repeat(prepare, 1000, 0)
    at_most(name, (memory_bytes("RssAnon") - before) / len(kept) / MIB, "MiB", 1)


def posting(pair: ArrayPair) -> None:
    agent, ours, theirs = pair.agent, pair.ours[:8], pair.theirs[:8]
    seconds = median_seconds(lambda: agent.write(ours, into=theirs).wait(), 200_000)
    at_most("8-byte WRITE: make, post and wait", seconds * 1e6, "us", 2)
    seconds = median_of(lambda: pair.scattered("write", 512, 131_072).making, 21, 0)
    at_most("choosing and posting 131,072 blocks", seconds * 1e3, "ms", 1)


def scaling(pair: ArrayPair) -> None:
    """A request of 13 million blocks, against one a tenth as large."""
    ours, theirs, per_block = pair.ours.blocks(64), pair.theirs.blocks(64), []
    for count in (1_300_000, 13_000_000):
        here, there = pair.ids(count, len(ours))
        before, start = memory_bytes("RssAnon"), time.perf_counter()
        transfer = pair.agent.read(theirs[there], into=ours[here]).wait()
        per_block.append((time.perf_counter() - start) / count)
        held = (memory_bytes("RssAnon") - before) / count
        del transfer
        pair.check(64, here, there)
    at_most("time per block, 13 million over 1.3 million", per_block[1] / per_block[0], "x", 1.5)
    at_most("memory per block of 13 million", held, "B", 16)


def per_peer(transport: str) -> None:
    """With large transfers both ways, started by both ends."""
    with ExitStack() as stack:
        peers = [
            stack.enter_context(Partner()).hold(partial(ArrayHost, number, size=64 * MIB))
            for number in range(1, 5)
        ]
        hub = ArrayHost(0, transport)
        agent, ours = stack.enter_context(hub.agent), hub.pool.blocks(512)[: 128 * KIB : 2]
        before = memory_bytes("VmRSS")
        for peer in peers:
            theirs = agent.connect(peer.call("metadata"))["pool"].blocks(512)[::2]
            agent.read(theirs, into=ours).wait()
            agent.write(ours, into=theirs).wait()
            peer.call("read_and_write", agent.metadata())
        grown = (memory_bytes("VmRSS") - before) / MIB / len(peers)
        at_most(f"memory per active peer, {transport}", grown, "MiB", 8)
        start = time.process_time()
        time.sleep(3)
        at_most(f"idle agent, {transport}", (time.process_time() - start) / 3 * 100, "% CPU", 1)


def costs() -> None:
    start_up()
    with pair_on("") as pair:
        preparing(pair)
        posting(pair)
        scaling(pair)
    for transport in ("shm", "tcp"):
        per_peer(transport)


def leases() -> None:
    for path in LEAST_RATIOS:
        with pair_on(path) as pair:
            for size, operation in product((512, 4 * KIB, 32 * KIB), ("read", "write")):
                plain = partial(pair.scattered, operation, size, min(81_920, 320 * MIB // size))
                speeds, ratio, _ = compare(plain, partial(plain, leased=True), 15)
                at_least(f"leased {path} {size} B {operation}, {speeds}", ratio, "x unleased", 0.95)
    with towline.Agent("owner") as agent:
        pool = agent.register(np.zeros(GIB, np.uint8)).blocks(4 * KIB)
        blocks = pool[np.random.default_rng(6).permutation(len(pool))[:81_920]]
        held = [agent.lease(blocks, 60) for _ in range(10_000)]
        for name, action in {
            "grant and revoke 81,920 blocks": lambda: agent.lease(blocks, 30).revoke(),
            "renew a lease": lambda: held[0].renew(60),
            "redeem a ticket": lambda: agent.redeem(held[0].ticket)[:],
        }.items():
            at_most(name, median_seconds(action, 100_000) * 1e6, "us", 10)


def resharding() -> None:
    for path in LEAST_RATIOS:
        with pair_on(path) as pair:
            for page, operation in product((16, 1), ("read", "write")):
                blocks = partial(pair.scattered, operation, 4 * KIB, 81_920)
                speeds, ratio, making = compare(
                    blocks, partial(pair.head_slice, operation, page), 9
                )
                name = f"256 B heads, page {page}, {path} {operation}"
                at_least(f"{name}, {speeds}", ratio, "x 4 KiB", 0.7)
                at_most(f"{name}, the request", making * 1e3, "ms", 1)


def main() -> int:
    parts = {part.__name__: part for part in (throughput, costs, leases, resharding)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    os.environ["TOWLINE_INTERFACES"] = "lo"
    heading("", "Measured", "Target")
    for name in [options.only] if options.only else parts:
        parts[name]()
    return conclude()


if __name__ == "__main__":
    sys.exit(main())
