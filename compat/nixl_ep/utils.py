"""Events. Without a GPU, a call has ended when it returns, and waiting does nothing."""

from collections.abc import Sequence
from typing import Any, Self

import torch


class EventHandle:
    """Marks the work that is in a stream now; by default, the current one."""

    _in_use: Sequence[Any] = ()

    def __init__(self, stream: Any = None, tensors: Sequence[Any] = ()) -> None:
        if stream is None and torch.cuda.is_initialized():
            stream = torch.cuda.current_stream()
        self._stream, self._event = stream, None if stream is None else stream.record_event()
        self._in_use = tensors

    def current_stream_wait(self) -> None:
        if self._event is not None:
            self._event.wait()
        self._in_use = ()

    def __del__(self) -> None:
        # Only as a last resort: torch reuses none of a recorded tensor's memory during a capture.
        for tensor in self._in_use:
            if tensor is not None:
                tensor.record_stream(self._stream)


class EventOverlap:
    """An event, or none, and tensors that it keeps alive."""

    def __init__(self, event: EventHandle | None = None, extra_tensors: Any = None) -> None:
        self.event, self.extra_tensors = event, extra_tensors

    def current_stream_wait(self) -> None:
        if self.event is None:
            raise AssertionError("there is no event to wait for; pass async_finish=True")
        self.event.current_stream_wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.event is not None:
            self.event.current_stream_wait()
