"""GPU memory between two processes, beside its ceilings. Exits with 1 if a target is missed.

A request is 1 GiB of random blocks between two 2 GiB pools, timed from posting to its end; the
median of seven counts. The last request of each kind is checked. On the stand-in for the driver,
this only shows that the benchmark runs.
"""

import argparse
import sys
import time
from functools import partial
from typing import Any

from arrays import copy_seconds, download, random_bytes
from harness.pair import Host, Pair
from harness.partner import Partner
from harness.rounds import KIB, MIB, digest, median_of, timed
from harness.table import conclude, heading, judged, row

import towline

ROUNDS = 7


class GpuHost(Host):
    def digest(self, size: int, indices: Any) -> int:
        return digest(download(self.memory), size, indices)


def make_host(transport: str, on_gpu: bool, size: int, number: int) -> Host:
    options = {"transports": transport, "interfaces": "lo"}
    if on_gpu:
        return GpuHost(number, partial(random_bytes, size), **options)
    return Host(number, lambda seed: download(random_bytes(size, seed)), **options)


def speed(pair: Pair, request: int, operation: str, size: int) -> float:
    def one_round() -> float:
        transfer = pair.prepare(operation, size, request // size)
        return timed(lambda: transfer.post(after=None).wait())

    seconds = median_of(one_round, ROUNDS)
    pair.check_latest()
    return request / seconds / 1e9


def posting_seconds(pair: Pair, size: int, count: int) -> float:
    """From the block numbers, and after the current stream, as by default."""
    here, there = pair.choose(size, count)
    start = time.perf_counter()
    read = pair.agent.read(pair.theirs.blocks(size)[there], into=pair.ours.blocks(size)[here])
    seconds = time.perf_counter() - start
    read.wait()
    return seconds


def report(case: str, ours: float, ceiling: float, target: float) -> None:
    ratio = judged(f"{ours / ceiling:.2f}", ours / ceiling < target)
    row(case, f"{ours:.1f}", f"{ceiling:.1f}", ratio, f"{target}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--request", type=int, default=1024, help="in MiB")
    request = parser.parse_args().request * MIB
    source, destination = random_bytes(request, 0), random_bytes(request, 1)
    copy = request / median_of(partial(copy_seconds, destination, source), 9, 0) / 1e9
    print(towline.gpu_runtime())
    heading("GB/s", "Towline", "Ceiling", "Ratio", "Target")
    with Partner() as remote:
        pair = Pair(remote, partial(make_host, "shm", True, 2 * request))
        for size in (4 * KIB, 32 * KIB, 256 * KIB, 4 * MIB):
            for operation in ("READ", "WRITE"):
                case = f"One host, {size // KIB} KiB {operation}, beside one copy"
                report(case, speed(pair, request, operation, size), copy, 0.7)
        size = min(4 * KIB, request // 100_000)
        posting = median_of(partial(posting_seconds, pair, size, 100_000), ROUNDS)
        cases = [(way, size) for size in (4 * KIB, 256 * KIB) for way in ("READ", "WRITE")]
        speeds = []
        for on_gpu in (True, False):
            pair = Pair(remote, partial(make_host, "tcp", on_gpu, 2 * request))
            speeds.append([speed(pair, request, *case) for case in cases])
        for (operation, size), ours, on_host in zip(cases, *speeds, strict=True):
            report(f"TCP, {size // KIB} KiB {operation}, beside host memory", ours, on_host, 0.8)
    print(judged(f"\nPosting 100,000 blocks: {posting * 1e3:.2f} ms", posting > 1e-3))
    return conclude()


if __name__ == "__main__":
    sys.exit(main())
