"""TCP over a link with delay or loss, beside iperf3 with as many streams.

Run it in a namespace of its own, as `make bench-long-links` does. Each host has a TUN device, and a
third process carries packets between the two through a bottleneck, a delay and random loss. So the
kernel needs no netem. Every transfer's bytes are random, and are checked. Exits with 1 if a target
is missed.
"""

import argparse
import fcntl
import json
import os
import random
import select
import struct
import subprocess
import sys
import time
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from cluster import BLOCK, ClusterPair, in_own_network, shell
from harness.partner import Partner
from harness.rounds import MIB, medians
from harness.table import conclude, heading, judged, row

HERE, THERE = "192.0.2.1", "192.0.2.2"
MTU = 9000
TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
IN_FLIGHT = 4  # transfers
TARGET = 0.95


@dataclass
class Link:
    """The bottleneck queues one round trip of packets, or 10 ms, and drops what does not fit."""

    round_trip: float
    loss: float  # of packets, each way
    bytes_per_second: float = 1e9 / 8


LINKS = {
    "50ms": Link(0.050, 0),
    "200ms": Link(0.200, 0),
    "1%": Link(0.001, 0.01),
    "50ms+1%": Link(0.050, 0.01),
}


class Direction:
    def __init__(self, source: int, sink: int, link: Link) -> None:
        self.source, self.sink, self.link = source, sink, link
        self.packets: deque[tuple[float, bytes]] = deque()  # with their times of arrival
        self.free_at = 0.0  # when the bottleneck will have sent all that it holds

    def take(self) -> None:
        link = self.link
        for _ in range(64):
            try:
                packet = os.read(self.source, MTU)
            except BlockingIOError:
                return
            now = time.perf_counter()
            if self.free_at - now < max(link.round_trip, 0.01) and random.random() >= link.loss:
                self.free_at = max(self.free_at, now) + len(packet) / link.bytes_per_second
                self.packets.append((self.free_at + link.round_trip / 2, packet))

    def deliver(self) -> float:
        """Returns the seconds until the next packet is due."""
        while self.packets and self.packets[0][0] <= time.perf_counter():
            os.write(self.sink, self.packets.popleft()[1])
        return self.packets[0][0] - time.perf_counter() if self.packets else 0.05


class Wire:
    """Carries packets between the devices `near` and `far`, which it makes."""

    def __init__(self) -> None:
        self.ends = [os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK) for _ in range(2)]
        for end, name in zip(self.ends, (b"near", b"far"), strict=True):
            fcntl.ioctl(end, TUNSETIFF, struct.pack("16sH22x", name, IFF_TUN | IFF_NO_PI))
        self.directions: list[Direction] = []

    def emulate(self, link: Link) -> None:
        near, far = self.ends
        self.directions = [Direction(near, far, link), Direction(far, near, link)]

    def idle(self) -> None:
        end = time.perf_counter() + 0.05
        while time.perf_counter() < end:
            wait = min((direction.deliver() for direction in self.directions), default=0.05)
            ready = select.select(self.ends if self.directions else [], [], [], max(wait, 0))[0]
            for direction in self.directions:
                if direction.source in ready:
                    direction.take()


def shape_veth(device: str) -> None:
    """A link of microseconds, on which few packets are in flight, and each is lost by itself."""
    shell(f"ethtool --offload {device} tso off gso off >/dev/null")
    shell(f"tc qdisc add dev {device} root tbf rate 1gbit burst 256k latency 20ms")
    chain = "type filter hook input priority 0; numgen random mod 100 < 1 drop;"
    shell(f"nft 'add table inet loss; add chain inet loss in {{ {chain} }}'")


def configure(device: str, ours: str, theirs: str, given: argparse.Namespace) -> None:
    """Sets up this process's namespace as one end of the link."""
    if given.veth:
        shape_veth(device)
    else:
        shell(f"ip link set {device} mtu {MTU} txqueuelen 10000")
    shell(f"ip address add {ours} dev {device} && ip link set {device} up")
    shell(f"ip route add {theirs} dev {device} {given.congestion and 'congctl'} {given.congestion}")
    settings = Path("/proc/sys/net/ipv4")
    (settings / "tcp_no_metrics_save").write_text("1")  # or each run would learn from the last
    for name in ("tcp_wmem", "tcp_rmem") if given.buffers else ():
        (settings / name).write_text(f"4096 131072 {given.buffers * MIB}")


def iperf3(remote: Partner, operation: str, streams: int, given: argparse.Namespace) -> float:
    """Bytes per second at the receiver, after the warm-up."""
    network = f"--net=/proc/{remote.process.pid}/ns/net"
    server = ["nsenter", network, "iperf3", "--server", "--one-off", "--forceflush"]
    client = ["iperf3", "--client", THERE, "--json", f"--parallel={streams}"]
    client += [f"--omit={given.warm_up}", f"--time={given.seconds}"] + ["--reverse"] * (
        operation == "READ"
    )
    with subprocess.Popen(server, stdout=subprocess.PIPE) as process:
        assert process.stdout
        process.stdout.readline()  # it listens
        report = json.loads(subprocess.check_output(client))
        process.communicate()
    return float(report["end"]["sum_received"]["bits_per_second"]) / 8


def towline(remote: Partner, operation: str, streams: int, given: argparse.Namespace) -> float:
    """Bytes per second that were confirmed after the warm-up, on new connections."""
    request = given.request * MIB
    pair = ClusterPair(remote, IN_FLIGHT * request, transports="tcp", streams=streams)
    pair.prepare(operation, BLOCK, 1).post().wait()  # iperf3 too connects before its clock starts
    count = request // BLOCK
    here, there = pair.choose(BLOCK, IN_FLIGHT * count)
    ours, theirs = pair.ours.blocks(BLOCK), pair.theirs.blocks(BLOCK)
    transfers = []
    for first in range(0, len(here), count):
        sides = ours[here[first : first + count]], theirs[there[first : first + count]]
        transfers.append(
            pair.agent.prepare(*(sides[::-1] if operation == "READ" else sides)).post()
        )
    ended = 0

    def run_for(duration: float) -> tuple[float, int]:
        nonlocal ended
        end = time.perf_counter() + duration
        while time.perf_counter() < end:
            time.sleep(0.005)
            for transfer in transfers:
                if transfer.state != "running":
                    transfer.wait()
                    transfer.post()
                    ended += request
        return time.perf_counter(), ended + sum(transfer.bytes_done for transfer in transfers)

    (start, before), (end, after) = run_for(given.warm_up), run_for(given.seconds)
    for transfer in transfers:
        transfer.wait()
    pair.check(BLOCK, here, there)
    pair.agent.close()
    return (after - before) / (end - start)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--links", nargs="+", choices=LINKS, default=["50ms", "1%", "50ms+1%"])
    parser.add_argument("--veth", action="store_true", help="instead, a lossy veth pair")
    parser.add_argument("--streams", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--operations", nargs="+", default=["READ", "WRITE"])
    parser.add_argument("--congestion", default="", help="such as cubic; by default, the host's")
    parser.add_argument("--buffers", type=int, default=0, help="the most of a socket's, in MiB")
    parser.add_argument("--request", type=int, default=32, help="a transfer's size, in MiB")
    parser.add_argument("--warm-up", type=int, default=2)
    parser.add_argument("--seconds", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=1)
    given = parser.parse_args()
    heading("Link", "Streams", "", "Towline, Mbit/s", "iperf3", "Ratio")
    with in_own_network() as remote, ExitStack() as stack:
        if given.veth:
            shell(f"ip link add near type veth peer name far netns {remote.process.pid}")
        else:
            wire = stack.enter_context(Partner().hold(Wire))
            wire.call(shell, f"ip link set far netns {remote.process.pid}")
        configure("near", HERE, THERE, given)
        remote.call(configure, "far", THERE, HERE, given)
        for name in ["veth+1%"] if given.veth else given.links:
            if not given.veth:
                wire.call("emulate", LINKS[name])
            for streams in given.streams:
                for operation in given.operations:
                    case = remote, operation, streams, given
                    rounds = [(towline(*case), iperf3(*case)) for _ in range(given.rounds)]
                    speed, baseline = medians(rounds)
                    ratio = judged(f"{speed / baseline:.2f}", speed < TARGET * baseline)
                    row(
                        name, streams, operation, round(speed * 8e-6), round(baseline * 8e-6), ratio
                    )
    return conclude()


if __name__ == "__main__":
    sys.exit(main())
