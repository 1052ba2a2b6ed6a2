import os
import shutil
import signal
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from processes import (
    PATIENCE,
    POOL_SIZE,
    TOWLINE_SET_UP,
    Remote,
    has_ipv6_loopback,
    need_plugin,
    pattern,
)

import towline

SECRET = "correct horse battery staple"


@pytest.fixture(params=["plain", "secret"])
def trust(request, monkeypatch):
    if request.param == "secret":
        need_plugin("tls")
        monkeypatch.setenv("TOWLINE_SECRET", f" {SECRET}\r\n")


@pytest.fixture
def address(remote):
    return f"127.0.0.1:{remote.evaluate('agent.listen()')}"


@pytest.fixture
def vacant():
    """An address that refuses connections, until an agent listens there."""
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]", "localhost"])
def test_fetch_then_read(trust, agent, remote, host):
    if host == "[::1]" and not has_ipv6_loopback():
        pytest.skip("loopback has no IPv6 address")
    peer = agent.fetch(f"{host}:{remote.evaluate('agent.listen(at)', at=f'{host}:0')}")
    landing = np.zeros(POOL_SIZE, np.uint8)
    agent.read(peer["pool"], into=agent.register(landing)).wait(PATIENCE)
    assert np.array_equal(landing, pattern(POOL_SIZE))


def test_announce_and_withdraw(trust, agent, remote, address):
    names = "sorted(region.name for region in agent.peer('near').regions)"
    first = agent.register(b"1", "first")
    agent.register(b"2", "second")
    agent.announce(address, iter([first]))
    assert remote.evaluate(names) == ["first"]
    agent.announce(address, timeout=None)
    assert remote.evaluate(names) == ["first", "second"]
    for _ in range(2):
        agent.withdraw(address)
        with pytest.raises(towline.NotFoundError):
            remote.evaluate(names)


def test_metadata_larger_than_any_socket_buffer(trust, agent, remote, address):
    register = "for i in range(30_000): agent.register(b'x', f'{i:0250}')"
    remote.execute(register)
    exec(register, {"agent": agent})
    assert len(agent.fetch(address).regions) == 30_001
    agent.announce(address)
    assert remote.evaluate("len(agent.peer('near').regions)") == 30_000


def test_many_callers_at_once(trust, agent, address):
    with ThreadPoolExecutor(16) as threads:
        assert set(threads.map(lambda _: agent.fetch(address).name, range(200))) == {"far"}


def test_the_listeners_error_is_ours(agent, address):
    agent.announce(address)
    with towline.Agent("near") as successor:
        successor.announce(address)
        with pytest.raises(towline.StaleError, match="before 'near' restarted"):
            agent.announce(address)


def test_a_listener_may_start_late(agent, remote, vacant):
    with pytest.raises(towline.UnreachableError, match=f"{vacant} .Connection refused"):
        agent.fetch(vacant, timeout=0.05)
    start = threading.Timer(0.1, remote.execute, [f"agent.listen({vacant!r})"])
    start.start()
    assert agent.fetch(vacant).name == "far"
    start.join()


def test_an_occupied_port(agent, address):
    with pytest.raises(towline.SystemCallError, match=f"{address}: Address already in use"):
        agent.listen(address)


@pytest.mark.parametrize("call", ["fetch", "announce", "withdraw"])
def test_ctrl_c_and_closing_end_a_call(agent, vacant, call):
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        getattr(agent, call)(vacant, timeout=None)
    threading.Timer(0.1, agent.close).start()
    with pytest.raises(towline.ClosedError):
        getattr(agent, call)(vacant, timeout=None)


def test_a_forked_child_does_not_keep_the_port(agent, remote, address):
    # The child lives until its parent is killed.
    remote.execute(
        "import os\n"
        "parent_gone, alive = os.pipe()\n"
        "child_runs, running = os.pipe()\n"
        "if not os.fork():\n"
        "    os.close(alive); os.write(running, b'!'); os.read(parent_gone, 1); os._exit(0)\n"
        "os.read(child_runs, 1)"
    )
    assert agent.fetch(address).name == "far"
    remote.execute("agent.close()")
    agent.listen(address)


@pytest.mark.parametrize(
    ("ours", "theirs", "named"),
    [
        (SECRET, SECRET.upper(), "not have the same secret"),
        (SECRET, None, "the listener has none"),
        (None, SECRET, "this agent has none"),
    ],
)
def test_secrets_that_differ(ours, theirs, named):
    need_plugin("tls")
    set_up = TOWLINE_SET_UP.replace('"far"', f'"far", secret={theirs!r}, log="debug"')
    with Remote(set_up) as remote, towline.Agent("near", secret=ours) as agent:
        address = f"127.0.0.1:{remote.evaluate('agent.listen()')}"
        for call in (agent.fetch, agent.announce, agent.withdraw):
            with pytest.raises(towline.DeniedError, match=f"{named}.*TOWLINE_SECRET") as error:
                call(address, timeout=None)
            assert "horse" not in str(error.value).lower()
        assert remote.evaluate("agent.stats()['peers']") == 0


def test_a_secret_may_be_bytes():
    need_plugin("tls")
    with towline.Agent("a", secret=SECRET) as a, towline.Agent("b", secret=SECRET.encode()) as b:
        assert b.fetch(f"127.0.0.1:{a.listen()}").name == "a"


def test_a_secret_that_cannot_be_used(monkeypatch, tmp_path):
    with pytest.raises(towline.InvalidError, match="at least 16 bytes"):
        towline.Agent("near", secret="short")
    monkeypatch.setenv("TOWLINE_PLUGIN_DIR", str(tmp_path))
    with pytest.raises(towline.UnsupportedError, match=f"{tmp_path}/towline-tls.so"):
        towline.Agent("near", secret=SECRET)


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_a_certificate_is_no_substitute_for_the_secret(tmp_path, version):
    need_plugin("tls")
    if not shutil.which("openssl"):
        pytest.skip("openssl(1) is not installed, to make a certificate")
    pem = tmp_path / "server.pem"
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=localhost"
    pem.write_bytes(subprocess.check_output([*make.split(), "-keyout", "-"]))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.maximum_version = version
    context.load_cert_chain(pem)
    with (
        socket.create_server(("127.0.0.1", 0)) as port,
        ThreadPoolExecutor(1) as thread,
        towline.Agent("near", secret=SECRET) as agent,
    ):
        call = thread.submit(agent.announce, f"127.0.0.1:{port.getsockname()[1]}")
        with port.accept()[0] as caller:
            caller.sendall(b"TWLM\1\0\1\0" + bytes(16))
            with pytest.raises(ssl.SSLError):
                context.wrap_socket(caller, server_side=True)
        assert isinstance(call.exception(PATIENCE), towline.DeniedError)


def test_a_listener_without_descriptors_still_answers(trust, agent, remote, address):
    remote.execute("import descriptors; descriptors.exhaust()")
    for _ in range(3):
        assert agent.fetch(address, timeout=PATIENCE).name == "far"
        agent.announce(address, timeout=PATIENCE)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_caller_without_descriptors_waits_for_one(trust, agent, remote, host):
    at = f"{host}:{agent.listen('127.0.0.1:0')}"
    remote.execute("import descriptors, threading; descriptors.exhaust()", at=at)
    with pytest.raises(towline.UnreachableError, match="out of file descriptors"):
        remote.execute("agent.fetch(at, timeout=0.1)")
    remote.execute("threading.Timer(0.1, descriptors.relieve).start()")
    assert remote.evaluate("agent.fetch(at, timeout=PATIENCE).name") == "near"
