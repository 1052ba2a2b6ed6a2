"""`nixlAgent`: NIXL's lower layer. Its semantics are the core's, in compat/core."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import towline
from nixl._descs import as_name, nixlRegDList, nixlRemoteDList, nixlXferDList, table_words
from nixl._enums import nixl_mem_t, nixl_status_t, nixl_thread_sync_t, nixl_xfer_op_t
from nixl._errors import argument_error, nixlInvalidParamError
from nixl._handles import PreparedList, Request, new_handle, release_request
from towline import TowlineError, _exit, _native

Text = str | bytes
Backends = Sequence[int]

DEFAULT_COMM_PORT = 8888
SUCCESS, IN_PROGRESS = nixl_status_t.NIXL_SUCCESS, nixl_status_t.NIXL_IN_PROG
NOT_FOUND = nixl_status_t.NIXL_ERR_NOT_FOUND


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


class _Engine(_native.NixlAgent, towline.Agent):
    """The core's agent. Once it has started, it is a Towline agent too."""

    def _open(self, name: str, options: object) -> None:
        """The core opens it, and late, because the interfaces may come with a backend."""

    def _close(self) -> None:
        self._flush_metadata()
        super()._close()


def _running(handle: Request) -> _native.NixlRequest:
    if (request := handle._request) is None:
        raise nixlInvalidParamError.because("the request handle has been released")
    return request


def _current_gpu() -> int:
    torch = sys.modules.get("torch")
    return int(torch.cuda.current_device()) if torch and torch.cuda.is_initialized() else -1


class nixlAgent:
    def __init__(self, name: Text, config: nixlAgentConfig, /) -> None:
        self._core = _Engine(as_name(name))
        if not name:
            raise ValueError("an agent needs a name")
        self._backends: dict[int, tuple[str, dict[str, str]]] = {}  # name and parameters
        self.listen_port = self._core._create(
            self._core.name,
            config.useListenThread,
            config.listenPort,
            config.captureTelemetry,
            config.etcdWatchTimeout.total_seconds(),
        )

    def __del__(self) -> None:
        if core := vars(self).get("_core"):
            core.close()

    @property
    def engine(self) -> towline.Agent:
        """The Towline agent beneath."""
        return self._core._start()

    # Backends

    def getAvailPlugins(self) -> list[str]:
        return _native.nixl_plugin_names()

    def getPluginParams(self, name: str, /) -> tuple[dict[str, str], list[str]]:
        return _native.nixl_describe_plugin(as_name(name))

    def getBackendParams(self, backend: int, /) -> tuple[dict[str, str], list[str]]:
        if backend not in self._backends:
            raise nixlInvalidParamError.because("the handle is not of a backend of this agent")
        name, parameters = self._backends[backend]
        return dict(parameters), self.getPluginParams(name)[1]

    def createBackend(self, name: str, parameters: Mapping[str, str], /) -> int:
        if not all(isinstance(text, Text) for item in parameters.items() for text in item):
            raise TypeError("a backend's parameters and their values must be text")
        given = {as_name(key): as_name(value) for key, value in parameters.items()}
        handle = self._core._create_backend(name := as_name(name), tuple(given.items()))
        self._backends[handle] = name, given
        return handle

    # Memory

    def registerMem(self, descs: nixlRegDList, backends: Backends = ()) -> nixl_status_t:
        """After any exception, even an interrupt, nothing is registered."""
        fields, is_done = descs._frozen(), [False]
        try:
            self._core._add_descs(fields, backends, is_done)
            return SUCCESS
        except BaseException:
            if is_done[0]:
                self._core._remove_descs(fields, backends, is_done)
            raise

    def deregisterMem(self, descs: nixlRegDList, backends: Backends = ()) -> nixl_status_t:
        """The memory is about to go, so it takes a second interrupt to stop waiting."""
        fields, is_done = descs._frozen(), [False]
        try:
            self._core._remove_descs(fields, backends, is_done)
        except KeyboardInterrupt:
            if not is_done[0]:  # an empty list waits behind the call that runs on
                self._core._remove_descs((fields[0], b"", 3, None), backends, is_done)
            raise
        return SUCCESS

    def queryMem(self, descs: nixlRegDList, backend: int) -> list[dict[str, str] | None]:
        return self._core._query(descs._frozen(), [backend])

    def prepMemView(self, dlist: nixlXferDList | nixlRemoteDList, backends: Backends = ()) -> int:
        """NIXL takes the thread's current device."""
        if isinstance(dlist, nixlRemoteDList):
            return self._core._create_view(dlist._fields(with_texts=True), _current_gpu())
        return self._core._create_view(dlist._fields(), -1)

    def releaseMemView(self, mvh: int) -> None:
        self._core._release_view(mvh)

    # Requests

    def prepXferDlist(self, *arguments: Any, backend: Backends = (), **named: Any) -> PreparedList:
        """Takes (agent_name, descs), (descs) for the local side, or (agent_name, mem_type, descs)
        with rows in an array; each may be followed by `backend`."""
        given = [
            *arguments,
            *(named[key] for key in ("agent_name", "mem_type", "descs") if key in named),
        ]
        name: Any = given.pop(0) if isinstance(given[0], str | bytes | bytearray) else ""
        if isinstance(given[-1], list | tuple):
            backend = given.pop()
        if isinstance(given[0], nixlXferDList):
            fields = given[0]._fields()
        else:
            width = 3 if given[1].shape[1:] == (3,) else 5
            fields = nixl_mem_t(given[0]), table_words(given[1], width), width, None
        owner = "" if name in ("NIXL_INIT_AGENT", b"NIXL_INIT_AGENT") else name
        handle: PreparedList = new_handle(_list=self._core._prepare_list(owner, fields, backend))
        return handle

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
        sides = local_side._list, local_indices, remote_side._list, remote_indices
        try:
            request = self._core._make_request(operation, *sides, notif_msg, skip_desc_merg)
        except (TypeError, TowlineError) as error:
            raise argument_error(error) from None
        handle: Request = new_handle(_request=request)
        return handle

    def createXferReq(
        self,
        operation: nixl_xfer_op_t,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: Text,
        notif_msg: Text = "",
        backend: Backends = (),
    ) -> Request:
        for descs in (local_descs, remote_descs):
            if not isinstance(descs, nixlXferDList):
                raise TypeError(f"expected a nixlXferDList, not {type(descs).__name__}")
        sides = local_descs._fields(), remote_descs._fields()
        try:
            request = self._core._create_request(
                operation, *sides, remote_agent, notif_msg, backend
            )
        except TowlineError as error:
            raise argument_error(error) from None
        handle: Request = new_handle(_request=request)
        return handle

    def postXferReq(self, reqh: Request, notif_msg: Text = "") -> nixl_status_t:
        try:
            (reqh._request or _running(reqh)).start(notif_msg or None)
        except TowlineError as error:
            raise argument_error(error) from None
        return IN_PROGRESS

    def getXferStatus(self, reqh: Request, /) -> nixl_status_t:
        return SUCCESS if (reqh._request or _running(reqh)).is_done() else IN_PROGRESS

    def getXferTelemetry(self, reqh: Request) -> nixlXferTelemetry:
        return nixlXferTelemetry(*_running(reqh).telemetry(self._core))

    def estimateXferCost(self, req_handle: Request) -> tuple[int, int, int]:
        """No estimate, in the form that NIXL gives when it has none."""
        return 0, 0, -1

    def queryXferBackend(self, reqh: Request, /) -> int:
        return _running(reqh).backend()

    def releaseXferReq(self, reqh: Request, /) -> nixl_status_t:
        release_request(reqh)
        return SUCCESS

    def releasedDlistH(self, prepared: PreparedList, /) -> nixl_status_t:
        prepared._list = None
        return SUCCESS

    # Notifications

    def getNotifs(
        self, notif_map: Mapping[str, Sequence[bytes]], backends: Backends = ()
    ) -> dict[str, list[bytes]]:
        merged = {name: list(old) for name, old in notif_map.items()} if notif_map else {}
        engine = self._core if self._backends else self._core._start()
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
            if _exit.is_pool_worker and (name := as_name(remote_agent)) != self._core.name:
                self.engine.peer(name).notify(msg)  # which makes sure that it leaves the process
            else:
                self._core._notify(remote_agent, msg)
        except TowlineError as error:
            raise argument_error(error) from None
        return SUCCESS

    # Metadata

    def getLocalMD(self) -> bytes:
        return self._core._export()

    def getLocalPartialMD(
        self, descs: nixlRegDList, inc_conn_info: bool = False, backends: Backends = ()
    ) -> bytes:
        return self._core._export(descs._fields())

    def loadRemoteMD(self, metadata: bytes, /) -> bytes:
        return self._core._load(metadata)

    def invalidateRemoteMD(self, name: Text, /) -> nixl_status_t:
        return SUCCESS if self._core._remove_peer(name) else NOT_FOUND

    def checkRemoteMD(self, name: Text, descs: nixlXferDList, /) -> nixl_status_t:
        return SUCCESS if self._core._check_peer(name, descs._fields()) else NOT_FOUND

    def makeConnection(self, name: Text, backends: Backends = (), /) -> nixl_status_t:
        self._core._connect_peer(name)
        return SUCCESS

    def sendLocalMD(self, ip_addr: str = "", port: int = 0) -> None:
        self._core._send_metadata(as_name(ip_addr), port, "")

    def sendLocalPartialMD(
        self,
        descs: nixlRegDList,
        inc_conn_info: bool = False,
        backends: Backends = (),
        ip_addr: str = "",
        port: int = 0,
        label: str = "",
    ) -> None:
        self._core._send_metadata(as_name(ip_addr), port, as_name(label), descs._fields())

    def invalidateLocalMD(self, ip_addr: str = "", port: int = 0) -> None:
        self._core._withdraw_metadata(as_name(ip_addr), port)

    def fetchRemoteMD(
        self, remote_agent: Text, ip_addr: str = "", port: int = 0, label: str = ""
    ) -> None:
        self._core._fetch_metadata(remote_agent, as_name(ip_addr), port, as_name(label))
