"""Mooncake's argument types and error codes."""

import json
import logging
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Self, SupportsIndex, TypeAlias

Integers: TypeAlias = Iterable[SupportsIndex]
Column: TypeAlias = "array[int]"

FAILED = -1
TIMED_OUT = -2
NOT_REGISTERED = -3
OVERLAPPED = -7

logger = logging.getLogger("mooncake")


class TransferOpcode(IntEnum):
    Read = 0
    Write = 1


@dataclass
class TransferNotify:
    name: str = ""
    msg: str = ""

    def _encode(self) -> str:
        return json.dumps([self.name, self.msg])

    @classmethod
    def _decode(cls, message: bytes) -> Self | None:
        """None for a notification that no TransferEngine has sent."""
        try:
            name, text = json.loads(message)
        except (ValueError, TypeError, RecursionError):
            return None
        return cls(name, text)


class CodedError(Exception):
    """A failure for which Mooncake has a return value of its own."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


def column(values: Integers) -> Column:
    """Copies addresses or lengths. A value that is no uint64 is a TypeError, as in Mooncake."""
    try:
        return array("Q", list(values))  # type: ignore[arg-type]
    except OverflowError:
        raise TypeError("addresses and lengths must be between 0 and 2**64 - 1") from None
