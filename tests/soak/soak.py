"""Eight agents in network namespaces, under seeded kills, freezes, partitions and packet loss.

Run it in a namespace of its own, as `make soak` does; it needs iproute2 and nftables. Each host has
two links. The first four agents also share memory, and agent 0 is never killed, so that its memory
and descriptors can be compared. SOAK_SECONDS and SOAK_SEED change the run.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter, deque
from contextlib import ExitStack

from remote import Process
from worker import SLOTS

AGENTS, LINKS = range(8), range(2)
SECONDS = float(os.environ.get("SOAK_SECONDS") or 600)
SEED = int(os.environ.get("SOAK_SEED") or 1)
SETTLING = 7  # seconds; idle streams close after a few
MOST_GROWTH_KIB, MOST_MORE_DESCRIPTORS = 8 << 10, 4


def shell(line):
    subprocess.run(line, shell=True, check=True)


class Cluster(ExitStack):
    def __init__(self):
        super().__init__()
        self.chance, self.counts = random.Random(SEED), Counter()
        self.free_slots, self.workers, self.entries = deque(range(SLOTS)), {}, {}
        self.folder = self.enter_context(tempfile.TemporaryDirectory())
        self.callback(lambda: [worker.__exit__() for worker in self.workers.values()])
        for link in LINKS:
            shell(f"ip link add hub{link} type bridge && ip link set hub{link} up")
        self.hosts = [self.make_host(number) for number in AGENTS]
        for number in AGENTS:
            self.start(number)
        self.introduce()

    def make_host(self, number):
        """A process that only holds the namespace, which so outlives its agents."""
        host = self.enter_context(Process("import subprocess", ["unshare", "--net"]))
        for link in LINKS:
            port = f"port{number}-{link}"
            shell(f"ip link add {port} type veth peer name eth{link} netns {host.process.pid}")
            shell(f"ip link set {port} master hub{link} up")
            address = f"192.0.2.{128 * link + number + 1}/25"
            self.run_on(host, f"ip address add {address} dev eth{link} && ip link set eth{link} up")
        chain = "add chain inet faults in { type filter hook input priority 0; }"
        self.run_on(host, f"ip link set lo up && nft 'add table inet faults; {chain}'")
        return host

    @staticmethod
    def run_on(host, line):
        host.execute(f"subprocess.run({line!r}, shell=True, check=True)")

    def start(self, number):
        seed, slot = self.chance.getrandbits(48), self.free_slots.popleft()
        options = {"socket_dir": self.folder if number < 4 else None, "tcp_port": 7000}
        enter = ["nsenter", f"--net=/proc/{self.hosts[number].process.pid}/ns/net"]
        worker = self.workers[number] = Process("from worker import Worker", enter)
        worker.execute(f"worker = Worker('agent-{number}', {seed}, {slot}, **{options!r})")
        self.entries[f"agent-{number}"] = worker.evaluate("worker.agent.metadata()"), seed, slot

    def everywhere(self, expression, **values):
        for worker in self.workers.values():
            worker.begin(expression, **values)
        return [worker.finish() for worker in self.workers.values()]

    def introduce(self):
        self.everywhere("worker.meet(entries), worker.is_working.set()", entries=self.entries)

    def linger(self):
        """Some faults end before the stall deadline, and some after it."""
        time.sleep(self.chance.choice([0.05, 0.5, 1.5, 3]))

    def kill(self):
        number = self.chance.choice(AGENTS[1:])
        self.counts += self.workers[number].evaluate("worker.counts")
        self.workers[number].__exit__()
        self.free_slots.append(self.entries[f"agent-{number}"][2])
        self.linger()
        self.start(number)
        self.introduce()

    def freeze(self):
        worker = self.workers[self.chance.choice(AGENTS)]
        worker.freeze()
        self.linger()
        worker.thaw()

    def drop(self, which):
        host = self.chance.choice(self.hosts)
        self.run_on(host, f"nft 'add rule inet faults in {which} drop'")
        self.linger()
        self.run_on(host, "nft flush chain inet faults in")

    def partition(self):
        self.drop(self.chance.choice(['iifname "eth0"', 'iifname "eth1"', 'iifname "eth*"']))

    def packet_loss(self):
        self.drop(f"numgen random mod 100 < {self.chance.choice([1, 5, 20])}")

    def link_down(self):
        port = f"port{self.chance.choice(AGENTS)}-{self.chance.choice(LINKS)}"
        shell(f"ip link set {port} down")
        self.linger()
        shell(f"ip link set {port} up")

    def suffer(self, seconds):
        self.everywhere("worker.is_working.set()")
        faults = [self.kill, self.freeze, self.partition, self.packet_loss, self.link_down]
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            fault = self.chance.choice(faults)
            fault()
            self.counts[f"fault: {fault.__name__}"] += 1
            time.sleep(self.chance.random())
            self.everywhere("None")
        self.everywhere("worker.pause()")
        self.everywhere("worker.check_everyone_is_reached()")
        time.sleep(SETTLING)
        return self.workers[0].evaluate("worker.footprint()")


def main():
    os.environ |= {"OPENBLAS_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": "131072"}
    try:
        with Cluster() as cluster:
            early, late = cluster.suffer(SECONDS / 4), cluster.suffer(3 * SECONDS / 4)
            counts = sum(cluster.everywhere("worker.counts"), cluster.counts)
    except (EOFError, BrokenPipeError):
        sys.exit(f"FAILED with seed {SEED}: an agent has crashed, or found the fault above")
    print(*(f"{count:>16,}  {name}" for name, count in sorted(counts.items())), sep="\n")
    print(f"Agent 0 after a quarter, and at the end: {early[0]:,} and {late[0]:,} KiB; ", end="")
    print(f"{early[1]} and {late[1]} descriptors")
    if late[0] > early[0] + MOST_GROWTH_KIB or late[1] > early[1] + MOST_MORE_DESCRIPTORS:
        sys.exit("FAILED: its memory or descriptors grow")
    if not all(
        counts[name] for name in ("over shm", "over tcp", "notifications checked", "leases used")
    ):
        sys.exit("FAILED: some kind of traffic never succeeded")


if __name__ == "__main__":
    main()
