"""Finding the memory behind a tensor or buffer, without importing any framework."""

from __future__ import annotations

from towline import _native
from towline._errors import InvalidError, UnsupportedError
from towline._pinning import is_torch_tensor, pin_owners

TYPE_CHECKING = False  # importing typing would double the time that `import towline` takes
if TYPE_CHECKING:
    from typing import Any, Literal

    from towline._native import Location

    Gpu = int | Literal["any"] | None

_MAX_GPUS = 64
_READ_ONLY, _LEASE_ONLY = 1, 4
_DLPACK_CPU = 1


def allocate(size: int) -> memoryview:
    """Zeroed memory that a peer on this host can map, so that transfers from it take one copy.

    Wrap it with `numpy.frombuffer` or `torch.frombuffer`, and register it like any other. A peer
    that receives any of it can read all of it.
    """
    return memoryview(_native.SharedBytes(size))


def region_flags(read_only: bool, gpu: Gpu, lease_only: bool = False) -> int:
    rights = (_READ_ONLY if read_only else 0) | (_LEASE_ONLY if lease_only else 0)
    if gpu is None or gpu == "any":
        return rights | (0xFF00 if gpu else 0)
    if not 0 <= gpu < _MAX_GPUS:
        raise InvalidError(f"there is no GPU {gpu}; they are numbered from 0")
    return rights | (gpu.__index__() + 1) << 8


def _locate_torch(tensor: Any) -> Location:
    device = tensor.device
    if device.type not in ("cpu", "cuda"):  # a ROCm torch calls its GPUs "cuda" too
        raise UnsupportedError(f"this tensor is on {device}, not on the host, CUDA or ROCm")
    # The storage, because a tensor can be pointed at another one.
    keep = (tensor, tensor.untyped_storage())
    gpu = device.index if device.type == "cuda" else None
    return keep, tensor.data_ptr(), tensor.nbytes, False, tensor.is_contiguous(), gpu


def _locate_cuda_array(array: Any) -> Location:
    interface = array.__cuda_array_interface__
    shape, (address, read_only) = interface["shape"], interface["data"]
    size, is_contiguous = int(interface["typestr"][2:].partition("[")[0]), True
    for axis in reversed(range(len(shape))):
        strides = interface.get("strides")
        is_contiguous &= not strides or shape[axis] == 1 or strides[axis] == size
        size *= shape[axis]
    return array, address, size, read_only, is_contiguous or not size, "any"


def _locate_any(memory: Any) -> Location:
    if is_torch_tensor(memory):
        return _locate_torch(memory)
    if hasattr(memory, "__dlpack_device__") and memory.__dlpack_device__()[0] != _DLPACK_CPU:
        return _native.locate_dlpack(memory)
    if hasattr(memory, "__cuda_array_interface__"):
        return _locate_cuda_array(memory)
    if location := _native.locate_buffer(memory):
        return location
    if hasattr(memory, "__dlpack__"):
        return _native.locate_dlpack(memory)
    kind = type(memory).__name__
    raise TypeError(f"cannot register a {kind}: it is not a tensor, an array or a buffer")


def locate(memory: Any) -> tuple[object, int, int, bool, Gpu]:
    """What keeps the memory alive; its address and size; whether it is read-only; and its GPU."""
    kind = type(memory).__name__
    if getattr(getattr(memory, "dtype", None), "hasobject", False):
        raise InvalidError(f"this {kind} holds references to objects, not data")
    # A JAX array is immutable, and is filled after it is returned.
    if is_jax := hasattr(memory, "block_until_ready"):
        memory.block_until_ready()
    keep, address, size, read_only, is_contiguous, gpu = _locate_any(memory)
    if not is_contiguous:
        raise InvalidError(
            f"this {kind} is not contiguous in row-major order; register the one that it is a "
            "view of, and choose the parts with Region.tensor() or Region.blocks()"
        )
    if size and (gpu is None or is_torch_tensor(memory)):
        keep = keep, pin_owners(memory, address, size)
    return keep, address, size, read_only or is_jax, gpu
