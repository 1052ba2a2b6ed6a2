"""What NIXL's clients rely on silently: registration, metadata and its exchange by address."""

import socket

import numpy as np
import pytest
from nixl_support import BLOCK, descs_of, start_target, until
from processes import has_ipv6_loopback, run_script

import nixl
from nixl import _settings

EXTRA = """
extra = np.frombuffer(bytearray(b"extra bytes"), np.uint8)
extra_registration = agent.register_memory(descs_of(extra, ""), "DRAM")
"""


def test_adding_again_merges_and_keeps_handles(pair):
    pair.remote.execute(EXTRA)
    for _ in range(2):
        assert (
            pair.agent.add_remote_agent(pair.remote.evaluate("agent.get_agent_metadata()"))
            == b"far"
        )
    assert pair.read_address(pair.remote.evaluate("extra.ctypes.data"), 5) == b"extra"
    pair.run("READ")


def test_partial_metadata_extends_and_the_newest_registration_wins(pair):
    pair.remote.execute(EXTRA)
    partial = "agent.get_partial_agent_metadata(extra_registration, inc_conn_info=False)"
    address, blobs = pair.remote.evaluate("extra.ctypes.data"), []
    for _ in range(3):
        blobs.append(pair.remote.evaluate(partial))
        assert pair.agent.add_remote_agent(blobs[-1]) == b"far"
        pair.agent.add_remote_agent(blobs[0])
        assert pair.read_address(address, 11) == b"extra bytes"
        pair.remote.execute("agent.deregister_memory(extra_registration)")
        pair.remote.execute("agent.register_memory(extra_registration)")
    pair.run("READ")


def test_the_link_survives_removing_and_adding_for_each_object(pair):
    pair.run("READ", [0])
    for _ in range(20):
        pair.agent.remove_remote_agent("far")
        pair.shake_hands()
        assert pair.agent.agent.engine.peer("far").state == "connected"
    pair.remote.freeze()
    handle = pair.post("READ")
    pair.agent.remove_remote_agent("far")  # as another thread of Ray's may
    pair.remote.thaw()
    pair.finish(handle)
    assert np.array_equal(pair.pool, pair.expected)


def test_metadata_is_small_with_many_regions():
    agent, pool = nixl.nixl_agent("many"), np.zeros(10_000, np.uint8)
    assert len(agent.get_agent_metadata()) < 256
    agent.register_memory([(pool.ctypes.data + at, 1, 0, "") for at in range(len(pool))], "DRAM")
    assert len(agent.get_agent_metadata()) < 256 + 27 * len(pool)


def test_registration_is_by_value():
    agent, pool = nixl.nixl_agent("a"), np.zeros(100, np.uint8)
    at = pool.ctypes.data
    rows = [
        (at, 10, 0, ""),
        (at, 10, 0, ""),
        (at + 3, 11, 0, ""),
        (at + 14, 6, 0, ""),
        (0, 0, 0, ""),
    ]

    def deregister(*numbers):
        agent.deregister_memory(agent.get_reg_descs([rows[n] for n in numbers], "DRAM"))

    def covers(row):
        return agent.check_remote_metadata("a", agent.get_xfer_descs([row[:3]], "DRAM"))

    agent.register_memory(rows, "DRAM")  # the list that this returns is dropped
    with pytest.raises(nixl.nixlNotFoundError):
        deregister(2, 0, 0, 0)
    assert all(map(covers, rows))
    deregister(0, 2)
    assert [covers(row) for row in rows[:4]] == [True, True, False, True]
    deregister(4, 3, 1)
    with pytest.raises(nixl.nixlBackendError):
        agent.register_memory([rows[0], (4096, 8, 0, "")], "DRAM")
    assert agent.agent.engine.stats()["regions"] == 0


def test_a_read_only_mapping_can_be_read(pair):
    pair.remote.execute("""
import mmap
frozen = np.frombuffer(mmap.mmap(-1, 4096, prot=mmap.PROT_READ), np.uint8)
agent.register_memory(descs_of(frozen, ""), "DRAM")""")
    pair.shake_hands()
    pair.pool[:] = 1
    assert pair.read_address(pair.remote.evaluate("frozen.ctypes.data"), 4) == bytes(4)


def test_two_live_agents_may_share_a_name(pair):
    twin = nixl.nixl_agent("near")
    twin.add_remote_agent(pair.remote.evaluate("agent.get_agent_metadata()"))
    twin.send_notif("far", b"twin")
    pair.run("READ", message=b"first")
    assert sorted(pair.their_notifications(2)) == [b"first", b"twin"]


@pytest.mark.parametrize("local_side", ["", "NIXL_INIT_AGENT"])
def test_the_agents_own_name_needs_no_metadata(pair, local_side):
    agent, base = pair.agent, pair.pool.ctypes.data
    pair.pool[:BLOCK] = 7
    handle = agent.make_prepped_xfer(
        "WRITE", pair.prepare(local_side, base), [0], pair.prepare("near", base), [2], b"self"
    )
    agent.transfer(handle)
    pair.finish(handle)
    assert (pair.pool[2 * BLOCK : 3 * BLOCK] == 7).all()
    assert agent.get_new_notifs() == {"near": [b"self"]}
    with pytest.raises(nixl.nixlInvalidParamError):
        agent.add_remote_agent(agent.get_agent_metadata())
    with pytest.raises(nixl.nixlMismatchError):
        agent.add_remote_agent(b"nixlSerDes|from NVIDIA's library")


@pytest.mark.parametrize("secret", ["", "a secret that is long enough to use"])
@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_metadata_by_address(monkeypatch, host, secret):
    if host == "::1" and not has_ipv6_loopback():
        pytest.skip("this machine has no IPv6 loopback")
    monkeypatch.setenv("TOWLINE_SECRET", secret)
    agent, pool = nixl.nixl_agent("near"), np.zeros(8, np.uint8)
    registration = agent.register_memory(descs_of(pool, ""), "DRAM")
    with start_target("enable_listen_thread=True, listen_port=0") as target:
        port = target.evaluate("agent.agent.listen_port")
        target.freeze()
        agent.fetch_remote_metadata("far", host, port)
        assert not agent.check_remote_metadata("far")
        target.thaw()
        until(lambda: agent.check_remote_metadata("far"))

        def they_know(descs=None):
            return target.evaluate("agent.check_remote_metadata('near', descs)", descs=descs)

        agent.send_partial_agent_metadata(agent.get_reg_descs([], "DRAM"), True, [], host, port)
        until(they_know)
        assert not they_know(registration.trim())
        agent.send_local_metadata(host, port)
        until(lambda: they_know(registration.trim()))
        agent.invalidate_local_metadata(host, port)
        until(lambda: not they_know())

        agent.fetch_remote_metadata("someone else", host, port)
        with pytest.raises(nixl.nixlNotFoundError):
            until(lambda: agent.check_remote_metadata("someone else"))


def test_an_occupied_listener_port_fails_at_creation():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        config = nixl.nixl_agent_config(
            enable_listen_thread=True, listen_port=taken.getsockname()[1]
        )
        with pytest.raises(nixl.nixlBackendError) as caught:
            nixl.nixl_agent("a", config)
    assert "Address already in use" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("devices", "interfaces"),
    [
        ("", None),
        (" ALL ", None),
        ("lo", "lo"),
        ("nonesuch0, lo\r\n", "lo"),
        ("mlx5_3:1", "lo"),
        ("nonesuch0", "lo"),
    ],
)
def test_devices_choose_interfaces(monkeypatch, tmp_path, devices, interfaces):
    (tmp_path / "mlx5_3/device/net/lo").mkdir(parents=True)
    monkeypatch.setattr(_settings, "RDMA_DEVICES", tmp_path)
    assert _settings.agent_options({"device_list": devices}).get("interfaces") == interfaces
    monkeypatch.setenv("UCX_NET_DEVICES", devices)
    assert "interfaces" not in _settings.agent_options({})  # TOWLINE_INTERFACES is set
    monkeypatch.delenv("TOWLINE_INTERFACES")
    assert _settings.agent_options({}).get("interfaces") == interfaces


@pytest.mark.parametrize(
    ("devices", "cards", "transports"),
    [
        ("all", None, None),
        ("mlx5_1:1, lo", "mlx5_1:1", None),
        ("^mlx5_0:1", "mlx5_1", None),
        ("mlx5_[0-1]:1", "mlx5_0:1,mlx5_1:1", None),
        ("^mlx5_[1-3]", "mlx5_0", None),
        ("^nonesuch0", None, None),
        ("lo", None, "shm,tcp"),
    ],
)
def test_devices_choose_rdma_nics(monkeypatch, tmp_path, devices, cards, transports):
    for card in ("mlx5_0", "mlx5_1"):
        (tmp_path / card / "device").mkdir(parents=True)
    monkeypatch.setattr(_settings, "RDMA_DEVICES", tmp_path)
    options = _settings.agent_options({"device_list": devices})
    assert (options.get("rdma_devices"), options.get("transports")) == (cards, transports)
    assert "interfaces" not in _settings.agent_options({"device_list": "mlx5_0:1"})


def test_libfabric_is_a_backend_like_ucx():
    agent = nixl.nixl_agent("a", nixl.nixl_agent_config(backends=["LIBFABRIC"]))
    source, destination = np.arange(8), np.zeros(8, np.int64)
    for pool in (source, destination):
        agent.register_memory([(pool.ctypes.data, 64, 0, "")], "DRAM", backends=["LIBFABRIC"])
    sides = (agent.get_xfer_descs([(p.ctypes.data, 64, 0)], "DRAM") for p in (source, destination))
    handle = agent.initialize_xfer("WRITE", *sides, "a", backends=["LIBFABRIC"])
    state = agent.transfer(handle)
    while state == "PROC":
        state = agent.check_xfer_state(handle)
    assert (state, agent.query_xfer_backend(handle)) == ("DONE", "LIBFABRIC")
    assert (source == destination).all()


def test_leaving_out_every_device_leaves_loopback():
    others = ",".join(name for _, name in socket.if_nameindex() if name != "lo")
    assert _settings.agent_options({"device_list": f"^{others},x"})["interfaces"] == "lo"


def test_device_list_reaches_the_agent_and_other_settings_are_harmless(monkeypatch):
    monkeypatch.setenv("TOWLINE_INTERFACES", "nonesuch0")
    for name, value in {"UCX_TLS": "^cuda_ipc", "UCX_RCACHE_MAX_UNRELEASED": "1024"}.items():
        monkeypatch.setenv(name, value)
    agent = nixl.nixl_agent("a", nixl.nixl_agent_config(backends=[], num_threads=8))
    parameters = {"device_list": "lo, lo", "num_threads": "4", "engine_config": "RCACHE_ENABLE=n"}
    agent.create_backend("UCX", parameters)
    assert agent.get_backend_params("UCX") == parameters
    with pytest.raises(nixl.nixlBackendError):
        nixl.nixl_agent("b")


def test_an_agent_works_after_a_backend_is_refused():
    agent = nixl.nixl_agent("a")
    with pytest.raises(nixl.nixlInvalidParamError):
        agent.create_backend("LIBFABRIC", {"device_list": "lo"})
    assert agent.get_new_notifs() == {}
    agent.send_notif("a", b"x")
    assert until(agent.get_new_notifs) == {"a": [b"x"]}


def test_a_withdrawal_arrives_although_its_agent_ends():
    listener = nixl.nixl_agent("far", nixl.nixl_agent_config(True, True, 0))
    agent, port = nixl.nixl_agent("near"), listener.agent.listen_port
    agent.send_local_metadata(b"127.0.0.1", port)
    until(lambda: listener.check_remote_metadata(bytearray(b"near")))
    agent.invalidate_local_metadata("127.0.0.1", port)
    del agent
    assert not listener.check_remote_metadata("near")


def test_a_forked_child_is_refused_while_its_parent_registers():
    script = """
import os, threading, numpy as np, nixl
agent, pool, is_over = nixl.nixl_agent("a"), np.zeros(50_000, np.uint8), False
rows = [(pool.ctypes.data + at, 1, 0, "") for at in range(len(pool))]
descs = agent.get_reg_descs(rows, "DRAM")
def churn():
    while not is_over:
        agent.deregister_memory(agent.register_memory(descs))
threading.Thread(target=churn).start()
for _ in range(5):
    if not os.fork():
        try:
            agent.register_memory(rows[:1], "DRAM")
        except nixl.nixlBackendError as error:
            os._exit("parent process" not in error.__notes__[0])
        os._exit(1)
    print(os.wait()[1], end="", flush=True)
is_over = True
"""
    assert run_script(script) == "00000"
