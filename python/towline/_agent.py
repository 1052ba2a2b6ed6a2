"""The agent: the calls that are not on the data path. The others are in the extension."""

from __future__ import annotations

import atexit
import os
from weakref import WeakSet

from towline import _native
from towline._directory import Directory
from towline._errors import ClosedError, InvalidError, NotFoundError, RangeError, begin_exit
from towline._gpu import View
from towline._memory import locate, region_flags, shape_of
from towline._metrics import Metrics
from towline._peer import Peer
from towline._region import Region, RegionList, Regions, ids_of
from towline._store import Store

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from typing import Self

    from towline._memory import Gpu
    from towline._native import Blocks, Integers, Notification, Transfer

    Option = str | bytes | int | float | os.PathLike[str] | Sequence[str] | None

_open_agents: WeakSet[Agent] = WeakSet()


@atexit.register
def _close_all() -> None:
    """Before the interpreter frees registered memory, and so that last notifications get out."""
    begin_exit()
    for agent in list(_open_agents):
        agent.close()


def _option_text(value: Option) -> str:
    if isinstance(value, list | tuple):
        return ",".join(value)
    if isinstance(value, float):  # to the nanosecond, and never with an exponent
        return f"{value:.9f}".rstrip("0").rstrip(".")
    return os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)


def _option_pairs(options: dict[str, Option]) -> tuple[tuple[str, str], ...]:
    return tuple((key, _option_text(value)) for key, value in options.items() if value is not None)


class Agent(_native.Agent, Regions):
    """Owns registered memory, serves it to peers from its own thread, and starts transfers.

    Options are keyword arguments, such as `transports="tcp"` or `stall_timeout=5`; each defaults
    to the variable TOWLINE_<NAME>. The agent closes when nothing refers to it any more.
    """

    def __init__(self, name: str, **options: Option) -> None:
        self.name = name
        self._kept: dict[int, object] = {}
        self._shapes: dict[int, tuple[tuple[int, ...], int] | None] = {}
        self._open(name, _option_pairs(options))
        _open_agents.add(self)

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
        shape = shape_of(memory)
        region = self.register_address(
            address,
            size,
            name,
            read_only=read_only or is_immutable,
            lease_only=lease_only,
            gpu=gpu,
            keep=keep,
        )
        self._shapes[region._id] = shape
        return region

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
        """Register raw memory. It must stay mapped until deregistered; so long is `keep` held.

        `gpu` is the number of the GPU that it is on, "any" to have that looked up, or None.
        """
        address, size = address.__index__(), size.__index__()
        if not 0 <= address <= address + size < 1 << 64:
            raise RangeError(f"cannot register {size} bytes at {address:#x}")
        region = self._register(address, size, region_flags(read_only, gpu, lease_only), name)
        if keep is not None:
            self._kept[region] = keep
        if gpu == "any":
            return next(found for found in self.regions if found._id == region)
        return Region(self._as_owner(), (region, address, size, read_only, name, gpu))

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
        table = self._register_many(addresses, sizes, region_flags(read_only, gpu, lease_only))
        return RegionList(self._as_owner(), table, read_only, gpu)

    def _forget(self, region: int) -> None:
        try:  # noqa: SIM105 - contextlib is slow to import
            self._deregister(region)
        except NotFoundError:  # as when an earlier try found it busy
            pass
        self._kept.pop(region, None)
        self._shapes.pop(region, None)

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

    @property
    def as_peer(self) -> Peer:
        """The agent itself, for code that treats every rank alike."""
        return Peer(self._as_owner())

    async def next_notifications(self) -> list[Notification]:
        """Wait in asyncio for at least one notification, and take all that have arrived."""
        from towline._asyncio import readable

        while not (arrived := self.notifications()):
            await readable(self.fileno())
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
        self._kept = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self._close()  # runs before the attributes that keep registered memory alive are cleared

    def __repr__(self) -> str:
        try:
            counts = self._describe()
        except ClosedError:
            return f"<Agent {self.name!r} closed>"
        return f"<Agent {self.name!r}: {counts['regions']} regions, {counts['peers']} peers>"


def wait_any(transfers: Iterable[Transfer], timeout: float | None = None) -> Transfer:
    """Return a transfer that has ended, well or badly. All must belong to one agent."""
    return _native.wait_any(tuple(transfers), timeout)
