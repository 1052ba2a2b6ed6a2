"""Measure Towline against each of its speed and size targets, on default settings.

Runs `towline bench` for the throughput ratios, and measures the rest from Python. Exits with 1 if a
target is missed.
"""

import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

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
    output = subprocess.check_output([program, "bench", "--json", "--time", "3s"])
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


def figures() -> Iterator[Figure]:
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


def main() -> int:
    os.environ["TOWLINE_INTERFACES"] = "lo"
    missed = 0
    for figure in figures():
        bound = f"{'at least' if figure.is_least else 'at most'} {figure.bound:g}"
        verdict = "" if figure.is_met() else "MISSED"
        print(
            f"{figure.name:46} {figure.value:8.3f} {figure.unit:12} {bound:13} {verdict}",
            flush=True,
        )
        missed += not figure.is_met()
    print(f"{missed} missed" if missed else "Every target met.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
