"""The GPU runtime, streams and memory views, without importing any framework."""

from __future__ import annotations

import sys

from towline import _native
from towline._errors import InvalidError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any, Self

    from towline._native import Blocks
    from towline._region import Region


class GpuRuntime:
    """`name` is "cuda" or "hip". `explanation` says why, and how blocks are copied."""

    def __init__(self, name: str, version: tuple[int, int], count: int, explanation: str) -> None:
        self.name, self.version, self.count, self.explanation = name, version, count, explanation

    def __repr__(self) -> str:
        major, minor = self.version
        return f"<GpuRuntime {self.name} {major}.{minor}, {self.count} GPUs: {self.explanation}>"


def gpu_runtime() -> GpuRuntime:
    """The process's GPU runtime, opened if need be. UnsupportedError names what is missing."""
    return GpuRuntime(*_native.describe_gpu())


def current_stream(gpu: int) -> int:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return int(torch.cuda.current_stream(gpu).cuda_stream)
    if cupy := sys.modules.get("cupy"):
        with cupy.cuda.Device(gpu):
            return int(cupy.cuda.get_current_stream().ptr)
    return 0


def find_stream(after: Any, gpu: int) -> tuple[int, int]:
    """For the extension: the GPU and handle of `after`. `gpu` is the transfer's, or -1."""
    if after is None:
        return gpu, current_stream(gpu)
    if hasattr(after, "cuda_stream"):
        return after.device.index, after.cuda_stream
    if hasattr(after, "ptr") and hasattr(after, "device_id"):
        handle, gpu = after.ptr, after.device_id if after.device_id >= 0 else gpu
    elif hasattr(after, "__cuda_stream__"):
        handle = after.__cuda_stream__()[1]
    elif isinstance(after, tuple):
        gpu, handle = after
    elif isinstance(after, int) and not isinstance(after, bool):
        handle = after
    else:
        raise TypeError(
            f"`after` takes a stream, its handle or None, not a {type(after).__name__}; "
            "for an event, have a stream wait for it"
        )
    if gpu < 0:
        raise InvalidError("the transfer has no GPU memory here, so give `after=(gpu, handle)`")
    return gpu, handle


class View:
    """Registered GPU memory, the agent's and its peers', for kernels to put into.

    Give a kernel `handle`, as a `tl_device_view *`. Keep the view until its kernels have ended.
    """

    def __init__(
        self, agent: _native.Agent, parts: Iterable[Blocks | Region | None], gpu: int
    ) -> None:
        self._view = _native.View(agent, parts, gpu)
        self.gpu = gpu
        _, self._elements, self.proxied, self.explanation = self._view.describe()

    @property
    def handle(self) -> int:
        return self._view.describe()[0]

    def release(self) -> None:
        """Unmap the peers' memory and stop the proxy. Doing it again does nothing."""
        self._view.release()

    def __len__(self) -> int:
        return self._elements

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"<View on GPU {self.gpu}: {self._elements} elements, {self.proxied} proxied>"
