"""Expert parallelism: send tokens to their experts' ranks, and sum what comes back.

group = towline.ep.Group(rank, ranks=8, experts=32, max_tokens=128, hidden=7168)
group.connect(range(4), store)
got = group.dispatch(x, topk_idx)
y = group.combine(run_experts(got.rows, got.counts), topk_idx, topk_weights, got.handle)
"""

from towline.ep._bulk import BulkDispatched, BulkHandle, Plan
from towline.ep._group import Group
from towline.ep._low_latency import Dispatched, Handle
from towline.ep._member import State, buffer_size

__all__ = [
    "BulkDispatched",
    "BulkHandle",
    "Dispatched",
    "Group",
    "Handle",
    "Plan",
    "State",
    "buffer_size",
]
