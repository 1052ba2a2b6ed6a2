"""Processes of `towline bench` that are started apart, and meet through a real etcd."""

import json
import re
import signal
import subprocess

import pytest
from nixl_support import until
from remote import PATIENCE
from servers import Etcd, free_port
from sweeps import LONG, command, complaint

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")).start() as server:
        yield server


@pytest.fixture
def start(etcd, request, monkeypatch):
    """No entry expires during a test, so none can pass by waiting for that."""
    monkeypatch.setenv("TOWLINE_ETCD_LEASE", "60m")
    started = []

    def start(flags=""):
        words = command(
            f"--etcd-endpoints {etcd.url} --benchmark_group {request.node.name} {flags}"
        )
        pipe = subprocess.PIPE
        started.append(subprocess.Popen(words, stdout=pipe, stderr=pipe, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def is_open(etcd, request):
    return lambda: any(f"bench:{request.node.name}/" in key for key in etcd.entries())


def finish(processes, status=0):
    outputs = [process.communicate(timeout=PATIENCE) for process in processes]
    assert [process.returncode for process in processes] == [status] * len(outputs), outputs
    return outputs


def test_the_first_to_come_is_the_initiator_and_the_group_is_free_again(start, is_open):
    for _ in range(2):
        first = start("--json")
        until(is_open)
        (results, _), (nothing, role) = finish([first, start("--json")])
        assert json.loads(results)["verified"]
        assert (nothing, "rank 1, a target" in role, is_open()) == ("", True, False)


def test_processes_that_start_together_get_a_rank_each(start, transport):
    flags = "--scheme tp --num_initiator_dev 2 --num_target_dev 4 --benchmark_group"
    groups = [[start(f"{flags} {name}") for _ in range(6)] for name in ("one/1", "two")]
    for outputs in map(finish, groups):
        ranks = [int(re.search(r"this is rank (\d)", errors)[1]) for _, errors in outputs]
        assert sorted(ranks) == list(range(6))
        assert sum(f"over {transport}" in table for table, _ in outputs) == 1


def test_a_rerun_does_not_wait_for_a_dead_processs_entry(start, is_open):
    dead = start()
    until(is_open)
    dead.kill()
    dead.wait()
    finish([start(), start()])


def test_one_that_gave_up_waiting_loses_its_place(start, is_open):
    flags = "--scheme onetomany --num_target_dev 2"
    first = start(flags)
    until(is_open)
    [(_, message)] = finish([start(f"{flags} --wait 500ms")], status=1)
    assert "did not get its 3 processes" in message
    finish([first, start(flags), start(flags)])


@pytest.mark.parametrize("harm", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize("victim", [0, 1])
def test_losing_a_partner_is_an_error(start, is_open, victim, harm, monkeypatch):
    if harm == signal.SIGSTOP:
        monkeypatch.setenv("TOWLINE_STALL_TIMEOUT", "1s")
    ranks = [start(LONG)]
    until(is_open)
    ranks.append(start(LONG))
    assert ranks[0].stdout.readline()
    ranks.pop(victim).send_signal(harm)
    [(_, message)] = finish(ranks, status=1)
    assert re.search("rank 1 is lost|target-0" if victim else "rank 0 is lost", message)


def test_a_dead_initiator_is_missed_among_the_living(start):
    """No transfer fails for it, and four other ranks go on pinging rank 0."""
    flags = f"--num_initiator_dev 3 --num_target_dev 3 {LONG}"
    started = [start(flags) for _ in range(6)]
    roles = [process.stderr.readline() and process.stderr.readline() for process in started]
    ranks = [started[roles.index(role)] for role in sorted(roles)]
    assert ranks[0].stdout.readline()
    ranks.pop(1).kill()
    assert "rank 1 is lost" in finish(ranks, status=1)[0][1]


def test_flags_that_differ_are_named(start):
    for _, message in finish([start("--op_type READ"), start()], status=1):
        assert "differ in --op_type" in message


def test_one_ranks_failure_reaches_the_other(start):
    for _, message in finish([start("--device_list nonesuch0"), start()], status=1):
        assert "nonesuch0" in message


def test_waiting_alone_ends(start, is_open):
    [(_, message)] = finish([start("--wait 300ms")], status=1)
    assert "did not get its 2 processes in 0.3 s" in message
    assert not is_open()


@pytest.mark.usefixtures("etcd")
def test_a_bad_endpoint_is_named_without_its_password():
    address = f"127.0.0.1:{free_port()}"
    assert address in complaint(f"--etcd_endpoints {address} --wait 0")
    assert "hunter2" not in complaint(f"--etcd_endpoints http://me:hunter2@{address}")
