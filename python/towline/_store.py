"""Files, block devices and objects, as the far side of a transfer."""

from __future__ import annotations

import os
from array import array

from towline._errors import ClosedError, InvalidError
from towline._exit import Closing
from towline._region import Region
from towline._threads import Threads

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from towline._native import Blocks, Integers, Owner, RegionFields

    Name = str | bytes | os.PathLike[str]


_QUERIES_AT_ONCE = 32  # that are awaited; a hung disk keeps a thread for each


def _listed(names: Iterable[Name]) -> list[Name]:
    if isinstance(names, str | bytes):
        raise TypeError("query() takes a list of names")
    return list(names)


class _Item(Region):
    __slots__ = ()

    def _deregister(self) -> None:
        self._owner.deregister_item(self._id)


class Store(Closing):
    """Storage that an agent has opened. Its items are regions, to read and write like a peer's."""

    __slots__ = ("_owner", "_threads", "kind", "name")

    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self._threads = Threads(_QUERIES_AT_ONCE)
        self.name = owner.identify()[0]
        self.kind = owner.describe()[1]

    @property
    def explanation(self) -> str:
        """How the store does its I/O here, and why not in a faster way."""
        return self._owner.describe()[3]

    def _encode(self, name: Name) -> bytes:
        """A key is the same on every host, whatever its locale."""
        if self.kind != "file" and isinstance(name, str):
            return name.encode("utf-8", "surrogateescape")
        return os.fsencode(name)

    def register(
        self,
        item: Name | int,
        size: int | None = None,
        *,
        write: bool = False,
        create: bool = False,
        atomic: bool = False,
        direct: bool = False,
        sync: bool = False,
        no_atime: bool = False,
    ) -> Region:
        """The first `size` bytes of a path, key or open descriptor; by default, all that it has.

        The item is read-only without `write`, `create` (a missing file) or `atomic` (each write
        replaces it whole, as with every object). `direct` bypasses the page cache. With `sync`, a
        write succeeds only once it is on the disk. The item stays open until it is deregistered.
        """
        flags = 0
        for is_set in (no_atime, sync, direct, atomic, create, write):  # TL_ITEM_*, highest first
            flags = 2 * flags + (1 if is_set else 0)
        if size is not None and not 0 <= size < 1 << 63:
            raise InvalidError(f"{size} is not a size")
        if isinstance(item, int):
            if flags:
                raise InvalidError("a descriptor's own flags apply; give them to os.open()")
            name = f"descriptor {item}"
        else:
            name, item = os.fsdecode(item), self._encode(item)
        made: list[RegionFields] = []
        try:
            self._owner.register_item(item, flags, -1 if size is None else size, made)
            return _Item(self._owner, (*made[0][:4], name, None))
        except BaseException:
            if made:
                self._owner.deregister_item(made[0][0])
            raise

    def query(self, names: Iterable[Name]) -> list[int | None]:
        """The size of each item, or None where there is none. Waits for the store."""
        return self._owner.query(tuple(map(self._encode, _listed(names))))

    async def query_async(self, names: Iterable[Name]) -> list[int | None]:
        """`query`, in asyncio. Cancelling returns at once, even if the store hangs."""
        listed = _listed(names)
        return await self._threads.run(lambda: self.query(listed))

    def ranges(
        self,
        items: Iterable[Region],
        offsets: Integers,
        sizes: Integers,
        strides: Integers = 0,
        counts: Integers = 1,
    ) -> Blocks:
        """One row of blocks for each item given; the other arguments are one for all, or each."""
        ids = array("Q", [item._id for item in items])
        return self._owner.layout(ids, offsets, sizes, strides, counts)

    def close(self) -> None:
        """Fail running transfers and deregister all items. Closing again does nothing."""
        try:  # noqa: SIM105 - contextlib is slow to import
            self._owner.close_store()
        except ClosedError:
            pass

    def __repr__(self) -> str:
        return f"<Store {self.name!r}>"
