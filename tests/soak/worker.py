"""One agent of the soak test. It moves checked data, and dies at the first wrong byte.

It only lists the transfers that fail, since the cluster knows whether each had a cause.
"""

import os
import random
import struct
import threading
import time
import traceback
from collections import Counter, deque
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np
from causes import STALL_TIMEOUT, Failure
from data import (
    HANG,
    POOL,
    SENTINEL,
    SLOT,
    SLOTS,
    Guarded,
    blocks_of,
    choose_blocks,
    gather,
    insist,
    offset_of,
    pattern,
)
from files import Files
from scarcity import Descriptors, LogPipe

import towline

LEASED = PAGE = 1 << 16
NOTE = struct.Struct("<cQQQ")  # what; the sender's seed; and two numbers, which depend on what
JOBS = 3  # two threads work with peers, and one with files


@dataclass
class Partner:
    peer: towline.Peer
    seed: int
    slot: int
    pool: np.ndarray
    lock: threading.Lock = field(default_factory=threading.Lock)
    sent: int = 0
    heard: int = 0
    # Our slot there is written only once the partner has checked all that we told it of.
    checked: int = 0
    offer: tuple | None = None  # its latest ticket, and where in its pool the leased bytes are from
    page: tuple | None = None  # its latest page's metadata, start in its pool, and earliest end
    old_metadata: deque = field(default_factory=lambda: deque(maxlen=16))


class Worker:
    def __init__(self, name, seed, slot, folder, **options):
        self.descriptors, self.log = Descriptors(), LogPipe()
        with towline.Agent(name, log="off", **options) as predecessor:
            self.dead_metadata = predecessor.metadata()  # of an incarnation that no peer has met
        self.agent = towline.Agent(name, stall_timeout=STALL_TIMEOUT, log="debug", **options)
        self.failures, self.pages, self.cache = deque(), deque(), []
        self.seed, self.slot, self.counts, self.partners = seed, slot, Counter(), {}
        self.source = Guarded(self.agent, "source", POOL, is_shareable=seed % 2)
        self.source.area()[:] = pattern(seed)
        self.inbox = Guarded(self.agent, "inbox", SLOT, SLOTS)
        self.landing = Guarded(self.agent, "landing", POOL, 2)
        self.leased = Guarded(self.agent, None, LEASED, 2, seed % 2, lease_only=True)
        self.files = Files(self, f"{folder}/{name}")
        self.is_working = threading.Event()
        self.turns = [threading.Lock() for _ in range(JOBS)]
        threading.Thread(target=self.until_fault, args=(self.listen,), daemon=True).start()
        for number in range(JOBS):
            threading.Thread(target=self.until_fault, args=(self.work, number), daemon=True).start()

    def until_fault(self, job, *arguments):
        try:
            job(*arguments)
        except Exception:
            traceback.print_exc()
            os._exit(3)

    def meet(self, others):
        """From each name's metadata, seed and slot."""
        known = {partner.seed: partner for partner in self.partners.values()}
        self.partners = {
            name: known.get(seed)
            or Partner(self.agent.connect(metadata), seed, slot, pattern(seed))
            for name, (metadata, seed, slot) in others.items()
            if seed != self.seed
        }

    def load_late(self, history):
        """Old metadata, of live incarnations and of dead ones, must change nothing."""
        for metadata in history:
            with suppress(towline.StaleError):
                self.agent.connect(metadata)
        for name, partner in self.partners.items():
            insist(self.agent.peer(name) == partner.peer, "A DEAD INCARNATION DISPLACED A LIVE ONE")

    @contextmanager
    def attempt(self, what, peer=None):
        """Lists what the block raises as a failure of work with `peer`, or else with a store."""
        start, was_linked = time.monotonic(), not peer or peer.state == "connected"
        try:
            yield
        except towline.WaitTimeoutError:
            insist(False, "A TRANSFER HANGS")
        except towline.LeaseEndedError:
            self.counts["LeaseEndedError"] += 1
        except towline.TowlineError as error:
            kind, names = type(error).__name__, (self.agent.name, (peer or self.agent).name)
            self.counts[kind] += 1
            self.failures.append(
                Failure(what, names, start, time.monotonic(), was_linked, kind, str(error))
            )

    def take_failures(self):
        return [self.failures.popleft() for _ in range(len(self.failures))]

    def finish(self, transfer):
        transfer.wait(HANG)
        self.counts[f"over {transfer.transport}"] += 1
        self.counts["bytes"] += transfer.nbytes

    def read(self, partner, number, chance):
        size, ours, theirs = choose_blocks(chance.getrandbits(64), POOL, POOL)
        area = self.landing.area(number)
        expected = np.full(POOL, SENTINEL, np.uint8)
        there = blocks_of(partner.peer["source"], size, POOL)[theirs]
        here = blocks_of(self.landing.region, size, POOL, number)[ours]
        if len(ours) > 1 and chance.random() < 0.2:  # as a group
            there, here = [there[:1], there[1:]], [here[:1], here[1:]]
        transfer = self.agent.read(there, into=here)
        if chance.random() < 0.2:
            time.sleep(chance.random() / 2000)
            transfer.cancel()
            area[:] = SENTINEL
            time.sleep(0.005)
            self.counts["cancels"] += 1
            insist(np.array_equal(area, expected), "BYTES LANDED AFTER A CANCEL")
        else:
            self.finish(transfer)
            places = expected[: POOL // size * size].reshape(-1, size)
            places[ours] = gather(partner.pool, size, theirs)
            insist(np.array_equal(area, expected), "A READ SUCCEEDED WITH WRONG BYTES")

    def write(self, partner, number, chance):
        choice = chance.getrandbits(64)
        has_slot, partner.sent = partner.checked == partner.sent, partner.sent + 1
        if not has_slot:
            self.finish(partner.peer.deliver(NOTE.pack(b"?", self.seed, partner.sent, 0)))
            return
        size, ours, theirs = choose_blocks(choice, POOL, SLOT)
        there = blocks_of(partner.peer["inbox"], size, SLOT, self.slot)[theirs]
        source = blocks_of(self.source.region, size, POOL)[ours]
        if chance.random() < 0.3:  # which must not land after the write that follows it
            self.agent.write(source[::-1], into=there).cancel()
            if chance.random() < 0.3:
                note = NOTE.pack(b"E", self.seed, partner.sent, 0)
                self.finish(self.agent.write(source[:0], into=there[:0], notify=note))
                return
        note = NOTE.pack(b"W", self.seed, partner.sent, choice)
        self.finish(self.agent.write(source, into=there, notify=note))
        back = blocks_of(self.landing.region, size, POOL, number)[: len(ours)]
        self.finish(self.agent.read(there, into=back))
        written = gather(self.source.area(), size, ours).ravel()
        is_right = np.array_equal(self.landing.area(number)[: len(written)], written)
        insist(is_right, "A WRITE SUCCEEDED WITH WRONG BYTES")

    def lend(self, partner, number, chance):
        """Its blocks are reused as soon as the lease has ended, which is soon."""
        area, start = self.leased.area(number), chance.randrange(POOL - LEASED)
        area[:] = self.source.area()[start:][:LEASED]
        blocks = blocks_of(self.leased.region, 4096, LEASED, number)
        with self.agent.lease(blocks, chance.random() / 10, "rw", uses=2) as lease:
            partner.peer.notify(NOTE.pack(b"L", self.seed, 0, start) + lease.ticket)
            self.counts[f"leases {lease.wait(HANG)}"] += 1
        area[:] = SENTINEL
        time.sleep(0.02)
        insist((area == SENTINEL).all(), "A WRITE LANDED AFTER ITS LEASE")
        self.leased.check_guards()

    def read_from_pool(self, partner, number, blocks, start, fault):
        """Reads blocks that hold the partner's pool from `start`, and returns where they landed."""
        offset, size = offset_of(POOL, number), blocks.nbytes
        ours = self.landing.region[offset : offset + size]
        self.finish(self.agent.read(blocks, into=ours))
        insist(np.array_equal(self.landing.area(number)[:size], partner.pool[start:][:size]), fault)
        return ours

    def redeem(self, partner, number, chance):
        (ticket, start), partner.offer = partner.offer, None
        leased = partner.peer.redeem(ticket)
        fault = "A READ GOT BYTES FROM AFTER ITS LEASE"
        ours = self.read_from_pool(partner, number, leased, start, fault)
        self.finish(self.agent.write(ours, into=leased))

    def offer_page(self, partner, number, chance):
        """New shareable memory, which is told of by partial metadata, and freed soon after."""
        start, end = chance.randrange(POOL - PAGE), time.monotonic_ns() + chance.randrange(10**9)
        with self.descriptors.needing_one():
            page = np.frombuffer(towline.allocate(PAGE), np.uint8)
            page[:] = self.source.area()[start:][:PAGE]
            region = self.agent.register(page, f"page-{end}")
            self.pages.append((end, region, page))
            note = NOTE.pack(b"P", self.seed, end, start) + self.agent.metadata([region])
            partner.peer.notify(note)

    def free_pages(self, now):
        while self.pages and self.pages[0][0] < now:
            _, region, page = self.pages.popleft()
            region.deregister()
            page[:] = SENTINEL

    def read_page(self, partner, number, chance):
        (metadata, start, end), partner.page = partner.page, None
        partner.old_metadata.append(metadata)
        for repeated in [metadata, *chance.choices(partner.old_metadata, k=2)]:
            self.agent.connect(repeated)
        try:
            page = partner.peer[f"page-{end}"]
            self.read_from_pool(partner, number, page, start, "A READ GOT BYTES FROM A FREED PAGE")
            self.counts["pages read"] += 1
        except (towline.StaleError, towline.NotFoundError):
            if time.monotonic_ns() < end:
                raise
            self.counts["pages freed first"] += 1

    def fill_cache(self, count):
        """Returns the metadata of one allocation with `count` regions, which `cache` holds."""
        cache = np.frombuffer(towline.allocate(count * PAGE), np.uint8).reshape(count, PAGE)
        cache[:] = self.source.area()[:PAGE]
        self.cache = [self.agent.register(page, f"cache-{n}") for n, page in enumerate(cache)]
        return self.agent.metadata(self.cache)

    def read_cache(self, name, metadata, count):
        partner = self.partners[name]
        with self.turns[0], self.attempt("read_cache", partner.peer):
            self.agent.connect(metadata)
            for number in range(count):
                page = partner.peer[f"cache-{number}"]
                self.read_from_pool(partner, 0, page, 0, "A READ SUCCEEDED WITH WRONG BYTES")

    def free_cache(self):
        while self.cache:
            self.cache.pop().deregister()

    def log_into_a_full_pipe(self, seconds):
        """Each new link writes a line, while this thread's calls need the agent's lock."""
        with self.log.clogged():
            end = time.monotonic() + seconds
            while time.monotonic() < end:
                with towline.Agent("visitor", log="off") as visitor:
                    peer = self.agent.connect(visitor.metadata())
                    with peer, self.attempt("visit", peer):
                        ping = peer.ping()
                        while self.agent.stats() and ping.state == "running":
                            time.sleep(0.001)
                        self.finish(ping)
                time.sleep(0.05)

    def work_with_a_partner(self, number, chance):
        partners = list(self.partners.values())
        partner = chance.choice([one for one in partners if one.offer or one.page] or partners)
        with partner.lock:
            self.landing.area(number)[:] = SENTINEL
            jobs = [self.read, self.write] * 3 + [self.lend, self.offer_page]
            job = self.redeem if partner.offer else self.read_page if partner.page else None
            job = job or chance.choice(jobs)
            with self.attempt(job.__name__, partner.peer):
                job(partner, number, chance)
            self.landing.check_guards()

    def work(self, number):
        chance = random.Random(JOBS * self.seed + number)
        while self.is_working.wait():
            with self.turns[number]:
                if number < JOBS - 1:
                    self.work_with_a_partner(number, chance)
                else:
                    self.free_pages(time.monotonic_ns())
                    self.files.work(chance)
            time.sleep(chance.random() / (50 if number < JOBS - 1 else 5))

    def check_note(self, partner, kind, count, choice, rest):
        if kind == b"L":
            partner.offer = rest, choice
            return
        if kind == b"P":
            partner.page = rest, choice, count
            return
        if kind == b"!":
            partner.checked = max(partner.checked, count)
            return
        insist(count > partner.heard, "A NOTIFICATION CAME TWICE, OR OUT OF ORDER")
        partner.heard = count
        if kind == b"W":
            size, theirs, ours = choose_blocks(choice, POOL, SLOT)
            landed = gather(self.inbox.area(partner.slot), size, ours)
            is_right = np.array_equal(landed, gather(partner.pool, size, theirs))
            insist(is_right, "A NOTIFICATION CAME WITHOUT ITS DATA")
            self.counts["notifications checked"] += 1
        if kind == b"E":
            self.inbox.area(partner.slot)[:] = SENTINEL
            time.sleep(0.005)
            is_untouched = (self.inbox.area(partner.slot) == SENTINEL).all()
            insist(is_untouched, "A CANCELLED WRITE LANDED AFTER AN EMPTY ONE")
        partner.peer.notify(NOTE.pack(b"!", self.seed, count, 0))

    def listen(self):
        while True:
            for sender, message in self.agent.notifications(timeout=None):
                if not (partner := self.partners.get(sender)):
                    continue
                kind, seed, count, choice = NOTE.unpack_from(message)
                if partner.seed == seed:
                    with self.attempt("check_note", partner.peer):
                        self.check_note(partner, kind, count, choice, message[NOTE.size :])
            self.inbox.check_guards()

    def pause(self):
        self.is_working.clear()
        time.sleep(0.1)
        for turn in self.turns:
            with turn:
                pass
        self.free_pages(float("inf"))

    def reaches(self, partner):
        """The read is large, so that every path is dialled, and descriptors can be compared."""
        source = blocks_of(partner.peer["source"], POOL, POOL)
        with suppress(towline.LinkError):
            return self.read_from_pool(partner, 0, source, 0, "A READ SUCCEEDED WITH WRONG BYTES")

    def check_everyone_is_reached(self):
        for partner in self.partners.values():
            # The first may be what finds that a link has gone.
            insist(any(self.reaches(partner) for _ in range(3)), "A PEER IS LOST")
        self.source.check_guards()
        insist(np.array_equal(self.source.area(), pattern(self.seed)), "THE SOURCE HAS CHANGED")

    def count_remembered_pages(self):
        """The most for one partner."""
        return max(
            sum(region.name.startswith("page-") for region in partner.peer.regions)
            for partner in self.partners.values()
        )
