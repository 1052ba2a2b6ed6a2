"""A Buffer's high-throughput calls."""

from typing import Any

import torch
from torch import Tensor

from nixl_ep._base import Base, require, translating
from nixl_ep.config import Config
from nixl_ep.utils import EventOverlap
from towline.ep import BulkHandle, Plan

_RANKS_PER_NODE = 8


def _to_tensors(handle: BulkHandle) -> tuple[Tensor, ...]:
    """NIXL EP's handle: ten tensors, of which clients read the first and the seventh."""
    nothing = handle.ends[:0]
    sizes = torch.tensor([handle.experts, handle.most_tokens], dtype=torch.int32, device="cpu")
    return handle.is_in_rank, *[nothing] * 5, handle.ends, handle.sources, sizes, nothing


def _from_tensors(handle: tuple[Tensor, ...]) -> BulkHandle:
    require(len(handle) == 10, "that is not a handle from ht_dispatch")
    experts, most_tokens = handle[8].tolist()
    return BulkHandle(handle[0], handle[6], handle[7], experts, most_tokens)


class HighThroughput(Base):
    num_sms = 20

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        if new_num_sms % 2:
            raise AssertionError("the number of SMs must be even")
        HighThroughput.num_sms = new_num_sms

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(HighThroughput.num_sms)

    get_combine_config = get_dispatch_config

    def _stream_after(self, event: EventOverlap | None, is_async: bool, allocates: bool) -> Any:
        require(
            not allocates or (event is not None and is_async),
            "allocate_on_comm_stream needs previous_event and async_finish",
        )
        if event is not None and event.event is not None:
            event.event.current_stream_wait()
        return self._stream(is_async)

    @translating
    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        group = self._open
        if num_experts % group.ranks:
            raise RuntimeError(f"num_experts, {num_experts}, is not a multiple of {group.ranks}")
        self._stream_after(previous_event, async_finish, allocate_on_comm_stream)
        # On the current stream, where torch counts the nodes' tokens.
        plan = group.plan(topk_idx, per_rank=num_experts // group.ranks, stream=self._stream())
        per_node = None
        if group.ranks > _RANKS_PER_NODE:
            nodes = plan.is_in_rank.split(_RANKS_PER_NODE, dim=1)
            per_node = torch.stack([node.any(dim=1).sum() for node in nodes]).int()
        self._stream(async_finish)
        event = self._finish(async_finish)
        return plan.per_rank, per_node, plan.per_expert, plan.is_in_rank, event

    @translating
    def ht_dispatch(
        self,
        x: Tensor | tuple[Tensor, Tensor],
        handle: tuple[Tensor, ...] | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, Any, Any, list[int] | None, tuple[Tensor, ...] | None, EventOverlap]:
        group = self._open_in_mode(False)
        require(expert_alignment > 0, "expert_alignment must be positive")
        plan: Plan | BulkHandle = Plan(is_token_in_rank, num_tokens_per_rank, num_tokens_per_expert)
        if handle is not None:
            if topk_idx is not None or topk_weights is not None:
                raise AssertionError("a handle repeats its dispatch, without top-k arguments")
            plan = _from_tensors(handle)
        elif any(part is None for part in plan):
            raise AssertionError("give a handle, or what get_dispatch_layout returned")
        tokens, scales = x if isinstance(x, tuple) else (x, None)
        stream = self._stream_after(previous_event, async_finish, allocate_on_comm_stream)
        got = group.bulk_dispatch(
            tokens, plan, scales=scales, experts=topk_idx, weights=topk_weights, stream=stream
        )
        used = tokens, scales, topk_idx, topk_weights, *got[:4], *got.handle[:3]
        event = self._finish(async_finish, *used)
        rows = got.rows if scales is None else (got.rows, got.scales)
        if got.per_expert is None:
            return rows, None, None, None, None, event
        counts = [-(-count // expert_alignment) * expert_alignment for count in got.per_expert]
        return rows, got.experts, got.weights, counts, _to_tensors(got.handle), event

    @translating
    def ht_combine(
        self,
        x: Tensor,
        handle: tuple[Tensor, ...],
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        group, ours = self._open_in_mode(False), _from_tensors(handle)
        given = bias if isinstance(bias, tuple) else (bias,)
        biases = [one for one in given if one is not None]
        stream = self._stream_after(previous_event, async_finish, allocate_on_comm_stream)
        sums, weights = group.bulk_combine(
            x, ours, weights=topk_weights, biases=biases, stream=stream
        )
        used = x, topk_weights, *biases, *ours[:3], sums, weights
        return sums, weights, self._finish(async_finish, *used)
