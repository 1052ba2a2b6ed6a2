"""What has no rival in bench/ep.py: FP8, high-throughput mode, and how soon a dead rank is masked.

Two ranks on the CPU, each a process. Exits with 1 if masking takes longer than its target.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from ep_reference import quantise, to_bf16, to_float
from remote import Process

from towline.ep import Group, State

HIDDEN, TOP_K, EXPERTS, PREFILL = 7168, 8, 32, 4096
MASKING_TARGET = 0.1


def open_group(rank: int, transport: str) -> Group:
    options: dict[str, Any] = {"transports": transport, "interfaces": "lo", "log": "error"}
    return Group(rank, 2, EXPERTS, hidden=HIDDEN, top_k=TOP_K, **options)


def inputs(rank: int, count: int) -> tuple[Any, Any]:
    random = np.random.default_rng(rank)
    experts = random.random((count, 2 * EXPERTS)).argsort(axis=1)[:, :TOP_K].copy()
    return to_bf16(random.standard_normal((count, HIDDEN), np.float32)), experts


def median_seconds(group: Group, call: Callable[[], Any]) -> tuple[float, Any]:
    times = []
    for _ in range(15):
        group.barrier()
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return statistics.median(times), result


def measure(group: Group) -> tuple[float, float]:
    x, experts = inputs(group.rank, 128)
    fp8, got = median_seconds(group, lambda: group.dispatch(x, experts, fp8="plain"))
    first, count = divmod(int(got.handle.ranges[0, group.rank]), 1 << 32)
    ours = quantise(x[(experts == group.rank * EXPERTS).any(axis=1)], "plain")[0]
    is_right = np.array_equal(got.rows[0, first : first + count], ours)

    x, experts = inputs(group.rank, PREFILL)

    def layer() -> Any:
        sent = group.bulk_dispatch(x, group.plan(experts))
        return group.bulk_combine(sent.rows, sent.handle)[0]

    bulk, sums = median_seconds(group, layer)
    copies = group.plan(experts).is_in_rank.sum(axis=1, keepdims=True, dtype=np.float32)
    if not is_right or not np.array_equal(to_float(sums), to_float(x) * copies):
        raise RuntimeError("WRONG RESULT")
    return fp8, bulk


def main() -> int:
    print(f"\n| | FP8 dispatch, 128 tokens | High-throughput layer, {PREFILL:,} tokens ", end="")
    print("| From a kill to the end of the call |\n|---|--:|--:|--:|")
    missed = 0
    set_up = f"import sys; sys.path.append({os.path.dirname(__file__)!r}); from ep_alone import *"
    for name, transport in (("One host", "shm"), ("TCP", "tcp")):
        with Process(set_up) as far, open_group(0, transport) as group:
            far.execute(f"group = open_group(1, {transport!r})")
            far.begin("group.connect([0], {0: contact}), measure(group)", contact=group.contact)
            group.connect([1], {})
            fp8, bulk = map(max, measure(group), far.finish()[1])
            start = time.perf_counter()
            far.process.kill()
            group.barrier()
            masking = time.perf_counter() - start
            missed += (is_missed := masking > MASKING_TARGET or group.state(1) != State.DEAD)
        times = (f"{1e3 * seconds:.1f} ms" for seconds in (fp8, bulk, masking))
        print(f"| {name} | {' | '.join(times)}{' MISSED' * is_missed} |")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
