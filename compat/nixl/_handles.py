"""The bindings' handles. They are integers, as in NIXL, that carry their object with them: there is
no table to search on each poll, or to leak from."""

import itertools
from typing import Self

import towline
from nixl._storage import Storage

_numbers = itertools.count(1)


class _Handle(int):
    def __new__(cls, *arguments: object) -> Self:
        return super().__new__(cls, next(_numbers))


class Backend(_Handle):
    def __init__(self, name: str, parameters: dict[str, str], storage: Storage | None) -> None:
        self.storage = storage
        self.name = name
        self.parameters = parameters


class PreparedList(_Handle):
    def __init__(
        self, owner: towline.Peer | None, blocks: towline.Blocks, store: Backend | None
    ) -> None:
        self.store = store  # None for memory
        self.owner = owner  # None for the local side
        self.blocks: towline.Blocks | None = blocks  # None once released


class Request(_Handle):
    def __init__(
        self, peer: towline.Peer, transfer: towline.Transfer, store: Backend | None
    ) -> None:
        self.store = store
        self.peer = peer
        self.transfer: towline.Transfer | None = transfer  # None once released
