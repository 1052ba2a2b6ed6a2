"""What all of a group's calls share."""

import enum
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from towline import _native
from towline._errors import DisconnectedError
from towline._gpu import current_stream, find_stream
from towline.ep._arrays import Array, Arrays, arrays_like

Stream = Any
Result = TypeVar("Result")


class State(enum.Enum):
    """A rank, as this one sees it."""

    ABSENT = 0
    ACTIVE = 1
    MASKED = 2
    TIMED_OUT = 3
    GAVE_UP = 4
    OUT_OF_STEP = 5
    INTERRUPTED = 6
    LEFT = 7
    DEAD = 8


def buffer_size(ranks: int, experts: int, max_tokens: int, hidden: int, top_k: int = 16) -> int:
    """The bytes that a rank needs for low-latency calls up to these sizes."""
    return _native.ep_buffer_size(ranks, experts, max_tokens, hidden, top_k)


class Member:
    rank: int
    ranks: int
    experts: int
    max_tokens: int
    gpu: int | None
    _handle: _native.Group
    _arrays: dict[type, Arrays]

    def _arrays_like(self, array: Array) -> Arrays:
        arrays = self._arrays.get(type(array))
        return arrays or self._arrays.setdefault(type(array), arrays_like(type(array), self.gpu))

    def _stream(self, stream: Stream) -> int:
        if self.gpu is None:
            return 0
        return current_stream(self.gpu) if stream is None else find_stream(stream, self.gpu)[1]

    def _await_gpu(self) -> None:
        torch = sys.modules.get("torch")
        if self.gpu is not None and torch and torch.cuda.is_initialized():
            torch.cuda.synchronize(self.gpu)

    def _call(
        self,
        call: Callable[..., Result],
        arguments: tuple[object, ...],
        stream: Stream,
        outputs: object,
    ) -> Result:
        """Makes a native call, whose last argument is the stream, and which fills `outputs`."""
        on = self._stream(stream)
        try:
            return call(*arguments, on)
        except BaseException as error:
            if isinstance(error, DisconnectedError):
                vars(error)["result"] = outputs
            # Its kernels may be queued, and torch reuses dropped memory in the current stream.
            is_at_risk = outputs is not None and on != self._stream(None)
            if is_at_risk and not sys.modules["torch"].cuda.is_current_stream_capturing():
                self._await_gpu()
            raise
