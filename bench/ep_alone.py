"""What has no rival in bench/ep.py: FP8, high-throughput mode, and how soon a dead rank is masked.

Two ranks on the CPU, each a process. Exits with 1 if masking takes longer than its target.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from ep_reference import quantise, to_bf16, to_float
from harness.partner import Partner
from harness.rounds import median_of, timed, verify
from harness.table import conclude, heading, judged, row

from towline.ep import Group, State

HIDDEN, TOP_K, EXPERTS, PREFILL = 7168, 8, 32, 4096
MASKING_TARGET = 0.1


class Rank:
    def __init__(self, rank: int, ranks: int, **options: Any) -> None:
        options |= {"interfaces": "lo", "log": "error"}
        self.group = Group(rank, ranks, EXPERTS, hidden=HIDDEN, top_k=TOP_K, **options)

    def contact(self) -> Any:
        return self.group.contact

    def connect(self, contacts: list[Any]) -> None:
        self.group.connect(range(len(contacts)), dict(enumerate(contacts)))

    def inputs(self, count: int) -> tuple[Any, Any, Any]:
        """Random tokens, their experts and the experts' weights."""
        random = np.random.default_rng(self.group.rank)
        experts = random.random((count, self.group.ranks * EXPERTS)).argsort(1)[:, :TOP_K].copy()
        x = to_bf16(random.standard_normal((count, HIDDEN), np.float32))
        return x, experts, random.random((count, TOP_K), np.float32)

    def seconds(self, call: Callable[[], Any]) -> float:
        """The time of a call that all ranks begin together. The call's result is kept."""
        self.group.barrier()
        start = time.perf_counter()
        self.result = call()
        return time.perf_counter() - start

    def fp8_and_bulk(self) -> tuple[float, float]:
        group, (x, experts, _) = self.group, self.inputs(128)
        fp8 = median_of(
            partial(self.seconds, lambda: group.dispatch(x, experts, fp8="plain")), 15, 0
        )
        first, count = divmod(int(self.result.handle.ranges[0, group.rank]), 1 << 32)
        ours = quantise(x[(experts == group.rank * EXPERTS).any(axis=1)], "plain")[0]
        verify(np.array_equal(self.result.rows[0, first : first + count], ours), "RESULT")

        x, experts, _ = self.inputs(PREFILL)

        def layer() -> Any:
            sent = group.bulk_dispatch(x, group.plan(experts))
            return group.bulk_combine(sent.rows, sent.handle)[0]

        bulk = median_of(partial(self.seconds, layer), 15, 0)
        copies = group.plan(experts).is_in_rank.sum(axis=1, keepdims=True, dtype=np.float32)
        verify(np.array_equal(to_float(self.result), to_float(x) * copies), "RESULT")
        return fp8, bulk


def main() -> int:
    bulk_title = f"High-throughput layer, {PREFILL:,} tokens"
    heading("", "FP8 dispatch, 128 tokens", bulk_title, "From a kill to the end of the call")
    for name, transport in (("One host", "shm"), ("TCP", "tcp")):
        ours = Rank(0, 2, transports=transport)
        with Partner().hold(partial(Rank, 1, 2, transports=transport)) as other, ours.group:
            contacts = [ours.contact(), other.call("contact")]
            other.begin("connect", contacts)
            other.begin("fp8_and_bulk")
            ours.connect(contacts)
            other.finish()
            fp8, bulk = map(max, ours.fp8_and_bulk(), other.finish())
            masking = timed(other.process.kill) + timed(ours.group.barrier)
            is_missed = masking > MASKING_TARGET or ours.group.state(1) != State.DEAD
        *times, last = (f"{1e3 * seconds:.1f} ms" for seconds in (fp8, bulk, masking))
        row(name, *times, judged(last, is_missed))
    return conclude()


if __name__ == "__main__":
    sys.exit(main())
