"""The lower layer's handles are integers, as in NIXL, that carry their object with them: there is
no table to search on each poll, or to leak from.

An integer's attributes are slow to set and to look up. So the upper layer's handles have the same
field in a slot, and the lower layer takes either kind.
"""

import itertools
from typing import Any, Protocol

from towline._native import NixlList, NixlRequest

_numbers = itertools.count(1)


class PreparedList(Protocol):
    _list: NixlList | None  # None once released


class Request(Protocol):
    _request: NixlRequest | None  # None once released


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
    if (request := self._request) is not None:
        request.cancel()
        self._request = None
