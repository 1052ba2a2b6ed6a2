"""What all of a group's calls share."""

import enum
from typing import Any

from towline import _native
from towline._gpu import current_stream, find_stream
from towline.ep._arrays import Array, Arrays, arrays_like

Stream = Any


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

    def _begin(self, stream: Stream) -> int:
        """The stream for a call, which also raises what earlier calls' kernels have found."""
        if self.gpu is None:
            return 0
        self._handle.check()
        return self._stream(stream)
