"""The lower layer's handles are integers, as in NIXL, that carry their object with them: there is
no table to search on each poll, or to leak from.

An integer's attributes are slow to set and to look up. So the upper layer's handles have the same
fields in slots, and the lower layer takes either kind.
"""

import itertools
from typing import Any, Protocol

import towline
from nixl._storage import Storage

_numbers = itertools.count(1)


class Backend(Protocol):
    storage: Storage | None
    name: str
    parameters: dict[str, str]


class PreparedList(Protocol):
    _store: Backend | None  # None for memory
    _owner: towline.Peer | None  # None for the local side
    _blocks: towline.Blocks | None  # None once released


class Request(Protocol):
    """Telemetry counts `_unmerged` descriptors, if that is set, and otherwise the merged ones."""

    _unmerged: int
    _store: Backend | None
    _peer: towline.Peer
    _transfer: towline.Transfer | None  # None once released


class _Number(int):
    pass


class _Alias(int):
    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["handle"], name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(vars(self)["handle"], name, value)


def alias_of(handle: object) -> Any:
    """An integer that shares the fields of one of the upper layer's handles."""
    alias = _Alias(id(handle))
    vars(alias)["handle"] = handle
    return alias


def new_handle(**fields: object) -> Any:
    handle = _Number(next(_numbers))
    handle.__dict__ = fields
    return handle


def release_request(self: Request) -> None:
    """Cancels the transfer if it is running. Afterwards nothing touches its local memory."""
    if (transfer := self._transfer) is not None:
        transfer.cancel()
        self._transfer = None
