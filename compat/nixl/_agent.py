"""`nixlAgent`: NIXL's lower layer, on one Towline agent."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import towline
from nixl import _settings, _telemetry
from nixl._backends import PLUGINS, describe_plugin, storage_for
from nixl._background import (
    DEFAULT_COMM_PORT,
    MOST_REMEMBERED,
    BackgroundCalls,
    Fetches,
    address_of,
)
from nixl._descs import as_name, nixlRegDList, nixlRemoteDList, nixlXferDList, table_words
from nixl._enums import nixl_mem_t, nixl_status_t, nixl_thread_sync_t, nixl_xfer_op_t
from nixl._errors import (
    logger,
    nixlBackendError,
    nixlInvalidParamError,
    nixlNoTelemetryError,
    nixlNotFoundError,
    nixlNotPostedError,
    nixlNotSupportedError,
    nixlRemoteDisconnectError,
    translated,
)
from nixl._etcd import Etcd
from nixl._handles import Backend, PreparedList, Request, new_handle, release_request
from nixl._registrations import Registrations
from nixl._storage import STORES, Storage
from nixl._views import make_view
from towline import TowlineError

Text = str | bytes
Backends = Sequence[Backend]

SUCCESS, IN_PROGRESS = nixl_status_t.NIXL_SUCCESS, nixl_status_t.NIXL_IN_PROG
READ = nixl_xfer_op_t.NIXL_READ  # an enumeration's attributes are slow to look up
LOCAL_SIDE = ("", "NIXL_INIT_AGENT")
OWN_ENTRIES = "etcd"  # the background queue that keeps publishing and withdrawing in order
DRAM, VRAM = nixl_mem_t.DRAM_SEG, nixl_mem_t.VRAM_SEG


@dataclass
class nixlAgentConfig:
    """Only the listener, telemetry and etcd fields matter: Towline always progresses and locks."""

    useProgThread: bool = False
    useListenThread: bool = False
    listenPort: int = DEFAULT_COMM_PORT
    syncMode: nixl_thread_sync_t = nixl_thread_sync_t.NIXL_THREAD_SYNC_NONE
    numWorkers: int = 1
    pthrDelay: int = 0
    lthrDelay: int = 100_000
    captureTelemetry: bool = False
    etcdWatchTimeout: timedelta = timedelta(seconds=5)


@dataclass
class nixlXferTelemetry:
    """Times are microseconds; `startTime` is on the monotonic clock."""

    startTime: int = 0
    postDuration: int = 0
    xferDuration: int = 0
    totalBytes: int = 0
    descCount: int = 0


def _released(what: str) -> Exception:
    return nixlInvalidParamError.because(f"the {what} handle has been released")


def _blocks(owner: towline.Agent | towline.Peer, words: Any, width: int) -> towline.Blocks:
    """From rows of (address, length, device), and in a width of 5, (stride, count) too."""
    if len(words) == 3:
        return owner.blocks_at(words[0], words[1])
    with memoryview(words) as view:
        if width == 3:
            return owner.blocks_at(view[::3], view[1::3])
        return owner.blocks_at(view[::5], view[1::5], view[3::5], view[4::5])


def _forget_if_lost(peer: towline.Peer) -> bool:
    """NIXL's clients shake hands again only when a disconnected peer has been forgotten."""
    if is_lost := not peer.is_self and peer.state == "lost":
        peer.remove()
    return is_lost


class nixlAgent:
    def __init__(self, name: Text, config: nixlAgentConfig, /) -> None:
        self._started: towline.Agent | None = None
        self._registrations: dict[nixl_mem_t, Registrations]
        self._views: dict[int, towline.View] = {}
        self._name = as_name(name)
        if not self._name:
            raise ValueError("an agent needs a name")
        self.listen_port = config.listenPort if config.useListenThread else None
        self._has_telemetry = _telemetry.is_on(config.captureTelemetry)
        self._lock = threading.RLock()
        self._backends: dict[str, Backend] = {}
        self._notifiers: dict[Text, Callable[[Text], None]] = {}
        self._background = BackgroundCalls()
        self._opened_etcd: Etcd | None = None
        self._etcd_timeout = config.etcdWatchTimeout.total_seconds()
        self._fetches = Fetches()
        if config.useListenThread:
            self._start({})

    def __del__(self) -> None:
        if self._started is not None:
            self._started.close()

    def _start(self, parameters: Mapping[str, str]) -> towline.Agent:
        """Starts the Towline agent; late, because the interfaces may come with a backend."""
        with self._lock:
            if self._started is not None:
                if not _settings.chosen_devices(parameters):
                    return self._started
                if self._backends or self._started.stats()["peers"]:
                    raise nixlInvalidParamError.because(
                        "choose devices with the agent's first backend"
                    )
                self._started.close()
                self._started = self._opened_etcd = None
            try:
                engine = towline.Agent(self._name, **_settings.agent_options(parameters))
                if self.listen_port is not None:
                    self.listen_port = engine.listen(f":{self.listen_port}")
                _telemetry.export(engine)
            except TowlineError as error:
                raise nixlBackendError.because(error) from None
            self._registrations = {
                kind: Registrations(engine, on_gpu=kind == VRAM) for kind in (DRAM, VRAM)
            }
            self._started = engine
            return engine

    @property
    def engine(self) -> towline.Agent:
        """The Towline agent beneath."""
        return self._start({}) if self._started is None else self._started

    @property
    def _etcd(self) -> Etcd:
        with self._lock:
            if self._opened_etcd is None:
                self._opened_etcd = Etcd(self.engine, self._etcd_timeout)
            return self._opened_etcd

    def _peer(self, name: Text) -> towline.Peer:
        name = as_name(name)
        return self.engine.as_peer if name == self._name else self.engine.peer(name)

    # Backends

    def getAvailPlugins(self) -> list[str]:
        return list(PLUGINS)

    def getPluginParams(self, name: str, /) -> tuple[dict[str, str], list[str]]:
        return describe_plugin(name)

    def getBackendParams(self, backend: Backend, /) -> tuple[dict[str, str], list[str]]:
        return dict(backend.parameters), self.getPluginParams(backend.name)[1]

    def createBackend(self, name: str, parameters: Mapping[str, str], /) -> Backend:
        self.getPluginParams(name)
        if not all(isinstance(text, Text) for item in parameters.items() for text in item):
            raise TypeError("a backend's parameters and their values must be text")
        with self._lock:
            if name in self._backends:
                raise nixlInvalidParamError.because(f"backend {name!r} exists already")
            engine = self._start({} if name in STORES else parameters)
            try:
                storage = Storage(engine, name, parameters) if name in STORES else None
            except TowlineError as error:
                raise nixlBackendError.because(error) from None
            self._backends[name] = new_handle(
                name=name, parameters=dict(parameters), storage=storage
            )
            return self._backends[name]

    # Memory

    def _registered(self, mem_type: nixl_mem_t) -> Registrations:
        if not self._backends:
            raise nixlNotFoundError.because("the agent has no backend; create one first")
        return self._registrations[VRAM if mem_type == VRAM else DRAM]

    def _registry(self, mem_type: nixl_mem_t, backends: Backends) -> Registrations | Storage:
        if mem_type in (DRAM, VRAM):
            return self._registered(mem_type)
        return storage_for(mem_type, backends or self._backends.values())[1]

    def registerMem(self, descs: nixlRegDList, backends: Backends = ()) -> nixl_status_t:
        try:
            self._registry(descs.getType(), backends).add(descs)
        except TowlineError as error:
            raise nixlBackendError.because(error) from None
        return SUCCESS

    def deregisterMem(self, descs: nixlRegDList, backends: Backends = ()) -> nixl_status_t:
        try:
            self._registry(descs.getType(), backends).remove(descs)
        except towline.BusyError as error:
            raise nixlBackendError.because(error) from None
        return SUCCESS

    def queryMem(self, descs: nixlRegDList, backend: Backend) -> list[dict[str, str] | None]:
        if backend.storage is None:
            raise nixlNotSupportedError.because("only storage can be queried")
        try:
            return backend.storage.query(descs)
        except TowlineError as error:
            raise nixlBackendError.because(error) from None

    def prepMemView(self, dlist: nixlXferDList | nixlRemoteDList, backends: Backends = ()) -> int:
        try:
            view = make_view(self.engine, dlist, self._peer)
        except TowlineError as error:
            raise translated(error) from None
        self._views[view.handle] = view
        return view.handle

    def releaseMemView(self, mvh: int) -> None:
        if (view := self._views.pop(mvh, None)) is None:
            logger.warning("%#x is not a memory view of this agent", mvh)
        else:
            view.release()

    # Requests

    def _prepare(
        self, name: str, mem_type: nixl_mem_t, words: Any, width: int, backends: Backends
    ) -> PreparedList:
        prepared: PreparedList = new_handle(_store=None)
        try:
            owner = prepared._owner = None if name in LOCAL_SIDE else self._peer(name)
            if mem_type in (DRAM, VRAM):
                prepared._blocks = _blocks(owner or self.engine, words, width)
                return prepared
            prepared._store, storage = storage_for(mem_type, backends or self._backends.values())
            if owner and not owner.is_self:
                raise nixlNotSupportedError.because("storage is reached under the agent's own name")
            prepared._blocks = storage.blocks(words, width)
            return prepared
        except TowlineError as error:
            raise translated(error) from None

    def prepXferDlist(self, *arguments: Any, backend: Backends = (), **named: Any) -> PreparedList:
        """Takes (agent_name, descs), (descs) for the local side, or (agent_name, mem_type, descs)
        with rows in an array; each may be followed by `backend`."""
        given = [
            *arguments,
            *(named[key] for key in ("agent_name", "mem_type", "descs") if key in named),
        ]
        name = as_name(given.pop(0)) if isinstance(given[0], str | bytes) else ""
        if isinstance(given[-1], list | tuple):
            backend = given.pop()
        if isinstance(given[0], nixlXferDList):
            return self._prepare(name, given[0].getType(), given[0]._words, 3, backend)
        width = 3 if given[1].shape[1:] == (3,) else 5
        return self._prepare(
            name, nixl_mem_t(given[0]), table_words(given[1], width), width, backend
        )

    def _fill_request(
        self,
        request: Request,
        operation: nixl_xfer_op_t,
        local: PreparedList,
        here: Any,
        remote: PreparedList,
        there: Any,
        message: Text,
    ) -> None:
        """`here` and `there` are indices into the two lists, or `...` for all of each."""
        ours, theirs, peer = local._blocks, remote._blocks, remote._owner
        if ours is None or theirs is None:
            raise _released("list")
        if local._owner is not None or peer is None:
            raise nixlInvalidParamError.because(
                "the local list must be prepared for NIXL_INIT_AGENT, and the remote one for a name"
            )
        engine, notify = self._started or self.engine, message or None
        try:
            if operation == READ:
                request._transfer = engine._prepare_chosen(theirs, there, ours, here, notify)
            else:
                request._transfer = engine._prepare_chosen(ours, here, theirs, there, notify)
        except (towline.RangeError, TypeError) as error:
            raise nixlInvalidParamError.because(error) from None
        except TowlineError as error:
            raise translated(error) from None
        request._peer, request._store = peer, remote._store or local._store

    def makeXferReq(
        self,
        operation: nixl_xfer_op_t,
        local_side: PreparedList,
        local_indices: Any,
        remote_side: PreparedList,
        remote_indices: Any,
        notif_msg: Text = "",
        backend: Backends = (),
        skip_desc_merg: bool = False,
    ) -> Request:
        request: Request = new_handle()
        sides = local_side, local_indices, remote_side, remote_indices
        self._fill_request(request, operation, *sides, notif_msg)
        request._unmerged = len(local_indices) if skip_desc_merg else 0
        return request

    def createXferReq(
        self,
        operation: nixl_xfer_op_t,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: Text,
        notif_msg: Text = "",
        backend: Backends = (),
    ) -> Request:
        sides = []
        for name, descs in (("", local_descs), (as_name(remote_agent), remote_descs)):
            if not isinstance(descs, nixlXferDList):
                raise TypeError(f"expected a nixlXferDList, not {type(descs).__name__}")
            sides.append(self._prepare(name, descs._type, descs._words, 3, backend))
        request = self.makeXferReq(operation, sides[0], ..., sides[1], ..., notif_msg)
        request._unmerged = local_descs.descCount()
        return request

    def postXferReq(self, reqh: Request, notif_msg: Text = "") -> nixl_status_t:
        """Always "in progress", which some clients assert; the outcome comes from the status."""
        if (transfer := reqh._transfer) is None:
            raise _released("request")
        try:
            # NIXL's clients order transfers with their streams themselves.
            if notif_msg:
                transfer.post(notif_msg, None)
            else:
                transfer.post(after=None)
        except TowlineError as error:
            raise translated(error) from None
        return IN_PROGRESS

    def getXferStatus(self, reqh: Request, /) -> nixl_status_t:
        if (transfer := reqh._transfer) is None:
            raise _released("request")
        try:
            return SUCCESS if transfer.poll() else IN_PROGRESS
        except towline.ClosedError as error:
            raise translated(error) from None
        except TowlineError as error:
            if transfer.state == "new":
                raise nixlNotPostedError.because(error) from None
            if reqh._store:
                raise nixlBackendError.because(error) from None
            if _forget_if_lost(reqh._peer):
                raise nixlRemoteDisconnectError.because(error) from None
            raise translated(error) from None

    def getXferTelemetry(self, reqh: Request) -> nixlXferTelemetry:
        # vLLM's object tier asks after each transfer, unguarded, without turning telemetry on.
        if not self._has_telemetry and not reqh._store:
            raise nixlNoTelemetryError.because("create the agent with capture_telemetry=True")
        self.getXferStatus(reqh)
        if (transfer := reqh._transfer) is None:
            raise _released("request")
        start = transfer.posted_at or 0
        # Clients divide by the durations, so they are never zero.
        durations = transfer.post_duration or 0, transfer.duration or time.monotonic() - start
        posting, moving = (max(round(seconds * 1e6), 1) for seconds in durations)
        count = getattr(reqh, "_unmerged", 0) or transfer.segments
        return nixlXferTelemetry(int(start * 1e6), posting, moving, transfer.nbytes, count)

    def estimateXferCost(self, req_handle: Request) -> tuple[int, int, int]:
        """No estimate, in the form that NIXL gives when it has none."""
        return 0, 0, -1

    def queryXferBackend(self, reqh: Request, /) -> Backend:
        return reqh._store or self._backends.get("UCX") or next(iter(self._backends.values()))

    def releaseXferReq(self, reqh: Request, /) -> nixl_status_t:
        release_request(reqh)
        return SUCCESS

    def releasedDlistH(self, prepared: PreparedList, /) -> nixl_status_t:
        prepared._blocks = None
        return SUCCESS

    # Notifications

    def getNotifs(
        self, notif_map: Mapping[str, Sequence[bytes]], backends: Backends = ()
    ) -> dict[str, list[bytes]]:
        merged = {name: list(old) for name, old in notif_map.items()} if notif_map else {}
        engine = self._started or self.engine
        arrived: list[towline.Notification] = []
        try:
            engine._take_notifications(arrived, 0)
            latest = None
            for each in arrived:
                if each.sender is not latest:  # a run from one sender shares the string
                    messages = merged.setdefault(latest := each.sender, [])
                messages.append(each.message)
            return merged
        except BaseException:
            engine._put_back(arrived)
            raise

    def genNotif(self, remote_agent: Text, msg: Text, backends: Backends = ()) -> nixl_status_t:
        try:
            try:
                self._notifiers[remote_agent](msg)
            except (KeyError, towline.StaleError):  # not cached, or removed or replaced since
                self._notifiers.pop(remote_agent, None)
                if len(self._notifiers) >= MOST_REMEMBERED:
                    self._notifiers.clear()
                notify = self._notifiers[remote_agent] = self._peer(remote_agent)._notifier()
                notify(msg)
        except TowlineError as error:
            raise translated(error) from None
        return SUCCESS

    # Metadata

    def getLocalMD(self) -> bytes:
        return self.engine.metadata()

    def getLocalPartialMD(
        self, descs: nixlRegDList, inc_conn_info: bool = False, backends: Backends = ()
    ) -> bytes:
        """The metadata always has the connection details, which are small."""
        return self.engine.metadata(self._registered(descs.getType()).regions_of(descs))

    def loadRemoteMD(self, metadata: bytes, /) -> bytes:
        try:
            peer = self.engine.connect(metadata)
        except TowlineError as error:
            raise translated(error) from None
        if peer.name == self._name:
            if not peer.is_self:
                peer.remove()
            raise nixlInvalidParamError.because(f"{peer.name!r} is this agent's own name")
        return peer.name.encode()

    def invalidateRemoteMD(self, name: Text, /) -> nixl_status_t:
        text = as_name(name)
        for key in (text, text.encode()):
            self._notifiers.pop(key, None)
        self._fetches.failures.pop(text, None)
        try:
            if self._opened_etcd:
                self._opened_etcd.forget(text)
            self.engine.peer(text).remove()
        except (towline.NotFoundError, towline.ClosedError):
            return nixl_status_t.NIXL_ERR_NOT_FOUND
        return SUCCESS

    def checkRemoteMD(self, name: Text, descs: nixlXferDList, /) -> nixl_status_t:
        try:
            peer = self._peer(name)
            if not _forget_if_lost(peer):
                _blocks(peer, descs._words, 3)
                return SUCCESS
        except (towline.NotFoundError, towline.RangeError, towline.StaleError):
            pass
        # Clients poll this with no deadline, so a fetch that has failed must end the loop.
        if failure := self._fetches.failures.pop(as_name(name), None):
            raise translated(failure)
        self._fetches.pause_if_spinning(name)
        return nixl_status_t.NIXL_ERR_NOT_FOUND

    def makeConnection(self, name: Text, backends: Backends = (), /) -> nixl_status_t:
        try:
            self._peer(name).ping()
        except TowlineError as error:
            raise translated(error) from None
        return SUCCESS

    def sendLocalMD(self, ip_addr: str = "", port: int = 0) -> None:
        if address := address_of(ip_addr, port):
            self._background.start(address, partial(self.engine.announce, address))
        else:
            self._background.start(OWN_ENTRIES, self._etcd.directory.publish)

    def sendLocalPartialMD(
        self,
        descs: nixlRegDList,
        inc_conn_info: bool = False,
        backends: Backends = (),
        ip_addr: str = "",
        port: int = 0,
        label: str = "",
    ) -> None:
        regions = self._registered(descs.getType()).regions_of(descs)
        if address := address_of(ip_addr, port):
            self._background.start(address, partial(self.engine.announce, address, regions))
        elif label:
            self._background.start(
                OWN_ENTRIES, partial(self._etcd.directory.publish, regions, label)
            )
        else:
            raise nixlInvalidParamError.because(
                "partial metadata needs ip_addr, or a label in etcd"
            )

    def invalidateLocalMD(self, ip_addr: str = "", port: int = 0) -> None:
        if address := address_of(ip_addr, port):
            self._background.start(address, partial(self.engine.withdraw, address))
        else:
            self._background.start(OWN_ENTRIES, self._etcd.directory.withdraw)

    def fetchRemoteMD(
        self, remote_agent: Text, ip_addr: str = "", port: int = 0, label: str = ""
    ) -> None:
        name = as_name(remote_agent)
        if queue := address_of(ip_addr, port):
            fetch = partial(_fetch, self.engine, queue, name)
        else:
            self._etcd.want(name, label)
            queue, fetch = f"{name}\n{label}", partial(self._etcd.follow, name, label)
        self._background.start(queue, self._fetches.track(name, fetch))


def _fetch(engine: towline.Agent, address: str, name: str) -> None:
    if (found := engine.fetch(address).name) != name:
        raise towline.NotFoundError(f"the agent at {address} is {found!r}, not {name!r}")
