"""`towline doctor` beside live agents, and towards peers in set-ups that cannot work.

Two hosts and a router between them are network namespaces. The router's rules stand for a firewall.
"""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from processes import PATIENCE, POOL_SIZE, need_plugin, pattern
from servers import free_port
from test_networks import hosts  # noqa: F401

import towline

PROGRAM = Path(sys.executable).with_name("towline")
SECRET = {"TOWLINE_SECRET": "correct horse battery staple"}
FAR, LISTENER, PORT = "10.2.0.2", 7500, 7600


class Report:
    def __init__(self, *arguments, enter=(), **variables):
        command = [*enter, PROGRAM, "doctor", "--json", f"--timeout={PATIENCE / 2}", *arguments]
        done = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | variables, timeout=PATIENCE
        )
        report = json.loads(done.stdout)
        self.checks, self.verdict = report["checks"], report.get("verdict")
        self.is_healthy = report["healthy"]
        assert (done.returncode, done.stderr) == (not self.is_healthy, "")
        assert SECRET["TOWLINE_SECRET"] not in done.stdout

    def has(self, name, state, words=""):
        return any(
            (check["name"], check["state"]) == (name, state) and words in check["detail"]
            for check in self.checks
        )

    def __repr__(self):
        return "\n".join([*(" ".join(check.values()) for check in self.checks), str(self.verdict)])


# ---- On one host ----


def test_live_agents_with_the_same_settings_are_no_fault(monkeypatch, tmp_path):
    need_plugin("http")
    port, trace = free_port(), tmp_path / "trace.json"
    settings = {"TCP_PORT": port, "METRICS": free_port(), "ADVERTISE": f"127.0.0.1:{port}"}
    for name, value in settings.items():
        monkeypatch.setenv(f"TOWLINE_{name}", str(value))
    with towline.Agent("live") as live:
        report = Report(TOWLINE_TRACE=str(trace), TOWLINE_ENCRYPTION="on")
        assert live.metrics.traffic() == []
    assert report.is_healthy, report
    assert report.has("tcp_port", "warning", f"{port} is taken")
    assert report.has("metrics", "warning", "is taken")
    assert report.has("advertise", "ok", "leads to an agent")
    assert report.has("variable", "warning", "the nearest is TOWLINE_ENCRYPT")
    assert report.has("self-test tcp", "ok")
    assert (report.has("trace", "ok"), trace.exists()) == (True, False)


def test_wrong_settings_are_found_and_each_finding_is_short(tmp_path):
    wrong = {"TOWLINE_ADVERTISE": f"127.0.0.1:{free_port()}", "TOWLINE_METRICS": "on"}
    wrong |= {
        "TOWLINE_TRACE": str(tmp_path / "no" / ("é" * 100)),
        "TOWLINE_PLUGIN_DIR": str(tmp_path),
    }
    done = subprocess.run(
        [PROGRAM, "doctor"], capture_output=True, text=True, env=os.environ | wrong
    )
    lines = done.stdout.splitlines()
    failed = [line.split()[1] for line in lines if line.startswith("failed")]
    assert (done.returncode, failed) == (1, ["advertise", "metrics", "trace"])
    assert max(map(len, lines)) <= 200


def test_the_variables_of_ucx_count_as_under_nixl():
    report = Report(UCX_TCP_PORT_RANGE="junk")
    assert report.has("UCX_*", "ok", "TOWLINE_TCP_PORT=junk"), report
    assert report.has("agent", "failed", "'junk' is not a port"), report


def test_a_live_agent_is_only_read(agent):
    memory = pattern(POOL_SIZE)
    agent.register(memory, "towline-doctor-scratch")
    report = Report("--peer", f"localhost:{agent.listen()}")
    assert report.verdict.startswith("Nothing to change"), report
    assert report.has("address", "ok", "path MTU")
    assert [report.has(name, "ok", "reads") for name in ("shm", "tcp")] == [True, True]
    assert np.array_equal(memory, pattern(POOL_SIZE))
    assert (agent.notifications(), agent.stats()["peers"]) == ([], 0)
    served = {(entry.peer, entry.operation, entry.failures) for entry in agent.metrics.traffic()}
    assert served == {("towline-doctor", "served_read", 0)}


@pytest.mark.parametrize(
    ("address", "advice"),
    [
        ("127.0.0.1", "host and port"),
        ("127.0.0.1:{free}", "nothing listens"),
        ("127.0.0.1:{silent}", "`tcp_port` is none"),
    ],
)
def test_an_address_that_is_no_listener(address, advice):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = address.format(free=free_port(), silent=silent.getsockname()[1])
        report = Report("--peer", address, "--timeout", "100ms")
    assert (report.is_healthy, advice in report.verdict) == (False, True), report


# ---- Between hosts ----


class Network:
    def __init__(self, make_host):
        self.router = make_host()
        self.near, self.far = (make_host(inside=self.router) for _ in range(2))
        self.router.execute("shell('echo 1 >/proc/sys/net/ipv4/ip_forward')")
        for number, host in enumerate([self.near, self.far], 1):
            self.router.ip(
                f"link add r{number} up type veth peer eth0 netns {host.process.pid}",
                f"address add 10.{number}.0.1/24 dev r{number}",
            )
            host.ip(
                "link set eth0 up",
                f"address add 10.{number}.0.2/24 dev eth0",
                f"route add default via 10.{number}.0.1",
            )

    def start_agent(self, regions=1, **variables):
        variables = {"TOWLINE_TCP_PORT": str(PORT)} | SECRET | variables
        self.far.execute("os.environ.update(variables); start('far')", variables=variables)
        self.far.execute(f"more = [agent.register(bytearray(1 << 16)) for _ in range({regions})]")
        self.far.execute(f"agent.listen(':{LISTENER}')")

    def examine(self, *arguments, **variables):
        variables = {"TOWLINE_INTERFACES": "all"} | SECRET | variables
        return Report(
            "--peer", f"{FAR}:{LISTENER}", *arguments, enter=way_into(self.near), **variables
        )


def way_into(host):
    return ["nsenter", f"--target={host.process.pid}", "--user", "--net", "--preserve-credentials"]


@pytest.fixture
def network(hosts):  # noqa: F811
    need_plugin("tls")
    return Network(hosts)


def assert_broken(report, advice):
    assert not report.is_healthy, report
    assert advice in report.verdict, report
    assert "\n" not in report.verdict


def test_two_doctors_check_every_byte_under_tls(network):
    variables = SECRET | {"TOWLINE_INTERFACES": "all", "TOWLINE_ENCRYPT": "on"}
    network.far.ip("link add docker0 up type bridge", "address add 172.17.0.1/16 dev docker0")
    network.router.ip("route replace 10.2.0.0/24 dev r2 mtu lock 1400")  # which ICMP reports
    command = [*way_into(network.far), PROGRAM, "doctor", "--listen", str(LISTENER)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | variables
    ) as other:
        try:
            assert any("--peer" in line for line in other.stdout)
            report = network.examine(**variables)
        finally:
            other.send_signal(signal.SIGINT)
    assert other.returncode == 0
    assert report.verdict.startswith("Nothing to change"), report
    assert report.has("address", "ok", "path MTU 1400,"), report
    assert report.has("address", "off", "172.17.0.1")
    assert report.has("tcp", "ok", "every byte is right")
    assert report.has("shm", "off", "TOWLINE_SOCKET_DIR")


@pytest.mark.parametrize(
    ("there", "here", "advice"),
    [
        ({}, {"TOWLINE_SECRET": "another horse, another battery"}, "to the same value on both"),
        ({}, {"TOWLINE_SECRET": ""}, "set TOWLINE_SECRET here"),
        ({"TOWLINE_SECRET": ""}, {"TOWLINE_SECRET": ""}, "openssl rand"),
        ({"TOWLINE_ENCRYPT": "on"}, {"TOWLINE_ENCRYPTION": "on"}, "set TOWLINE_ENCRYPT=on here"),
        ({"TOWLINE_ADVERTISE": "10.9.9.9"}, {}, f"set TOWLINE_ADVERTISE={FAR} on the peer"),
        ({"TOWLINE_ADVERTISE": f"{FAR}:7999"}, {}, "correct TOWLINE_ADVERTISE on the peer"),
        ({"TOWLINE_TRANSPORTS": "shm"}, {}, "add tcp to TOWLINE_TRANSPORTS on the peer"),
    ],
)
def test_settings_that_cannot_work_together(network, there, here, advice):
    network.start_agent(**there)
    assert_broken(network.examine(**here), advice)


def test_a_firewall(network):
    network.start_agent()
    network.router.ip(f"rule add ipproto tcp dport {PORT} prohibit")
    assert_broken(network.examine(), f"open TCP port {PORT} of {FAR}")
    network.router.ip(f"rule add ipproto tcp dport {LISTENER} blackhole")
    assert_broken(
        network.examine("--timeout", "100ms"), f"{FAR}:{LISTENER}, and open that TCP port"
    )


@pytest.mark.parametrize("encrypt", ["off", "on"])
def test_a_path_that_drops_large_packets_in_silence(network, encrypt):
    network.start_agent(
        regions=200, TOWLINE_ENCRYPT=encrypt
    )  # so that even the metadata does not fit
    network.router.ip(
        "route replace 10.1.0.0/24 dev r1 mtu lock 1450",
        "route replace 10.2.0.0/24 dev r2 mtu lock 1450",
        "rule add ipproto icmp blackhole",
    )
    report = network.examine("--timeout", "1s", TOWLINE_ENCRYPT=encrypt)
    assert_broken(report, "set the MTU to 1450 on both hosts'")
    assert report.has("metadata", "warning", "small packets")
