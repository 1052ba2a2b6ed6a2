"""Reads pickled descriptor lists and plain data without `pickle`: bytes from a peer must never run
code, and must cost no more time or memory than their length."""

import pickletools
import struct
from collections.abc import Callable
from typing import Any

from nixl import _descs, _enums

_PLAIN = (type(None), bool, int, float, str, bytes)
_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "LONG4", "BINFLOAT", "NONE"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
}
_MAKERS: dict[str, Callable[[], Any]] = {
    "NEWTRUE": lambda: True,
    "NEWFALSE": bool,
    "EMPTY_TUPLE": tuple,
    "EMPTY_LIST": list,
    "EMPTY_DICT": dict,
}
_COUNTS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2, "STACK_GLOBAL": 2}
_MARKED = ("TUPLE", "APPENDS", "SETITEMS")


def _latin_1(text: str, encoding: str) -> bytes:
    """Before protocol 3, bytes are pickled as text."""
    return str.encode(text, "latin-1")


_CALLABLES: dict[str, Callable[..., Any]] = {
    f"{_descs.__name__} _restore": _descs._restore,
    f"{_enums.__name__} nixl_mem_t": _enums.nixl_mem_t,
    "_codecs encode": _latin_1,
}


def _plain(values: Any) -> Any:
    """Hashing or printing a nested value can take exponential time."""
    if not all(isinstance(value, _PLAIN) for value in values):
        raise ValueError("it has a key or an argument that is not a number, text or bytes")
    return values


def _find(name: str) -> Callable[..., Any]:
    if name not in _CALLABLES:
        raise ValueError(f"it holds a {name[:80].replace(' ', '.')}")
    return _CALLABLES[name]


def _run(pickled: bytes) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    budget = 4 * len(pickled)  # the memo lets one argument be used any number of times
    for operation, value, _ in pickletools.genops(pickled):
        name = operation.name
        first = marks.pop() if name in _MARKED else len(stack) - _COUNTS.get(name, 0)
        taken, stack[first:] = stack[first:], []
        if name in _LITERALS:
            stack.append(value)
        elif name in _MAKERS:
            stack.append(_MAKERS[name]())
        elif name in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
            memo[len(memo) if value is None else value] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[value])
        elif name == "MARK":
            marks.append(len(stack))
        elif name.startswith("TUPLE"):
            stack.append(tuple(taken))
        elif name.startswith("APPEND"):
            list.extend(stack[-1], taken)
        elif name.startswith("SETITEM"):
            dict.update(stack[-1], zip(_plain(taken[::2]), taken[1::2], strict=True))
        elif name.endswith("GLOBAL"):
            stack.append(_find(str(value or " ".join(taken))))
        elif name == "REDUCE":
            arguments = _plain(stack.pop()[:3])
            budget -= sum(len(each) for each in arguments if isinstance(each, str | bytes))
            if budget < 0:
                raise ValueError("it repeats itself too often")
            stack[-1] = stack[-1](*arguments)
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"it holds something else, made by {name}")
    (result,) = stack
    return result


def deserialize(pickled: bytes) -> Any:
    try:
        return _run(_descs.as_bytes(pickled))
    except (ValueError, TypeError, LookupError, OverflowError, MemoryError, struct.error) as error:
        raise ValueError(
            f"these bytes are not descriptor lists of Towline's, or plain data: {error}"
        ) from None
