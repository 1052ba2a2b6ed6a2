"""One agent of the soak test. It moves checked data, and dies at the first fault.

Every pool's bytes follow from a seed, so any process can tell what a transfer must have brought.
"""

import os
import random
import struct
import threading
import time
import traceback
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import towline

POOL, SLOT, SLOTS, GUARD = 4 << 20, 1 << 20, 32, 4099
GUARD_BYTE, SENTINEL = 0xA5, 0x5A
HANG = 45  # seconds; far beyond every deadline and every freeze
LEASED = 1 << 16
NOTE = struct.Struct("<cQQQ")  # what; the sender's seed; its count of notes; what was written


def pattern(seed):
    return np.frombuffer(np.random.default_rng(seed).bytes(POOL), np.uint8)


def choose_blocks(seed, here, there):
    """A block size, and as many blocks in an area of each of those sizes."""
    chance = random.Random(seed)
    size = chance.choice([8, 100, 4096, 10001, 1 << 16, 1 << 18])
    most = min(min(here, there) // size, 2000)
    count = chance.choice([1, chance.randint(1, most), most])
    return size, *(chance.sample(range(area // size), count) for area in (here, there))


def gather(area, size, blocks):
    return area[: len(area) // size * size].reshape(-1, size)[blocks]


def insist(holds, fault):
    if not holds:
        raise AssertionError(fault)


class Guarded:
    """Areas with guard bytes between them. They are registered, so only the checks protect them."""

    def __init__(self, agent, name, size, count=1, is_shareable=False, lease_only=False):
        total = GUARD + count * (size + GUARD)
        self.size = size
        self.all = np.frombuffer((towline.allocate if is_shareable else bytearray)(total), np.uint8)
        self.all[:] = GUARD_BYTE
        self.region = agent.register(self.all, name, lease_only=lease_only)

    def area(self, number=0):
        return self.all[offset_of(self.size, number) :][: self.size]

    def check_guards(self):
        guards = self.all[:-GUARD].reshape(-1, GUARD + self.size)[:, :GUARD]
        is_whole = (guards == GUARD_BYTE).all() and (self.all[-GUARD:] == GUARD_BYTE).all()
        insist(is_whole, "A GUARD WAS OVERWRITTEN")


def offset_of(size, number):
    return GUARD + number * (size + GUARD)


def blocks_of(region, size, area_size, number=0):
    return region.blocks(size, offset=offset_of(area_size, number), count=area_size // size)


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


class Worker:
    def __init__(self, name, seed, slot, **options):
        self.agent = towline.Agent(name, stall_timeout=2, log="off", **options)
        self.seed, self.slot, self.counts, self.partners = seed, slot, Counter(), {}
        self.source = Guarded(self.agent, "source", POOL, is_shareable=seed % 2)
        self.source.area()[:] = pattern(seed)
        self.inbox = Guarded(self.agent, "inbox", SLOT, SLOTS)
        self.landing = Guarded(self.agent, "landing", POOL, 2)
        self.leased = Guarded(self.agent, None, LEASED, 2, seed % 2, lease_only=True)
        self.is_working = threading.Event()
        self.turns = [threading.Lock() for _ in range(2)]
        for job in (self.listen, lambda: self.work(0), lambda: self.work(1)):
            threading.Thread(target=self.until_fault, args=(job,), daemon=True).start()

    def until_fault(self, job):
        try:
            job()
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

    def succeeds(self, transfer):
        try:
            transfer.wait(HANG)
        except towline.WaitTimeoutError:
            insist(False, "A TRANSFER HANGS")
        except (towline.LinkError, towline.StaleError, towline.LeaseEndedError) as error:
            self.counts[type(error).__name__] += 1
            return False
        self.counts[f"over {transfer.transport}"] += 1
        self.counts["bytes"] += transfer.nbytes
        return True

    def read(self, partner, number, chance):
        size, ours, theirs = choose_blocks(chance.getrandbits(64), POOL, POOL)
        area = self.landing.area(number)
        expected = np.full(POOL, SENTINEL, np.uint8)
        transfer = self.agent.read(
            blocks_of(partner.peer["source"], size, POOL)[theirs],
            into=blocks_of(self.landing.region, size, POOL, number)[ours],
        )
        if chance.random() < 0.2:
            time.sleep(chance.random() / 2000)
            transfer.cancel()
            area[:] = SENTINEL
            time.sleep(0.005)
            self.counts["cancels"] += 1
            insist(np.array_equal(area, expected), "BYTES LANDED AFTER A CANCEL")
        elif self.succeeds(transfer):
            places = expected[: POOL // size * size].reshape(-1, size)
            places[ours] = gather(partner.pool, size, theirs)
            insist(np.array_equal(area, expected), "A READ SUCCEEDED WITH WRONG BYTES")

    def write(self, partner, number, chance):
        choice = chance.getrandbits(64)
        has_slot, partner.sent = partner.checked == partner.sent, partner.sent + 1
        note = NOTE.pack(b"W" if has_slot else b"?", self.seed, partner.sent, choice)
        if not has_slot:
            self.succeeds(partner.peer.deliver(note))
            return
        size, ours, theirs = choose_blocks(choice, POOL, SLOT)
        there = blocks_of(partner.peer["inbox"], size, SLOT, self.slot)[theirs]
        source = blocks_of(self.source.region, size, POOL)[ours]
        if chance.random() < 0.2:  # which must not land after the write that follows it
            self.agent.write(source[::-1], into=there).cancel()
        if not self.succeeds(self.agent.write(source, into=there, notify=note)):
            return
        back = blocks_of(self.landing.region, size, POOL, number)[: len(ours)]
        if self.succeeds(self.agent.read(there, into=back)):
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

    def redeem(self, partner, number):
        (ticket, start), partner.offer = partner.offer, None
        leased, offset = partner.peer.redeem(ticket), offset_of(POOL, number)
        ours = self.landing.region[offset : offset + LEASED]
        if self.succeeds(self.agent.read(leased, into=ours)):
            expected = partner.pool[start:][:LEASED]
            is_right = np.array_equal(self.landing.area(number)[:LEASED], expected)
            insist(is_right, "A READ GOT BYTES FROM AFTER ITS LEASE")
            self.succeeds(self.agent.write(ours, into=leased))

    def work(self, number):
        chance = random.Random(2 * self.seed + number)
        while self.is_working.wait():
            partners = list(self.partners.values())
            partner = chance.choice([one for one in partners if one.offer] or partners)
            with self.turns[number], partner.lock:
                self.landing.area(number)[:] = SENTINEL
                try:
                    if partner.offer:
                        self.redeem(partner, number)
                    else:
                        jobs = [self.read, self.write] * 3 + [self.lend]
                        chance.choice(jobs)(partner, number, chance)
                except towline.StaleError:
                    self.counts["StaleError"] += 1
                self.landing.check_guards()
            time.sleep(chance.random() / 50)

    def check_note(self, partner, kind, count, choice, ticket):
        if kind == b"L":
            partner.offer = ticket, choice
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
        partner.peer.notify(NOTE.pack(b"!", self.seed, count, 0))

    def listen(self):
        while True:
            for sender, message in self.agent.notifications(timeout=None):
                kind, seed, count, choice = NOTE.unpack_from(message)
                partner = self.partners.get(sender)
                try:
                    if partner and partner.seed == seed:
                        self.check_note(partner, kind, count, choice, message[NOTE.size :])
                except towline.StaleError:
                    self.counts["StaleError"] += 1
            self.inbox.check_guards()

    def pause(self):
        self.is_working.clear()
        time.sleep(0.1)
        for turn in self.turns:
            with turn:
                pass

    def check_everyone_is_reached(self):
        for partner in self.partners.values():
            # The first may be what finds that a link has gone.
            insist(any(self.succeeds(partner.peer.ping()) for _ in range(3)), "A PEER IS LOST")
        self.source.check_guards()
        insist(np.array_equal(self.source.area(), pattern(self.seed)), "THE SOURCE HAS CHANGED")

    def footprint(self):
        """KiB of private memory, and descriptors."""
        status = Path("/proc/self/status").read_text()
        return int(status.partition("RssAnon:")[2].split()[0]), len(os.listdir("/proc/self/fd"))
