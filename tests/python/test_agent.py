import os
import pickle
import socket
from pathlib import Path

import pytest
from processes import PATIENCE, run_script

import towline

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_importing_starts_nothing_and_loads_no_framework():
    script = """
import os, sys
def state(): return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))
before, modules = state(), set(sys.modules)
import towline
print(state() == before, {"numpy", "torch", "asyncio", "typing"} & set(sys.modules) - modules)
"""
    assert run_script(script) == "True set()\n"


def test_the_example():
    assert run_script(EXAMPLES / "hello.py") == "hello from the owner over shm\nreader is done\n"


@pytest.mark.parametrize("spelling", ["tcp", " TCP \r\n", "tcp,", "tcp, shm", ["tcp", "shm"]])
def test_options_as_people_type_them(remote, spelling):
    with towline.Agent("near", transports=spelling, stall_timeout=2.5, streams=None) as agent:
        peer = agent.connect(remote.evaluate("agent.metadata()"))
        assert (peer.state, peer.transport, peer.address) == ("idle", None, None)
        peer.ping().wait(PATIENCE)
        assert (peer.transport, peer.address.split(":")[0]) == ("tcp", "127.0.0.1")
        assert peer.explanation.startswith("shm: ")
        assert "`transports`" in peer.explanation


@pytest.mark.parametrize("seconds", [3 * 0.1, 1 / 3, 100.0])
def test_a_computed_number_of_seconds_is_accepted(seconds):
    towline.Agent("near", stall_timeout=seconds).close()


def test_bad_options_are_named(monkeypatch):
    with pytest.raises(ValueError, match="there is no option 'transport'"):
        towline.Agent("x", transport="tcp")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(OSError, match=f"127.0.0.1:{port}: Address already in use"):
            towline.Agent("x", tcp_port=port)
    monkeypatch.setenv("TOWLINE_TRANSPORTS", "shm,pigeon")
    with pytest.raises(ValueError, match="TOWLINE_TRANSPORTS: there is no transport 'pigeon'"):
        towline.Agent("x")


def test_reprs(agent, peer):
    region = agent.register(bytes(32), name="kv")
    transfer = agent.write(region.blocks(8), into=peer["pool"][:32]).wait(PATIENCE)
    assert list(map(repr, [agent, peer, region, region.blocks(8), transfer])) == [
        "<Agent 'near': 1 regions, 1 peers>",
        "<Peer 'far' connected over shm>",
        "<Region 'kv' of 'near': 32 bytes, read-only>",
        "<Blocks of 'near': 4, 32 bytes in all>",
        "<Transfer done: 32 of 32 bytes over shm>",
    ]


def test_handles_outlive_a_closed_agent(agent, remote, peer):
    region = agent.register(bytearray(8))
    remote.freeze()
    transfer = agent.read(peer["pool"][:8], into=region)
    agent.close()
    for call in (transfer.wait, transfer.post, agent.metadata, agent.notifications, peer.ping):
        with pytest.raises(towline.ClosedError):
            call()
    region.deregister()
    assert (repr(agent), repr(peer)) == ("<Agent 'near' closed>", "<Peer 'far' of a closed agent>")


def test_dropping_the_last_handle_closes_the_agent():
    descriptors = len(os.listdir("/proc/self/fd"))
    blocks = towline.Agent("brief").register(bytearray(8)).blocks(1)
    assert len(os.listdir("/proc/self/fd")) > descriptors
    del blocks
    assert len(os.listdir("/proc/self/fd")) == descriptors


def test_a_removed_peer_can_be_added_again(agent, remote, peer):
    with peer:
        peer.ping().wait(PATIENCE)
    with pytest.raises(towline.NotFoundError, match="peer 'far' was removed"):
        peer.notify(b"anyone?")
    with pytest.raises(towline.NotFoundError, match="no metadata is loaded for 'far'"):
        agent.peer("far")
    assert agent.connect(remote.evaluate("agent.metadata()")) == agent.peer("far")
    assert agent.peer("far").state == "connected"


def test_own_metadata_gives_the_agent_itself(agent):
    agent.register(b"self", name="mine")
    itself, copy = agent.connect(agent.metadata()), bytearray(4)
    assert itself.is_self
    assert itself == agent.as_peer
    agent.read(itself["mine"], into=agent.register(copy)).wait(PATIENCE)
    assert copy == b"self"


def test_a_notification_sent_just_before_exit_arrives(transport, agent):
    script = "import sys, towline; towline.Agent('brief').connect(bytes.fromhex(sys.argv[1]))"
    run_script(script + ".notify('temporary')", agent.metadata().hex())
    run_script(
        script.replace("; ", "; kept = ") + "; kept.notify('global')", agent.metadata().hex()
    )
    assert [each.message for each in agent.notifications()] == [b"temporary", b"global"]


def test_a_waiting_daemon_thread_ends_quietly_at_exit():
    script = """
import atexit, sys, threading
atexit.register(lambda: thread.join())  # runs after Towline's own handler
import towline
sys.stderr = sys.stdout
thread = threading.Thread(target=towline.Agent("brief").notifications, args=[None], daemon=True)
thread.start()
"""
    assert run_script(script) == ""


def test_a_forked_child_cannot_use_or_harm_the_agent(remote):
    script = """
import os, sys, towline
agent = towline.Agent("parent")
peer = agent.connect(bytes.fromhex(sys.argv[1]))
peer.ping().wait()
if not (child := os.fork()):
    try:
        peer.ping()
    except towline.ClosedError as error:
        print(error)
    sys.exit()
os.waitpid(child, 0)
print(peer.ping().wait().state)
"""
    output = run_script(script, remote.evaluate("agent.metadata().hex()"))
    assert (
        output == "agent 'parent' belongs to the parent process; create one after the fork\ndone\n"
    )


def test_every_error_is_exported_and_pickles():
    for kind in towline._errors._BY_STATUS.values():
        assert getattr(towline, kind.__name__) is kind
        copy = pickle.loads(pickle.dumps(kind("why")))
        assert (type(copy), str(copy)) == (kind, "why")
