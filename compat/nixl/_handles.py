"""The bindings' handles. They are integers, as in NIXL, that carry their object with them: there is
no table to search on each poll, or to leak from. Functions make them, because a __new__ and an
__init__ in Python would cost a microsecond for each request."""

import itertools

import towline
from nixl._storage import Storage

_numbers = itertools.count(1)


class Backend(int):
    storage: Storage | None
    name: str
    parameters: dict[str, str]


class PreparedList(int):
    store: Backend | None  # None for memory
    owner: towline.Peer | None  # None for the local side
    blocks: towline.Blocks | None  # None once released


class Request(int):
    store: Backend | None
    peer: towline.Peer
    transfer: towline.Transfer | None  # None once released


def new_backend(name: str, parameters: dict[str, str], storage: Storage | None) -> Backend:
    handle = Backend(next(_numbers))
    handle.name, handle.parameters, handle.storage = name, parameters, storage
    return handle


def new_list(
    owner: towline.Peer | None, blocks: towline.Blocks, store: Backend | None
) -> PreparedList:
    handle = PreparedList(next(_numbers))
    handle.owner, handle.blocks, handle.store = owner, blocks, store
    return handle


def new_request(peer: towline.Peer, transfer: towline.Transfer, store: Backend | None) -> Request:
    handle = Request(next(_numbers))
    handle.peer, handle.transfer, handle.store = peer, transfer, store
    return handle
