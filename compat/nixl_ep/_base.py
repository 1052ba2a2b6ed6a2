"""What a Buffer's calls share: its group, its streams, and NIXL EP's exceptions."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

import towline
from nixl_ep.utils import EventHandle, EventOverlap
from towline.ep import Group

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def translating(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """NIXL EP's native checks all raise RuntimeError."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            return function(*args, **keywords)
        except towline.TowlineError as error:
            raise RuntimeError(str(error)) from error

    return call


def require(condition: object, problem: str) -> None:
    if not condition:
        raise RuntimeError(problem)


def _is_capturing(stream: Any) -> bool:
    with torch.cuda.stream(stream):
        return bool(torch.cuda.is_current_stream_capturing())


class Base:
    low_latency_mode: bool
    _group: Group | None = None
    _comm_stream: Any = None
    _latest_stream: Any = None

    @property
    def _open(self) -> Group:
        if self._group is None:
            raise RuntimeError(
                "the buffer has no memory: call update_memory_buffers first, "
                "and nothing after destroy"
            )
        return self._group

    def _open_in_mode(self, low_latency: bool) -> Group:
        if low_latency != self.low_latency_mode:
            raise RuntimeError(f"this call needs a Buffer with low_latency_mode={low_latency}")
        return self._open

    def get_comm_stream(self) -> Any:
        """The stream of calls with `async_finish`; None without a GPU."""
        if self._comm_stream is None and self._open.gpu is not None:
            self._comm_stream = torch.cuda.Stream(self._open.gpu, priority=-1)
        return self._comm_stream

    def _stream(self, is_async: bool = False) -> Any:
        """The stream for a call, ordered after the current stream's work and all earlier calls."""
        if self._open.gpu is None:
            return None
        stream = current = torch.cuda.current_stream(self._open.gpu)
        if is_async:
            stream = self.get_comm_stream()
            stream.wait_stream(current)
        latest, self._latest_stream = self._latest_stream, stream
        # A capture cannot depend on work outside it, nor outside work on a capture.
        is_elsewhere = latest is not None and latest not in (stream, current)
        if is_elsewhere and _is_capturing(latest) == _is_capturing(stream):
            stream.wait_stream(latest)
        return stream

    def _finish(self, is_async: bool, *tensors: Any) -> EventOverlap:
        if not is_async:
            return EventOverlap()
        stream = self.get_comm_stream()
        return EventOverlap(EventHandle(stream, () if stream is None else tensors), tensors)
