"""Registered memory, and the ways to cut it into blocks."""

from __future__ import annotations

from array import array
from itertools import islice

from towline._dtypes import check_same_or_bytes, element_of
from towline._errors import (
    ClosedError,
    InvalidError,
    LimitError,
    MetadataError,
    NotFoundError,
    RangeError,
    TowlineError,
)
from towline._tensor import Tensor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Self

    from towline._dtypes import Element
    from towline._native import Blocks, Integers, Owner, RegionFields
    from towline._tensor import Shape

_TICKET_SIZE = 64
_MOST_REGIONS = 1 << 20


class Region:
    """Registered memory: the agent's own, or a peer's as its metadata describes it.

    As one side of a transfer it is a single block. Offsets and sizes are in bytes. `gpu` is the
    owner's number for the GPU that it is on, or None.
    """

    __slots__ = ("_id", "_owner", "address", "gpu", "name", "nbytes", "read_only")

    def __init__(self, owner: Owner, fields: RegionFields) -> None:
        self._owner = owner
        self._id, self.address, self.nbytes, self.read_only, self.name, self.gpu = fields

    def _layout(
        self, starts: Integers, sizes: Integers, strides: Integers, counts: Integers
    ) -> Blocks:
        return self._owner.layout(self._id, starts, sizes, strides, counts)

    def blocks(
        self, size: int, *, stride: int | None = None, offset: int = 0, count: int | None = None
    ) -> Blocks:
        """Blocks of `size` bytes, `stride` apart, from `offset`; by default, all that fit."""
        stride = size if stride is None else stride
        if count is None:
            if size <= 0 or stride <= 0:
                raise InvalidError(f"size and stride must be positive, not {size} and {stride}")
            # With no room for one block, a count of 1 makes the library raise the range error.
            room = self.nbytes - int(offset)
            count = max((room - int(size)) // int(stride) + 1, 1 if room else 0)
        return self._layout(offset, size, stride, count)

    def ranges(self, offsets: Integers, sizes: Integers) -> Blocks:
        """One block for each offset. `sizes` is one size for all, or one for each."""
        return self._layout(offsets, sizes, 0, 1)

    def tensor(self, shape: Shape | int | None = None, dtype: object = None) -> Tensor:
        """The region as a row-major array, to slice and permute. One count in `shape` may be -1.

        `dtype` is a dtype or an element's size in bytes. Both default to those of the tensor that
        this agent registered; for a peer's region or a lease, give both.
        """
        if shape is not None and dtype is not None:
            return Tensor._over(self._as_blocks(), shape, element_of(dtype))
        if not (known := self._registered_array()):
            raise InvalidError(f"give a shape and a dtype: {self!r} is no tensor of this agent")
        element = known[1] if dtype is None else element_of(dtype)
        return Tensor._over(self._as_blocks(), known[0] if shape is None else shape, element)

    def _registered_array(self) -> tuple[tuple[int, ...], Element] | None:
        kept = self._owner.agent._kept.get(self._id)
        return kept[1] if kept else None

    @property
    def _dtype(self) -> str | None:
        known = self._registered_array()
        return known[1][1] if known else None

    def _check_pair(self, into: object) -> None:
        """Called by the extension before it makes a transfer: refuses unequal dtypes."""
        if self._id in self._owner.agent._kept and isinstance(into, (Region, Tensor)):
            check_same_or_bytes(self._dtype, into._dtype)

    def __getitem__(self, span: slice) -> Blocks:
        """A range of bytes, as one block. Unlike a list's slice, it is never cut to fit."""
        if not isinstance(span, slice) or span.step not in (None, 1):
            raise TypeError("index a Region with a range of bytes, or use blocks(size)[indices]")
        start = 0 if span.start is None else span.start
        stop = self.nbytes if span.stop is None else span.stop
        if not 0 <= start <= stop:
            raise RangeError(f"[{start}:{stop}] is not a range of bytes in {self!r}")
        return self._layout(start, stop - start, 0, 1)

    def _as_blocks(self) -> Blocks:
        return self._layout(0, self.nbytes, 0, 1)

    def deregister(self) -> None:
        """End all access to the agent's own region, or a store's. Doing it again does nothing.

        BusyError means that a frozen peer still has its GPU memory mapped; try again later.
        """
        try:
            self._deregister()
        except (NotFoundError, ClosedError):
            pass
        except TowlineError:
            raise
        except BaseException:
            if self._id in self._owner.agent._kept:
                raise
            # Nothing holds raw memory, which the caller's `finally` may be about to free.
            try:  # noqa: SIM105 - contextlib is slow to import
                self._deregister()
            except TowlineError:
                pass
            raise

    def _deregister(self) -> None:
        owner, _, is_own = self._owner.identify()
        if not is_own:
            raise InvalidError(f"only '{owner}' can deregister {self!r}")
        self._owner.agent._deregister(self._id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.deregister()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Region) and other._id == self._id

    def __hash__(self) -> int:
        return hash(self._id)

    def __repr__(self) -> str:
        label = repr(self.name) if self.name else f"at {self.address:#x}"
        rights = (f" on GPU {self.gpu}" if self.gpu is not None else "") + (
            ", read-only" if self.read_only else ""
        )
        return f"<Region {label} of {self._owner.identify()[0]!r}: {self.nbytes} bytes{rights}>"


def ids_of(regions: Iterable[Region] | None) -> bytes | None:
    if regions is None:
        return None
    ids = array("Q", (region._id for region in islice(regions, _MOST_REGIONS + 1)))
    if len(ids) > _MOST_REGIONS:
        raise LimitError(f"metadata holds at most {_MOST_REGIONS} regions; name each one once")
    return ids.tobytes()


class _LeasedRegion(Region):
    """A lease's blocks end to end, as its holder sees them."""

    __slots__ = ("_ticket",)

    def __init__(self, owner: Owner, ticket: bytes) -> None:
        size, read_only, gpu = owner.describe_ticket(ticket)
        super().__init__(owner, (hash(ticket) % (1 << 64), 0, size, read_only, None, gpu))
        self._ticket = ticket

    def _layout(
        self, starts: Integers, sizes: Integers, strides: Integers, counts: Integers
    ) -> Blocks:
        return self._owner.redeem(self._ticket, starts, sizes, strides, counts)

    def _deregister(self) -> None:
        raise InvalidError(f"{self!r} ends with its lease, which only its owner can revoke")

    def __repr__(self) -> str:
        return f"<Region leased from {self._owner.identify()[0]!r}: {self.nbytes} bytes>"


class RegionList:
    """Regions that were registered together. Each becomes an object only when it is asked for."""

    __slots__ = ("_gpu", "_owner", "_read_only", "_table")

    def __init__(self, owner: Owner, table: bytearray, read_only: bool, gpu: int | None) -> None:
        self._owner, self._table = owner, memoryview(table).cast("Q")
        self._read_only, self._gpu = read_only, gpu

    def __len__(self) -> int:
        return len(self._table) // 3

    def __getitem__(self, index: int) -> Region:
        address, size, region = self._table[range(len(self))[index] :: len(self)]
        return Region(self._owner, (region, address, size, self._read_only, None, self._gpu))


class Regions:
    """What an agent and a peer have in common: regions, by name and by address."""

    __slots__ = ()

    def _as_owner(self) -> Owner:
        raise NotImplementedError

    @property
    def regions(self) -> list[Region]:
        """All regions, oldest first."""
        owner = self._as_owner()
        return [Region(owner, fields) for fields in owner.list_regions()]

    def __getitem__(self, name: str) -> Region:
        owner = self._as_owner()
        return Region(owner, owner.find_region(name))

    def __contains__(self, name: str) -> bool:
        try:
            self._as_owner().find_region(name)
        except NotFoundError:
            return False
        return True

    def redeem(self, ticket: bytes | bytearray | memoryview) -> Region:
        """The blocks of one of this owner's leases, end to end, as a region. Nothing is sent.

        A transfer that comes after the lease has ended raises LeaseEndedError.
        """
        if (size := memoryview(ticket).nbytes) > 1 << 20:  # not worth a copy
            raise MetadataError(f"a ticket has {_TICKET_SIZE} bytes, not {size}")
        return _LeasedRegion(self._as_owner(), bytes(memoryview(ticket)))

    def blocks_at(
        self, addresses: Integers, sizes: Integers, strides: Integers = 0, counts: Integers = 1
    ) -> Blocks:
        """Blocks by address, in any regions. Each row is `count` blocks, `stride` apart.

        Each argument is one number for all rows, or one for each. Rows are never expanded.
        """
        return self._as_owner().layout(0, addresses, sizes, strides, counts)
