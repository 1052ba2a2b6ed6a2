"""Events. Without a GPU, a call has ended when it returns, and waiting does nothing."""

from typing import Any, Self

import torch


class EventHandle:
    """Marks the work that is in a stream now; by default, the current one."""

    def __init__(self, stream: Any = None) -> None:
        self.was_awaited = False
        if stream is None and torch.cuda.is_initialized():
            stream = torch.cuda.current_stream()
        self._event = None if stream is None else stream.record_event()

    def current_stream_wait(self) -> None:
        self.was_awaited = True
        if self._event is not None:
            self._event.wait()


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
