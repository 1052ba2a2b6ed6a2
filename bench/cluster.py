"""Several links, encryption and many peers, between network namespaces that this makes.

Run it in a namespace of its own, as `make bench-cluster` does. Every transfer's bytes are random,
and are checked. Exits with 1 if a target is missed.
"""

import argparse
import os
import random
import resource
import statistics
import subprocess
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from remote import Process

import towline

KIB, MIB = 1 << 10, 1 << 20
BLOCK = 32 * KIB
Row = tuple[str, str, bool]  # what was measured, the figure, and whether it misses its target


def shell(line: str) -> None:
    subprocess.run(line, shell=True, check=True)


class Host:
    def __init__(self, name: str, size: int, **options: str) -> None:
        self.agent = towline.Agent(name, **({"log": "error"} | options))
        self.memory = bytearray(os.urandom(size))
        self.pool = self.agent.register(self.memory, "pool")

    def digest(self, indices: list[int]) -> int:
        view, crc = memoryview(self.memory), 0
        for index in indices:
            crc = zlib.crc32(view[index * BLOCK : (index + 1) * BLOCK], crc)
        return crc


def start(own_network: bool) -> Any:
    process = Process("from cluster import *", ["unshare", "--net"] * own_network)
    process.execute("shell('ip link set lo up')")
    return process


class Pair:
    """A request is half of each pool, in random blocks."""

    def __init__(self, far: Any, request: int, **options: str) -> None:
        far.execute(f"host = Host('far', {2 * request}, **{options!r})")
        self.far, self.request, self.near = far, request, Host("near", 2 * request, **options)
        self.theirs = self.near.agent.connect(far.evaluate("host.agent.metadata()"))["pool"]

    def seconds(self, direction: str, meanwhile: str = "") -> float:
        count = self.request // BLOCK
        here, there = (random.sample(range(2 * count), count) for _ in range(2))
        sides = self.near.pool.blocks(BLOCK)[here], self.theirs.blocks(BLOCK)[there]
        transfer = self.near.agent.prepare(*(sides[::-1] if direction == "READ" else sides)).post()
        if meanwhile:
            while transfer.bytes_done < self.request // 2:
                time.sleep(0.001)
            self.far.execute(f"shell({meanwhile!r})")
        transfer.wait()
        if self.near.digest(here) != self.far.evaluate("host.digest(there)", there=there):
            raise RuntimeError("WRONG BYTES")
        return transfer.duration or 0

    def speed(self, direction: str, rounds: int = 5) -> float:
        times = [self.seconds(direction) for _ in range(1 + rounds)]
        return self.request / statistics.median(times[1:])

    def latency(self) -> float:
        write, times = self.near.agent.prepare(self.near.pool[:8], self.theirs[:8]), []
        for _ in range(5000):
            start = time.perf_counter()
            write.post().wait()
            times.append(time.perf_counter() - start)
        return statistics.median(times)


def limit(far: Any, link: int, megabits: int) -> None:
    line = f"tc qdisc replace dev link{link} root tbf rate {megabits}mbit burst 256k latency 20ms"
    shell(line)
    far.execute(f"shell({line!r})")


def links() -> Iterator[Row]:
    with start(own_network=True) as far:
        for link in range(2):
            shell(f"ip link add link{link} type veth peer name link{link} netns {far.process.pid}")
            line = f"ip address add 192.0.2.%d/25 dev link{link} && ip link set link{link} up"
            shell(line % (128 * link + 1))
            far.execute(f"shell({line % (128 * link + 2)!r})")
        limit(far, 0, 2000)
        for direction in ("READ", "WRITE"):
            first = Pair(far, 64 * MIB, interfaces="link0").speed(direction)
            yield f"One link of 2 Gbit/s, {direction}", f"{first * 8e-9:.2f} Gbit/s", False
            for megabits in (2000, 500):
                limit(far, 1, megabits)
                second = Pair(far, 64 * MIB, interfaces="link1").speed(direction, 1)
                pair = Pair(far, 64 * MIB)
                share = pair.speed(direction) / (first + second)
                case = f"With another of {megabits / 1000:g} Gbit/s, {direction}"
                yield case, f"{share:.2f} of the sum", share < 0.9
            limit(far, 1, 2000)
            pair = Pair(far, 128 * MIB)
            whole = pair.request / pair.speed(direction, 1)
            # At best, the second half takes twice as long.
            cost = pair.seconds(direction, "ip link set link0 down") - 1.5 * whole
            yield f"Cutting the first in mid-{direction}", f"{cost:.2f} s", cost >= 1
            far.execute("shell('ip link set link0 up')")
            shell("ip neighbour flush all")


def encryption() -> Iterator[Row]:
    with start(own_network=False) as far:
        figures = []
        for encrypt in ("off", "on"):
            options = {"transports": "tcp", "secret": "a-secret-for-a-benchmark"}
            pair = Pair(far, 64 * MIB, encrypt=encrypt, **options)
            figures.append([pair.speed("READ", 15), pair.speed("WRITE", 15), pair.latency()])
    for case, plain, encrypted in zip(("READ", "WRITE", ""), *figures, strict=True):
        if case:
            yield f"Encrypted {case}", f"{encrypted / 1e9:.2f} of {plain / 1e9:.2f} GB/s", False
        else:
            yield "Encrypted 8-byte WRITE", f"{encrypted * 1e6:.1f} for {plain * 1e6:.1f} µs", False


def resident_bytes() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return sum(int(line.split()[1]) * KIB for line in lines if line[:7] in ("RssAnon", "RssShme"))


def start_crowd(count: int, metadata: bytes) -> list[Any]:
    """Each member has written 2 MiB to the agent of that metadata."""
    memory, crowd = bytearray(os.urandom(2 * MIB)), []
    for number in range(count):
        agent = towline.Agent(f"member-{number}", transports="tcp")
        pool = agent.register(memory, "pool")
        agent.write(pool, into=agent.connect(metadata)["pool"][: 2 * MIB]).wait()
        crowd.append(agent)
    return crowd


def many_peers(count: int = 1000) -> Iterator[Row]:
    with start(own_network=False) as far, start(own_network=False) as others:
        pair = Pair(far, 64 * MIB, transports="tcp")
        alone = pair.latency(), pair.speed("READ", 15)
        time.sleep(6)
        agent, memory, threads = pair.near.agent, resident_bytes(), os.listdir("/proc/self/task")
        others.execute(f"crowd = start_crowd({count}, metadata)", metadata=agent.metadata())
        for metadata in others.evaluate("[member.metadata() for member in crowd]"):
            agent.read(agent.connect(metadata)["pool"], into=pair.near.pool[: 2 * MIB]).wait()
        time.sleep(6)
        each = (resident_bytes() - memory) / count
        added = len(os.listdir("/proc/self/task")) - len(threads)
        crowded = pair.latency(), pair.speed("READ", 15)
    case = f"{count:,} idle peers, each linked both ways"
    yield case, f"{each / KIB:.0f} KiB each, {added} more threads", each > 64 * KIB or added > 0
    figure = f"{crowded[0] * 1e6:.1f} µs; {alone[0] * 1e6:.1f} alone"
    yield "8-byte WRITE beside them", figure, crowded[0] > 1.2 * alone[0]
    figure = f"{crowded[1] / 1e9:.2f} GB/s; {alone[1] / 1e9:.2f} alone"
    yield "READ beside them", figure, crowded[1] < 0.8 * alone[1]


def read_from_all(host: Host, peers: list[towline.Peer], size: int) -> None:
    slots = host.pool.blocks(size, offset=size)
    reads = [host.agent.read(peer["pool"][:size], slots[at]) for at, peer in enumerate(peers)]
    for read in reads:
        read.wait()


def all_to_all(count: int = 32, size: int = 2 * MIB) -> Iterator[Row]:
    shell("ip link add hub type bridge && ip link set hub up")
    with ExitStack() as stack:
        hosts = [stack.enter_context(start(own_network=True)) for _ in range(count)]
        for number, host in enumerate(hosts):
            shell(f"ip link add port{number} type veth peer name eth0 netns {host.process.pid}")
            shell(f"ip link set port{number} master hub up")
            line = f"ip address add 198.51.100.{number + 1}/24 dev eth0 && ip link set eth0 up"
            host.execute(f"shell({line!r}); host = Host('host-{number}', {(count + 1) * size})")
        everyone = [host.evaluate("host.agent.metadata()") for host in hosts]
        for host in hosts:
            host.execute("peers = list(map(host.agent.connect, everyone))", everyone=everyone)
        times = []
        for _ in range(4):
            begun = time.perf_counter()
            for host in hosts:
                host.begin(f"read_from_all(host, peers, {size})")
            for host in hosts:
                host.finish()
            times.append(time.perf_counter() - begun)
        slots = f"[zlib.crc32(host.memory[n * {size} :][:{size}]) for n in range({count + 1})]"
        held = [host.evaluate(slots) for host in hosts]
    if any(digests[1:] != [other[0] for other in held] for digests in held):
        raise RuntimeError("WRONG BYTES")
    case, later = (
        f"{count} hosts, each reading {size // MIB} MiB from all",
        statistics.median(times[1:]),
    )
    speed = count * (count - 1) * size / later / 1e9
    yield case, f"{times[0]:.2f} s with connecting; then {later:.2f} s, {speed:.1f} GB/s", False


def main() -> int:
    parts = {part.__name__: part for part in (links, encryption, many_peers, all_to_all)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default, all")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    print("| | Measured |\n|---|---|")
    missed = 0
    for name in parser.parse_args().parts or parts:
        for case, figure, is_missed in parts[name]():
            print(f"| {case} | {figure}{' MISSED' * is_missed} |", flush=True)
            missed += is_missed
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
