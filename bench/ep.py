"""Dispatch plus combine between two ranks on the CPU, beside the same layer built on collectives.

`make bench-ep` starts it under mpiexec, in a namespace of its own. Each contestant gets the same
random tokens and routing and one thread, the timed experts are the identity, and results are
checked. Contestants take turns, and a figure is the median over calls of the slower rank's time.
Exits with 1 if a target is missed.
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from harness.rounds import verify
from harness.table import conclude, heading, judged, row
from mpi4py import MPI

import nixl_ep

HIDDEN, TOP_K, EXPERTS = 7168, 8, 32
TURNS, WARM_UP, CALLS = 5, 5, 20
WORLD = MPI.COMM_WORLD
Array = Any
Tensor = Any
Exchange = Callable[[Tensor, Tensor, list[int], list[int]], None]
Layer = Callable[[Tensor, Tensor, Tensor, bool], Tensor]


def over_mpi(into: Tensor, rows: Tensor, coming: list[int], going: list[int]) -> None:
    def message(tensor: Tensor, counts: list[int]) -> list[Any]:
        return [tensor.numpy(), [count * tensor.shape[1] for count in counts], MPI.BYTE]

    WORLD.Alltoallv(message(rows, going), message(into, coming))


def over_gloo(into: Tensor, rows: Tensor, coming: list[int], going: list[int]) -> None:
    dist.all_to_all_single(into, rows, coming, going)


def weighted_sums(rows: Tensor, places: Array, counts: Array, weights: Array = None) -> Tensor:
    """Sums runs of `counts` rows in one pass, in float32. torch takes the weights as bf16."""
    return torch.nn.functional.embedding_bag(
        torch.from_numpy(places),
        rows,
        torch.from_numpy(counts.cumsum() - counts),
        mode="sum",
        per_sample_weights=None if weights is None else torch.from_numpy(weights).bfloat16(),
    )


class Collectives:
    """A token crosses once to each of its ranks, and comes back once from each, as a partial sum.

    That is fewer bytes than Towline's combine sends, at the price of a second rounding. There are
    three exchanges: the routing, whose fixed size saves exchanging counts, the tokens and the sums.
    Indices are worked out in numpy, which is quicker than torch at these sizes, and buffers are
    allocated once. It counts the time that it spends in the exchanges alone.
    """

    def __init__(self, exchange: Exchange, tokens: int) -> None:
        self.exchange, self.exchanging = exchange, 0.0
        self.ours, self.theirs, self.by_expert = (
            torch.zeros(WORLD.size * tokens * copies, HIDDEN, dtype=torch.bfloat16)
            for copies in (1, 1, TOP_K)
        )
        self.our_routing, self.their_routing = np.zeros((2, WORLD.size, 2, tokens, TOP_K), np.int32)
        self.routings = [
            torch.from_numpy(routing.reshape(WORLD.size, -1).view(np.uint8))
            for routing in (self.their_routing, self.our_routing)
        ]
        self.ranks = np.arange(WORLD.size)[:, None, None]

    def timed(self, into: Tensor, rows: Tensor, coming: list[int], going: list[int]) -> None:
        into, rows = into.view(torch.uint8), rows.view(torch.uint8)
        start = time.perf_counter()
        self.exchange(into, rows, coming, going)
        self.exchanging += time.perf_counter() - start

    def __call__(self, x: Tensor, experts: Tensor, weights: Tensor, marks: bool) -> Tensor:
        picks, one_each = experts.numpy(), [1] * WORLD.size
        self.our_routing[:, 0], self.our_routing[:, 1] = picks, weights.numpy().view(np.int32)
        self.timed(self.routings[0], self.routings[1], one_each, one_each)

        goes = (picks // EXPERTS == self.ranks).any(2)  # [ranks, tokens]
        is_here = self.their_routing[:, 0] // EXPERTS == WORLD.rank  # [ranks, tokens, top-k]
        copies = is_here.sum(2)
        sent, going, coming = goes.nonzero()[1], goes.sum(1).tolist(), (copies > 0).sum(1).tolist()
        ours, theirs = self.ours[: len(sent)], self.theirs[: sum(coming)]
        torch.index_select(x, 0, torch.from_numpy(sent), out=ours)
        self.timed(theirs, ours, coming, going)

        copies, picked = copies[copies > 0], self.their_routing[:, 0][is_here]
        order = picked.argsort(kind="stable")
        rows = np.arange(len(copies)).repeat(copies)[order]
        by_expert = self.by_expert[: len(order)]
        torch.index_select(theirs, 0, torch.from_numpy(rows), out=by_expert)
        counts = np.bincount(picked % EXPERTS, minlength=EXPERTS)
        if marks:
            mark(by_expert.split(counts.tolist()))

        their_weights = self.their_routing[:, 1][is_here].view(np.float32)
        partial = weighted_sums(by_expert, order.argsort(), copies, their_weights)
        self.timed(ours, partial, going, coming)
        return weighted_sums(ours, sent.argsort(kind="stable"), goes.sum(0))


def mark(rows_of_experts: Iterable[Tensor]) -> None:
    """Experts that can be told apart, for checking."""
    for expert, rows in enumerate(rows_of_experts, WORLD.rank * EXPERTS):
        rows *= 2 ** (expert % 5)


def towline_layer(store: Any, tokens: int, over_tcp: bool) -> Layer:
    buffer = nixl_ep.Buffer(
        over_tcp, rank=WORLD.rank, tcp_store_group=store, device="cpu", threads=1
    )
    size = buffer.get_rdma_size_hint(tokens, HIDDEN, WORLD.size, WORLD.size * EXPERTS)
    buffer.update_memory_buffers(WORLD.size, EXPERTS, size)
    buffer.connect_ranks(range(WORLD.size))

    def layer(x: Tensor, experts: Tensor, weights: Tensor, marks: bool) -> Tensor:
        rows, counts, handle, _, _ = buffer.dispatch(x, experts, tokens, use_fp8=False)
        if marks:
            mark(own[:count] for own, count in zip(rows, counts, strict=True))
        return buffer.combine(rows, experts, weights, handle)[0]

    return layer


def check(result: Tensor, x: Tensor, weights: Tensor) -> None:
    """Within three roundings to bf16."""
    expected = x.float() * weights.sum(1, keepdim=True)
    verify(torch.allclose(result.float(), expected, 2**-6, 0), "RESULT")


def take_turn(layer: Layer, tokens: int, turn: int) -> list[tuple[float, float]]:
    """For each call, its seconds, and those in the collectives."""
    torch.manual_seed(turn * WORLD.size + WORLD.rank)
    x = torch.randn(tokens, HIDDEN).bfloat16()
    experts = torch.rand(tokens, WORLD.size * EXPERTS).topk(TOP_K).indices
    weights = torch.rand(tokens, TOP_K)
    check(layer(x, experts, weights, True), x, weights * 2 ** (experts % 5))
    times = []
    for _ in range(WARM_UP + CALLS):
        before = getattr(layer, "exchanging", 0)
        WORLD.Barrier()
        start = time.perf_counter()
        result = layer(x, experts, weights, False)
        times.append((time.perf_counter() - start, getattr(layer, "exchanging", 0) - before))
    check(result, x, weights)
    return times[WARM_UP:]


def measure(store: Any, tokens: int) -> dict[str, list[float]]:
    """For each contestant, in milliseconds: the whole, and the collectives."""
    layers: dict[str, Layer] = {
        "mapped": towline_layer(dist.PrefixStore(f"mapped-{tokens}", store), tokens, False),
        "mpi": Collectives(over_mpi, tokens),
        "tcp": towline_layer(dist.PrefixStore(f"tcp-{tokens}", store), tokens, True),
        "gloo": Collectives(over_gloo, tokens),
    }
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in layers}
    for turn in range(TURNS):
        for name, layer in layers.items():
            times[name] += take_turn(layer, tokens, turn)
    slower = {name: torch.tensor(WORLD.allgather(own)).amax(0) for name, own in times.items()}
    return {name: (1e3 * calls.median(0).values).tolist() for name, calls in slower.items()}


def main() -> int:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        store = dist.FileStore(f"{WORLD.bcast(folder)}/store", WORLD.size)
        dist.init_process_group("gloo", store=store, rank=WORLD.rank, world_size=WORLD.size)
        results = {tokens: measure(store, tokens) for tokens in (1, 16, 128)}
        dist.destroy_process_group()
        WORLD.Barrier()
    if WORLD.rank:
        return 0
    on_one_host = "One host, ms", "MPI (its exchanges)", "Times as fast"
    heading("Tokens", *on_one_host, "TCP, ms", "gloo (its exchanges)", "Times as fast")
    for tokens, times in results.items():
        cells = []
        for ours, theirs, target in (("mapped", "mpi", 3), ("tcp", "gloo", 2)):
            (own, _), (whole, exchanges) = times[ours], times[theirs]
            ratio = judged(f"{whole / own:.1f}", whole / own < target)
            cells += [f"{own:.3f}", f"{whole:.3f} ({exchanges:.3f})", ratio]
        row(tokens, *cells)
    size = nixl_ep.Buffer.get_rdma_size_hint(128, HIDDEN, 32, 256)
    print(f"\nThe buffer for 128 tokens, 256 experts and 32 ranks: {size / 1e6:.0f} MB")
    return conclude()


if __name__ == "__main__":
    sys.exit(main())
