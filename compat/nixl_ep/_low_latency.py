"""A Buffer's low-latency calls."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from nixl_ep._base import Base, require, translating
from nixl_ep.utils import EventOverlap
from towline.ep import Handle, buffer_size

Hook = Callable[[], None] | None


class LowLatency(Base):
    _combine_buffer: Any = None

    @staticmethod
    @translating
    def get_low_latency_buffer_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """For up to top-16. `num_ranks` and `num_experts` are the most that there will be."""
        experts = -(-num_experts // max(num_ranks, 1))
        return buffer_size(num_ranks, experts, num_max_dispatch_tokens_per_rank, hidden)

    get_rdma_size_hint = get_low_latency_buffer_size_hint

    def _hook(self, stream: Any) -> Hook:
        group, is_due = self._open, [True]

        @translating
        def hook() -> None:
            require(is_due, "a hook is called once")
            is_due.clear()
            group.receive(stream)

        return hook

    @translating
    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
    ) -> tuple[Any, Tensor, tuple[Tensor, Tensor, int, int], EventOverlap, Hook]:
        group = self._open_in_mode(True)
        require(not (async_finish and return_recv_hook), "pick async_finish or return_recv_hook")
        require(round_scale or not (use_fp8 and use_ue8m0), "use_ue8m0 needs round_scale")
        if num_experts is not None and num_experts % group.experts:
            raise RuntimeError(f"num_experts, {num_experts}, is not a multiple of {group.experts}")
        fp8: Literal["plain", "rounded", "ue8m0"]
        fp8 = "ue8m0" if use_ue8m0 else "rounded" if round_scale else "plain"
        stream = self._stream(async_finish)
        rows, scales, counts, handle = group.dispatch(
            x,
            topk_idx,
            fp8=fp8 if use_fp8 else None,
            max_tokens=num_max_dispatch_tokens_per_rank,
            ranks=None if num_experts is None else num_experts // group.experts,
            totals=cumulative_local_expert_recv_stats,
            waits=dispatch_wait_recv_cost_stats,
            send_only=return_recv_hook,
            stream=stream,
        )
        statistics = cumulative_local_expert_recv_stats, dispatch_wait_recv_cost_stats
        event = self._finish(
            async_finish, x, topk_idx, rows, scales, counts, *handle[:2], *statistics
        )
        hook = self._hook(stream) if return_recv_hook else None
        return (rows, scales) if use_fp8 else rows, counts, handle[:], event, hook

    dispatch = low_latency_dispatch

    @translating
    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: tuple[Tensor, Tensor, int, int],
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
    ) -> tuple[Tensor, EventOverlap, Hook]:
        """`use_logfmt` is accepted, and rows still cross as bf16."""
        group = self._open_in_mode(True)
        require(not (async_finish and return_recv_hook), "pick async_finish or return_recv_hook")
        require(not (zero_copy and use_logfmt), "pick zero_copy or use_logfmt")
        if zero_copy:
            require(
                self._combine_buffer is not None and self._combine_buffer.shape == x.shape,
                "zero_copy needs get_next_combine_buffer first, for a handle that matches x",
            )
            x = self._combine_buffer
        stream = self._stream(async_finish)
        sums = group.combine(
            x,
            topk_idx,
            topk_weights,
            Handle(*handle),
            out=out,
            waits=combine_wait_recv_cost_stats,
            send_only=return_recv_hook,
            stream=stream,
        )
        used = x, topk_idx, topk_weights, *handle[:2], sums, combine_wait_recv_cost_stats
        event = self._finish(async_finish, *used)
        return sums, event, self._hook(stream) if return_recv_hook else None

    combine = low_latency_combine

    def get_next_combine_buffer(self, handle: tuple[Tensor, Tensor, int, int]) -> Tensor:
        """Memory for the experts' rows, which the next combine with `zero_copy` reads."""
        self._open_in_mode(True)
        sources, hidden = handle[0], handle[3]
        shape = (*sources.shape, hidden)
        if self._combine_buffer is None or self._combine_buffer.shape != shape:
            padded = (*sources.shape, hidden + -(-hidden // 512) * 8)
            self._combine_buffer = torch.empty(padded, dtype=torch.bfloat16, device=sources.device)[
                ..., :hidden
            ]
        self._stream()
        return self._combine_buffer

    def clean_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Nothing ever needs cleaning."""
