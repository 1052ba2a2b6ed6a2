"""Move KV caches, weights and other scattered blocks between processes and hosts.

agent = towline.Agent("decode-0")
cache = agent.register(kv_cache, name="kv")
prefill = agent.connect(metadata)
agent.read(prefill["kv"].blocks(size)[their_ids], into=cache.blocks(size)[our_ids]).wait()
"""

# ruff: noqa: F403, F405

import os as _os

from towline._agent import Agent, wait_any
from towline._directory import Directory
from towline._errors import *
from towline._gpu import GpuRuntime, View, gpu_runtime
from towline._log import use_logging
from towline._memory import allocate
from towline._metrics import Metrics, Traffic
from towline._native import VERSION, Blocks, Lease, Notification, Transfer, concat
from towline._peer import Peer
from towline._region import Region, RegionList
from towline._store import Store
from towline._tensor import Tensor, stack

__version__ = VERSION


def get_include() -> str:
    """The folder to put on a compiler's path, for `<towline/device/primitives.h>`."""
    return _os.path.join(_os.path.dirname(__file__), "include")


__all__ = [
    "Agent",
    "Blocks",
    "BusyError",
    "ClosedError",
    "DeadlineError",
    "DeniedError",
    "Directory",
    "DisconnectedError",
    "GpuRuntime",
    "InvalidError",
    "Lease",
    "LeaseEndedError",
    "LimitError",
    "LinkError",
    "MetadataError",
    "Metrics",
    "NotFoundError",
    "Notification",
    "OutOfMemoryError",
    "OutcomeUnknownError",
    "Peer",
    "ProtocolError",
    "RangeError",
    "Region",
    "RegionList",
    "StaleError",
    "StalledError",
    "StorageError",
    "Store",
    "SystemCallError",
    "Tensor",
    "TowlineError",
    "Traffic",
    "Transfer",
    "TransferCancelledError",
    "UnreachableError",
    "UnsupportedError",
    "View",
    "WaitTimeoutError",
    "allocate",
    "concat",
    "get_include",
    "gpu_runtime",
    "stack",
    "use_logging",
    "wait_any",
]
