"""Mooncake's TransferEngine, between real processes. tests/interop installs the distribution."""

import mmap
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from processes import POOL_SIZE, Remote, has_ipv6_loopback, need_plugin, pattern
from remote import PATIENCE

SOURCE = Path(__file__).parents[2] / "compat/mooncake"
if not SOURCE.exists():
    pytest.skip("needs the checkout's compat/mooncake", allow_module_level=True)
sys.path.insert(0, str(SOURCE))

from mooncake.engine import TransferEngine, TransferNotify, TransferOpcode, _settings  # noqa: E402

BLOCK = 4096
THEIRS = pattern(POOL_SIZE)
IMPORT = f"import os, sys; sys.path.insert(0, {str(SOURCE)!r}); from mooncake.engine import *"
START = """
os.environ.update(variables)
engine = None  # closes the last one, and its port
engine, pool = TransferEngine(), pattern(POOL_SIZE)
assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "") == 0
assert engine.register_memory(pool.ctypes.data, POOL_SIZE) == 0
for name in variables:
    del os.environ[name]
"""


def start(host="127.0.0.1", devices=""):
    engine = TransferEngine()
    assert engine.initialize(host, "P2PHANDSHAKE", "tcp", devices) == 0
    return engine


def start_in(process, **variables):
    """Gives the new engine's name and the address of its pool."""
    process.execute(START, variables=variables)
    return process.evaluate("f'127.0.0.1:{engine.get_rpc_port()}', pool.ctypes.data")


def outcome(engine, batch):
    deadline = time.monotonic() + PATIENCE
    while not (status := engine.transfer_check_status(batch)):
        assert time.monotonic() < deadline
        time.sleep(0.001)
    return status


def agent_of(engine):
    return engine._state.agent


@pytest.fixture(scope="module")
def process():
    with Remote(IMPORT) as started:
        yield started


@pytest.fixture
def far(process):
    yield start_in(process)
    process.thaw()


@pytest.fixture
def pool():
    return pattern(POOL_SIZE, 1)


@pytest.fixture
def engine(pool):
    started = start()
    assert started.register_memory(pool.ctypes.data, pool.nbytes) == 0
    yield started
    agent_of(started).close()


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_scattered_blocks_go_both_ways(transport, process, far, engine, pool, kind):
    (target, base), ours = far, pool.copy()
    here, there = (np.random.default_rng(seed).permutation(1024)[:300] for seed in (1, 2))

    def move(operation, part):
        call = getattr(engine, f"batch_transfer_{kind}_{operation}")
        local, remote = pool.ctypes.data + here[part] * BLOCK, base + there[part] * BLOCK
        result = call(target, local.tolist(), remote, lengths=(BLOCK,) * len(local))
        assert result == 0 if kind == "sync" else outcome(engine, result) == 1

    move("read", slice(200))
    move("write", slice(200, None))
    theirs = THEIRS.copy()
    ours.reshape(-1, BLOCK)[here[:200]] = theirs.reshape(-1, BLOCK)[there[:200]]
    theirs.reshape(-1, BLOCK)[there[200:]] = ours.reshape(-1, BLOCK)[here[200:]]
    assert np.array_equal(pool, ours)
    assert np.array_equal(process.evaluate("pool"), theirs)
    assert engine._state.peers.get(target).transport == transport


def test_single_blocks_notifications_and_lists_of_batches(process, far, engine, pool):
    (target, base), at = far, pool.ctypes.data
    assert engine.send_probe(target) == 0
    assert engine.get_first_buffer_address(target) == base
    assert engine.transfer_sync_read(target, at, base + 1, 9) == 0
    assert engine.transfer_sync_write(target, at, base + 100, 9) == 0
    batches = [engine.transfer_submit_write(target, at, base + n, 9) for n in (200, 300)]
    assert engine.get_batch_transfer_status(batches) == 0
    assert engine.transfer_check_status(batches[0]) == -1
    notify = TransferNotify("né", '"\0')
    assert engine.transfer_sync(target, at, base + 400, 9, TransferOpcode.Write, notify) == 0
    assert process.evaluate("engine.get_notifies(), engine.get_notifies()") == ([notify], [])
    landed = process.evaluate("pool[100:500].reshape(4, 100)[:, :9]")
    assert (landed == THEIRS[1:10]).all()


def test_empty_batches_and_transfers_to_itself(far, engine, pool):
    target, at = far[0], pool.ctypes.data
    assert engine.batch_transfer_sync_write(target, [], [], []) == 0
    assert engine.transfer_sync_write(target, 0, 0, 0) == 0
    assert outcome(engine, engine.batch_transfer_async_read(target, [], [], [])) == 1
    itself = f"localhost:{engine.get_rpc_port()}"
    assert engine.transfer_sync_write(itself, at, at + 100, 50) == 0
    assert engine.transfer_sync_read(itself, at + 200, at, 50) == 0
    assert (pool[:300].reshape(3, 100)[:, :50] == pool[:50]).all()
    assert engine.transfer_sync_write(itself, at, at + 10, 50) == -1


def test_registering_gives_mooncakes_codes(pool):
    engine, at = start(), pool.ctypes.data
    assert engine.register_memory(buffer_addr=at + 100, capacity=100, location="cpu:0") == 0
    for offset, size in (100, 100), (0, 101), (199, 5), (120, 1), (0, 300):
        assert engine.register_memory(at + offset, size) == -7
    assert engine.register_memory(at + 500, 0) == -1
    assert engine.register_memory(8, 100) == engine.register_memory(2**64 - 9, 2**63) == -1
    assert engine.batch_register_memory([at + 500, at + 100], [9, 9]) == -7
    assert engine.batch_register_memory([at + 500, at + 505], [9, 9]) == -7
    assert engine.batch_register_memory([at + 500, 8], [9, 9]) == -1
    assert engine.batch_register_memory([at + 500], [9, 9]) == -1
    assert engine.unregister_memory(at + 500) == engine.unregister_memory(at + 101) == -3
    assert engine.batch_register_memory([at + 200, at], [9, 100]) == 0
    assert engine.batch_unregister_memory([at, at + 1, at + 100, at + 200]) == -3
    assert agent_of(engine).regions == []


def test_the_peers_registrations_are_followed(process, far, engine, pool):
    (target, base), at = far, pool.ctypes.data
    assert engine.transfer_sync_read(target, at, base, 9) == 0
    process.execute("late = pattern(99, 7); engine.register_memory(late.ctypes.data, 99)")
    assert engine.transfer_sync_read(target, at, process.evaluate("late.ctypes.data"), 99) == 0
    assert np.array_equal(pool[:99], pattern(99, 7))

    again = "engine.unregister_memory(base), engine.register_memory(base, 999)"
    assert process.evaluate(again, base=base) == (0, 0)
    assert engine.transfer_sync_read(target, at, base, 99) == 0
    assert process.evaluate(again, base=base) == (0, 0)
    local = [at + 99]
    batch = engine.batch_transfer_async_read(target, local, [base + 99], [99])
    local[0] += 500
    assert outcome(engine, batch) == 1
    assert np.array_equal(pool[:198], THEIRS[:198])

    assert process.evaluate("engine.unregister_memory(base)") == 0
    assert engine.transfer_sync_write(target, at + 500, base, 99) == -1
    assert np.array_equal(process.evaluate("pool[:99]"), THEIRS[:99])


def test_memory_that_is_unregistered_meanwhile_is_left_alone(process, far, engine, pool):
    (target, base), at, before = far, pool.ctypes.data, pool.copy()
    assert engine.send_probe(target) == 0
    process.freeze()
    batch = engine.batch_transfer_async_read(target, [at], [base], [BLOCK])
    assert engine.transfer_check_status(batch) == 0
    assert engine.unregister_memory(at) == 0
    process.thaw()
    assert outcome(engine, batch) == -1
    assert np.array_equal(pool, before)


def test_threads_share_unregistered_buffers(process, far, engine):
    (target, base), shared = far, pattern(BLOCK, 3)

    def work(number):
        own, remote = np.zeros(BLOCK, np.uint8), base + number * BLOCK
        assert engine.transfer_sync_write(target, shared.ctypes.data, remote, BLOCK) == 0
        assert engine.transfer_sync_read(target, own.ctypes.data, remote, BLOCK) == 0
        assert np.array_equal(own, shared)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(200)))
    assert len(agent_of(engine).regions) == 1


def test_no_peer_reaches_an_unregistered_buffer(process, far, engine):
    (target, base), loose = far, np.zeros(BLOCK, np.uint8)
    batch = engine.batch_transfer_async_read(target, [loose.ctypes.data], [base], [BLOCK])
    theirs = f"127.0.0.1:{engine.get_rpc_port()}", base, loose.ctypes.data, 9
    assert process.evaluate("engine.transfer_sync_write(*theirs)", theirs=theirs) == -1
    assert outcome(engine, batch) == 1


def test_read_only_memory_is_only_a_source(far, engine):
    (target, base), fixed = far, np.frombuffer(mmap.mmap(-1, BLOCK, prot=mmap.PROT_READ), np.uint8)
    assert engine.transfer_sync_write(target, fixed.ctypes.data, base, BLOCK) == 0
    assert engine.transfer_sync_read(target, fixed.ctypes.data, base, BLOCK) == -1


def test_managed_buffers(engine):
    at = engine.allocate_managed_buffer(100)
    assert engine.write_bytes_to_buffer(at, b"a\0cd", 3) == 0
    assert engine.write_bytes_to_buffer(at, b"ab", 3) == -1
    assert engine.read_bytes_from_buffer(at, 4) == b"a\0c\0"
    assert engine.write_bytes_to_buffer(8, b"ab", 2) == -1
    with pytest.raises(RuntimeError, match="0x8"):
        engine.read_bytes_from_buffer(8, 2)
    assert [engine.free_managed_buffer(at, 100) for _ in range(2)] == [0, -3]
    assert engine.allocate_managed_buffer(2**63) == 0


def test_a_successor_on_the_port_gets_no_write_meant_for_its_forerunner(process, far, engine, pool):
    (target, base), at = far, pool.ctypes.data
    assert engine.transfer_sync_read(target, at + 100, base, 9) == 0
    port = target.partition(":")[2]
    successor, base = start_in(process, MC_MIN_RPC_PORT=port, MC_MAX_PRC_PORT=port)
    assert successor == target
    assert engine.transfer_sync_write(target, at, base, 9) == -1
    assert np.array_equal(process.evaluate("pool[:9]"), THEIRS[:9])
    assert engine.transfer_sync_write(target, at, base, 9) == 0
    assert agent_of(engine).stats()["peers"] == 1


def test_a_killed_peer_fails_its_batches_and_is_forgotten(engine, pool, caplog):
    with Remote(IMPORT) as doomed:
        target, base = start_in(doomed)
        request = target, [pool.ctypes.data], [base], [BLOCK]
        assert engine.batch_transfer_sync_read(*request) == 0
        doomed.freeze()
        batches = [engine.batch_transfer_async_read(*request) for _ in range(3)]
    assert outcome(engine, batches[0]) == engine.get_batch_transfer_status(batches[1:]) == -1
    assert engine.batch_transfer_sync_read(*request) == engine.send_probe(target) == -1
    assert engine.batch_transfer_async_read(*request) == 0
    assert f"cannot reach '{target}'" in caplog.text
    assert (agent_of(engine).stats()["peers"], engine._batches) == (0, {})


def test_a_frozen_peer_times_out(process, far, engine, pool):
    target, base = far
    request = target, [pool.ctypes.data], [base], [BLOCK]
    assert engine.batch_transfer_sync_read(*request) == 0
    process.freeze()
    engine._timeout = 0.05
    assert outcome(engine, engine.batch_transfer_async_read(*request)) == -2
    assert engine.batch_transfer_sync_read(*request) == -1


def test_an_interrupt_ends_the_transfer(process, far, engine):
    (target, base), loose = far, np.zeros(BLOCK, np.uint8)
    assert engine.send_probe(target) == 0
    process.freeze()

    def interrupt():
        while not agent_of(engine).stats()["live_transfers"]:
            time.sleep(0.001)
        time.sleep(0.01)
        signal.raise_signal(signal.SIGINT)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(interrupt)
        with pytest.raises(KeyboardInterrupt):
            engine.transfer_sync_read(target, loose.ctypes.data, base, BLOCK)
    assert [agent_of(engine).stats()[name] for name in ("live_transfers", "regions")] == [0, 1]


def test_bad_requests_fail_and_move_nothing(process, far, engine, pool):
    (target, base), at = far, pool.ctypes.data
    for request in [
        (target, [at, at], [base], [9]),
        (target, [at], [base], [9, 9]),
        (target, [at, at], [base, base + POOL_SIZE - 8], [9, 9]),
        (target, [at, 8], [base, base + 9], [9, 9]),
        (target, [at], [base], [2**64 - 1]),
        (target, [2**64 - 1], [2**64 - 1], [9]),
        *((name, [at], [base], [9]) for name in ("", "127.0.0.1", ":1", "127.0.0.1:99999", "[:1")),
    ]:
        assert engine.batch_transfer_sync_write(*request) == -1, request
        assert engine.batch_transfer_async_write(*request) == 0, request
    for lengths in [-1], [1.5], [2**64], [None], "9", 9, None:
        with pytest.raises(TypeError):
            engine.batch_transfer_sync_write(target, [at], [base], lengths)
    with pytest.raises(TypeError):
        engine.transfer_sync(target, at, base, 9, "write")
    assert engine.transfer_check_status(0) == engine.get_batch_transfer_status([12345]) == -1
    assert np.array_equal(process.evaluate("pool"), THEIRS)
    assert len(agent_of(engine).regions) == 1


def test_another_program_on_the_port_is_a_failure(engine, caplog):
    def serve():
        for _ in range(2):
            with server.accept()[0] as client:
                client.sendall(bytes(999))

    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as thread:
        server.settimeout(PATIENCE)
        thread.submit(serve)
        assert engine.send_probe(f"127.0.0.1:{server.getsockname()[1]}") == -1
    assert "run Towline on both ends" in caplog.text


def test_only_holders_of_the_secret_are_served(process, engine, monkeypatch, caplog):
    need_plugin("tls")
    secret = "made up for this test, and long enough"
    target, _ = start_in(process, TOWLINE_SECRET=secret)
    assert engine.send_probe(target) == -1
    assert "TOWLINE_SECRET" in caplog.text
    monkeypatch.setenv("TOWLINE_SECRET", secret)
    assert start().send_probe(target) == 0


def test_an_engine_that_has_not_started_fails_every_call(pool, monkeypatch, caplog):
    engine, at = TransferEngine(), pool.ctypes.data
    assert engine.initialize("127.0.0.1", "etcd://127.0.0.1:1", "tcp", "") == -1
    assert "P2PHANDSHAKE" in caplog.text
    monkeypatch.setenv("TOWLINE_STREAMS", "many")
    assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == -1
    assert engine.get_rpc_port() == engine.register_memory(at, 9) == -1
    assert engine.transfer_sync_write("127.0.0.1:1", at, at, 9) == -1
    assert (engine.allocate_managed_buffer(9), engine.get_notifies()) == (0, [])
    with pytest.raises(NotImplementedError, match="Mooncake's own package"):
        engine.get_engine()
    with pytest.raises(ImportError):
        import mooncake.store  # noqa: F401


@pytest.mark.parametrize("host", ["127.0.0.1:1", "localhost", "0.0.0.0", "::1", "[::1]:1"])
def test_each_form_of_the_local_name(engine, host):
    if "::" in host and not has_ipv6_loopback():
        pytest.skip("loopback has no IPv6 address")
    other = start(host, devices="no_such_nic, nor_this")
    target = f"{'[::1]' if '::' in host else '127.0.0.1'}:{other.get_rpc_port()}"
    assert engine.send_probe(target) == 0
    del other
    assert engine.send_probe(target) == -1


def test_the_port_is_a_free_one_of_mooncakes_range(engine, monkeypatch, caplog):
    taken = engine.get_rpc_port()
    assert 15000 <= taken <= 17000
    monkeypatch.setenv("MC_MIN_RPC_PORT", str(taken))
    monkeypatch.setenv("MC_MAX_RPC_PORT", str(taken))
    assert TransferEngine().initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == -1
    assert "widen MC_MIN_RPC_PORT" in caplog.text
    monkeypatch.setenv("MC_MAX_RPC_PORT", str(taken + 9))
    assert taken < start().get_rpc_port() <= taken + 9
    monkeypatch.setenv("MC_MAX_RPC_PORT", "9")
    assert 15000 <= start().get_rpc_port() <= 17000


def test_settings_become_towlines_options(tmp_path, monkeypatch):
    (tmp_path / "mlx5_0").mkdir()
    monkeypatch.setattr(_settings, "RDMA_DEVICES", tmp_path)
    monkeypatch.setattr(_settings.towline, "Agent", lambda name, **options: options)
    assert _settings.open_agent("", 7) == {"stall_timeout": "7"}
    monkeypatch.setenv("TOWLINE_STALL_TIMEOUT", "9")
    assert _settings.open_agent("mlx5_0, mlx5_1", 7) == {"rdma_devices": "mlx5_0"}
    assert _settings.open_agent("mlx5_1", 7) == {"transports": "shm,tcp"}
    monkeypatch.setenv("MC_FORCE_TCP", "1")
    assert _settings.open_agent("mlx5_0", 7) == {"transports": "shm,tcp"}
    assert _settings.transfer_timeout() == 30
    for text, seconds in {"90": 90, " 60s": 60, "1": 5, "-9": 5, "soon": 5}.items():
        monkeypatch.setenv("MC_TRANSFER_TIMEOUT", text)
        assert _settings.transfer_timeout() == seconds
