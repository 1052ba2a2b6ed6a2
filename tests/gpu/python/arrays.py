"""Bytes on a GPU: torch tensors, or with GPU_STANDIN set, look-alikes in the stand-in driver."""

import os

ON_STANDIN = bool(os.environ.get("GPU_STANDIN"))

if ON_STANDIN:
    from standin_arrays import *  # noqa: F403
else:
    from torch_arrays import *  # noqa: F403


def peer_gpu():
    """The GPU for a second process: the last that has peer access with GPU 0, or else GPU 0."""
    return max(gpu for gpu in range(gpu_count()) if has_peer_access(0, gpu))  # noqa: F405
