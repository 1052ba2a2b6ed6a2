"""Element types of any framework, by size and by a name that they share."""

from __future__ import annotations

import sys

from towline._errors import InvalidError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    # An element's size in bytes, and the name of its type if that is known.
    Element = tuple[int, str | None]

BYTES = ("uint8", "int8")
_FORMAT_KINDS = {"bhilqn": "int", "HILQN": "uint", "efd": "float"}
_MOST_REMEMBERED = 256

_names: dict[object, str | None] = {}  # numpy takes microseconds to name a dtype


def _find_name(dtype: Any) -> str | None:
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    if getattr(dtype, "names", None):
        return str([(name, *dtype.fields[name][:2]) for name in dtype.names])
    name = getattr(dtype, "name", None)
    if not isinstance(name, str) or name.startswith(("void", "bytes")):
        return None
    if getattr(dtype, "isnative", True):
        return name
    return f"{'big' if sys.byteorder == 'little' else 'little'}-endian {name}"


def _name_of(dtype: Any) -> str | None:
    try:
        return _names[type(dtype), dtype]
    except TypeError:  # the dtype cannot be hashed
        return _find_name(dtype)
    except KeyError:
        if len(_names) >= _MOST_REMEMBERED:
            _names.clear()
    name = _names[type(dtype), dtype] = _find_name(dtype)
    return name


def element_of(dtype: Any) -> Element:
    """The element for a size in bytes, any framework's dtype, or a type such as numpy.float16."""
    given = dtype
    if isinstance(dtype, type) and not hasattr(dtype, "itemsize"):
        dtype = getattr(dtype, "dtype", dtype)  # a JAX scalar type only points to its dtype
    elif isinstance(dtype, type) and not isinstance(dtype.itemsize, int):  # type: ignore[attr-defined]
        dtype = dtype(0).dtype
    size = getattr(dtype, "itemsize", dtype)
    if isinstance(size, bool) or not hasattr(size, "__index__") or isinstance(size, type):
        raise TypeError(f"expected a dtype or a number of bytes, not {given!r}")
    if hasattr(dtype, "__index__") and not isinstance(dtype, type):  # a size, even numpy's
        return dtype.__index__(), None
    return int(size), _name_of(dtype)


def _name_of_format(code: str, size: int) -> str | None:
    """A memoryview's "B" says only that it has bytes."""
    kinds = (kind for codes, kind in _FORMAT_KINDS.items() if len(code) == 1 and code in codes)
    return next((f"{kind}{8 * size}" for kind in kinds), None)


def describe_array(memory: Any) -> tuple[tuple[int, ...], Element] | None:
    """The array's shape and element, if it has both."""
    dtype = getattr(memory, "dtype", memory)
    size = getattr(dtype, "itemsize", None)
    if not size or not hasattr(memory, "shape"):
        return None
    name = _name_of_format(memory.format, size) if type(memory) is memoryview else None
    return tuple(memory.shape), (size, name if dtype is memory else _name_of(dtype))


def check_same(source: str | None, into: str | None, remedy: str) -> None:
    if source and into and source != into:
        raise InvalidError(
            f"unequal dtypes: the source is {source} and the destination {into}, and elements are "
            f"never converted; to move the bytes as they are, {remedy}"
        )


def check_same_or_bytes(source: str | None, into: str | None) -> None:
    """For a side that is a whole region. An array of bytes is a buffer for any type."""
    if source not in BYTES and into not in BYTES:
        check_same(source, into, "give region[:] in place of the region")
