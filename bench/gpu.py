"""GPU memory between two processes, beside its ceilings. Exits with 1 if a target is missed.

A request is 1 GiB of random blocks between two 2 GiB pools, timed from posting to its end; the
median of seven counts. The last request of each kind is checked. This process uses GPU 0, and the
other process another GPU where there is one.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from arrays import copy_seconds, download, gpu_count, peer_gpu, pinned_copy, random_bytes
from gpu_pools import digest, heading
from harness.pair import Host, Pair
from harness.partner import Partner
from harness.rounds import KIB, MIB, median_of, timed, verify
from harness.table import conclude, judged, row, size_label

import towline

ROUNDS = 7
OPERATIONS = ("READ", "WRITE")
OF_A_COPY, OF_HOST_MEMORY = 0.7, 0.8  # the targets
SHARES: dict[str, dict[str, str]] = {"default": {}, "100%": {"gpu_share": "100%"}}
# A block's size, and how many neighbours in a row are chosen, which merge into one piece.
SHAPES = [(4 * KIB, 1), (32 * KIB, 1), (32 * KIB, 8), (256 * KIB, 1), (4 * MIB, 1)]


class GpuHost(Host):
    def digest(self, size: int, indices: Any) -> int:
        return digest(self.memory, size, indices)


def make_host(size: int, far_gpu: int | None, options: dict[str, str], number: int) -> Host:
    """Host 1 is the one in the other process. With no `far_gpu`, both pools are host memory."""
    options = {"transports": "shm", "interfaces": "lo"} | options
    if far_gpu is None:
        return Host(number, lambda seed: download(random_bytes(size, seed)), **options)
    gpu = far_gpu if number == 1 else 0
    return GpuHost(number, partial(random_bytes, size, gpu=gpu), **options)


class RunPair(Pair):
    run, generator = 1, np.random.default_rng(0)

    def choose(self, size: int, count: int) -> tuple[Any, Any]:
        """Random runs of `run` neighbouring blocks."""
        total = self.ours.nbytes // size // self.run
        runs = np.arange(total * self.run, dtype=np.uint32).reshape(total, self.run)
        here, there = (
            runs[self.generator.permutation(total)[: count // self.run]].ravel() for _ in range(2)
        )
        return here, there


@contextmanager
def open_pair(
    remote: Partner, request: int, far_gpu: int | None, **options: str
) -> Iterator[RunPair]:
    pair = RunPair(remote, partial(make_host, 2 * request, far_gpu, options))
    with pair.agent:
        yield pair


def gb_per_second(size: int, prepare: Callable[[], towline.Transfer]) -> float:
    def one_round() -> float:
        transfer = prepare()
        return timed(lambda: transfer.post(after=None).wait())

    return size / median_of(one_round, ROUNDS) / 1e9


def speed(pair: RunPair, request: int, operation: str, size: int, run: int = 1) -> float:
    pair.run = run
    result = gb_per_second(request, partial(pair.prepare, operation, size, request // size))
    pair.check_latest()
    return result


def copy_speed(destination: Any, source: Any) -> float:
    return len(source) / median_of(partial(copy_seconds, destination, source), 9) / 1e9


def ceiling_from(gpu: int, request: int) -> float:
    return copy_speed(random_bytes(request, 0), random_bytes(request, 1, gpu))


def report(case: str, speeds: list[float], ceiling: float, target: float | None = None) -> None:
    ratios = (judged(f"{it / ceiling:.2f}", it / ceiling < (target or 0)) for it in speeds)
    row(case, *(f"{it:.1f}" for it in (*speeds, ceiling)), ", ".join(ratios), target)


def on_one_host(remote: Partner, request: int) -> None:
    far_gpu = peer_gpu()
    ceiling = ceiling_from(far_gpu, request)
    for share, options in SHARES.items():
        title = f"GPU 0 and GPU {far_gpu}, gpu_share {share}, GB/s"
        heading(title, *OPERATIONS, "One copy", "Ratios", "Target")
        # The default share is meant to fill a link between GPUs, and not one GPU's own memory.
        target = OF_A_COPY if options or far_gpu else None
        with open_pair(remote, request, far_gpu, **options) as pair:
            for size, run in SHAPES:
                speeds = [speed(pair, request, way, size, run) for way in OPERATIONS]
                report(size_label(size) + f" in runs of {run}" * (run > 1), speeds, ceiling, target)


def with_each_gpu(remote: Partner, request: int) -> None:
    heading("32 KiB, GB/s", *OPERATIONS, "One copy", "Ratios", "Target")
    for gpu in range(gpu_count()):
        with open_pair(remote, request, gpu) as pair:
            speeds = [speed(pair, request, way, 32 * KIB) for way in OPERATIONS]
        report(f"GPU 0 and GPU {gpu}", speeds, ceiling_from(gpu, request))


def with_pinned_memory(request: int) -> None:
    """An agent's own copies, which reverse the order of the blocks."""
    on_gpu = random_bytes(request, 0)
    on_host = pinned_copy(on_gpu)
    heading("Pinned host memory, GB/s", "Towline", "One copy", "Ratio", "Target")
    ways = {"to the host": (on_gpu, on_host), "to the GPU": (on_host, on_gpu)}
    with towline.Agent("pinned", interfaces="lo") as agent:
        for way, (source, destination) in ways.items():
            out_of, into = agent.register(source), agent.register(destination)
            for size in (32 * KIB, MIB):
                ceiling = copy_speed(destination, source)
                order = np.arange(request // size)
                sides = out_of.blocks(size), into.blocks(size)[::-1]
                ours = gb_per_second(request, partial(agent.prepare, *sides))
                arrived = digest(destination, size, order[::-1])
                verify(arrived == digest(source, size, order), f"BYTES in blocks of {size} B")
                report(f"{size_label(size)} {way}", [ours], ceiling)


def over_tcp(remote: Partner, request: int) -> None:
    cases = [(way, size) for size in (4 * KIB, 256 * KIB) for way in OPERATIONS]
    speeds = []
    for far_gpu in (peer_gpu(), None):
        with open_pair(remote, request, far_gpu, transports="tcp") as pair:
            speeds.append([speed(pair, request, *case) for case in cases])
    heading("Loopback TCP, GB/s", "GPU memory", "Host memory", "Ratio", "Target")
    for (way, size), ours, on_host in zip(cases, *speeds, strict=True):
        report(f"{size_label(size)} {way}", [ours], on_host, OF_HOST_MEMORY)


def posting_seconds(pair: Pair, size: int, count: int) -> float:
    """From the block numbers, and after the current stream, as by default."""
    here, there = pair.choose(size, count)
    start = time.perf_counter()
    read = pair.agent.read(pair.theirs.blocks(size)[there], into=pair.ours.blocks(size)[here])
    seconds = time.perf_counter() - start
    read.wait()
    return seconds


def posting(remote: Partner, request: int) -> None:
    with open_pair(remote, request, peer_gpu()) as pair:
        size = min(4 * KIB, request // 100_000)
        seconds = median_of(partial(posting_seconds, pair, size, 100_000), ROUNDS)
    heading("Posting, ms", "Towline", "Target")
    row("100,000 blocks", judged(f"{seconds * 1e3:.2f}", seconds > 1e-3), 1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--request", type=int, default=1024, help="in MiB")
    request = parser.parse_args().request * MIB
    with Partner() as remote:
        on_one_host(remote, request)
        posting(remote, request)
        with_pinned_memory(request)
        over_tcp(remote, request)
        if gpu_count() > 1:
            with_each_gpu(remote, request)
    print(f"\n{towline.gpu_runtime()}")
    return conclude()


if __name__ == "__main__":
    sys.exit(main())
