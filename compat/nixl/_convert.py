"""Descriptor lists from what clients pass: tuples, numpy arrays and tensors."""

from collections.abc import Sequence
from typing import Any, TypeVar

from nixl._descs import is_table, nixlRegDList, nixlRemoteDList, nixlXferDList
from nixl._enums import nixl_mem_t
from nixl._errors import logger

DescList = TypeVar("DescList", nixlXferDList, nixlRegDList, nixlRemoteDList)

MEMORY_TYPES = {
    "DRAM": nixl_mem_t.DRAM_SEG,
    "VRAM": nixl_mem_t.VRAM_SEG,
    "FILE": nixl_mem_t.FILE_SEG,
    "BLOCK": nixl_mem_t.BLK_SEG,
    "OBJ": nixl_mem_t.OBJ_SEG,
    "cpu": nixl_mem_t.DRAM_SEG,
    "cuda": nixl_mem_t.VRAM_SEG,
}


def _is_tensor(value: object) -> bool:
    return hasattr(value, "data_ptr")


def _from_tensors(kind: type[DescList], tensors: Sequence[Any]) -> DescList:
    if not all(_is_tensor(tensor) and tensor.is_contiguous() for tensor in tensors):
        raise ValueError("each must be a contiguous tensor")
    on_host = {tensor.device.type == "cpu" for tensor in tensors}
    if len(on_host) > 1:
        raise ValueError("the tensors are in different kinds of memory")
    rows = [
        (tensor.data_ptr(), tensor.numel() * tensor.element_size(), tensor.device.index or 0, "")
        for tensor in tensors
    ]
    return kind(
        MEMORY_TYPES["cpu" if True in on_host else "cuda"], [row[: kind._WIDTH] for row in rows]
    )


def convert(kind: type[DescList], descs: Any, mem_type: str | None) -> DescList:
    """Raises ValueError, with the reason, for what is malformed."""
    if isinstance(descs, kind):
        return descs
    if _is_tensor(descs):
        return _from_tensors(kind, [descs])
    if not isinstance(descs, (list, tuple)) and not (is_table(descs) and descs.ndim):
        raise ValueError(f"a {type(descs).__name__} does not make a {kind.__name__}")
    if len(descs) and _is_tensor(descs[0]):
        return _from_tensors(kind, descs)
    if mem_type is None:
        raise ValueError("mem_type is needed, except with tensors")
    return kind(MEMORY_TYPES[mem_type], descs)


def convert_or_none(kind: type[DescList], descs: Any, mem_type: str | None) -> DescList | None:
    """Gives None for what is malformed, which clients test for."""
    try:
        return convert(kind, descs, mem_type)
    except ValueError as error:
        logger.error("malformed descriptors: %s", error)
        return None
