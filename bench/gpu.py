"""GPU memory between two processes, beside its ceilings. Exits with 1 if a target is missed.

A request is 1 GiB of random blocks between two 2 GiB pools, timed from posting to its end; the
median of seven counts. The last request of each kind is checked. On the stand-in for the driver,
this only shows that the benchmark runs.
"""

import argparse
import random
import statistics
import sys
import time
import zlib
from array import array
from typing import Any

from arrays import copy_seconds, download, random_bytes
from remote import Process

import towline

KIB, MIB = 1 << 10, 1 << 20
ROUNDS = 7


class End:
    def __init__(self, transport: str, on_gpu: bool, size: int, seed: int) -> None:
        self.agent = towline.Agent(f"end-{seed}", transports=transport, interfaces="lo")
        self.on_gpu = on_gpu
        self.memory = random_bytes(size, seed) if on_gpu else download(random_bytes(size, seed))
        self.pool = self.agent.register(self.memory, "pool")

    def digest(self, size: int, indices: "array[int]") -> int:
        contents, crc = memoryview(download(self.memory) if self.on_gpu else self.memory), 0
        for index in indices:
            crc = zlib.crc32(contents[index * size : (index + 1) * size], crc)
        return crc


class Rig:
    def __init__(self, far: Any, transport: str, on_gpu: bool, request: int) -> None:
        far.execute(f"end = None; end = End({transport!r}, {on_gpu}, {2 * request}, 2)")
        self.far, self.request, self.chance = far, request, random.Random(0)
        self.near = End(transport, on_gpu, 2 * request, 1)
        self.theirs = self.near.agent.connect(far.evaluate("end.agent.metadata()"))["pool"]

    def choose(self, size: int, count: int) -> "array[int]":
        return array("I", self.chance.sample(range(2 * self.request // size), count))

    def speed(self, direction: str, size: int) -> float:
        count, times = self.request // size, []
        for _ in range(1 + ROUNDS):
            here, there = self.choose(size, count), self.choose(size, count)
            sides = self.near.pool.blocks(size)[here], self.theirs.blocks(size)[there]
            transfer = self.near.agent.prepare(*(sides[::-1] if direction == "READ" else sides))
            start = time.perf_counter()
            transfer.post(after=None).wait()
            times.append(time.perf_counter() - start)
        far_digest = self.far.evaluate("end.digest(size, there)", size=size, there=there)
        if self.near.digest(size, here) != far_digest:
            raise RuntimeError(f"WRONG BYTES in a {direction} of {size}-byte blocks")
        return self.request / statistics.median(times[1:]) / 1e9

    def posting_seconds(self, count: int) -> float:
        """From the block numbers, and after the current stream, as by default."""
        size, times = min(4 * KIB, self.request // count), []
        for _ in range(1 + ROUNDS):
            here, there = self.choose(size, count), self.choose(size, count)
            start = time.perf_counter()
            read = self.near.agent.read(
                self.theirs.blocks(size)[there], into=self.near.pool.blocks(size)[here]
            )
            times.append(time.perf_counter() - start)
            read.wait()
        return statistics.median(times[1:])


def report(case: str, ours: float, ceiling: float, target: float) -> bool:
    is_missed = ours / ceiling < target
    cells = f"{ours:.1f} | {ceiling:.1f} | {ours / ceiling:.2f}{' MISSED' * is_missed} | {target}"
    print(f"| {case} | {cells} |", flush=True)
    return is_missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--request", type=int, default=1024, help="in MiB")
    request = parser.parse_args().request * MIB
    source, destination = random_bytes(request, 0), random_bytes(request, 1)
    copy = request / statistics.median(copy_seconds(destination, source) for _ in range(9)) / 1e9
    print(towline.gpu_runtime())
    print("| GB/s | Towline | Ceiling | Ratio | Target |\n|---|--:|--:|--:|--:|")
    missed = 0
    with Process("from gpu import End") as far:
        rig = Rig(far, "shm", True, request)
        for size in (4 * KIB, 32 * KIB, 256 * KIB, 4 * MIB):
            for direction in ("READ", "WRITE"):
                case = f"One host, {size // KIB} KiB {direction}, beside one copy"
                missed += report(case, rig.speed(direction, size), copy, 0.7)
        posting = rig.posting_seconds(100_000)
        cases = [(way, size) for size in (4 * KIB, 256 * KIB) for way in ("READ", "WRITE")]
        speeds = []
        for on_gpu in (True, False):
            rig = Rig(far, "tcp", on_gpu, request)
            speeds.append([rig.speed(*case) for case in cases])
        for (direction, size), ours, on_host in zip(cases, *speeds, strict=True):
            case = f"TCP, {size // KIB} KiB {direction}, beside host memory"
            missed += report(case, ours, on_host, 0.8)
    missed += posting > 1e-3
    print(f"\nPosting 100,000 blocks: {posting * 1e3:.2f} ms{' MISSED' * (posting > 1e-3)}")
    print(f"{missed} missed" if missed else "Every target met.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
