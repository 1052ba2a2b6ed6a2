"""NIXL's upper layer. It reaches `nixlAgent` through `agent.agent` on every call, because clients
replace that attribute. Parameter names and defaults are part of the API."""

# ruff: noqa: B006

from __future__ import annotations

import pickle
import threading
from enum import Enum
from typing import Any

from nixl import _bindings as nixlBind
from nixl._agent import DEFAULT_COMM_PORT, SUCCESS, Text, nixlAgent
from nixl._convert import MEMORY_TYPES, convert, convert_or_none
from nixl._descs import as_bytes, as_name, is_table
from nixl._errors import argument_error, logger
from nixl._handles import PreparedList, Request, alias_of, release_request
from nixl._pickles import deserialize
from towline import TowlineError

__all__ = [
    "DEFAULT_COMM_PORT",
    "logger",
    "nixlBind",
    "nixl_agent",
    "nixl_agent_config",
    "nixl_backend_handle",
    "nixl_prepped_dlist_handle",
    "nixl_thread_sync_t",
    "nixl_xfer_handle",
]

nixl_backend_handle = int
_allocate = object.__new__  # without __init__, whose call is a tenth of a small request's cost
_THREAD_COUNTS = dict.fromkeys(("UCX", "LIBFABRIC", "OBJ"), "num_threads") | {
    "GDS_MT": "thread_count"
}


class nixl_thread_sync_t(Enum):
    """The values are members of the lower layer's enumeration."""

    NIXL_THREAD_SYNC_NONE = nixlBind.NIXL_THREAD_SYNC_NONE
    NIXL_THREAD_SYNC_STRICT = nixlBind.NIXL_THREAD_SYNC_STRICT
    NIXL_THREAD_SYNC_RW = nixlBind.NIXL_THREAD_SYNC_RW
    NIXL_THREAD_SYNC_DEFAULT = nixlBind.NIXL_THREAD_SYNC_DEFAULT


class _OwnedHandle:
    """Holds the lower agent, so the handle may outlive its `nixl_agent`."""

    __slots__ = ("_agent",)
    _agent: nixlAgent
    _HELD: str  # the slot that releasing empties

    @property
    def _handle(self) -> Any:
        """What NIXL's own handles pass to the lower agent."""
        return alias_of(self)

    @property
    def _released(self) -> bool:
        return getattr(self, self._HELD) is None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({id(self):#x}, released={self._released})"


class nixl_prepped_dlist_handle(_OwnedHandle):
    __slots__ = ("_list",)
    _HELD = "_list"

    def __init__(self, agent: nixlAgent, value: PreparedList) -> None:
        self._agent = agent
        self._list = value._list

    def release(self) -> None:
        self._list = None


class nixl_xfer_handle(_OwnedHandle):
    __slots__ = ("_request",)
    _HELD = "_request"

    def __init__(self, agent: nixlAgent, value: Request) -> None:
        self._agent = agent
        self._request = value._request

    release = __del__ = release_request


class nixl_agent_config:
    def __init__(
        self,
        enable_prog_thread: bool = True,
        enable_listen_thread: bool = False,
        listen_port: int = DEFAULT_COMM_PORT,
        capture_telemetry: bool = False,
        num_threads: int = 0,
        backends: list[str] = ["UCX"],
        sync_mode: nixl_thread_sync_t | None = None,
    ) -> None:
        if sync_mode is not None and not isinstance(sync_mode, nixl_thread_sync_t):
            raise TypeError(f"sync_mode must be a nixl_thread_sync_t, not {sync_mode!r}")
        self.enable_pthread = enable_prog_thread
        self.enable_listen = enable_listen_thread
        self.port = listen_port
        self.capture_telemetry = capture_telemetry
        self.num_threads = num_threads
        self.backends = list(backends)
        self.sync_mode = sync_mode


class nixl_agent:
    def __init__(
        self,
        agent_name: str,
        nixl_conf: nixl_agent_config | None = None,
        instantiate_all: bool = False,
    ) -> None:
        config = nixl_conf or nixl_agent_config()
        lower = nixlBind.nixlAgentConfig(config.enable_pthread, config.enable_listen, config.port)
        usual = nixlBind.NIXL_THREAD_SYNC_STRICT if config.enable_listen else lower.syncMode
        lower.syncMode = config.sync_mode.value if config.sync_mode else usual
        lower.captureTelemetry = config.capture_telemetry
        self.agent = nixlBind.nixlAgent(agent_name, lower)
        self.name = agent_name
        self.notifs: dict[str, list[bytes]] = {}
        self._unmerged: dict[str, list[bytes]] = {}  # taken, and not yet in `notifs`
        self._notifs_lock = threading.RLock()
        self.backends: dict[str, int] = {}
        self.backend_mems: dict[str, list[str]] = {}
        self.backend_options: dict[str, dict[str, str]] = {}
        self.plugin_b_options: dict[str, dict[str, str]] = {}
        self.plugin_mem_types: dict[str, list[str]] = {}
        self.nixl_mems = dict(MEMORY_TYPES)
        self.nixl_ops = {"WRITE": nixlBind.NIXL_WRITE, "READ": nixlBind.NIXL_READ}
        self.plugin_list = self.agent.getAvailPlugins()
        for backend in self.plugin_list if instantiate_all and not nixl_conf else config.backends:
            if backend in self.plugin_list:
                key = _THREAD_COUNTS.get(backend) if config.num_threads > 0 else None
                self.create_backend(backend, {key: str(config.num_threads)} if key else {})
            else:
                logger.warning("skipping backend %s, which Towline does not have", backend)

    def _handles(self, backends: list[str] | None) -> list[int]:
        return [self.backends[name] for name in backends] if backends else []

    # Backends

    def get_plugin_list(self) -> list[str]:
        return self.plugin_list

    def _describe_plugin(self, name: str) -> tuple[dict[str, str], list[str]]:
        if name not in self.plugin_list:
            return {}, []
        options, mem_types = self.agent.getPluginParams(name)
        self.plugin_b_options[name], self.plugin_mem_types[name] = options, mem_types
        return options, mem_types

    def get_plugin_mem_types(self, backend: str) -> list[str]:
        return self._describe_plugin(backend)[1]

    def get_plugin_params(self, backend: str) -> dict[str, str]:
        return self._describe_plugin(backend)[0]

    def get_backend_mem_types(self, backend: str) -> list[str]:
        return self.backend_mems.get(backend, [])

    def get_backend_params(self, backend: str) -> dict[str, str]:
        return self.backend_options.get(backend, {})

    def create_backend(self, backend: str, initParams: dict[str, str] = {}) -> None:
        self.backends[backend] = handle = self.agent.createBackend(backend, initParams)
        self.backend_options[backend], self.backend_mems[backend] = self.agent.getBackendParams(
            handle
        )

    # Descriptors

    def get_xfer_descs(
        self, descs: Any, mem_type: str | None = None
    ) -> nixlBind.nixlXferDList | None:
        """From tensors, tuples of (address, length, device) or an N x 3 array; else None."""
        return convert_or_none(nixlBind.nixlXferDList, descs, mem_type)

    def get_reg_descs(
        self, descs: Any, mem_type: str | None = None
    ) -> nixlBind.nixlRegDList | None:
        """From tensors, tuples of (address, length, device, meta) or an N x 3 array; else None."""
        return convert_or_none(nixlBind.nixlRegDList, descs, mem_type)

    def get_remote_descs(
        self, descs: Any, mem_type: str | None = None
    ) -> nixlBind.nixlRemoteDList | None:
        """From tuples of (address, length, device, agent name); else None."""
        return convert_or_none(nixlBind.nixlRemoteDList, descs, mem_type)

    def get_serialized_descs(self, descs: Any) -> bytes:
        return pickle.dumps(descs)

    def deserialize_descs(self, serialized_descs: bytes) -> Any:
        """Accepts descriptor lists and plain data, and nothing that would run code."""
        return deserialize(serialized_descs)

    # Memory

    def register_memory(
        self, reg_list: Any, mem_type: str | None = None, backends: list[str] = []
    ) -> nixlBind.nixlRegDList:
        descs = convert(nixlBind.nixlRegDList, reg_list, mem_type)
        self.agent.registerMem(descs, self._handles(backends))
        return descs

    def deregister_memory(
        self, dereg_list: nixlBind.nixlRegDList, backends: list[str] = []
    ) -> None:
        descs = convert(nixlBind.nixlRegDList, dereg_list, None)
        self.agent.deregisterMem(descs, self._handles(backends))

    def query_memory(
        self, reg_list: Any, backend: str, mem_type: str | None = None
    ) -> list[dict[str, str] | None]:
        if backend not in self.backends:
            raise ValueError(
                f"backend {backend!r} has not been created; there is {list(self.backends)}"
            )
        descs = convert(nixlBind.nixlRegDList, reg_list, mem_type)
        return self.agent.queryMem(descs, self.backends[backend])

    def prep_mem_view(self, dlist: Any, *, backends: list[str] | None = None) -> int:
        return self.agent.prepMemView(dlist, self._handles(backends))

    def release_mem_view(self, mvh: int) -> None:
        self.agent.releaseMemView(mvh)

    # Transfers

    def prep_xfer_dlist(
        self,
        agent_name: Text,
        xfer_list: Any,
        mem_type: str | None = None,
        backends: list[str] = [],
    ) -> nixl_prepped_dlist_handle:
        """Also takes N x 5 rows of (address, length, device, stride, count)."""
        descs: tuple[Any, ...]
        if is_table(xfer_list) and mem_type is not None:
            descs = self.nixl_mems[mem_type], xfer_list
        else:
            descs = (convert(nixlBind.nixlXferDList, xfer_list, mem_type),)
        prepared = self.agent.prepXferDlist(agent_name, *descs, self._handles(backends))
        return nixl_prepped_dlist_handle(self.agent, prepared)

    def make_prepped_xfer(
        self,
        operation: str,
        local_xfer_side: nixl_prepped_dlist_handle,
        local_indices: Any,
        remote_xfer_side: nixl_prepped_dlist_handle,
        remote_indices: Any,
        notif_msg: Text = b"",
        backends: list[str] = [],
        skip_desc_merge: bool = False,
    ) -> nixl_xfer_handle:
        if backends:
            self._handles(backends)  # refuses unknown names; the lists have chosen the backend
        agent, local, remote = self.agent, local_xfer_side._list, remote_xfer_side._list
        make, op = agent._core._make_request, self.nixl_ops[operation]
        try:
            made = make(
                op, local, local_indices, remote, remote_indices, notif_msg, skip_desc_merge
            )
        except (TypeError, TowlineError) as error:
            raise argument_error(error) from None
        handle = _allocate(nixl_xfer_handle)
        handle._request, handle._agent = made, agent
        return handle

    def initialize_xfer(
        self,
        operation: str,
        local_descs: nixlBind.nixlXferDList,
        remote_descs: nixlBind.nixlXferDList,
        remote_agent: Text,
        notif_msg: Text = b"",
        backends: list[str] = [],
    ) -> nixl_xfer_handle:
        direction, handles = self.nixl_ops[operation], self._handles(backends)
        request = self.agent.createXferReq(
            direction, local_descs, remote_descs, remote_agent, notif_msg, handles
        )
        return nixl_xfer_handle(self.agent, request)

    def transfer(self, handle: nixl_xfer_handle, notif_msg: Text = b"") -> str:
        self.agent.postXferReq(handle, notif_msg)
        return "PROC"

    def check_xfer_state(self, handle: nixl_xfer_handle) -> str:
        """Gives "DONE" or "PROC", and raises if the transfer failed."""
        return "DONE" if self.agent.getXferStatus(handle) is SUCCESS else "PROC"

    def get_xfer_telemetry(self, handle: nixl_xfer_handle) -> nixlBind.nixlXferTelemetry:
        return self.agent.getXferTelemetry(handle)

    def estimate_xfer_cost(self, req_handle: nixl_xfer_handle) -> tuple[int, int, str]:
        duration, margin, _ = self.agent.estimateXferCost(req_handle)
        return duration, margin, "UNKNOWN"

    def query_xfer_backend(self, handle: nixl_xfer_handle) -> str:
        return self.agent._backends[self.agent.queryXferBackend(handle)][0]

    def release_xfer_handle(self, handle: nixl_xfer_handle) -> None:
        handle.release()

    def release_dlist_handle(self, handle: nixl_prepped_dlist_handle) -> None:
        handle.release()

    # Notifications

    def send_notif(
        self, remote_agent_name: Text, notif_msg: Text, backend: str | None = None
    ) -> None:
        self.agent.genNotif(
            remote_agent_name, notif_msg, (self.backends[backend],) if backend else ()
        )

    def get_new_notifs(self, backends: list[str] = []) -> dict[str, list[bytes]]:
        return self.agent.getNotifs({}, self._handles(backends) if backends else ())

    def update_notifs(self, backends: list[str] = []) -> dict[str, list[bytes]]:
        """Adds new notifications to `notifs`, which it returns and never drains."""
        with self._notifs_lock:
            if self._unmerged:  # an exception cut the last call short
                self._merge_notifs()
            self._unmerged = self.get_new_notifs(backends)
            if self._unmerged:
                self._merge_notifs()
            return self.notifs

    def _merge_notifs(self) -> None:
        for sender in list(self._unmerged):
            known = self.notifs.setdefault(sender, [])
            known += self._unmerged[sender]  # no call, so no signal's handler comes in between
            del self._unmerged[sender]

    def check_remote_xfer_done(
        self,
        remote_agent_name: Text,
        lookup_tag: Text,
        backends: list[str] = [],
        tag_is_prefix: bool = True,
    ) -> bool:
        """Takes the first of that agent's notifications that starts with, or holds, the tag."""
        tag, taken = as_bytes(lookup_tag), None
        try:
            with self._notifs_lock:
                messages = self.update_notifs(backends).get(as_name(remote_agent_name), [])
                for position, message in enumerate(messages):
                    if message.startswith(tag) if tag_is_prefix else tag in message:
                        taken = message
                        del messages[position]
                        break
            return taken is not None
        except BaseException:
            if taken is not None:
                messages.insert(position, taken)
            raise

    # Metadata

    def get_agent_metadata(self) -> bytes:
        return self.agent.getLocalMD()

    def get_partial_agent_metadata(
        self, descs: nixlBind.nixlRegDList, inc_conn_info: bool = False, backends: list[str] = []
    ) -> bytes:
        return self.agent.getLocalPartialMD(descs, inc_conn_info, self._handles(backends))

    def add_remote_agent(self, metadata: bytes) -> bytes:
        return self.agent.loadRemoteMD(metadata)

    def remove_remote_agent(self, agent: Text) -> None:
        self.agent.invalidateRemoteMD(agent)

    def check_remote_metadata(
        self, agent: Text, descs: nixlBind.nixlXferDList | None = None
    ) -> bool:
        descs = descs or nixlBind.nixlXferDList(nixlBind.DRAM_SEG)
        return self.agent.checkRemoteMD(agent, descs) is SUCCESS

    def make_connection(self, remote_agent: Text, backends: list[str] = []) -> None:
        self.agent.makeConnection(remote_agent, self._handles(backends))

    def send_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        self.agent.sendLocalMD(ip_addr, port)

    def send_partial_agent_metadata(
        self,
        descs: nixlBind.nixlRegDList,
        inc_conn_info: bool = False,
        backends: list[str] = [],
        ip_addr: str = "",
        port: int = DEFAULT_COMM_PORT,
        label: str = "",
    ) -> None:
        handles = self._handles(backends)
        self.agent.sendLocalPartialMD(descs, inc_conn_info, handles, ip_addr, port, label)

    def fetch_remote_metadata(
        self, remote_agent: Text, ip_addr: str = "", port: int = DEFAULT_COMM_PORT, label: str = ""
    ) -> None:
        """Returns at once; poll check_remote_metadata(), which raises if the fetch fails."""
        self.agent.fetchRemoteMD(remote_agent, ip_addr, port, label)

    def invalidate_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        self.agent.invalidateLocalMD(ip_addr, port)
