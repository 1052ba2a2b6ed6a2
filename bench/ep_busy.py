"""Dispatch plus combine on two cores that are idle, busy or shared by ranks; and on two threads.

Each rank is a process. A figure is the mean time of a layer, so that lost time slices count, and is
the median of several turns.
"""

import os
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from ep_alone import Rank
from ep_reference import to_float
from harness import load
from harness.partner import Partner, on_all
from harness.rounds import median_of, verify
from harness.table import heading, row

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


class LayerRank(Rank):
    def seconds_per_layer(self, count: int) -> float:
        group, (x, experts, weights) = self.group, self.inputs(count)

        def run(layers: int) -> Any:
            for _ in range(layers):
                got = group.dispatch(x, experts, max_tokens=count)
                sums = group.combine(got.rows, experts, weights, got.handle)
                del got
            return sums

        run(3)
        seconds = median_of(partial(self.seconds, partial(run, LAYERS[count])), TURNS, 0)
        group.barrier()
        expected = to_float(x) * weights.sum(1, keepdims=True)
        verify(np.allclose(to_float(self.result), expected, 2**-7, 0), "RESULT")
        return seconds / LAYERS[count]


def measure(count: int, spinners: int, keywords: dict[str, Any]) -> list[float]:
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(Partner()).hold(partial(LayerRank, rank, count, **keywords))
            for rank in range(count)
        ]
        on_all(ranks, "connect", on_all(ranks, "contact"))
        stack.enter_context(load.spinners(os.sched_getaffinity(0), spinners))
        return [max(on_all(ranks, "seconds_per_layer", tokens)) for tokens in LAYERS]


def main() -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    heading("A layer on two cores, ms", "1 token", "16 tokens", "128 tokens")
    for name, setting in SETTINGS.items():
        row(name, *(f"{1e3 * seconds:.3f}" for seconds in measure(*setting)))


if __name__ == "__main__":
    main()
