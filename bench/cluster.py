"""Several links, encryption and many peers, between network namespaces that this makes.

Run it in a namespace of its own, as `make bench-cluster` does. Every transfer's bytes are random,
and are checked. Exits with 1 if a target is missed.
"""

import argparse
import os
import resource
import subprocess
import sys
import time
from array import array
from contextlib import ExitStack
from functools import partial
from typing import Any

from harness.pair import Host, Pair
from harness.partner import Partner, on_all
from harness.rounds import KIB, MIB, median_of, median_seconds, memory_bytes, timed, verify
from harness.table import conclude, heading, judged, row

import towline

BLOCK = 32 * KIB


def shell(line: str) -> None:
    subprocess.run(line, shell=True, check=True)


def in_own_network() -> Partner:
    partner = Partner(["unshare", "--net", sys.executable])
    partner.call(shell, "ip link set lo up")
    return partner


class ClusterHost(Host):
    def __init__(self, number: int, size: int, **options: str) -> None:
        super().__init__(number, lambda _: bytearray(os.urandom(size)), log="error", **options)

    def connect(self, everyone: list[bytes]) -> None:
        self.peers = list(map(self.agent.connect, everyone))

    def read_from_all(self, size: int) -> None:
        """Reads the first block of each peer's pool into the following blocks of this pool."""
        slots = self.pool.blocks(size, offset=size)
        reads = [
            self.agent.read(peer["pool"][:size], slots[n]) for n, peer in enumerate(self.peers)
        ]
        for read in reads:
            read.wait()

    def digests(self, size: int) -> list[int]:
        return [self.digest(size, array("I", [n])) for n in range(len(self.memory) // size)]


class ClusterPair(Pair):
    """A request is half of each pool, in random blocks."""

    def __init__(self, remote: Partner, request: int = 64 * MIB, **options: Any) -> None:
        super().__init__(remote, partial(ClusterHost, size=2 * request, **options))
        self.request = request

    def seconds(self, operation: str, meanwhile: str = "") -> float:
        """`meanwhile` is a shell command for the remote host, once half the bytes have moved."""
        transfer = self.prepare(operation, BLOCK, self.request // BLOCK).post()
        if meanwhile:
            while transfer.bytes_done < self.request // 2:
                time.sleep(0.001)
            self.remote.call(shell, meanwhile)
        transfer.wait()
        self.check_latest()
        return transfer.duration or 0

    def speed(self, operation: str, rounds: int = 5) -> float:
        return self.request / median_of(partial(self.seconds, operation), rounds)

    def latency(self) -> float:
        write = self.agent.prepare(self.ours[:8], self.theirs[:8])
        return median_seconds(lambda: write.post().wait(), 5000)


def limit(remote: Partner, link: int, megabits: int) -> None:
    line = f"tc qdisc replace dev link{link} root tbf rate {megabits}mbit burst 256k latency 20ms"
    shell(line)
    remote.call(shell, line)


def links() -> None:
    with in_own_network() as remote:
        for link in range(2):
            shell(
                f"ip link add link{link} type veth peer name link{link} netns {remote.process.pid}"
            )
            line = f"ip address add 192.0.2.%d/25 dev link{link} && ip link set link{link} up"
            shell(line % (128 * link + 1))
            remote.call(shell, line % (128 * link + 2))
        limit(remote, 0, 2000)
        for operation in ("READ", "WRITE"):
            first = ClusterPair(remote, interfaces="link0").speed(operation)
            row(f"One link of 2 Gbit/s, {operation}", f"{first * 8e-9:.2f} Gbit/s")
            for megabits in (2000, 500):
                limit(remote, 1, megabits)
                second = ClusterPair(remote, interfaces="link1").speed(operation, 1)
                share = ClusterPair(remote).speed(operation) / (first + second)
                case = f"With another of {megabits / 1000:g} Gbit/s, {operation}"
                row(case, judged(f"{share:.2f} of the sum", share < 0.9))
            limit(remote, 1, 2000)
            pair = ClusterPair(remote, 128 * MIB)
            whole = pair.request / pair.speed(operation, 1)
            # At best, the second half takes twice as long.
            cost = pair.seconds(operation, "ip link set link0 down") - 1.5 * whole
            row(f"Cutting the first in mid-{operation}", judged(f"{cost:.2f} s", cost >= 1))
            remote.call(shell, "ip link set link0 up")
            shell("ip neighbour flush all")


def encryption() -> None:
    with Partner() as remote:
        figures = []
        for encrypt in ("off", "on"):
            secret = "a-secret-for-a-benchmark"
            pair = ClusterPair(remote, encrypt=encrypt, transports="tcp", secret=secret)
            figures.append([pair.speed("READ", 15), pair.speed("WRITE", 15), pair.latency()])
    plain, encrypted = figures
    for n, operation in enumerate(("READ", "WRITE")):
        row(f"Encrypted {operation}", f"{encrypted[n] / 1e9:.2f} of {plain[n] / 1e9:.2f} GB/s")
    row("Encrypted 8-byte WRITE", f"{encrypted[2] * 1e6:.1f} for {plain[2] * 1e6:.1f} µs")


class Crowd:
    """Agents that have each written 2 MiB to the agent of that metadata."""

    def __init__(self, count: int, metadata: bytes) -> None:
        memory = bytearray(os.urandom(2 * MIB))
        self.agents = [towline.Agent(f"member-{n}", transports="tcp") for n in range(count)]
        for agent in self.agents:
            pool = agent.register(memory, "pool")
            agent.write(pool, into=agent.connect(metadata)["pool"][: 2 * MIB]).wait()

    def metadata(self) -> list[bytes]:
        return [agent.metadata() for agent in self.agents]


def many_peers(count: int = 1000) -> None:
    with Partner() as remote, Partner() as crowd:
        pair = ClusterPair(remote, transports="tcp")
        alone = pair.latency(), pair.speed("READ", 15)
        time.sleep(6)
        agent, threads = pair.agent, os.listdir("/proc/self/task")
        memory = memory_bytes("RssAnon", "RssShmem")
        for metadata in crowd.hold(partial(Crowd, count, agent.metadata())).call("metadata"):
            agent.read(agent.connect(metadata)["pool"], into=pair.ours[: 2 * MIB]).wait()
        time.sleep(6)
        each = (memory_bytes("RssAnon", "RssShmem") - memory) / count
        added = len(os.listdir("/proc/self/task")) - len(threads)
        crowded = pair.latency(), pair.speed("READ", 15)
    figure = f"{each / KIB:.0f} KiB each, {added} more threads"
    row(
        f"{count:,} idle peers, each linked both ways", judged(figure, each > 64 * KIB or added > 0)
    )
    figure = f"{crowded[0] * 1e6:.1f} µs; {alone[0] * 1e6:.1f} alone"
    row("8-byte WRITE beside them", judged(figure, crowded[0] > 1.2 * alone[0]))
    figure = f"{crowded[1] / 1e9:.2f} GB/s; {alone[1] / 1e9:.2f} alone"
    row("READ beside them", judged(figure, crowded[1] < 0.8 * alone[1]))


def all_to_all(count: int = 32, size: int = 2 * MIB) -> None:
    shell("ip link add hub type bridge && ip link set hub up")
    with ExitStack() as stack:
        hosts = [stack.enter_context(in_own_network()) for _ in range(count)]
        for number, host in enumerate(hosts):
            shell(f"ip link add port{number} type veth peer name eth0 netns {host.process.pid}")
            shell(f"ip link set port{number} master hub up")
            line = f"ip address add 198.51.100.{number + 1}/24 dev eth0 && ip link set eth0 up"
            host.call(shell, line)
            host.hold(partial(ClusterHost, number, (count + 1) * size))
        on_all(hosts, "connect", on_all(hosts, "metadata"))
        one_round = partial(timed, on_all, hosts, "read_from_all", size)
        first, later = one_round(), median_of(one_round, 3, 0)
        held = on_all(hosts, "digests", size)
    verify(all(digests[1:] == [other[0] for other in held] for digests in held), "BYTES")
    speed = count * (count - 1) * size / later / 1e9
    figure = f"{first:.2f} s with connecting; then {later:.2f} s, {speed:.1f} GB/s"
    row(f"{count} hosts, each reading {size // MIB} MiB from all", figure)


def main() -> int:
    parts = {part.__name__: part for part in (links, encryption, many_peers, all_to_all)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default, all")
    chosen = parser.parse_args().parts or parts
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    heading("", "Measured")
    for name in chosen:
        parts[name]()
    return conclude()


if __name__ == "__main__":
    sys.exit(main())
