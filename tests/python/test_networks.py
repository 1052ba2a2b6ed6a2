"""Pods and hosts as clusters have them, in network namespaces that each test makes."""

import contextlib
import http.server
import json
import os
import re
import socket
import subprocess
import threading
import time
from pathlib import Path

import pytest
from processes import PATIENCE, need_plugin
from remote import Process

import towline

ROOT = Path(__file__).parents[2]
SECRET = "correct-horse-battery-staple"

SET_UP = """
import os, socket, subprocess, threading
import towline

def shell(line, given=None):
    subprocess.run(line, shell=True, check=True, text=True, input=given)

def start(name, **options):
    agent, pool = towline.Agent(name, **options), bytearray(name.encode().ljust(64))
    globals().update(agent=agent, region=agent.register(pool, "pool"))
    return agent.metadata()

def read(peer):
    ours = bytearray(64)
    with agent.register(ours) as into:
        agent.read(peer["pool"], into=into).wait(PATIENCE)
    return ours.decode().strip()

def listening_ports():
    rows = [line.split() for kind in ("tcp", "tcp6") if os.path.exists(f"/proc/net/{kind}")
            for line in open(f"/proc/net/{kind}")]
    return sorted({int(row[1].split(":")[1], 16) for row in rows if row[3] == "0A"})
"""


class Host(Process):
    """A process in new network and mount namespaces, or in those of `beside`.

    All hosts of a test are in the user namespace of its first, `inside`, so they can be linked.
    """

    def __init__(self, inside=None, beside=None, **variables):
        wrapper = ["unshare", "--map-root-user", "--net", "--mount"]
        if other := inside or beside:
            wrapper = ["nsenter", f"--target={other.process.pid}", "--user"]
            wrapper += ["--preserve-credentials"]
            wrapper += ["--net"] if beside else ["unshare", "--net", "--mount"]
        super().__init__(SET_UP, wrapper, **{"TOWLINE_INTERFACES": ""} | variables)
        if not beside:
            self.ip("link set lo up")

    def ip(self, *commands):
        self.execute("shell('ip -batch -', given)", given="\n".join(commands) + "\n")

    def link(self, other, ours="192.0.2.1/24", theirs="192.0.2.2/24"):
        self.ip(f"link add eth0 type veth peer name eth0 netns {other.process.pid}")
        for host, address in (self, ours), (other, theirs):
            host.ip(f"address add {address} dev eth0", "link set eth0 up")

    def start(self, name, **options):
        return self.evaluate("start(name, **options)", name=name, options=options)

    def read_from(self, metadata):
        return self.evaluate("read(peer := agent.connect(metadata))", metadata=metadata)

    def use_names(self, folder, service="files"):
        """Resolves names by the file that this returns, or by a server on loopback."""
        contents = {"hosts": "", "nsswitch.conf": f"hosts: {service}\n"}
        contents["resolv.conf"] = "nameserver 127.0.0.1\noptions timeout:30 attempts:5\n"
        for name, text in contents.items():
            (folder / name).write_text(text)
            self.execute(f"shell('mount --bind {folder}/{name} /etc/{name}')")
        return folder / "hosts"


@pytest.fixture
def hosts():
    """Makes hosts, and kills them afterwards."""
    probe = "unshare --map-root-user --net --mount ip link add one type veth peer name two"
    if subprocess.run(probe, shell=True, capture_output=True).returncode:
        pytest.skip("this machine forbids namespaces or veth devices, or lacks ip(8)")
    with contextlib.ExitStack() as stack:
        yield lambda **keywords: stack.enter_context(Host(**keywords))


@pytest.fixture
def host(hosts):
    return hosts()


# ---- Ports ----


@pytest.mark.parametrize("interfaces", ["all", "lo"])
def test_agents_take_the_free_ports_of_a_range(host, interfaces):
    host.execute("taken = socket.create_server(('127.0.0.1', 7601)); agents = []")
    make = f"agents.append(towline.Agent('a', tcp_port=ports, interfaces={interfaces!r}))"
    for ports in ["7600-7604", " 7600 - 7604 ", "7600:7604", "7600..7604"]:
        host.execute(make, ports=ports)
    assert host.evaluate("listening_ports()") == list(range(7600, 7605))
    with pytest.raises(towline.TowlineError, match=r"no port from 7600 to 7604 is free.*in use"):
        host.execute(make, ports="7600\N{EN DASH}7604")
    host.execute("agents.pop(1).close()")
    host.execute(make)
    assert host.evaluate("agents[0].listen(':7603-7609')") == 7605
    assert host.evaluate("agents[1].listen('127.0.0.1:7603-7609')") == 7606


@pytest.mark.parametrize(
    "ports", ["7607-7600", "7600-", "-7600", "0-9", "7600-65536", "7600,7601", "1-2-3", "76 00"]
)
def test_a_wrong_range_is_refused(ports):
    with pytest.raises(towline.InvalidError, match=f"tcp_port: '{ports}'.*7600-7607"):
        towline.Agent("a", tcp_port=ports)


def test_nixl_listens_in_the_range_of_ucx(hosts, capfd):
    host = hosts(UCX_TCP_PORT_RANGE="20000-20001")
    host.execute("import nixl; agents = [nixl.nixl_agent(name) for name in 'ab']")
    assert host.evaluate("listening_ports()") == [20000, 20001]
    host.execute("try: nixl.nixl_agent('c')\nexcept Exception: pass")
    assert "UCX_TCP_PORT_RANGE" in capfd.readouterr().err
    host.execute("os.environ['TOWLINE_TCP_PORT'] = '7600'; agents.append(nixl.nixl_agent('d'))")
    assert host.evaluate("listening_ports()") == [7600, 20000, 20001]
    host.execute(
        "agents.append(nixl.nixl_agent('e', nixl.nixl_agent_config(backends=[])))\n"
        "agents[-1].create_backend('UCX', {'engine_config': 'TCP_PORT_RANGE=21000-21009,A=b'})"
    )
    assert host.evaluate("listening_ports()") == [7600, 20000, 20001, 21000]


def test_the_kubernetes_recipe_runs_eight_ranks_in_a_pod(hosts, tmp_path):
    need_plugin("tls")
    need_plugin("http")
    page = (ROOT / "docs/deployment.md").read_text()
    variables = dict(re.findall(r'\{name: (TOWLINE_\w+), value: "?([^"}]+)', page))
    variables |= {"TOWLINE_SECRET": SECRET, "TOWLINE_SOCKET_DIR": str(tmp_path)}
    listen = re.search(r"`(agent\.listen\(.*?\))`", page)[1]
    policy = re.findall(r"\{port: (\d+), endPort: (\d+)\}", page)
    allowed = {port for first, last in policy for port in range(int(first), int(last) + 1)}
    pod = hosts(**variables)
    ranks = [pod] + [hosts(beside=pod, **variables) for _ in range(7)]
    other_node = hosts(inside=pod, **variables | {"TOWLINE_SOCKET_DIR": ""})
    pod.link(other_node)

    for number, rank in enumerate(ranks):
        rank.begin(f"start('rank-{number}') and {listen}", local_rank=number)
    other_node.start("reader")
    ports = [rank.finish() for rank in ranks]
    in_use = set(pod.evaluate("listening_ports()"))
    assert len(in_use) == 3 * len(ranks)
    assert in_use <= allowed
    for number, port in enumerate(ports):
        assert other_node.evaluate(f"read(agent.fetch('192.0.2.1:{port}'))") == f"rank-{number}"
    assert pod.evaluate(f"read(peer := agent.fetch('127.0.0.1:{ports[1]}'))") == "rank-1"
    assert pod.evaluate("peer.transport") == "shm"

    other_node.execute(
        "import http.client\n"
        "def scrape(port):\n"
        "    connection = http.client.HTTPConnection('192.0.2.1', port, timeout=PATIENCE)\n"
        "    connection.request('GET', '/metrics')\n"
        "    return connection.getresponse().read().decode()"
    )
    pages = "".join(other_node.evaluate(f"scrape({port})") for port in range(9464, 9472))
    assert set(re.findall(r'agent="(rank-\d)"', pages)) == {f"rank-{n}" for n in range(8)}


# ---- Addresses ----


def numbered(count):
    return [f"10.{n // 250}.{n % 250}.1" for n in range(count)]


def add_black_hole(host):
    """Gives the host a default route on which everything is lost."""
    host.ip(
        "link add hole type veth peer name bottom",
        "address add 203.0.113.1/24 dev hole",
        "link set hole up",
        "link set bottom up",
        "neighbour add 203.0.113.2 lladdr 02:00:00:00:00:01 dev hole",
        "route add default via 203.0.113.2",
    )


def test_a_nic_is_dialled_ahead_of_hundreds_of_bridge_addresses(hosts):
    owner = hosts()
    reader = hosts(inside=owner)
    owner.ip("link add bridge0 type bridge", "link set bridge0 up")
    owner.ip(*(f"address add {address}/24 dev bridge0" for address in numbered(600)))
    owner.link(reader, "198.51.100.1/24", "192.0.2.2/24")
    owner.ip("route add 192.0.2.2 dev eth0")
    add_black_hole(reader)
    reader.ip("route add 198.51.100.1 dev eth0")
    reader.start("reader")
    for interfaces in ["all", "eth0,bridge0"]:
        assert reader.read_from(owner.start(interfaces, interfaces=interfaces)) == interfaces
        assert "10.0.0.1" not in reader.evaluate("peer.explanation")


@pytest.mark.parametrize("descriptors", [1024, 64])
def test_an_address_behind_many_silent_ones_is_reached(host, descriptors):
    add_black_hole(host)
    silent = numbered(150 if descriptors > 64 else 30)
    metadata = host.start("owner", advertise=",".join([*silent, "127.0.0.1"]), transports="tcp")
    host.execute("owner, kept = agent, region")
    host.start("reader", transports="tcp")
    host.execute(f"import resource as r; r.setrlimit(r.RLIMIT_NOFILE, ({descriptors},) * 2)")
    assert host.read_from(metadata) == "owner"
    assert "nothing answers there" in host.evaluate("peer.explanation")
    assert host.evaluate("peer.address").startswith("127.0.0.1:")


def test_addresses_past_the_limit_are_warned_of(capfd):
    advertise = ",".join(f"127.0.0.1:{port}" for port in range(1, 2051))
    towline.Agent("a", advertise=advertise).close()
    assert "2048 addresses, and not the other 2" in capfd.readouterr().err


@pytest.mark.parametrize("encrypt", ["off", "on"])
def test_a_port_that_accepts_and_says_nothing_is_passed_over(host, encrypt):
    need_plugin("tls")
    options = {"transports": "tcp", "encrypt": encrypt, "secret": SECRET}
    host.execute("mute = socket.create_server(('127.0.0.1', 7000))")
    metadata = host.start("owner", advertise="127.0.0.1:7000,127.0.0.1", **options)
    host.execute("owner, kept = agent, region")
    host.start("reader", **options)
    assert host.read_from(metadata) == "owner"


@pytest.mark.parametrize("second", ["127.0.0.1:7000", "127.0.0.2,127.0.0.1:7000"])
def test_a_slow_peer_is_reached_after_hellos_on_other_addresses(hosts, second):
    reader = hosts()
    owner = hosts(beside=reader)
    reader.execute("mute = socket.create_server(('127.0.0.1', 7000))")
    metadata = owner.start("owner", advertise=f"127.0.0.1,{second}", transports="tcp")
    reader.start("reader", transports="tcp")
    owner.freeze()
    reader.execute("peer = agent.connect(metadata); peer.notify(b'hi')", metadata=metadata)
    reader.execute("accepted, _ = mute.accept(); accepted.recv(1)")
    owner.thaw()
    assert reader.evaluate("read(peer)") == "owner"
    assert owner.evaluate("len(agent.notifications(PATIENCE))") == 1


def test_a_dead_peer_is_not_waited_for_at_its_silent_addresses(host):
    add_black_hole(host)
    metadata = host.start("owner", advertise="127.0.0.1,10.0.0.1", transports="tcp")
    host.execute("agent.close()")
    host.start("reader", transports="tcp", stall_timeout="1h")
    with pytest.raises(towline.UnreachableError, match=r"refused.*nothing answers there"):
        host.read_from(metadata)


@pytest.mark.skipif(not os.access("/dev/net/tun", os.W_OK), reason="needs /dev/net/tun")
def test_bytes_arrive_over_a_link_with_delay_and_loss(hosts):
    near = hosts()
    far, wire = hosts(inside=near), hosts(beside=near, PYTHONPATH=str(ROOT / "bench"))
    wire.execute("from long_links import Link, Wire; wire = Wire(); wire.emulate(Link(0.01, 0.01))")
    near.ip(f"link set far netns {far.process.pid}")
    for host, device, address in (near, "near", "192.0.2.1"), (far, "far", "192.0.2.2"):
        host.ip(f"address add {address}/24 dev {device}", f"link set {device} mtu 9000 up")
        host.execute("shell('echo 4096 16384 262144 > /proc/sys/net/ipv4/tcp_wmem')")
        host.start(device)
        host.execute("data = bytearray(os.urandom(4 << 20)); big = agent.register(data, 'big')")
    wire.begin("while True: wire.idle()", "exec")
    theirs = far.evaluate("bytes(data)")
    near.execute("peer = agent.connect(metadata)", metadata=far.evaluate("agent.metadata()"))
    near.execute("agent.read(peer['big'], into=big).wait(PATIENCE)")
    assert near.evaluate("data") == theirs
    near.execute("data.reverse(); agent.write(big, into=peer['big']).wait(PATIENCE)")
    assert far.evaluate("data") == theirs[::-1]


# ---- Names ----


def test_a_fetch_finds_the_listener_among_the_addresses_of_a_name(host, tmp_path):
    # The resolver puts the address that is least like 127.0.0.1 last.
    mute = [f"127.0.0.{n}" for n in range(2, 152)]
    lines = (f"{address} many.test\n" for address in [*mute, "127.200.0.1"])
    host.use_names(tmp_path).write_text("".join(lines))
    host.execute("os.environ['RESOLV_MULTI'] = 'on'")
    host.execute("ports = [socket.create_server((one, 8888)) for one in mute]", mute=mute)
    host.start("owner")
    host.execute("owner, kept = agent, region; owner.listen('127.200.0.1:8888')")
    host.start("reader")
    assert host.evaluate("read(agent.fetch('many.test:8888', timeout=PATIENCE))") == "owner"


def test_a_fetch_waits_for_a_name_and_follows_it(host, tmp_path):
    names = host.use_names(tmp_path)
    host.start("owner")
    host.execute("owner = agent; owner.listen('127.0.0.1:8888')")
    host.start("reader")
    with pytest.raises(towline.UnreachableError, match=r"cannot resolve 'late\.test'"):
        host.evaluate("agent.fetch('late.test:8888', timeout=0.3)")
    for wrong in ["late.test", "10.0.0.256:8888", "http://late.test:8888", "$(HOST):8888"]:
        with pytest.raises(towline.InvalidError):
            host.evaluate("agent.fetch(address, timeout=None)", address=wrong)
    host.execute("old = socket.create_server(('127.0.0.2', 8888))")
    host.execute("call = threading.Thread(target=agent.announce, args=['late.test:8888'])")
    host.execute("call.start()")
    names.write_text("127.0.0.2 late.test\n")
    host.execute("old.accept()[0].close(); old.close()")
    names.write_text("127.0.0.1 late.test\n")
    host.execute("call.join()")
    assert host.evaluate("owner.peer('reader').name") == "reader"


def test_a_silent_name_server_does_not_outlast_the_timeout(host, tmp_path):
    host.use_names(tmp_path, "dns")
    host.execute("server = socket.socket(type=socket.SOCK_DGRAM); server.bind(('127.0.0.1', 53))")
    host.start("reader")
    with pytest.raises(towline.UnreachableError, match="name service did not answer"):
        host.evaluate("agent.fetch('late.test:8888', timeout=0.2)")


def test_an_agent_waits_for_its_own_names(hosts, tmp_path, capfd):
    host = hosts()
    names = host.use_names(tmp_path)
    with pytest.raises(towline.InvalidError, match=r"advertise: cannot resolve 'late\.test'"):
        host.start("owner", advertise="late.test", stall_timeout="50ms")
    for name, call in [
        ("first", "start('owner', advertise='first.test', transports='tcp')"),
        ("second", "agent.listen('second.test:8888')"),
    ]:
        host.begin(call)
        log = ""
        for _ in range(100 * PATIENCE):
            if f"cannot resolve '{name}.test'" in (log := log + capfd.readouterr().err):
                break
            time.sleep(0.01)
        names.write_text(f"127.0.0.1 {name}.test\n")
        host.finish()
    host.execute("owner, kept = agent, region")
    host.start("reader")
    assert host.evaluate("read(agent.fetch('second.test:8888'))") == "owner"


# ---- etcd ----

GRPC_SETTINGS = bytes.fromhex("000006040000000000000500004000")


@contextlib.contextmanager
def answering(reply):
    """A server on loopback that gives every request these bytes."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.wfile.write(reply)
            self.connection.shutdown(socket.SHUT_WR)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def http_reply(status, body):
    return f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


@pytest.mark.parametrize(
    "reply",
    [
        http_reply("404 Not Found", "404 page not found\n"),
        http_reply("404 Not Found", json.dumps({"message": "Not Found"})),
        http_reply("415 Unsupported Media Type", ""),
        GRPC_SETTINGS,
        b"",
    ],
    ids=["gateway off", "JSON of another server", "gRPC behind a proxy", "gRPC alone", "hangs up"],
)
def test_etcd_without_its_gateway_names_the_flags(agent, reply):
    need_plugin("etcd")
    with answering(reply) as endpoint:
        directory = agent.open_directory(",".join([endpoint] * 3))
        for _ in range(PATIENCE):  # on busy cores, the call may end before any answer
            with pytest.raises(towline.UnreachableError) as failure:
                directory.fetch("far", timeout=0.05)
            if "gateway" in str(failure.value):
                break
    assert str(failure.value).count("--enable-grpc-gateway") == 1
    assert "--listen-client-http-urls" in str(failure.value)


def test_the_name_of_etcd_is_waited_for(host, tmp_path):
    need_plugin("etcd")
    names = host.use_names(tmp_path)
    host.start("owner")
    host.execute("directory = agent.open_directory('etcd.test')")
    host.execute("server = socket.create_server(('127.0.0.1', 2379)); server.settimeout(PATIENCE)")
    host.execute("threading.Thread(target=directory.publish, daemon=True).start()")
    time.sleep(0.2)
    names.write_text("127.0.0.1 etcd.test\n")
    assert host.evaluate("server.accept()[0].recv(9)") == b"POST /v3/"
