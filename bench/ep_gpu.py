"""Dispatch and combine on one GPU, beside the floor that its memory sets. Exits with 1 on a miss.

One rank holds every expert, because ranks that share a GPU take turns on it. Calls are replayed
from a graph. The floor is the time of a plain copy that moves as many bytes as the call must read
and write; the launches are those of a graph with as many kernels that do almost nothing.

Where there are several GPUs, a second table has a rank on each, and gives the slowest rank's time.
"""

import statistics
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from harness.partner import Partner, on_all
from harness.rounds import verify
from harness.table import conclude, heading, judged, row

from towline.ep import Group

HIDDEN, TOP_K, EXPERTS = 7168, 8, 32
KERNELS_IN_A_CALL, REPEATS = 4, 20


def microseconds(work: Callable[[], Any]) -> float:
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for _ in range(REPEATS):
            work()
    for _ in range(15):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end) / REPEATS)
    return float(statistics.median(times))


def measure(group: Group, host: Group, tokens: int) -> list[tuple[str, float, int]]:
    """Each call's name, its time, and the bytes that it must read and write."""
    x = torch.randn(tokens, HIDDEN).bfloat16()
    experts, weights = torch.rand(tokens, EXPERTS).topk(TOP_K).indices, torch.rand(tokens, TOP_K)
    got = host.dispatch(x, experts, max_tokens=tokens)
    expected = host.combine(got.rows, experts, weights, got.handle)
    x, experts, weights = x.cuda(), experts.cuda(), weights.cuda()
    got, out = group.dispatch(x, experts, max_tokens=tokens), torch.empty_like(x)
    calls: list[tuple[str, Callable[[], Any], int]] = [
        ("dispatch", lambda: group.dispatch(x, experts, max_tokens=tokens), 2 + 2 * TOP_K),
        (
            "FP8 dispatch",
            lambda: group.dispatch(x, experts, max_tokens=tokens, fp8="plain"),
            2 + TOP_K,
        ),
        (
            "combine",
            lambda: group.combine(got.rows, experts, weights, got.handle, out=out),
            2 + 2 * TOP_K,
        ),
    ]
    results = [(name, microseconds(call), size * x.numel()) for name, call, size in calls]
    verify(out.cpu().equal(expected), "RESULT")
    return results


class Rank:
    def __init__(self, rank: int, count: int) -> None:
        torch.cuda.set_device(rank)
        torch.manual_seed(rank)
        sizes: dict[str, Any] = {"max_tokens": 128, "hidden": HIDDEN, "interfaces": "lo"}
        self.group, self.count = Group(rank, count, EXPERTS, gpu=rank, **sizes), count

    def contact(self) -> bytes:
        return self.group.contact

    def connect(self, contacts: dict[int, bytes]) -> None:
        self.group.connect(contacts, contacts)

    def round_trip(self, tokens: int) -> float:
        """The experts change nothing, and the weights add up to 1, so each token comes back."""
        x = torch.randn(tokens, HIDDEN).bfloat16().cuda()
        experts = torch.rand(tokens, self.count * EXPERTS).topk(TOP_K).indices.cuda()
        weights, out = torch.full((tokens, TOP_K), 1 / TOP_K).cuda(), torch.zeros_like(x)

        def layer() -> None:
            got = self.group.dispatch(x, experts, max_tokens=tokens)
            self.group.combine(got.rows, experts, weights, got.handle, out=out)

        time = microseconds(layer)
        verify(out.equal(x), "RESULT")
        return time


def across_gpus(count: int) -> None:
    with ExitStack() as stack:
        ranks = [stack.enter_context(Partner()).hold(partial(Rank, n, count)) for n in range(count)]
        on_all(ranks, "connect", dict(enumerate(on_all(ranks, "contact"))))
        heading(f"Tokens on each of {count} GPUs", "Dispatch and combine, µs")
        for tokens in (16, 128):
            row(tokens, f"{max(on_all(ranks, 'round_trip', tokens)):.1f}")


def main() -> int:
    word, pool = torch.zeros(1).cuda(), torch.zeros(2, 1 << 30, dtype=torch.uint8, device="cuda")
    launches = KERNELS_IN_A_CALL * microseconds(word.zero_)
    per_byte = microseconds(lambda: pool[0].copy_(pool[1])) / pool.numel()
    print(f"Memory: {1e-3 / per_byte:.0f} GB/s. Launches: {launches:.1f} µs a call.")
    heading("Tokens", "Call", "µs", "Floor", "Target")
    sizes: dict[str, Any] = {"max_tokens": 1024, "hidden": HIDDEN, "interfaces": "lo"}
    with Group(0, 1, EXPERTS, gpu=0, **sizes) as group, Group(0, 1, EXPERTS, **sizes) as host:
        for tokens in (16, 128, 1024):
            for name, time, size in measure(group, host, tokens):
                floor = size * per_byte
                target = 2 * floor + launches
                verdict = judged(f"{time:.1f}", time > target)
                row(tokens, name, verdict, f"{floor:.1f}", f"{target:.1f}")
    if (count := torch.cuda.device_count()) > 1:
        across_gpus(count)
    return conclude()


if __name__ == "__main__":
    sys.exit(main())
