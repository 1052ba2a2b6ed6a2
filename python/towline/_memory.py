"""Finding the memory behind a tensor or buffer, without importing any framework."""

from __future__ import annotations

from towline import _native
from towline._errors import InvalidError, UnsupportedError

TYPE_CHECKING = False  # importing typing would double the time that `import towline` takes
if TYPE_CHECKING:
    from typing import Any

    from towline._native import Location


def allocate(size: int) -> memoryview:
    """Zeroed memory that a peer on this host can map, so that transfers from it take one copy.

    Wrap it with `numpy.frombuffer` or `torch.frombuffer`, and register it like any other. A peer
    that receives any of it can read all of it.
    """
    return memoryview(_native.SharedBytes(size))


def _locate_torch(tensor: Any) -> Location:
    if tensor.device.type != "cpu":
        return None, 0, 0, False, True, False
    # The storage, because a tensor can be pointed at another one.
    keep = (tensor, tensor.untyped_storage())
    return keep, tensor.data_ptr(), tensor.nbytes, False, tensor.is_contiguous(), True


def locate(memory: Any) -> tuple[object, int, int, bool]:
    """What keeps the memory alive; its address and size; and whether it is read-only."""
    kind = type(memory).__name__
    if getattr(getattr(memory, "dtype", None), "hasobject", False):
        raise InvalidError(f"this {kind} holds references to objects, not data")
    location: Location | None
    if hasattr(memory, "data_ptr") and hasattr(memory, "untyped_storage"):
        location = _locate_torch(memory)
    elif hasattr(memory, "__cuda_array_interface__"):
        location = None, 0, 0, False, True, False
    else:
        location = _native.locate_buffer(memory)
    if location is None and hasattr(memory, "__dlpack__"):
        location = _native.locate_dlpack(memory)
    if location is None:
        raise TypeError(f"cannot register a {kind}: it is not a tensor, an array or a buffer")
    keep, address, size, read_only, is_contiguous, is_host = location
    if not is_host:
        raise UnsupportedError(f"this {kind} is not in host memory, the only kind in this version")
    if not is_contiguous:
        raise InvalidError(
            f"this {kind} is not contiguous in row-major order; register the one that it is a "
            "view of, and choose the parts with Region.blocks()"
        )
    return keep, address, size, read_only
