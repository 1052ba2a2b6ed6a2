"""Dispatch plus combine on two cores that are idle, busy or shared by ranks; and on two threads.

Each rank is a process. A figure is the mean time of a layer, so that lost time slices count, and is
the median of several turns.
"""

import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from typing import Any

import numpy as np
from ep_alone import EXPERTS, HIDDEN, TOP_K
from ep_reference import to_bf16, to_float
from remote import Process

from towline.ep import Group

LAYERS = {1: 1000, 16: 200, 128: 20}  # in a turn, by tokens
TURNS = 5
# Ranks, spinning processes on each core, and the group's keywords.
SETTINGS: dict[str, tuple[int, int, dict[str, Any]]] = {
    "2 ranks, idle": (2, 0, {}),
    "2 ranks, a spinner on each core": (2, 1, {}),
    "2 ranks, four spinners on each core": (2, 4, {}),
    "4 ranks, idle": (4, 0, {}),
    "4 ranks, a spinner on each core": (4, 1, {}),
    "1 rank, 1 thread": (1, 0, {"threads": 1}),
    "1 rank, 2 threads": (1, 0, {}),
}


def seconds_per_layer(group: Group, count: int) -> float:
    random = np.random.default_rng(group.rank)
    x = to_bf16(random.standard_normal((count, HIDDEN), np.float32))
    experts = random.random((count, group.ranks * EXPERTS)).argsort(axis=1)[:, :TOP_K].copy()
    weights = random.random((count, TOP_K), np.float32)
    turns = []
    for layers in (3, *[LAYERS[count]] * TURNS):
        group.barrier()
        start = time.perf_counter()
        for _ in range(layers):
            got = group.dispatch(x, experts, max_tokens=count)
            sums = group.combine(got.rows, experts, weights, got.handle)
            del got
        turns.append((time.perf_counter() - start) / layers)
    group.barrier()
    if not np.allclose(to_float(sums), to_float(x) * weights.sum(1, keepdims=True), 2**-7, 0):
        raise RuntimeError("WRONG RESULT")
    return statistics.median(turns[1:])


def start_spinner(stack: ExitStack, core: int) -> None:
    code = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    spinner = stack.enter_context(subprocess.Popen([sys.executable, "-c", code]))
    stack.callback(spinner.kill)
    os.sched_setaffinity(spinner.pid, {core})


def on_all(processes: list[Process], expression: str, **values: Any) -> list[Any]:
    for process in processes:
        process.begin(expression, **values)
    return [process.finish() for process in processes]


def measure(ranks: int, spinners: int, keywords: dict[str, Any]) -> list[float]:
    set_up = f"import sys; sys.path.append({os.path.dirname(__file__)!r}); from ep_busy import *"
    with ExitStack() as stack:
        processes = [
            stack.enter_context(Process(set_up, OPENBLAS_NUM_THREADS="1")) for _ in range(ranks)
        ]
        for rank, process in enumerate(processes):
            process.execute(
                f"group = Group({rank}, {ranks}, EXPERTS, hidden=HIDDEN, top_k=TOP_K, **keywords)",
                keywords={"interfaces": "lo", "log": "error"} | keywords,
            )
        contacts = dict(enumerate(on_all(processes, "group.contact")))
        on_all(processes, "group.connect(contacts, contacts)", contacts=contacts)
        for core in [*os.sched_getaffinity(0)] * spinners:
            start_spinner(stack, core)
        return [max(on_all(processes, f"seconds_per_layer(group, {count})")) for count in LAYERS]


def main() -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    print("\n| A layer on two cores, ms | 1 token | 16 tokens | 128 tokens |\n|---|--:|--:|--:|")
    for name, setting in SETTINGS.items():
        times = (f"{1e3 * seconds:.3f}" for seconds in measure(*setting))
        print(f"| {name} | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    main()
