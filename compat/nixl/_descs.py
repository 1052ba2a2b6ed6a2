"""Descriptor lists.

A list keeps its numbers in one flat array, three to a row, which Towline reads in place.
"""

import operator
from array import array
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, ClassVar, Self

import towline
from nixl._enums import nixl_mem_t
from nixl._errors import argument_error, nixlNotFoundError
from towline import _native

_MOST_BLOCKS, _MOST_REGIONS = (1 << 32) - 1, 1 << 20


def is_table(value: object) -> bool:
    """Whether the value is a numpy array; numpy itself is never imported."""
    return hasattr(value, "__array_interface__") and hasattr(value, "ndim")


def table_words(table: Any, width: int) -> memoryview:
    """The rows of an N x `width` array of 64-bit integers, end to end."""
    if table.shape[1:] != (width,) or table.dtype not in ("uint64", "int64"):
        raise ValueError(f"descs must be an Nx{width} numpy array of uint64 or int64")
    if not table.flags.c_contiguous:
        raise ValueError("descs must be a C-contiguous numpy array")
    return memoryview(table if len(table) else b"").cast("B").cast("Q")


def as_bytes(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else bytes(memoryview(text))


def as_name(name: str | bytes) -> str:
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


class _DescList:
    """Has no __len__, so that an empty list is true, as in NIXL."""

    _WIDTH: ClassVar[int]  # of a tuple: address, length, device, and perhaps a text
    __slots__ = ("_texts", "_type", "_words")

    def __init__(self, type: nixl_mem_t, descs: Any = None, init_size: int = 0) -> None:
        self._type = type if isinstance(type, nixl_mem_t) else nixl_mem_t(type)
        self._words = array("Q")
        self._texts: list[bytes] = []
        if is_table(descs) and descs.ndim:
            self._check_count(len(descs))
            self._words.frombytes(table_words(descs, 3).cast("B"))
        elif isinstance(descs, (list, Sequence)):
            self._check_count(len(descs))
            self._words, self._texts = self._parse(descs)
        else:
            self._check_count(rows := operator.index(init_size if descs is None else descs))
            self._words.frombytes(bytes(24 * rows))
        if self._WIDTH == 4 and not self._texts:
            self._texts = [b""] * self.descCount()

    def _check_count(self, rows: int) -> None:
        """Refuses too many rows before any is copied."""
        if rows <= _MOST_REGIONS:
            return
        is_memory = self._type in (nixl_mem_t.DRAM_SEG, nixl_mem_t.VRAM_SEG)
        most = _MOST_REGIONS if is_memory and isinstance(self, nixlRegDList) else _MOST_BLOCKS
        if rows > most:
            kind = type(self).__name__
            raise argument_error(
                towline.LimitError(f"a {kind} holds at most {most} rows, not {rows}")
            )

    @classmethod
    def _parse(cls, rows: Sequence[Any]) -> tuple["array[int]", list[bytes]]:
        try:
            if set(map(len, rows)) - {cls._WIDTH}:
                raise ValueError(f"each descriptor must have exactly {cls._WIDTH} elements")
            fields, texts = list(chain.from_iterable(rows)), []
            if cls._WIDTH == 4:
                texts = fields[3::4]
                del fields[3::4]
                texts = (
                    [b""] * len(texts)
                    if texts.count("") == len(texts)
                    else list(map(as_bytes, texts))
                )
            return array("Q", fields), texts
        except (TypeError, OverflowError) as error:
            raise ValueError(f"a descriptor is malformed: {error}") from None

    def _position(self, index: int) -> int:
        if not 0 <= index < self.descCount():
            raise IndexError(f"index {index} is out of range for {self.descCount()} descriptors")
        return operator.index(index)

    def _rows(self) -> Iterator[tuple[int, int, int]]:
        words = iter(self._words)
        return zip(words, words, words, strict=True)

    def getType(self) -> nixl_mem_t:
        return self._type

    def descCount(self) -> int:
        return len(self._words) // 3

    def isEmpty(self) -> bool:
        return not self._words

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        at = self._position(index)
        return (*self._words[3 * at : 3 * at + 3], *self._texts[at : at + 1])

    def __setitem__(self, index: int, desc: tuple[Any, ...]) -> None:
        at = self._position(index)
        self._words[3 * at : 3 * at + 3], self._texts[at : at + 1] = self._parse([desc])

    def addDesc(self, desc: tuple[Any, ...], /) -> None:
        words, texts = self._parse([desc])
        self._words += words
        self._texts += texts

    append = addDesc

    def remDesc(self, index: int, /) -> None:
        at = self._position(index)
        del self._words[3 * at : 3 * at + 3], self._texts[at : at + 1]

    def index(self, desc: tuple[Any, ...], /) -> int:
        try:
            return operator.indexOf(self._rows(), tuple(desc[:3]))
        except ValueError:
            raise nixlNotFoundError.because(f"{desc} is not in the list") from None

    def clear(self) -> None:
        self._words, self._texts = array("Q"), []

    def print(self) -> None:
        print(self, *(self[index] for index in range(self.descCount())), sep="\n    ")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, type(self)):
            return NotImplemented
        return (self._type, self._words, self._texts) == (other._type, other._words, other._texts)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.descCount()} in {self._type.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        fields = self._fields(with_texts=self._WIDTH == 4)
        return _restore, (_native.nixl_serialize(fields, _KINDS.index(type(self))),)

    def _fields(self, with_texts: bool = False) -> "_native.NixlDescs":
        """For the core, which reads the words in place."""
        return self._type, self._words, 3, tuple(self._texts) if with_texts else None

    def _frozen(self) -> "_native.NixlDescs":
        """For a call that may run on after an interrupt. Only storage has a use for texts."""
        has_texts = self._WIDTH == 4 and self._type > nixl_mem_t.VRAM_SEG
        return self._type, self._words.tobytes(), 3, tuple(self._texts) if has_texts else None

    @classmethod
    def _of(cls, mem_type: nixl_mem_t, words: "array[int]", texts: list[bytes]) -> Self:
        made = object.__new__(cls)
        made._type, made._words, made._texts = mem_type, words, texts
        return made


class nixlXferDList(_DescList):
    """Rows of (address, length, device)."""

    _WIDTH = 3
    __slots__ = ()


class nixlRegDList(_DescList):
    """Rows of (address, length, device, meta)."""

    _WIDTH = 4
    __slots__ = ()

    def trim(self) -> nixlXferDList:
        return nixlXferDList._of(self._type, self._words[:], [])


class nixlRemoteDList(_DescList):
    """Rows of (address, length, device, agent name)."""

    _WIDTH = 4
    __slots__ = ()

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        *numbers, name = super().__getitem__(index)
        return (*numbers, name.decode())


_KINDS: list[type[_DescList]] = [nixlXferDList, nixlRegDList, nixlRemoteDList]


def _restore(payload: bytes) -> _DescList:
    kind, mem_type, words, texts = _native.nixl_deserialize(payload)
    return _KINDS[kind]._of(nixl_mem_t(mem_type), array("Q", words), texts)
