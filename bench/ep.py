"""Dispatch plus combine between two ranks on the CPU, beside the same layer built on collectives.

`make bench-ep` starts it under mpiexec, in a namespace of its own. Each contestant gets the same
random tokens and routing and one thread, the experts are the identity, and results are checked.
Contestants take turns, and a figure is the median over calls of the slower rank's time. Exits with
1 if a target is missed.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from mpi4py import MPI

import nixl_ep

HIDDEN, TOP_K, EXPERTS = 7168, 8, 32
TURNS, WARM_UP, CALLS = 5, 5, 20
WORLD = MPI.COMM_WORLD
Tensor = Any
Exchange = Callable[[Tensor, Tensor, list[int], list[int]], None]
Layer = Callable[[Tensor, Tensor, Tensor], Tensor]


def over_mpi(into: Tensor, rows: Tensor, coming: list[int], going: list[int]) -> None:
    def message(tensor: Tensor, counts: list[int]) -> list[Any]:
        size = tensor.shape[1] * tensor.itemsize
        return [tensor.view(torch.uint8).numpy(), [count * size for count in counts], MPI.BYTE]

    WORLD.Alltoallv(message(rows, going), message(into, coming))


def over_gloo(into: Tensor, rows: Tensor, coming: list[int], going: list[int]) -> None:
    dist.all_to_all_single(into.view(torch.uint8), rows.view(torch.uint8), coming, going)


class Collectives:
    """Sort by expert, exchange counts and rows, regroup; and all that backwards. It allocates its
    large tensors once, and counts the time that it spends in the exchanges alone."""

    def __init__(self, exchange: Exchange, tokens: int) -> None:
        def rows(count: int, dtype: Any = torch.bfloat16) -> Tensor:
            return torch.zeros(count, HIDDEN, dtype=dtype)

        self.exchange, self.exchanging = exchange, 0.0
        self.ours, self.column, self.out = rows(tokens * TOP_K), rows(tokens), rows(tokens)
        self.by_rank, self.by_expert = (rows(WORLD.size * tokens * TOP_K) for _ in range(2))
        self.widened, self.sums = (rows(tokens, torch.float32) for _ in range(2))
        self.local_experts = torch.arange(EXPERTS).repeat(WORLD.size)

    def timed(self, into: Tensor, rows: Tensor, coming: list[int], going: list[int]) -> None:
        start = time.perf_counter()
        self.exchange(into, rows, coming, going)
        self.exchanging += time.perf_counter() - start

    def __call__(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        picks = experts.flatten()
        order = picks.argsort(stable=True)
        sent = picks.bincount(minlength=WORLD.size * EXPERTS).view(WORLD.size, EXPERTS)
        torch.index_select(x, 0, order // TOP_K, out=self.ours)
        got, one_each = torch.empty_like(sent), [1] * WORLD.size
        self.timed(got, sent, one_each, one_each)
        going, coming = sent.sum(1).tolist(), got.sum(1).tolist()
        by_rank, by_expert = self.by_rank[: sum(coming)], self.by_expert[: sum(coming)]
        self.timed(by_rank, self.ours, coming, going)
        regrouping = self.local_experts.repeat_interleave(got.flatten()).argsort(stable=True)
        torch.index_select(by_rank, 0, regrouping, out=by_expert)

        torch.index_select(by_expert, 0, regrouping.argsort(), out=by_rank)
        self.timed(self.ours, by_rank, going, coming)
        self.sums.zero_()
        for column, places in enumerate(order.argsort().view_as(experts).unbind(1)):
            torch.index_select(self.ours, 0, places, out=self.column)
            self.sums.addcmul_(self.widened.copy_(self.column), weights[:, column, None])
        return self.out.copy_(self.sums)


def towline_layer(store: Any, tokens: int, over_tcp: bool) -> Layer:
    buffer = nixl_ep.Buffer(over_tcp, rank=WORLD.rank, tcp_store_group=store, device="cpu")
    size = buffer.get_rdma_size_hint(tokens, HIDDEN, WORLD.size, WORLD.size * EXPERTS)
    buffer.update_memory_buffers(WORLD.size, EXPERTS, size)
    buffer.connect_ranks(range(WORLD.size))

    def layer(x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        rows, _, handle, _, _ = buffer.dispatch(x, experts, tokens, use_fp8=False)
        return buffer.combine(rows, experts, weights, handle)[0]

    return layer


def take_turn(layer: Layer, tokens: int, turn: int) -> list[tuple[float, float]]:
    """For each call, its seconds, and those in the collectives."""
    torch.manual_seed(turn * WORLD.size + WORLD.rank)
    x = torch.randn(tokens, HIDDEN).bfloat16()
    experts = torch.rand(tokens, WORLD.size * EXPERTS).topk(TOP_K).indices
    weights = torch.rand(tokens, TOP_K)
    times = []
    for _ in range(WARM_UP + CALLS):
        before = getattr(layer, "exchanging", 0)
        WORLD.Barrier()
        start = time.perf_counter()
        result = layer(x, experts, weights)
        times.append((time.perf_counter() - start, getattr(layer, "exchanging", 0) - before))
    if not torch.allclose(result.float(), x.float() * weights.sum(1, keepdim=True), 2**-7, 0):
        raise RuntimeError("WRONG RESULT")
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
    lines, missed = [], 0
    with tempfile.TemporaryDirectory() as folder:
        store = dist.FileStore(f"{WORLD.bcast(folder)}/store", WORLD.size)
        dist.init_process_group("gloo", store=store, rank=WORLD.rank, world_size=WORLD.size)
        for tokens in (1, 16, 128):
            times, line = measure(store, tokens), f"| {tokens} |"
            for ours, theirs, target in (("mapped", "mpi", 3), ("tcp", "gloo", 2)):
                (time_ours, _), (whole, exchanges) = times[ours], times[theirs]
                missed += (is_missed := whole / time_ours < target)
                line += f" {time_ours:.3f} | {whole:.3f} ({exchanges:.3f}) |"
                line += f" {whole / time_ours:.1f}{' MISSED' * is_missed} |"
            lines.append(line)
        dist.destroy_process_group()
        WORLD.Barrier()
    size = nixl_ep.Buffer.get_rdma_size_hint(128, HIDDEN, 32, 256)
    if WORLD.rank == 0:
        print("| Tokens | One host, ms | MPI (its exchanges) | Times as fast ", end="")
        print("| TCP, ms | gloo (its exchanges) | Times as fast |\n|---" + "|--:" * 6 + "|")
        print(*lines, sep="\n")
        print(f"\nThe buffer for 128 tokens, 256 experts and 32 ranks: {size / 1e6:.0f} MB")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
