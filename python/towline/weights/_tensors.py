"""Describing a state dict to the library, without importing any framework.

A model may have 100,000 tensors, so each property is taken of all tensors of a kind at once.
"""

from __future__ import annotations

import gc
import sys
from itertools import compress, repeat
from operator import attrgetter, ne

from towline import _native
from towline._dtypes import element_of
from towline._errors import InvalidError, LimitError, TowlineError, UnsupportedError
from towline._gpu import current_stream
from towline._memory import region_flags
from towline._pinning import StorageHold, pin_owners
from towline.weights._shards import Shard, dtensor_shards

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping
    from typing import Any, TypeVar

    from towline._agent import Agent

    Handle = TypeVar("Handle")
    # A name, a tensor, and its full shape and offset, or None twice.
    Entry = tuple[str, Any, Any, Any]
    # For each tensor: addresses, flags, dtypes, shapes and strides.
    Columns = Iterable[Iterable[Any]]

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
_REFUSALS = (TowlineError, TypeError, BufferError)


def _dtype_named(name: str | None, dtype: object) -> int:
    if name not in _DTYPES:
        raise UnsupportedError(f"its dtype, {dtype}, is not one that weights may have")
    return _DTYPES[name]


def _dtypes_of(tensors: Iterable[Any]) -> Iterable[int]:
    dtypes = list(map(attrgetter("dtype"), tensors))
    numbers = {dtype: _dtype_named(element_of(dtype)[1], dtype) for dtype in set(dtypes)}
    return map(numbers.__getitem__, dtypes)


def _named(name: str, error: Exception) -> Exception:
    return type(error)(f"for {name!r}, {error}")


class Tensors:
    """What a model or a pull has to know of its tensors later on."""

    def __init__(self, are_written: bool) -> None:
        self.gpus: set[int] = set()
        self._are_written = are_written
        self._torch: list[tuple[list[str], list[Any], Columns]] = []
        self._dtensors: list[tuple[str, Any, int]] = []
        self._storages: list[Any] = []
        self._arrays: list[tuple[Any, int]] = []
        self._keep: list[object] = []

    def give(
        self, tensors: Mapping[str, Any], start: Callable[[list[Any], object], Handle]
    ) -> Handle:
        """Calls `start` with the records, and with what it must keep until it is closed.

        Collections would take longer than all the rest, so they are put off. Memory is held against
        resizing only after the start, so that the library works meanwhile.
        """
        if not hasattr(tensors, "items"):
            raise TypeError(f"expected a dict of tensors by name, not a {type(tensors).__name__}")
        if len(tensors) > _MAX_TENSORS:
            raise LimitError(f"a model has at most {_MAX_TENSORS} tensors, not {len(tensors)}")
        was_collecting = gc.isenabled()
        try:
            gc.disable()
            self._keep.append(self._storages)
            handle = start(self._describe(tensors), self._keep)
            self._hold()
            return handle
        finally:
            self._storages, self._arrays, self._keep = [], [], []
            if was_collecting:
                gc.enable()

    def _describe(self, tensors: Mapping[str, Any]) -> list[tuple[Any, ...]]:
        """Gives the records that python/native/weights.c reads."""
        by_type: dict[type, list[Entry]] = {}
        for name, value in tensors.items():
            if (entries := by_type.get(type(value))) is not None:
                entries.append((name, value, None, None))
            elif type(value) is Shard and (entries := by_type.get(type(value.tensor))) is not None:
                entries.append((name, value.tensor, value.shape, value.offset))
            else:
                try:
                    self._unwrap((name, value, None, None), by_type)
                except _REFUSALS as error:
                    raise _named(name, error) from None
        records: list[tuple[Any, ...]] = []
        for entries in by_type.values():
            try:
                records += self._records_of(entries)
            except _REFUSALS:
                self._blame(entries)
                raise
        return records

    def _unwrap(self, entry: Entry, by_type: dict[type, list[Entry]]) -> None:
        name, value, shape, _ = entry
        parts: Iterable[Any]
        if shape is None and isinstance(value, Shard):
            return self._unwrap((name, value.tensor, value.shape, value.offset), by_type)
        if shape is None and isinstance(value, list | tuple) and value:
            parts = value
        elif shape is None and hasattr(value, "_local_tensor"):
            parts = dtensor_shards(value)
            self._dtensors.append((name, value, value._local_tensor.data_ptr()))
        elif hasattr(value, "__dlpack__") and not hasattr(value, "_local_tensor"):
            return by_type.setdefault(type(value), []).append(entry)
        else:
            raise TypeError(f"a {type(value).__name__} is not a tensor of torch, numpy or DLPack")
        for part in parts:
            self._unwrap((name, part, None, None), by_type)

    def _records_of(self, entries: list[Entry]) -> Iterable[tuple[Any, ...]]:
        names, tensors, shapes, offsets = ([entry[i] for entry in entries] for i in range(4))
        are_in_bytes = isinstance(tensors[0], getattr(sys.modules.get("numpy"), "ndarray", ()))
        if are_in_bytes:
            columns = self._locate_numpy(tensors)
        elif isinstance(tensors[0], getattr(sys.modules.get("torch"), "Tensor", ())):
            columns = self._locate_torch(names, tensors)
        else:
            columns = zip(*map(self._locate_dlpack, tensors), strict=True)
        return zip(names, *columns, repeat(are_in_bytes), shapes, offsets)

    def _blame(self, entries: list[Entry]) -> None:
        for entry in entries:
            try:
                self._records_of([entry])
            except _REFUSALS as error:
                raise _named(entry[0], error) from None

    def _flags(self, gpu: int | None, is_read_only: bool = False) -> int:
        if is_read_only and self._are_written:
            raise InvalidError("it is read-only, so it cannot be filled")
        if gpu is not None:
            self.gpus.add(gpu)
        return region_flags(False, gpu)

    def _flags_on(self, device: Any) -> int:
        if device.type not in ("cpu", "cuda"):  # a ROCm torch calls its GPUs "cuda" too
            raise UnsupportedError(f"it is on {device}, not on the host, CUDA or ROCm")
        return self._flags(device.index if device.type == "cuda" else None)

    def _locate_torch(self, names: list[str], tensors: list[Any]) -> Columns:
        kind, devices = type(tensors[0]), list(map(attrgetter("device"), tensors))
        flags = {device: self._flags_on(device) for device in set(devices)}
        try:
            addresses, strides = list(map(kind.data_ptr, tensors)), list(map(kind.stride, tensors))
            self._storages += map(kind.untyped_storage, compress(tensors, addresses))
        except (RuntimeError, ValueError, AttributeError):
            raise UnsupportedError("it is not a dense tensor with memory of its own") from None
        if any(map(kind.is_neg, tensors)) or any(map(kind.is_conj, tensors)):
            raise UnsupportedError("it is a negated or conjugated view; resolve that first")
        shapes = list(map(kind.size, tensors))
        self._torch.append((names, tensors, (addresses, strides, shapes)))
        return addresses, map(flags.__getitem__, devices), _dtypes_of(tensors), shapes, strides

    def _locate_numpy(self, arrays: list[Any]) -> Columns:
        dtypes = _dtypes_of(arrays)
        places: list[Any] = list(map(_native.locate_buffer, arrays))
        addresses = [place[1] for place in places]
        self._keep.append([place[0] for place in places])
        self._arrays += compress(zip(arrays, addresses, strict=True), (p[2] for p in places))
        flags = repeat(self._flags(None, any(place[3] for place in places)))
        shapes, strides = (map(attrgetter(name), arrays) for name in ("shape", "strides"))
        return addresses, flags, dtypes, shapes, strides

    def _locate_dlpack(self, tensor: Any) -> tuple[Any, ...]:
        # A JAX array is immutable, and is filled after it is returned.
        if is_jax := hasattr(tensor, "block_until_ready"):
            tensor.block_until_ready()
        capsule, address, is_read_only, gpu, dtype, shape, strides = _native.describe_dlpack(tensor)
        code, bits, lanes = dtype
        kind = _DLPACK_KINDS.get(code) if lanes == 1 else None
        number = _dtype_named(f"{kind}{bits}" if kind else _DLPACK_NAMES.get(dtype), dtype)
        self._keep.append(capsule)
        return address, self._flags(gpu, is_read_only or is_jax), number, shape, strides

    def _hold(self) -> None:
        if self._storages:
            distinct = dict(zip(map(id, self._storages), self._storages, strict=True))
            self._keep.append(StorageHold(list(distinct.values())))
        owners = set()
        for array, address in self._arrays:
            if (owner := id(array if array.base is None else array.base)) not in owners:
                owners.add(owner)
                self._keep += pin_owners(array, address, 1)

    def check_unmoved(self) -> None:
        """After `parameter.data = ...`, the registered memory is no longer the tensor's."""
        moved = [
            name for name, at, address in self._dtensors if at._local_tensor.data_ptr() != address
        ]
        for names, tensors, before in self._torch:
            kind = type(tensors[0])
            # Zipped, so that each tensor is fetched into the cache once.
            now = (map(method, tensors) for method in (kind.data_ptr, kind.stride, kind.size))
            moved += compress(names, map(ne, zip(*now, strict=True), zip(*before, strict=True)))
        if moved:
            raise InvalidError(
                f"{moved[0]!r} has been given other memory or another layout; change values in "
                "place, or close this and start again with the new ones"
            )

    def forget(self) -> None:
        self._torch.clear()
        self._dtensors.clear()


def await_streams(agent: Agent, gpus: list[int]) -> None:
    """Waits for the work that is in the current stream of each of those GPUs."""
    for gpu in gpus:
        nothing = agent.blocks_at([], [])
        agent.copy(nothing, into=nothing, after=(gpu, current_stream(gpu))).wait()
