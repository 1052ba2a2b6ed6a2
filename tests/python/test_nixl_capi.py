"""The installed libnixl_capi.so: its exports, null pointers, and transfers with Python's `nixl`."""

import ctypes
import re
from ctypes import byref, c_bool, c_char_p, c_int, c_size_t, c_uint16, c_uint64, c_void_p
from pathlib import Path

import numpy
import pytest
from nixl_support import until

import towline
from nixl._api import nixl_agent, nixl_agent_config

LIBRARY = Path(towline.__file__).parent / "plugins/nixl/libnixl_capi.so"
HEADER = Path(__file__).parents[2] / "compat/capi/nixl_capi.h"
SUCCESS, IN_PROG, INVALID_PARAM = 0, 1, -1
DRAM, READ, WRITE = 0, 0, 1
SIZE = 1 << 20

SCALARS = {
    "bool": c_bool,
    "int": c_int,
    "size_t": c_size_t,
    "uint16_t": c_uint16,
    "uint64_t": c_uint64,
    "uintptr_t": c_size_t,
    "nixl_capi_mem_type_t": c_int,
    "nixl_capi_xfer_op_t": c_int,
}
# For each function that gives a status, its parameters as (type, name).
SIGNATURES = {
    name: re.findall(r"\s*([^,]*[ *])(\w+)(?:,|$)", parameters)
    for name, parameters in re.findall(
        r"_status_t\s+nixl_capi_(\w+)\((.*?)\);", HEADER.read_text(), re.S
    )
}
NULLABLE = {
    ("check_remote_md", "descs"),
    ("reg_dlist_add_desc", "metadata"),
    ("remote_dlist_add_desc", "remote_agent"),
}


class Library:
    def __init__(self):
        self.handle = ctypes.CDLL(LIBRARY)

    def call(self, name, *arguments):
        function = self.handle[f"nixl_capi_{name}"]
        function.argtypes = [SCALARS.get(kind.strip(), c_void_p) for kind, _ in SIGNATURES[name]]
        return function(*arguments)

    def do(self, name, *arguments):
        assert self.call(name, *arguments) == SUCCESS

    def make(self, name, *arguments, then=()):
        """The handle that the function gives, in the parameter after `arguments`."""
        handle = c_void_p()
        self.do(name, *arguments, byref(handle), *then)
        return handle


class CAgent:
    def __init__(self, c):
        self.c, self.pool = c, numpy.zeros(SIZE, numpy.uint8)
        self.agent = c.make("create_agent", b"c")
        self.backend = c.make("create_backend", self.agent, b"UCX", c.make("create_params"))
        self.registered = c.make("create_reg_dlist", DRAM)
        c.do("reg_dlist_add_desc", self.registered, self.pool.ctypes.data, SIZE, 0, None, 0)
        c.do("register_mem", self.agent, self.registered, None)
        self.notifications = c.make("create_notif_map")

    def metadata(self):
        size = c_size_t()
        data = self.c.make("get_local_md", self.agent, then=[byref(size)])
        return ctypes.string_at(data, size.value)

    def descs(self, pool):
        descs = self.c.make("create_xfer_dlist", DRAM)
        self.c.do("xfer_dlist_add_desc", descs, pool.ctypes.data, SIZE, 0)
        return descs

    def request(self, operation, owner, pool):
        lists = self.descs(self.pool), self.descs(pool)
        return self.c.make("create_xfer_req", self.agent, operation, *lists, owner, then=[None])

    def first_message(self, sender):
        self.c.do("get_notifs", self.agent, self.notifications, None)
        senders, data, size = c_size_t(), c_void_p(), c_size_t()
        self.c.do("notif_map_size", self.notifications, byref(senders))
        if not senders.value:
            return None
        self.c.do("notif_map_get_notif", self.notifications, sender, 0, byref(data), byref(size))
        return ctypes.string_at(data, size.value)


@pytest.fixture
def c():
    return Library()


@pytest.fixture
def native(c):
    made = CAgent(c)
    yield made
    c.do("destroy_agent", made.agent)


@pytest.fixture
def python():
    """A Python agent, and its registered pool."""
    agent = nixl_agent("python", nixl_agent_config(backends=["UCX"]))
    pool = numpy.zeros(SIZE, numpy.uint8)
    registered = agent.register_memory([(pool.ctypes.data, SIZE, 0, "")], "DRAM")
    yield agent, pool
    agent.deregister_memory(registered)


def fill(pool, seed):
    pool[:] = numpy.random.default_rng(seed).integers(256, size=SIZE, dtype=numpy.uint8)
    return pool.copy()


def test_all_of_nixls_functions_are_exported(c):
    """The Rust crate aborts on one that is missing."""
    names = [*SIGNATURES, "is_stub"]
    assert len(names) == 104
    assert [name for name in names if not hasattr(c.handle, f"nixl_capi_{name}")] == []


def test_each_null_pointer_is_refused(c, native, capfd):
    agent, descs = native.agent, native.descs(native.pool)
    params, mems = c.make("create_params"), c_void_p()
    c.do("get_plugin_params", agent, b"UCX", byref(mems), byref(c_void_p()))
    handles = {
        "agent": agent,
        "backend": native.backend,
        "mem_list": mems,
        "notif_map": native.notifications,
        "opt_args": c.make("create_opt_args"),
        "param_iter": c.make("params_create_iterator", params),
        "params": params,
        "query_resp_list": c.make("create_query_resp_list"),
        "reg_dlist": native.registered,
        "remote_dlist": c.make("create_remote_dlist", DRAM),
        "string_list": c.make("get_available_plugins", agent),
        "xfer_dlist": descs,
        "xfer_dlist_handle": c.make("prep_xfer_dlist", agent, b"", descs, then=[None]),
        "xfer_req": native.request(READ, b"c", native.pool),
    }
    values = {f"nixl_capi_{kind}_t": handle for kind, handle in handles.items()}
    values |= dict.fromkeys(SCALARS, 1) | {"const char *": b"UCX"}
    room = ctypes.create_string_buffer(64)
    for name, parameters in SIGNATURES.items():
        good = [values.get(kind.strip(), room) for kind, _ in parameters]
        for at, (kind, parameter) in enumerate(parameters):
            if kind.strip() in SCALARS or parameter == "opt_args" or (name, parameter) in NULLABLE:
                continue
            assert c.call(name, *good[:at], None, *good[at + 1 :]) == INVALID_PARAM, (
                name,
                parameter,
            )
            assert "null" in capfd.readouterr().err


@pytest.mark.parametrize("operation", [READ, WRITE])
def test_c_reaches_a_python_agent(transport, c, native, python, operation):
    agent, pool = python
    metadata, name = agent.get_agent_metadata(), c_char_p()
    c.do("load_remote_md", native.agent, metadata, len(metadata), byref(name))
    assert name.value == b"python"
    source, destination = (pool, native.pool) if operation == READ else (native.pool, pool)
    expected = fill(source, operation)
    request, args = native.request(operation, b"python", pool), c.make("create_opt_args")
    c.do("opt_args_set_has_notif", args, True)
    c.do("opt_args_set_notif_msg", args, b"from\0c", 6)
    assert c.call("post_xfer_req", native.agent, request, args) == IN_PROG
    until(lambda: c.call("get_xfer_status", native.agent, request) != IN_PROG)
    c.do("get_xfer_status", native.agent, request)
    until(agent.update_notifs)
    assert agent.update_notifs() == {"c": [b"from\0c"]}
    assert numpy.array_equal(destination, expected)
    c.do("release_xfer_req", native.agent, request)
    c.do("destroy_xfer_req", request)


@pytest.mark.parametrize("operation", ["READ", "WRITE"])
def test_python_reaches_a_c_agent(transport, native, python, operation):
    agent, pool = python
    assert agent.add_remote_agent(native.metadata()) == b"c"
    source, destination = (native.pool, pool) if operation == "READ" else (pool, native.pool)
    expected = fill(source, 2)
    lists = [agent.get_xfer_descs([(p.ctypes.data, SIZE, 0)], "DRAM") for p in (pool, native.pool)]
    request = agent.initialize_xfer(operation, *lists, "c", b"from\0python")
    agent.transfer(request)
    until(lambda: agent.check_xfer_state(request) == "DONE")
    until(lambda: native.first_message(b"python") == b"from\0python")
    assert numpy.array_equal(destination, expected)
    request.release()
