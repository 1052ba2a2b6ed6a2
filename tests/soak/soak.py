"""Eight agents in network namespaces, under seeded faults; docs/testing.md lists them.

Run it in a namespace of its own, as `make soak` does; it needs iproute2 and nftables. Each host has
two links. The first four agents also share memory, and agent 0 is never killed, so that its growth
can be measured. SOAK_SECONDS, SOAK_SEED, SOAK_FAULTS and SOAK_SPINNERS change the run.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, deque
from contextlib import ExitStack, contextmanager

from causes import Spell, describe, has_cause
from data import HANG, SLOTS
from footprint import count_mappings_of_freed_memory, footprint_of
from remote import Process

AGENTS, NEIGHBOURS, LINKS = range(8), range(4), range(2)
EVERY_FAULT = (
    "kill,freeze,partition,packet_loss,link_down,black_hole,"
    "no_descriptors,late_metadata,full_log,freed_cache"
)
SECONDS = float(os.environ.get("SOAK_SECONDS") or 600)
SEED = int(os.environ.get("SOAK_SEED") or 1)
FAULTS = (os.environ.get("SOAK_FAULTS") or EVERY_FAULT).split(",")
SPINNERS = int(os.environ.get("SOAK_SPINNERS") or len(os.sched_getaffinity(0)))
SETTLING = 12  # seconds; idle streams close after a few, and a removed peer's link after ten
MOST_GROWTH = {"kib": 8 << 10, "descriptors": 8, "mappings": 64}
CACHE_REGIONS = 400  # more than a stream holds messages for, while its reader is frozen
MOST_REMEMBERED_PAGES = 64  # of one peer; later partial metadata tells that a page has gone
# It ends with its parent, so that it cannot outlive a run that is killed.
SPIN = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"
TRAFFIC = (
    "over shm,over tcp,notifications checked,leases used,pages read,"
    "plain files checked,atomic files checked"
)


def shell(line):
    subprocess.run(line, shell=True, check=True)


class Cluster(ExitStack):
    def __init__(self):
        super().__init__()
        self.chance, self.counts = random.Random(SEED), Counter()
        self.free_slots, self.workers, self.entries = deque(range(SLOTS)), {}, {}
        self.history, self.spells, self.failures = deque(maxlen=64), [], []
        self.findings, self.origin = [], time.monotonic()
        self.folder = self.enter_context(tempfile.TemporaryDirectory())
        self.callback(lambda: [worker.__exit__() for worker in self.workers.values()])
        for link in LINKS:
            shell(f"ip link add hub{link} type bridge && ip link set hub{link} up")
        self.hosts = [self.make_host(number) for number in AGENTS]
        for number in AGENTS:
            self.start(number)
        self.introduce()
        self.spinners = [self.enter_context(Process("")) for _ in range(SPINNERS)]
        for spinner in self.spinners:
            spinner.freeze()
            spinner.begin(SPIN, "exec")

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
        options = {"socket_dir": self.folder if number in NEIGHBOURS else None, "tcp_port": 7000}
        enter = ["nsenter", f"--net=/proc/{self.hosts[number].process.pid}/ns/net"]
        worker = self.workers[number] = Process("from worker import Worker", enter)
        arguments = f"agent-{number}", seed, slot, self.folder
        worker.execute(f"worker = Worker(*{arguments!r}, **{options!r})")
        metadata = worker.evaluate("worker.agent.metadata()")
        self.entries[f"agent-{number}"] = metadata, seed, slot
        self.history += [(number, worker.evaluate("worker.dead_metadata")), (number, metadata)]

    def everywhere(self, expression, **values):
        for worker in self.workers.values():
            worker.begin(expression, **values)
        return [worker.finish() for worker in self.workers.values()]

    def introduce(self):
        self.everywhere("worker.meet(entries), worker.is_working.set()", entries=self.entries)

    def choose_duration(self):
        """Some faults end before the stall deadline, and some after it."""
        return self.chance.choice([0.05, 0.5, 1.5, 3])

    def linger(self):
        time.sleep(self.choose_duration())

    @contextmanager
    def spell(self, fault, number, links=()):
        spell = Spell(fault, f"agent-{number}", time.monotonic(), links=frozenset(links))
        self.spells.append(spell)
        yield self.workers[number]
        spell.end = time.monotonic()

    def kill(self):
        number = self.chance.choice(AGENTS[1:])
        with self.spell("kill", number) as worker:
            self.counts += worker.evaluate("worker.counts.copy()")
            self.failures += worker.evaluate("worker.take_failures()")
            worker.__exit__()
            self.free_slots.append(self.entries[f"agent-{number}"][2])
            self.linger()
            self.start(number)
            self.introduce()

    @contextmanager
    def frozen(self, number):
        with self.spell("freeze", number) as worker:
            worker.freeze()
            yield
            worker.thaw()

    def freeze(self):
        with self.frozen(self.chance.choice(AGENTS)):
            self.linger()

    def drop(self, fault, links, which=""):
        number = self.chance.choice(AGENTS)
        names = ", ".join(f'"eth{link}"' for link in links)
        with self.spell(fault, number, links):
            rule = f"add rule inet faults in iifname {{ {names} }} {which} drop"
            self.run_on(self.hosts[number], f"nft '{rule}'")
            self.linger()
            self.run_on(self.hosts[number], "nft flush chain inet faults in")

    def partition(self):
        self.drop("partition", self.chance.choice([[0], [1], LINKS]))

    def packet_loss(self):
        self.drop("packet_loss", LINKS, f"numgen random mod 100 < {self.chance.choice([1, 5, 20])}")

    def black_hole(self):
        """As after a wrong MTU: one link passes small packets and drops large ones."""
        self.drop("black_hole", [self.chance.choice(LINKS)], "meta length > 1000")

    def link_down(self):
        number, link = self.chance.choice(AGENTS), self.chance.choice(LINKS)
        with self.spell("link_down", number, [link]):
            shell(f"ip link set port{number}-{link} down")
            self.linger()
            shell(f"ip link set port{number}-{link} up")

    def no_descriptors(self):
        with self.spell("no_descriptors", self.chance.choice(AGENTS)) as worker:
            worker.evaluate(f"worker.descriptors.exhaust({self.choose_duration()})")

    def late_metadata(self):
        with self.spell("late_metadata", number := self.chance.choice(AGENTS)) as worker:
            history = [old for owner, old in self.history if owner != number]
            worker.evaluate("worker.load_late(old)", old=self.chance.choices(history, k=32))

    def full_log(self):
        with self.spell("full_log", self.chance.choice(AGENTS)) as worker:
            worker.evaluate(f"worker.log_into_a_full_pipe({self.choose_duration()})")

    def freed_cache(self):
        """An owner frees many regions that a neighbour has mapped, while that one is frozen."""
        owner, reader = self.chance.sample(NEIGHBOURS, 2)
        metadata = self.workers[owner].evaluate(f"worker.fill_cache({CACHE_REGIONS})")
        arguments = f"agent-{owner}", metadata, CACHE_REGIONS
        self.workers[reader].evaluate("worker.read_cache(*arguments)", arguments=arguments)
        with self.frozen(reader):
            self.workers[owner].evaluate("worker.free_cache()")

    def set_busy(self, is_busy):
        for spinner in self.spinners:
            spinner.process.send_signal(signal.SIGCONT if is_busy else signal.SIGSTOP)

    def collect_failures(self):
        for failures in self.everywhere("worker.take_failures()"):
            self.failures += failures

    def suffer(self, seconds):
        """Returns agent 0's footprint once the faults are over and the cluster is at rest."""
        self.everywhere("worker.is_working.set()")
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            fault, is_busy = self.chance.choice(FAULTS), self.chance.random() < 0.5
            self.set_busy(is_busy)
            with watchdog(f"after {fault}, at {time.monotonic() - self.origin:.0f} s"):
                getattr(self, fault)()
                self.counts[f"fault: {fault}"] += 1
                self.counts["fault: busy cores"] += is_busy
                time.sleep(self.chance.random())
                self.collect_failures()
        self.set_busy(False)
        with watchdog("at rest"):
            self.everywhere("worker.pause()")
            self.everywhere("worker.check_everyone_is_reached()")
            self.collect_failures()
            time.sleep(SETTLING)
            return self.inspect()

    def inspect(self):
        footprints = [footprint_of(self.workers[number].process.pid) for number in AGENTS]
        if count := count_mappings_of_freed_memory(footprints):
            self.findings.append(f"{count} mappings of freed memory remain")
        remembered = max(self.everywhere("worker.count_remembered_pages()"))
        self.counts["most freed pages remembered"] = remembered
        if remembered > MOST_REMEMBERED_PAGES:
            self.findings.append(f"an agent remembers {remembered} freed regions of one peer")
        return footprints[0]

    def check_causes(self):
        causeless = [one for one in self.failures if not has_cause(one, self.spells, len(LINKS))]
        # One of each kind, since a fault tends to fail many transfers in the same way.
        for failure in {(one.what, one.error): one for one in reversed(causeless)}.values():
            print(describe(failure, self.spells, self.origin))
        if causeless:
            self.findings.append(f"{len(causeless)} transfers failed without a cause, as above")


@contextmanager
def watchdog(when):
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"FAILED with seed {SEED}: a hang {when}"))
    signal.alarm(2 * HANG)
    yield
    signal.alarm(0)


def main():
    if not set(FAULTS) <= set(EVERY_FAULT.split(",")):
        sys.exit(f"SOAK_FAULTS chooses among {EVERY_FAULT}")
    os.environ |= {"OPENBLAS_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": "131072"}
    try:
        with Cluster() as cluster:
            early, late = cluster.suffer(SECONDS / 4), cluster.suffer(3 * SECONDS / 4)
            counts = sum(cluster.everywhere("worker.counts.copy()"), cluster.counts)
    except (EOFError, BrokenPipeError):
        sys.exit(f"FAILED with seed {SEED}: an agent has crashed, or found the fault above")
    except AssertionError as fault:
        sys.exit(f"FAILED with seed {SEED}: {fault}")
    print(*(f"{count:>16,}  {name}" for name, count in sorted(counts.items())), sep="\n")
    print("Agent 0 after a quarter of the time, and at the end:")
    for measure, allowance in MOST_GROWTH.items():
        before, after = getattr(early, measure), getattr(late, measure)
        print(f"{before:>16,} {after:>10,}  {measure}")
        if after > before + allowance:
            cluster.findings.append(f"agent 0 grows in {measure}")
    cluster.check_causes()
    cluster.findings += [f"no count of '{kind}'" for kind in TRAFFIC.split(",") if not counts[kind]]
    if cluster.findings:
        sys.exit(f"FAILED with seed {SEED}: " + "; ".join(cluster.findings))


if __name__ == "__main__":
    main()
