"""Describing a state dict to the library, without importing any framework."""

from __future__ import annotations

import sys

from towline import _native
from towline._dtypes import element_of
from towline._errors import InvalidError, LimitError, TowlineError, UnsupportedError
from towline._gpu import current_stream
from towline._memory import region_flags
from towline._pinning import pin_owners, pin_storage
from towline.weights._shards import Shard, dtensor_shards

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

    from towline._agent import Agent

    Numbers = tuple[int, ...]
    # As python/native/weights.c reads it, after the name: the address, the flags, the dtype, the
    # shape, the strides, and the bytes of their unit.
    Place = tuple[int, int, int, Numbers, Numbers | None, int]

_MAX_TENSORS = 1 << 18
_DTYPES = _native.weights_dtypes()
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_DLPACK_NAMES = {
    (6, 8, 1): "bool",
    (10, 8, 1): "float8_e4m3fn",
    (11, 8, 1): "float8_e4m3fnuz",
    (12, 8, 1): "float8_e5m2",
    (13, 8, 1): "float8_e5m2fnuz",
    (14, 8, 1): "float8_e8m0fnu",
    (17, 4, 2): "float4_e2m1fn_x2",
}


def _dtype_named(name: str | None, dtype: object) -> tuple[int, int]:
    if name not in _DTYPES:
        raise UnsupportedError(f"its dtype, {dtype}, is not one that weights may have")
    return _DTYPES[name]


class Tensors:
    """`records` describe the tensors to the library, and `keep` holds their memory still."""

    def __init__(self, tensors: Mapping[str, Any], are_written: bool) -> None:
        if not hasattr(tensors, "items"):
            raise TypeError(f"expected a dict of tensors by name, not a {type(tensors).__name__}")
        if len(tensors) > _MAX_TENSORS:
            raise LimitError(f"a model has at most {_MAX_TENSORS} tensors, not {len(tensors)}")
        self.records: list[tuple[Any, ...]] = []
        self.keep: list[object] = []
        self.gpus: set[int] = set()
        self._are_written = are_written
        self._dtypes: dict[object, tuple[int, int]] = {}
        self._storages: set[int] = set()
        self._addresses: list[tuple[str, Any, int]] = []
        self._torch_type = getattr(sys.modules.get("torch"), "Tensor", ())
        self._numpy_type = getattr(sys.modules.get("numpy"), "ndarray", ())
        for name, value in tensors.items():
            try:
                self._add(name, value)
            except (TowlineError, TypeError, BufferError) as error:
                raise type(error)(f"for {name!r}, {error}") from None

    def _add(self, name: str, value: Any) -> None:
        if isinstance(value, Shard):
            place = self._locate(name, value.tensor)
            numbers = value.shape + value.offset
            if not len(place[3]) == len(value.shape) == len(value.offset) or not all(
                0 <= number < 1 << 63 for number in numbers
            ):
                raise InvalidError(
                    f"a shard of shape {tuple(place[3])} cannot start at {value.offset} of "
                    f"{value.shape}"
                )
            self.records.append((name, *place, value.shape, value.offset))
        elif isinstance(value, list | tuple) and value:
            for each in value:
                self._add(name, each)
        elif hasattr(value, "_local_tensor"):
            for shard in dtensor_shards(value):
                self._add(name, shard)
            self._addresses.append((name, value, value._local_tensor.data_ptr()))
        else:
            self.records.append((name, *self._locate(name, value), None, None))

    def _locate(self, name: str, tensor: Any) -> Place:
        if isinstance(tensor, self._torch_type):
            return self._locate_torch(name, tensor)
        if isinstance(tensor, self._numpy_type):
            return self._locate_numpy(tensor)
        if hasattr(tensor, "__dlpack__"):
            return self._locate_dlpack(tensor)
        raise TypeError(f"a {type(tensor).__name__} is not a tensor of torch, numpy or DLPack")

    def _dtype(self, dtype: object) -> tuple[int, int]:
        """Its number and size. The answer is remembered, since naming a dtype is slow."""
        found = self._dtypes[dtype] = _dtype_named(element_of(dtype)[1], dtype)
        return found

    def _flags(self, gpu: int | None, is_read_only: bool = False) -> int:
        if is_read_only and self._are_written:
            raise InvalidError("it is read-only, so it cannot be filled")
        if gpu is not None:
            self.gpus.add(gpu)
        return region_flags(False, gpu)

    def _locate_torch(self, name: str, tensor: Any) -> Place:
        if not (tensor.is_cpu or tensor.is_cuda):  # a ROCm torch calls its GPUs "cuda" too
            raise UnsupportedError(f"it is on {tensor.device}, not on the host, CUDA or ROCm")
        number, size = self._dtypes.get(tensor.dtype) or self._dtype(tensor.dtype)
        try:
            address, storage, strides = tensor.data_ptr(), tensor.untyped_storage(), tensor.stride()
        except RuntimeError:
            raise UnsupportedError("it is not a dense tensor with memory of its own") from None
        if tensor.is_neg() or tensor.is_conj():
            raise UnsupportedError("it is a negated or conjugated view; resolve that first")
        if address and id(storage) not in self._storages:
            self._storages.add(id(storage))
            self.keep += pin_storage(storage, address, size)
        self._addresses.append((name, tensor, address))
        flags = 0 if tensor.is_cpu else self._flags(tensor.device.index)
        return address, flags, number, tensor.shape, strides, size

    def _locate_numpy(self, array: Any) -> Place:
        number, size = self._dtypes.get(array.dtype) or self._dtype(array.dtype)
        pin, address, nbytes, is_read_only, _, _ = _native.locate_buffer(array)  # type: ignore[misc]
        self.keep.append(pin)
        if nbytes:
            self.keep += pin_owners(array, address, size)
        flags = self._flags(None, True) if is_read_only else 0
        return address, flags, number, array.shape, array.strides, 1

    def _locate_dlpack(self, tensor: Any) -> Place:
        # A JAX array is immutable, and is filled after it is returned.
        if is_jax := hasattr(tensor, "block_until_ready"):
            tensor.block_until_ready()
        capsule, address, is_read_only, gpu, dtype, shape, strides = _native.describe_dlpack(tensor)
        code, bits, lanes = dtype
        kind = _DLPACK_KINDS.get(code) if lanes == 1 else None
        number, size = _dtype_named(f"{kind}{bits}" if kind else _DLPACK_NAMES.get(dtype), dtype)
        self.keep.append(capsule)
        return address, self._flags(gpu, is_read_only or is_jax), number, shape, strides, size

    def hand_over(self) -> tuple[list[tuple[Any, ...]], list[object]]:
        """The records and what to keep, of which this object then has no more."""
        given = self.records, self.keep
        self.records, self.keep = [], []
        return given

    def check_unmoved(self) -> None:
        """After `parameter.data = ...`, the registered memory is no longer the tensor's."""
        for name, tensor, address in self._addresses:
            if getattr(tensor, "_local_tensor", tensor).data_ptr() != address:
                raise InvalidError(
                    f"{name!r} has been given other memory; change tensors in place, or close "
                    "this and start again with the new ones"
                )

    def forget(self) -> None:
        self._addresses.clear()


def await_streams(agent: Agent, gpus: list[int]) -> None:
    """Waits for the work that is in the current stream of each of those GPUs."""
    for gpu in gpus:
        nothing = agent.blocks_at([], [])
        agent.copy(nothing, into=nothing, after=(gpu, current_stream(gpu))).wait()
