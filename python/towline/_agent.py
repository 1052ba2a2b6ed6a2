"""The agent's calls that are not on the data path; the extension has the others."""

from __future__ import annotations

import os
from time import monotonic

from towline import _native
from towline._asyncio import NotificationWaiter
from towline._directory import Directory
from towline._dtypes import describe_array
from towline._errors import ClosedError, InvalidError, RangeError
from towline._exit import Closing, close_at_exit
from towline._gpu import View
from towline._memory import locate, region_flags
from towline._metrics import Metrics
from towline._peer import Peer
from towline._region import Region, RegionList, Regions, ids_of
from towline._store import Store
from towline._threads import in_thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from towline._memory import Gpu
    from towline._native import Blocks, Integers, Kept, Notification, Transfer

    Range = tuple[int, int, bool, str | None, Gpu]  # address, size, read-only, name, GPU
    Option = str | bytes | int | float | os.PathLike[str] | Sequence[str | int] | set[int] | None


def _option_text(value: Option) -> str:
    if isinstance(value, list | tuple | set | frozenset | range):
        return ",".join(map(str, value))
    if isinstance(value, float):  # to the nanosecond, and never with an exponent
        return f"{value:.9f}".rstrip("0").rstrip(".")
    return os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)


def _option_pairs(options: dict[str, Option]) -> tuple[tuple[str, str], ...]:
    return tuple((key, _option_text(value)) for key, value in options.items() if value is not None)


class Agent(_native.Agent, Regions, Closing):
    """Owns registered memory, serves it to peers from its own thread, and starts transfers.

    Options are keyword arguments, such as `transports="tcp"` or `stall_timeout=5`; each defaults
    to the variable TOWLINE_<NAME>. The agent closes when nothing refers to it any more.
    """

    def __init__(self, name: str, **options: Option) -> None:
        self.name = name
        self._waiter = NotificationWaiter()
        self._open(name, _option_pairs(options))
        close_at_exit(self)

    def register(
        self,
        memory: object,
        name: str | None = None,
        *,
        read_only: bool = False,
        lease_only: bool = False,
    ) -> Region:
        """Register a contiguous tensor, array or buffer, and keep it alive until deregistered.

        It may be on the host or on a GPU. Memory that Python treats as read-only, such as `bytes`
        or a JAX array, is registered read-only. Peers reach a `lease_only` region through leases
        alone, and it is in no metadata.
        """
        keep, address, size, is_immutable, gpu = locate(memory)
        kept, read_only = (keep, describe_array(memory)), read_only or is_immutable
        owner = memory.obj if type(memory) is memoryview else memory
        return self._register_range((address, size, read_only, name, gpu), lease_only, kept, owner)

    def register_address(
        self,
        address: int,
        size: int,
        name: str | None = None,
        *,
        read_only: bool = False,
        lease_only: bool = False,
        gpu: Gpu = None,
        keep: object = None,
    ) -> Region:
        """Register raw memory, which must stay mapped until deregistered. Until then, hold `keep`.

        `gpu` is the number of the memory's GPU, "any" to have that looked up, or None.
        """
        address, size = address.__index__(), size.__index__()
        if not 0 <= address <= address + size < 1 << 64:
            raise RangeError(f"cannot register {size} bytes at {address:#x}")
        kept = None if keep is None else (keep, None)
        return self._register_range((address, size, read_only, name, gpu), lease_only, kept, keep)

    def _register_range(
        self, fields: Range, lease_only: bool, kept: Kept | None, owner: object
    ) -> Region:
        """Registers the range. After any exception, even an interrupt, nothing is registered."""
        address, size, read_only, name, gpu = fields
        made: list[int] = []
        try:
            self._register(
                address, size, region_flags(read_only, gpu, lease_only), name, kept, owner, made
            )
            if gpu == "any":
                return next(found for found in self.regions if found._id == made[0])
            return Region(self._as_owner(), (made[0], address, size, read_only, name, gpu))
        except BaseException:
            self._undo_registration(made)
            raise

    def register_addresses(
        self,
        addresses: Integers,
        sizes: Integers,
        *,
        read_only: bool = False,
        lease_only: bool = False,
        gpu: int | None = None,
    ) -> RegionList:
        """Register many ranges of raw memory, all or none, much faster than one by one."""
        made: list[bytearray] = []
        try:
            self._register_many(addresses, sizes, region_flags(read_only, gpu, lease_only), made)
            return RegionList(self._as_owner(), made[0], read_only, gpu)
        except BaseException:
            self._undo_registration(made)
            raise

    def view(self, parts: Iterable[Blocks | Region | None], gpu: int | None = None) -> View:
        """A view for kernels on `gpu`: an element for each block, and a hole for each None.

        It waits for the peers. `gpu` may be left out if the agent's GPU memory is all on one.
        """
        if gpu is None:
            own = {region.gpu for region in self.regions if region.gpu is not None}
            if len(own) != 1:
                raise InvalidError(f"say which GPU the view is for; the agent uses {len(own)}")
            gpu = own.pop()
        return View(self, parts, gpu)

    def metadata(self, regions: Iterable[Region] | None = None) -> bytes:
        """What a peer needs to reach all regions, or just the given ones. Keep it secret."""
        return self._export_metadata(ids_of(regions))

    def connect(self, metadata: bytes | bytearray | memoryview) -> Peer:
        """Load a peer's metadata, or refresh a known peer's. The link is made on first use."""
        return Peer(self._add_peer(metadata))

    def open_store(self, kind: str, **options: Option) -> Store:
        """Open "file", "s3" or "azure" storage. It stays open until it or the agent is closed."""
        return Store(self._open_store(kind, _option_pairs(options)))

    def open_directory(self, endpoints: Option = None, **options: Option) -> Directory:
        """Find peers by name, through etcd. Options default to the variables TOWLINE_ETCD_<NAME>.

        It stays open until it or the agent is closed.
        """
        return Directory(self._open_directory(_option_pairs(options | {"endpoints": endpoints})))

    def peer(self, name: str) -> Peer:
        """The current peer of that name."""
        return Peer(self._find_peer(name))

    def listen(self, address: str = "") -> int:
        """Serve metadata at "host:port" until the agent closes, and return the port.

        No host means the agent's `interfaces`; no port, or 0, picks one. Without the `secret`
        option, only this user's agents in this network namespace are served.
        """
        return self._listen(address)

    def fetch(self, address: str, timeout: float | None = 30) -> Peer:
        """Load the metadata of the agent that listens there, waiting for it to start if need be."""
        return Peer(self._fetch(address, timeout))

    def announce(
        self, address: str, regions: Iterable[Region] | None = None, timeout: float | None = 30
    ) -> None:
        """Have the agent that listens there load our metadata: all regions, or the given ones."""
        self._announce(address, ids_of(regions), timeout)

    def withdraw(self, address: str, timeout: float | None = 30) -> None:
        """Have the agent that listens there remove this one from its peers."""
        self._withdraw(address, timeout)

    async def fetch_async(self, address: str, timeout: float | None = 30) -> Peer:
        """`fetch`, in asyncio. Cancelling ends its tries."""
        return await in_thread(lambda: self.fetch(address, timeout))

    async def announce_async(
        self, address: str, regions: Iterable[Region] | None = None, timeout: float | None = 30
    ) -> None:
        """`announce`, in asyncio. Cancelling ends its tries, but one may have got through."""
        ids = ids_of(regions)
        await in_thread(lambda: self._announce(address, ids, timeout))

    async def withdraw_async(self, address: str, timeout: float | None = 30) -> None:
        """`withdraw`, in asyncio. Cancelling ends its tries, but one may have got through."""
        await in_thread(lambda: self.withdraw(address, timeout))

    @property
    def as_peer(self) -> Peer:
        """The agent itself, for code that treats every rank alike."""
        return Peer(self._as_owner())

    def notifications(self, timeout: float | None = 0) -> list[Notification]:
        """Take the notifications that have arrived, oldest first. If this raises, it takes none.

        Waits up to `timeout` seconds for the first; None waits for ever.
        """
        arrived: list[Notification] = []
        try:
            self._take_notifications(arrived, timeout)
            return arrived
        except BaseException:
            self._put_back(arrived)
            raise

    async def next_notifications(self) -> list[Notification]:
        """Wait in asyncio for at least one notification, and take all that have arrived."""
        start = monotonic()
        while not (arrived := self.notifications()):
            await self._waiter.pause(self, start)
        return arrived

    def stats(self) -> dict[str, int]:
        """Counts of regions, peers, live transfers, and waiting or lost notifications."""
        return self._describe()

    @property
    def metrics(self) -> Metrics:
        """Bytes, requests, errors, fallbacks and latencies, by peer and transport."""
        return Metrics(self)

    def close(self) -> None:
        """Fail running transfers and deregister everything. Closing again does nothing."""
        self._close()

    def __repr__(self) -> str:
        try:
            counts = self._describe()
        except ClosedError:
            return f"<Agent {self.name!r} closed>"
        return f"<Agent {self.name!r}: {counts['regions']} regions, {counts['peers']} peers>"


def wait_any(transfers: Iterable[Transfer], timeout: float | None = None) -> Transfer:
    """Return a transfer that has ended, well or badly. All must belong to one agent."""
    return _native.wait_any(transfers, timeout)
