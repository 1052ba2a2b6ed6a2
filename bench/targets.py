"""Measure Towline against each of its speed and size targets, on default settings.

Runs `towline bench` for the throughput ratios, and measures the rest from Python. Exits with 1 if a
target is missed. `--only leases` or `--only resharding` measures just those.
"""

import json
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import product
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import towline

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
# For each path: (from this block size, the least ratio to the ceiling).
LEAST_RATIOS = {
    "shm": [(4 * KIB, 0.9), (512, 0.8)],
    "shm-alloc": [(4 * KIB, 1.1), (512, 0.8)],
    "tcp": [(32 * KIB, 0.9), (4 * KIB, 0.7), (512, 0.5)],
}


class Figure(NamedTuple):
    name: str
    value: float
    unit: str
    bound: float
    is_least: bool = False

    def is_met(self) -> bool:
        return self.value >= self.bound if self.is_least else self.value <= self.bound


def random_bytes(size: int, seed: int) -> NDArray[np.uint8]:
    return np.random.default_rng(seed).bit_generator.random_raw(size // 8).view(np.uint8)


def memory_kib(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def median_seconds(action: Callable[[], object], rounds: int) -> float:
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def serve(pipe: Connection, size: int) -> None:
    """Holds a pool; when sent metadata, moves data both ways with that agent."""
    with towline.Agent(f"target-{os.getpid()}") as agent:
        pool = agent.register(random_bytes(size, seed=1), name="pool")
        pipe.send(agent.metadata())
        while metadata := pipe.recv():
            theirs = agent.connect(metadata)["pool"][: 64 * MIB]
            agent.read(theirs, into=pool[: 64 * MIB]).wait()
            agent.write(pool[: 64 * MIB], into=theirs).wait()
            pipe.send(None)


def start_target(size: int) -> Connection:
    context = multiprocessing.get_context("spawn")
    pipe, their_end = context.Pipe()
    context.Process(target=serve, args=(their_end, size), daemon=True).start()
    return pipe


def throughput() -> Iterator[Figure]:
    program = Path(sys.executable).with_name("towline")
    output = subprocess.check_output([program, "bench", "--json", "--time=3s", "--scaling=off"])
    for row in json.loads(output)["results"]:
        if ceiling := row["ceiling"]:
            size = row["block_bytes"]
            least = next(ratio for start, ratio in LEAST_RATIOS[row["path"]] if size >= start)
            name = f"{row['path']} {size} B {row['operation']}, {row['gb_per_s']:.1f} GB/s"
            ratio = row["gb_per_s"] / ceiling["gb_per_s"]
            yield Figure(name, ratio, f"x {ceiling['name']}", least, is_least=True)


def start_up() -> Iterator[Figure]:
    script = (
        "from time import perf_counter as now; a = now(); import towline; b = now();"
        "agent = towline.Agent('first'); print(b - a, now() - b)"
    )
    runs = [subprocess.check_output([sys.executable, "-c", script]).split() for _ in range(9)]
    importing, creating = np.median(np.array(runs, float), axis=0)
    yield Figure("import towline", importing * 1e3, "ms", 30)
    yield Figure("a first agent", creating * 1e3, "ms", 10)


def preparing(agent: towline.Agent) -> Iterator[Figure]:
    rows, per_row, size = 200, 40_000, 128
    base = agent["pool"].address
    starts = base + np.arange(rows, dtype=np.uint64) * np.uint64(per_row * size)
    name = "preparing 8 million blocks as 200 rows"
    seconds = median_seconds(lambda: agent.blocks_at(starts, size // 2, size + 1, per_row), 99)
    yield Figure(name, seconds * 1e3, "ms", 1)
    before = memory_kib("RssAnon")
    kept = [agent.blocks_at(starts, size // 2, size + 1, per_row) for _ in range(1000)]
    yield Figure(name, (memory_kib("RssAnon") - before) / len(kept) / KIB, "MiB", 1)


def small_write(agent: towline.Agent, peer: towline.Peer) -> Iterator[Figure]:
    ours, theirs = agent["pool"][:8], peer["pool"][:8]
    seconds = median_seconds(lambda: agent.write(ours, into=theirs).wait(), 200_000)
    yield Figure("8-byte WRITE: make, post and wait", seconds * 1e6, "us", 2)


def posting(agent: towline.Agent, peer: towline.Peer) -> Iterator[Figure]:
    ours, theirs = agent["pool"].blocks(512), peer["pool"].blocks(512)
    random, times = np.random.default_rng(3), []
    for _ in range(21):
        here, there = (random.choice(len(ours), 131_072, replace=False) for _ in range(2))
        start = time.perf_counter()
        transfer = agent.write(ours[here], into=theirs[there])
        times.append(time.perf_counter() - start)
        transfer.wait()
    yield Figure("choosing and posting 131,072 blocks", statistics.median(times) * 1e3, "ms", 1)


def scaling(agent: towline.Agent, pool: NDArray[np.uint8]) -> Iterator[Figure]:
    """A request of 13 million blocks, against one a tenth as large."""
    target = start_target(GIB)
    peer = agent.connect(target.recv())
    ours, theirs = agent["pool"].blocks(64), peer["pool"].blocks(64)
    expected, random = random_bytes(GIB, seed=1).reshape(-1, 64), np.random.default_rng(4)
    per_block = []
    for count in (1_300_000, 13_000_000):
        here, there = (random.permutation(len(ours))[:count] for _ in range(2))
        before, start = memory_kib("RssAnon"), time.perf_counter()
        transfer = agent.read(theirs[there], into=ours[here]).wait()
        per_block.append((time.perf_counter() - start) / count)
        held = (memory_kib("RssAnon") - before) * KIB / count
        del transfer
        if not np.array_equal(pool.reshape(-1, 64)[here], expected[there]):
            sys.exit("wrong bytes")
    target.send(None)
    yield Figure(
        "time per block, 13 million over 1.3 million", per_block[1] / per_block[0], "x", 1.5
    )
    yield Figure("memory per block of 13 million", held, "B", 16)


def per_peer(pool: NDArray[np.uint8], transport: str) -> Iterator[Figure]:
    """With large transfers both ways, started by both ends."""
    targets = [start_target(64 * MIB) for _ in range(4)]
    os.environ["TOWLINE_TRANSPORTS"] = transport
    with towline.Agent("hub") as agent:
        ours = agent.register(pool, name="pool").blocks(512)[: 128 * KIB : 2]
        before = memory_kib("VmRSS")
        for target in targets:
            theirs = agent.connect(target.recv())["pool"].blocks(512)[::2]
            agent.read(theirs, into=ours).wait()
            agent.write(ours, into=theirs).wait()
            target.send(agent.metadata())
            target.recv()
        grown = (memory_kib("VmRSS") - before) / KIB / len(targets)
        yield Figure(f"memory per active peer, {transport}", grown, "MiB", 8)
        start = time.process_time()
        time.sleep(3)
        yield Figure(
            f"idle agent, {transport}", (time.process_time() - start) / 3 * 100, "% CPU", 1
        )
    del os.environ["TOWLINE_TRANSPORTS"]
    for target in targets:
        target.send(None)


def pool_for(path: str, seed: int) -> NDArray[np.uint8]:
    if path != "shm-alloc":
        return random_bytes(GIB, seed)
    pool = np.frombuffer(towline.allocate(GIB), np.uint8)
    pool[:] = random_bytes(GIB, seed)
    return pool


def serve_leases(pipe: Connection, path: str) -> None:
    """Holds a pool; when sent a block size and ids, leases those blocks."""
    with towline.Agent("owner", transports=path[:3]) as agent:
        pool = agent.register(pool_for(path, seed=1), name="pool")
        pipe.send(agent.metadata())
        while request := pipe.recv():
            lease = agent.lease(pool.blocks(request[0])[request[1]], 60, "rw")
            pipe.send(lease.ticket)


class Round:
    """Waits for a transfer. Its time includes choosing the blocks and making the request."""

    def __init__(
        self, start: float, transfer: towline.Transfer, both_sides: Callable[[], Any]
    ) -> None:
        self.making = time.perf_counter() - start
        self.speed = transfer.wait().nbytes / (time.perf_counter() - start)
        self.both_sides = both_sides


class Pair:
    """This process and an owner, each with 1 GiB of random bytes."""

    def __init__(self, path: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, their_end = context.Pipe()
        self.process = context.Process(target=serve_leases, args=(their_end, path), daemon=True)
        self.process.start()
        self.agent = towline.Agent("holder", transports=path[:3])
        self.pool, self.mirror = pool_for(path, seed=2), np.empty(GIB, np.uint8)
        self.ours, self.mirrored = self.agent.register(self.pool), self.agent.register(self.mirror)
        self.peer = self.agent.connect(self.pipe.recv())
        self.theirs, self.random = self.peer["pool"], np.random.default_rng(5)

    def ids(self, count: int, total: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        return self.random.choice(total, count, False), self.random.choice(total, count, False)

    def start(self, operation: str, ours: Any, theirs: Any) -> towline.Transfer:
        if operation == "read":
            return self.agent.read(theirs, into=ours)
        return self.agent.write(ours, into=theirs)

    def scattered(self, operation: str, size: int, count: int, leased: bool = False) -> Round:
        here, there = self.ids(count, GIB // size)
        if leased:
            self.pipe.send((size, there))
            ticket = self.pipe.recv()
        start = time.perf_counter()
        theirs = self.peer.redeem(ticket) if leased else self.theirs.blocks(size)[there]
        return Round(
            start,
            self.start(operation, self.ours.blocks(size)[here], theirs),
            lambda: (self.pool.reshape(-1, size)[here], self.mirror.reshape(-1, size)[there]),
        )

    def head_slice(self, operation: str, page: int) -> Round:
        """One of two heads, of 8,192 tokens in 160 layers: 1,310,720 pieces of 256 B."""
        pages = 13_056 // page
        there, here = self.ids(8192 // page, pages)
        here = 2 * here + self.random.integers(2, size=len(here))
        narrow, wide = (160, 2 * pages, page, 256), (160, pages, page, 2, 256)
        size = math.prod(wide)
        ours, theirs = self.ours.tensor(-1, 1)[:size], self.theirs.tensor(-1, 1)[:size]
        start = time.perf_counter()
        return Round(
            start,
            self.start(
                operation, ours.reshape(narrow)[:, here], theirs.reshape(wide)[:, there, :, 1]
            ),
            lambda: (
                self.pool[:size].reshape(narrow)[:, here],
                self.mirror[:size].reshape(wide)[..., 1, :][:, there],
            ),
        )

    def check(self, moved: Round) -> Round:
        self.agent.read(self.theirs, into=self.mirrored).wait()
        if not np.array_equal(*moved.both_sides()):
            sys.exit("wrong bytes")
        return moved

    def compare(
        self, baseline: Callable[[], Round], case: Callable[[], Round], rounds: int
    ) -> tuple[str, float, float]:
        """The two take turns. Gives both speeds, their ratio, and the time to make the request."""
        self.check(baseline())
        self.check(case())
        pairs = [(baseline(), case()) for _ in range(rounds)]
        self.check(pairs[-1][1])
        speeds = (statistics.median(pair[side].speed for pair in pairs) / 1e9 for side in (1, 0))
        return (
            "{:.1f} beside {:.1f} GB/s".format(*speeds),
            statistics.median(second.speed / first.speed for first, second in pairs),
            statistics.median(second.making for _, second in pairs),
        )

    def close(self) -> None:
        self.pipe.send(None)
        self.process.join()
        self.agent.close()


def leases() -> Iterator[Figure]:
    for path in LEAST_RATIOS:
        with closing(Pair(path)) as pair:
            for size, operation in product((512, 4 * KIB, 32 * KIB), ("read", "write")):
                plain = partial(pair.scattered, operation, size, min(81_920, 320 * MIB // size))
                speeds, ratio, _ = pair.compare(plain, partial(plain, leased=True), 15)
                name = f"leased {path} {size} B {operation}, {speeds}"
                yield Figure(name, ratio, "x unleased", 0.95, is_least=True)
    with towline.Agent("owner") as agent:
        pool = agent.register(np.zeros(GIB, np.uint8)).blocks(4 * KIB)
        blocks = pool[np.random.default_rng(6).permutation(len(pool))[:81_920]]
        held = [agent.lease(blocks, 60) for _ in range(10_000)]
        for name, action in {
            "grant and revoke 81,920 blocks": lambda: agent.lease(blocks, 30).revoke(),
            "renew a lease": lambda: held[0].renew(60),
            "redeem a ticket": lambda: agent.redeem(held[0].ticket)[:],
        }.items():
            yield Figure(name, median_seconds(action, 100_000) * 1e6, "us", 10)


def resharding() -> Iterator[Figure]:
    for path in LEAST_RATIOS:
        with closing(Pair(path)) as pair:
            for page, operation in product((16, 1), ("read", "write")):
                blocks = partial(pair.scattered, operation, 4 * KIB, 81_920)
                speeds, ratio, making = pair.compare(
                    blocks, partial(pair.head_slice, operation, page), 9
                )
                name = f"256 B heads, page {page}, {path} {operation}"
                yield Figure(f"{name}, {speeds}", ratio, "x 4 KiB", 0.7, is_least=True)
                yield Figure(f"{name}, the request", making * 1e3, "ms", 1)


def figures() -> Iterator[Figure]:
    if "--only" in sys.argv:
        yield from {"leases": leases, "resharding": resharding}[sys.argv[-1]]()
        return
    if "--skip-throughput" not in sys.argv:
        yield from throughput()
    yield from start_up()
    pool, target = random_bytes(GIB, seed=2), start_target(GIB)
    with towline.Agent("initiator") as agent:
        agent.register(pool, name="pool")
        peer = agent.connect(target.recv())
        yield from preparing(agent)
        yield from small_write(agent, peer)
        yield from posting(agent, peer)
        target.send(None)
        yield from scaling(agent, pool)
    for transport in ("shm", "tcp"):
        yield from per_peer(pool, transport)
    yield from leases()
    yield from resharding()


def main() -> int:
    os.environ["TOWLINE_INTERFACES"] = "lo"
    missed = 0
    for figure in figures():
        bound = f"{'at least' if figure.is_least else 'at most'} {figure.bound:g}"
        verdict = "" if figure.is_met() else "MISSED"
        print(
            f"{figure.name:62} {figure.value:8.3f} {figure.unit:12} {bound:13} {verdict}",
            flush=True,
        )
        missed += not figure.is_met()
    print(f"{missed} missed" if missed else "Every target met.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
