"""Discovery through a real etcd, from Python, `nixl` and C."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import subprocess
import threading
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from ep_ranks import Ranks
from nixl_support import descs_of, start_target, until
from objects_http import make_certificate
from processes import PATIENCE, POOL_SIZE, Remote, pattern
from remote import Process
from servers import Etcd

import nixl
import towline

pytestmark = pytest.mark.cluster

LEASE = 3
THERE, GONE = ("far", "metadata", True), ("far", "metadata", False)
PASSWORD = "s3cret:for tests"


@pytest.fixture
def etcd(tmp_path, monkeypatch):
    with Etcd(tmp_path).start() as server:
        monkeypatch.setenv("TOWLINE_ETCD_ENDPOINTS", server.address)
        monkeypatch.setenv("TOWLINE_ETCD_LEASE", str(LEASE))
        yield server


@contextlib.contextmanager
def publisher():
    with Remote() as process:
        process.execute("directory = agent.open_directory(); directory.publish()")
        yield process


def watching(agent):
    directory = agent.open_directory()
    directory.watch("far")
    assert directory.next_change(PATIENCE) == THERE
    return directory


def assert_readable(agent, peer):
    ours = np.zeros(POOL_SIZE, np.uint8)
    with agent.register(ours) as region:
        agent.read(peer["pool"], into=region).wait(PATIENCE)
    assert np.array_equal(ours, pattern(POOL_SIZE))


def test_an_etcd_without_its_gateway_is_told_how_to_turn_it_on(tmp_path, monkeypatch, agent):
    monkeypatch.setenv("ETCD_ENABLE_GRPC_GATEWAY", "false")
    with Etcd(tmp_path).start() as server:
        server.entries()
        with pytest.raises(towline.UnreachableError, match="--enable-grpc-gateway=true"):
            agent.open_directory(server.address).publish(timeout=2)


def test_a_fetch_waits_for_the_entry(etcd, agent):
    directory = agent.open_directory()
    with pytest.raises(towline.NotFoundError, match="published /towline/agents/far/metadata"):
        directory.fetch("far", timeout=2)
    with Remote() as far:
        far.execute(
            "import threading; threading.Timer(0.3, agent.open_directory().publish).start()"
        )
        assert_readable(agent, directory.fetch("far", timeout=PATIENCE))
        far.execute("agent.close()")
        assert etcd.entries() == []


def test_a_fetch_is_awaited_and_cancelled(etcd, agent):
    directory = agent.open_directory()

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(directory.fetch_async("nobody", timeout=None), 0.1)
        fetching = asyncio.create_task(directory.fetch_async("far", timeout=PATIENCE))
        await asyncio.sleep(0)
        with publisher():
            assert_readable(agent, await fetching)

    asyncio.run(main())


def test_a_watch_follows_changes_withdrawal_death_and_rebirth(etcd, agent):
    with publisher() as far:
        directory = watching(agent)
        peer = agent.peer("far")
        far.execute("agent.register(bytearray(8), 'more'); directory.publish()")
        assert directory.next_change(PATIENCE) == THERE
        assert "more" in peer
        far.execute("directory.withdraw()")
        assert directory.next_change(PATIENCE) == GONE
        assert peer.state == "removed"
        far.execute("directory.publish()")
        assert directory.next_change(PATIENCE) == THERE
    assert directory.next_change(PATIENCE) == GONE
    assert (etcd.entries(), agent.stats()["peers"]) == ([], 0)
    with publisher():
        assert directory.next_change(PATIENCE) == THERE
        assert_readable(agent, agent.peer("far"))


def test_labels_add_up_and_the_last_to_go_removes_the_peer(etcd, agent):
    with towline.Agent("far") as far, far.open_directory() as theirs:
        directory = agent.open_directory()
        for label in ("k", "v/1"):
            theirs.publish([far.register(bytearray(8), label)], label)
            directory.watch("far", label)
            assert directory.next_change(PATIENCE) == ("far", label, True)
        peer = agent.peer("far")
        assert {region.name for region in peer.regions} == {"k", "v/1"}
        for label, state in (("k", "idle"), ("v/1", "removed")):
            theirs.withdraw(label)
            assert directory.next_change(PATIENCE) == ("far", label, False)
            assert peer.state == state
        with pytest.raises(towline.InvalidError, match="needs a label"):
            theirs.publish([])


def test_an_idle_lease_is_fresh_when_it_is_used_again(etcd, agent):
    directory = agent.open_directory(lease=600)
    directory.publish()
    directory.withdraw("metadata")
    lease = etcd.control("lease", "list").split()[-1]

    def remaining():
        return json.loads(etcd.control("lease", "timetolive", "-w", "json", lease))["ttl"]

    until(lambda: remaining() <= 596)
    directory.publish()
    assert remaining() > 596


def test_any_name_stays_one_key(etcd, agent):
    names = ["a", "a/metadata", "a%2Fmetadata", '../é "\\', "/" * 255]
    others = [towline.Agent(name) for name in names]
    for other in others:
        other.open_directory(namespace=" job/ ").publish()
    assert [key.count("/") for key in etcd.entries()] == [2] * len(names)
    directory = agent.open_directory(namespace="job")
    assert [directory.fetch(name).name for name in names] == names


def test_an_entry_must_be_that_agents_metadata(etcd, agent):
    etcd.control("put", "/towline/agents/far/metadata", "something else")
    with pytest.raises(towline.MetadataError, match=r"far/metadata .* not Towline metadata"):
        agent.open_directory().fetch("far")
    with towline.Agent("other") as other:
        etcd.control("put", "/towline/agents/far/metadata", given=other.metadata())
        with pytest.raises(towline.MetadataError, match="that of 'other'"):
            agent.open_directory().fetch("far", watch=True)
    assert agent.stats()["peers"] == 0


def test_a_predecessor_cannot_disturb_its_successor(etcd, agent):
    with publisher() as old, towline.Agent("far") as new:
        old.freeze()
        until(lambda: not etcd.entries())
        new.register(bytearray(8), "new")
        new.open_directory().publish()
        old.thaw()
        until(lambda: "found 2" in etcd.control("lease", "list"))
        old.execute("directory.withdraw('metadata'); agent.close()")
        assert "new" in agent.open_directory().fetch("far")


def test_a_late_write_of_a_predecessor_removes_nobody(etcd, agent):
    with towline.Agent("far") as old:
        stale = old.metadata()
        agent.connect(stale)
    with publisher() as far:
        directory = watching(agent)
        peer, key = agent.peer("far"), "/towline/agents/far/metadata"
        far.freeze()
        etcd.control("put", key, given=stale)
        with pytest.raises(towline.StaleError):
            directory.fetch("far", timeout=0.2, watch=True)
        etcd.control("del", key)
        far.thaw()
        assert directory.fetch("far", timeout=PATIENCE) == peer
        assert_readable(agent, peer)


def test_a_successor_takes_its_key_back(etcd, agent):
    with towline.Agent("far") as old:
        stale = old.metadata()
    with publisher():
        key = "/towline/agents/far/metadata"
        etcd.control("put", key, given=stale)  # without a lease, so it would never expire
        until(lambda: "lease" in json.loads(etcd.control("get", "-w", "json", key))["kvs"][0])
        assert_readable(agent, agent.open_directory().fetch("far"))


def test_the_label_of_a_predecessor_keeps_no_successor_loaded(etcd, agent):
    with towline.Agent("far") as old, towline.Agent("far") as new:
        old.open_directory().publish([], "part")
        directory, theirs = agent.open_directory(), new.open_directory()
        directory.fetch("far", "part", watch=True)
        theirs.publish()
        peer = directory.fetch("far", watch=True)
        theirs.withdraw()
        until(lambda: peer.state == "removed")


def test_an_empty_option_means_the_environment(tmp_path, monkeypatch, agent):
    certificate = make_certificate(tmp_path)
    with Etcd(tmp_path, tls=certificate).start() as etcd:
        given = {"endpoints": etcd.address, "namespace": "/job", "ca": certificate}
        given |= {"certificate": certificate, "key": certificate.with_suffix(".key")}
        for name, value in given.items():
            monkeypatch.setenv(f"TOWLINE_ETCD_{name.upper()}", str(value))
        agent.open_directory("", namespace=" ", ca="", certificate="", key="").publish()
        assert etcd.entries() == ["/job/near/metadata"]


APART = """
import threading, towline
from descriptors import child_differs_from, exhaust, listed, relieve
before, agent = listed(), towline.Agent("far")
directory = agent.open_directory()
"""


def test_calls_wait_for_a_descriptor(etcd):
    with Process(APART) as process:
        with pytest.raises(towline.UnreachableError, match="out of file descriptors"):
            process.execute("exhaust(); directory.publish(timeout=0.1)")
        process.execute(
            "threading.Timer(0.1, relieve).start(); directory.publish(timeout=PATIENCE)"
        )


def test_a_forked_child_keeps_no_descriptor(etcd):
    with Process(APART) as process:
        process.execute("directory.publish(); directory.watch('far'); directory.next_change()")
        process.execute("agent.register(b'more'); directory.publish(); directory.next_change()")
        assert process.evaluate("child_differs_from(before)") == []


@pytest.mark.parametrize("outage", ["restart", "restart without data", "freeze"])
def test_an_outage_disturbs_nothing(etcd, agent, outage):
    with publisher() as far:
        far.execute("directory.publish([region], 'part')")
        directory, keys = watching(agent), etcd.entries()
        peer = agent.peer("far")
        etcd.freeze() if outage == "freeze" else etcd.kill()
        assert directory.next_change(LEASE + 1) is None
        assert_readable(agent, peer)
        if outage == "restart without data":
            shutil.rmtree(etcd.data)
        etcd.thaw() if outage == "freeze" else etcd.start()
        until(lambda: etcd.entries() == keys)
        assert directory.next_change(LEASE + 1) is None
        assert_readable(agent, peer)
        far.execute("directory.withdraw()")
        assert directory.next_change(PATIENCE) == GONE


def test_a_death_during_an_outage_is_noticed(etcd, agent):
    with publisher():
        directory = watching(agent)
        etcd.kill()
    shutil.rmtree(etcd.data)
    etcd.start()
    assert directory.next_change(PATIENCE) == GONE


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_other_members_take_over(tmp_path, monkeypatch, agent, fault):
    with contextlib.ExitStack() as stack:
        members = [stack.enter_context(Etcd(tmp_path / name)) for name in "abc"]
        for member in members:
            member.members = members
            member.launch()
        members[0].entries()
        monkeypatch.setenv("TOWLINE_ETCD_ENDPOINTS", ",".join(each.url for each in members))
        monkeypatch.setenv("TOWLINE_ETCD_LEASE", "6")
        far = stack.enter_context(publisher())
        directory = watching(agent)
        peer = agent.peer("far")
        getattr(members[0], fault)()
        far.execute("agent.register(bytearray(8), 'more'); directory.publish()")
        assert directory.next_change(PATIENCE) == THERE
        assert "more" in peer


def test_large_metadata_works_up_to_etcds_limit(etcd, agent):
    with towline.Agent("far") as far:
        memory, theirs = np.zeros(8, np.uint8), far.open_directory()
        # Below its limit, above it, and above gRPC's, however few bytes a low address takes.
        for count in (64_000, 25_000, 100_000):
            far.register_addresses(np.full(count, memory.ctypes.data), np.full(count, 8))
            if count == 64_000:
                theirs.publish()
                continue
            with pytest.raises(towline.LimitError, match=r"\d{7} bytes .*--max-request-bytes"):
                theirs.publish()
        watching(agent)
        assert len(agent.peer("far").regions) == 64_000


def test_users(etcd, agent, capfd):
    etcd.control("user", "add", "root:root")
    etcd.control("user", "grant-role", "root", "root")
    etcd.control("user", "add", f"worker:{PASSWORD}")
    etcd.control("role", "add", "agents")
    etcd.control("role", "grant-permission", "--prefix", "agents", "readwrite", "/towline/agents/")
    etcd.control("user", "grant-role", "worker", "agents")
    etcd.control("auth", "enable")
    for options, cause in (
        ({}, "needs the options user and password"),
        ({"user": "worker", "password": PASSWORD + "!"}, "authentication failed"),
        ({"user": "worker", "password": PASSWORD, "namespace": "/other"}, "permission denied"),
    ):
        with pytest.raises(towline.DeniedError, match=cause) as refusal:
            agent.open_directory(**options).publish()
        assert "s3cret" not in str(refusal.value)
    with towline.Agent("far") as far:
        theirs = far.open_directory(user=f"worker:{PASSWORD}")
        directory = agent.open_directory(user="worker", password=PASSWORD + "\r\n")
        directory.watch("far")
        theirs.publish()
        assert directory.next_change(PATIENCE) == THERE
        etcd.kill()
        etcd.start()  # and it has forgotten every token
        theirs.withdraw()
        assert directory.next_change(PATIENCE) == GONE
    assert "s3cret" not in capfd.readouterr().err


def test_tls_with_client_certificates(tmp_path, agent):
    certificate = make_certificate(tmp_path)
    ours = {"certificate": certificate, "key": certificate.with_suffix(".key")}
    with Etcd(tmp_path, tls=certificate).start() as etcd, towline.Agent("far") as far:
        far.open_directory(etcd.address, ca=certificate, **ours).publish()
        directory = agent.open_directory(etcd.url, ca=certificate, **ours)
        directory.watch("far")
        assert directory.next_change(PATIENCE) == THERE
        with pytest.raises(towline.DeniedError, match="the option ca"):
            agent.open_directory(etcd.url, **ours).publish()
        with pytest.raises(towline.DeniedError, match="certificate and key"):
            agent.open_directory(etcd.url, ca=certificate).publish()
        with pytest.raises(towline.UnreachableError, match=f"http://{etcd.address}"):
            agent.open_directory(etcd.address).publish(timeout=0.5)
        etcd.control("user", "add", "root:root")
        etcd.control("user", "grant-role", "root", "root")
        etcd.control("auth", "enable")
        with pytest.raises(towline.DeniedError, match="common name"):
            directory.publish()


@pytest.mark.parametrize("form", ["{}", " HTTP://{}/\r\n", "127.0.0.1:1; {}", "[::1]:1 , {},"])
def test_endpoints_work_as_people_type_them(etcd, agent, form, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    agent.open_directory(form.format(etcd.address)).publish()
    monkeypatch.delenv("http_proxy")
    assert etcd.entries() == ["/towline/agents/near/metadata"]


def test_what_was_tried_is_named(etcd, agent):
    etcd.freeze()
    directory = agent.open_directory(
        ["localhost", f"127.0.0.1:{agent.metrics.serve()}", etcd.address]
    )
    tried = rf"localhost:2379 \(.*connect.*HTTP 4.*{etcd.address} \(no answer\)"
    for call in (directory.publish, directory.withdraw):
        with pytest.raises(towline.UnreachableError, match=tried):
            call(timeout=2)
    for call in (directory.fetch, directory.watch):
        with pytest.raises(towline.UnreachableError, match=tried):
            call("far", timeout=2)


def test_a_wait_ends_with_ctrl_c_or_with_the_agent(etcd, agent):
    directory = agent.open_directory()
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        directory.fetch("far", timeout=None)
    etcd.freeze()
    threading.Timer(0.1, agent.close).start()
    with pytest.raises(towline.ClosedError):
        directory.publish(timeout=None)
    with pytest.raises(towline.ClosedError):
        directory.next_change()


def test_a_forked_child_leaves_the_entry_alone(etcd):
    with publisher() as far:
        far.execute("import os, sys")
        script = "if not os.fork(): directory.close(); del directory; agent.close(); os._exit(0)"
        far.execute(script)
        assert far.evaluate("os.wait()[1]") == 0
        time.sleep(LEASE + 1)
        assert etcd.entries() == ["/towline/agents/far/metadata"]


def test_ranks_of_experts_meet_and_a_new_one_replaces_a_dead_one(etcd):
    connect = "group.connect([0, 1], directory, timeout=PATIENCE)"
    with Ranks(2) as ranks:
        for newcomers in ([0, 1], [1]):
            ranks.start(newcomers)
            ranks.execute(newcomers, "directory = group.agent.open_directory()")
            ranks.evaluate([0, 1], connect)
            ranks.layer([0, 1], seed=1)
            ranks[1].kill()
            ranks.layer([0], seed=2)


def test_nixl(etcd, monkeypatch):
    monkeypatch.delenv("TOWLINE_ETCD_ENDPOINTS")
    monkeypatch.setenv("NIXL_ETCD_ENDPOINTS", etcd.url)
    monkeypatch.setenv("NIXL_ETCD_NAMESPACE", "/job")
    agent, ours = nixl.nixl_agent("near"), np.zeros(POOL_SIZE, np.uint8)
    registration = agent.register_memory(descs_of(ours, ""), "DRAM")
    with pytest.raises(nixl.nixlInvalidParamError):
        agent.send_partial_agent_metadata(registration)
    with start_target() as far:
        theirs = agent.get_xfer_descs(far.evaluate("descs_of(pool)"), "DRAM")
        agent.fetch_remote_metadata("far", label="pool")
        far.execute("agent.send_partial_agent_metadata(registration, True, label='pool')")
        until(lambda: agent.check_remote_metadata("far", theirs))
        request = agent.initialize_xfer("READ", registration.trim(), theirs, "far")
        agent.transfer(request)
        until(lambda: agent.check_xfer_state(request) == "DONE")
        assert np.array_equal(ours, pattern(POOL_SIZE))

        agent.remove_remote_agent("far")
        far.execute("agent.send_local_metadata()")
        until(lambda: etcd.entries() == ["/job/far/metadata", "/job/far/pool"])
        assert not agent.check_remote_metadata("far")
        agent.fetch_remote_metadata("far")
        until(lambda: agent.check_remote_metadata("far"))
        far.execute("agent.invalidate_local_metadata()")
        until(lambda: not agent.check_remote_metadata("far"))
        assert etcd.entries() == []


def test_nixl_hears_of_an_absent_etcd(etcd):
    etcd.kill()
    agent = nixl.nixl_agent("near")
    config = nixl.nixlAgentConfig(etcdWatchTimeout=timedelta(seconds=1))
    agent.agent = nixl.nixlAgent("near", config)
    agent.fetch_remote_metadata("far")
    with pytest.raises(nixl.nixlRemoteDisconnectError) as failure:
        until(lambda: agent.check_remote_metadata("far"))
    assert etcd.address in failure.value.__notes__[0]


@pytest.mark.parametrize("build", ["dev", "asan", "tsan"])
def test_the_c_suite(etcd, build):
    program = Path(__file__).parents[2] / "build" / build / "tests/c/unit_directory"
    if not program.exists():
        pytest.skip(f"{program} has not been built; `make test-all` does that")
    variables = os.environ | {"TEST_ETCD": etcd.address}
    result = subprocess.run([program], env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "SKIPPED" not in result.stdout + result.stderr
