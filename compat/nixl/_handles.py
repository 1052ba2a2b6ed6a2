"""The lower layer's handles are integers, as in NIXL, that carry their object with them: there is
no table to search on each poll, or to leak from.

An integer's attributes are slow to set and to look up. So the upper layer's handles have the same
fields in slots, and the lower layer takes either kind.
"""

import itertools
from typing import Self

import towline
from nixl._storage import Storage

_numbers = itertools.count(1)
_NO_SLOTS = ()  # as a literal, mypy would refuse the fields that only subclasses have room for


class _Number(int):
    @classmethod
    def new(cls, **fields: object) -> Self:
        handle = cls(next(_numbers))
        handle.__dict__ = fields
        return handle


class Backend(_Number):
    storage: Storage | None
    name: str
    parameters: dict[str, str]


class PreparedList:
    __slots__ = _NO_SLOTS
    _store: Backend | None  # None for memory
    _owner: towline.Peer | None  # None for the local side
    _blocks: towline.Blocks | None  # None once released


class Request:
    __slots__ = _NO_SLOTS
    _store: Backend | None
    _peer: towline.Peer
    _transfer: towline.Transfer | None  # None once released


class ListNumber(_Number, PreparedList):
    pass


class RequestNumber(_Number, Request):
    pass
