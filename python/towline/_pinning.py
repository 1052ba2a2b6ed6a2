"""Holding the object that really owns some memory, so that it can neither free nor move it.

An open buffer is not enough. numpy and torch keep only a plain reference to the mmap or bytearray
that they wrap, and resize their own memory whoever has a view of it.
"""

from __future__ import annotations

import sys
from array import array
from weakref import WeakSet, ref

from towline import _native
from towline._errors import InvalidError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_SHARING_CALLS = ("_share_fd_cpu_", "_share_filename_cpu_")  # behind share_memory_(), and pickling
_HOLD, _OWNER = "_towline_hold_", "_towline_owner"

_mappings: WeakSet[object] = WeakSet()
_other_references = -1


def _refuse_to_move(*arguments: object) -> NoReturn:
    raise BufferError(
        "this tensor is registered with Towline, so its memory cannot move; resize or share it "
        "before it is registered, or deregister it first"
    )


class StorageHold:
    """While one lives, its torch storages refuse to be resized or moved to shared memory.

    Torch has no call for that. Python's ways in are shadowed on the storage's own object. Against
    Tensor.resize_(), which is C++, the storage swaps its allocation for a fixed alias of it. One
    hold takes many storages, because a model may have 100,000.
    """

    __slots__ = ("_key", "_pins", "_storages")

    def __init__(self, storages: list[Any]) -> None:
        self._storages, self._key = storages, f"{_HOLD}{id(self)}"
        self._pins: list[object] = []
        torch, mappings = sys.modules["torch"], None
        if_shared = {self._key: True, "resize_": _refuse_to_move}
        if_private = if_shared | dict.fromkeys(_SHARING_CALLS, _refuse_to_move)
        host = torch.device("cpu") if hasattr(torch.UntypedStorage, "_swap_data_ptr_") else None
        # The allocators of GPU and pinned memory track streams by the pointer that they gave.
        may_be_pinned = torch.cuda.is_initialized()
        make_alias = torch._C._construct_storage_from_data_pointer
        for storage in storages:
            attributes, is_shared = vars(storage), storage.is_shared()
            attributes.update(if_shared if is_shared else if_private)
            if not storage.resizable():
                # It may be another object's memory, as from frombuffer().
                if not is_shared and _OWNER not in attributes:
                    mappings = _all_mappings() if mappings is None else mappings
                    self._pins += _pin_covering(mappings, storage.data_ptr(), 1)
            elif storage.device == host and not (may_be_pinned and storage.is_pinned()):
                alias = make_alias(storage.data_ptr(), host, storage.nbytes())
                # On the storage, so that the allocation lives as long if __del__ is cut short.
                if attributes.setdefault(_OWNER, alias) is alias:
                    storage._swap_data_ptr_(alias)

    def __del__(self) -> None:
        for storage in self._storages:
            attributes = vars(storage)
            attributes.pop(self._key, None)
            if _HOLD in "".join(attributes):  # another hold's key
                continue
            owner = attributes.get(_OWNER)
            if owner is not None and owner.resizable() and owner.data_ptr() == storage.data_ptr():
                storage._swap_data_ptr_(owner)
            for name in ("resize_", *_SHARING_CALLS, _OWNER):
                attributes.pop(name, None)


def _all_mappings() -> list[object]:
    """The heap is searched only when the type's reference count shows that there are new ones."""
    global _other_references
    if (module := sys.modules.get("mmap")) is None:
        return []
    kinds = (module.mmap, *module.mmap.__subclasses__())
    if sum(map(sys.getrefcount, kinds)) - len(_mappings) != _other_references:
        import gc

        _mappings.update(each for each in gc.get_referrers(*kinds) if type(each) in kinds)
        _other_references = sum(map(sys.getrefcount, kinds)) - len(_mappings)
    return list(_mappings)


def _pin_covering(mappings: list[object], address: int, size: int) -> list[object]:
    """For memory whose wrapper does not tell its owner: pins any mmap that covers it."""
    pins = (_native.pin_covering(mapping, address, size) for mapping in mappings)
    return [pin for pin in pins if pin is not None]


def _is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_torch_tensor(value: object) -> bool:
    return hasattr(value, "data_ptr") and hasattr(value, "untyped_storage")


def _ctypes_source(value: Any) -> object:
    """The structure that the ctypes value is a field of, or the view that from_buffer() took."""
    if value._b_base_ is not None:
        return value._b_base_
    kept = value._objects
    return kept.get("ffffffff") if isinstance(kept, dict) else kept


def _gone(owner: object) -> InvalidError:
    kind = type(owner).__name__
    return InvalidError(f"the {kind} under this memory was closed or resized; make the view again")


def pin_owners(memory: Any, address: int, size: int) -> list[object]:
    """Follows a view down to the owner of its bytes, and gives what holds each step still."""
    pins: list[object] = []
    while True:
        if type(memory) is memoryview:
            try:
                pins.append(memoryview(memory))  # the wrapper's own view can be released
            except ValueError:
                raise _gone(memory) from None
            memory = memory.obj
        elif _is_instance(memory, "numpy", "ndarray"):
            if memory.flags.owndata:
                return [*pins, ref(memory)]  # numpy resizes no array that has a weak reference
            memory = memory.base
        elif hasattr(memory, "_b_needsfree_"):
            if memory._b_needsfree_ and memory._b_base_ is None:
                return pins
            memory = _ctypes_source(memory)
        elif is_torch_tensor(memory):
            storage = memory.untyped_storage()
            is_torchs = _is_instance(storage, "torch", "UntypedStorage")
            return [*pins, StorageHold([storage])] if is_torchs else pins
        elif (pin := _native.pin_covering(memory, address, size)) is not None:
            return [*pins, pin]
        elif isinstance(memory, bytearray | array) or _is_instance(memory, "mmap", "mmap"):
            raise _gone(memory)
        elif hasattr(memory, "__array_interface__") and hasattr(memory, "base"):
            memory = memory.base  # as from numpy's as_strided()
        else:
            return pins + _pin_covering(_all_mappings(), address, size)
