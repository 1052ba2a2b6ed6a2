"""NIXL EP's Python API on Towline. This is not NVIDIA's package, and all ranks must run Towline."""

import torch

from nixl_ep.buffer import Buffer
from nixl_ep.config import Config
from nixl_ep.utils import EventHandle, EventOverlap

topk_idx_t = torch.int32  # int64 is accepted too

__all__ = ["Buffer", "Config", "EventHandle", "EventOverlap", "topk_idx_t"]
