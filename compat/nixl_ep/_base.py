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


class Base:
    low_latency_mode: bool
    _group: Group | None = None
    _comm_stream: Any = None
    _running: EventHandle | None = None  # the latest call that was left on that stream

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
        """Where a call goes. It follows the current stream's work, and every earlier call."""
        if self._open.gpu is None:
            return None
        current = torch.cuda.current_stream(self._open.gpu)
        if is_async:
            self.get_comm_stream().wait_stream(current)
            return self._comm_stream
        if self._running and not self._running.was_awaited:
            current.wait_stream(self._comm_stream)
        self._running = None
        return current

    def _finish(self, is_async: bool, *tensors: Any) -> EventOverlap:
        if not is_async:
            return EventOverlap()
        self._running = EventHandle(self.get_comm_stream())
        if self._comm_stream is not None:
            for tensor in tensors:
                if tensor is not None:  # in case the event is dropped before the call has ended
                    tensor.record_stream(self._comm_stream)
        return EventOverlap(self._running, tensors)
