"""A soak worker's traffic with a plain file and an atomic one, which no peer's fate may disturb."""

import time
from pathlib import Path

import numpy as np
from data import POOL, SENTINEL, SLOT, Guarded, blocks_of, choose_blocks, gather, insist


class Files:
    def __init__(self, worker, stem):
        self.worker, self.agent, self.source = worker, worker.agent, worker.source
        engine = "threads" if worker.seed % 4 < 2 else "auto"
        # Workers start as they are needed, so many would look like growth.
        self.store = self.agent.open_store("file", engine=engine, threads=4)
        self.plain = self.store.register(f"{stem}.plain", SLOT, create=True)
        self.atomic_path = Path(f"{stem}.atomic")
        self.landing = Guarded(self.agent, None, SLOT, lease_only=True)

    def write(self, source, cancelled, there, chance):
        if chance.random() < 0.5:  # which must not land after the write that follows it
            first = self.agent.write(cancelled, into=there)
            time.sleep(chance.random() / 500)
            first.cancel()
        notify = chance.choice([None, b"saved"])  # which goes to the agent itself
        self.worker.finish(self.agent.write(source, into=there, notify=notify))
        time.sleep(0.005)

    def use_plain(self, chance):
        size, ours, theirs = choose_blocks(chance.getrandbits(64), POOL, SLOT)
        source = blocks_of(self.source.region, size, POOL)[ours]
        there = self.plain.blocks(size)[theirs]
        self.write(source, source[::-1], there, chance)
        self.landing.area()[:] = SENTINEL
        back = blocks_of(self.landing.region, size, SLOT)[: len(ours)]
        self.worker.finish(self.agent.read(there, into=back))
        written = gather(self.source.area(), size, ours).ravel()
        is_right = np.array_equal(self.landing.area()[: len(written)], written)
        insist(is_right, "A FILE HOLDS WRONG BYTES")
        self.landing.check_guards()
        self.worker.counts["plain files checked"] += 1

    def use_atomic(self, chance):
        size = chance.choice([100, 4096, 100_000])
        blocks = blocks_of(self.source.region, size, POOL)
        first, second = chance.sample(range(len(blocks)), 2)
        with self.worker.descriptors.needing_one():
            with self.store.register(self.atomic_path, size, atomic=True) as page:
                self.write(blocks[[second]], blocks[[first]], page, chance)
            written = gather(self.source.area(), size, [second]).tobytes()
            insist(self.atomic_path.read_bytes() == written, "AN ATOMIC FILE HOLDS WRONG BYTES")
            self.worker.counts["atomic files checked"] += 1

    def work(self, chance):
        job = chance.choice([self.use_plain] * 3 + [self.use_atomic])
        with self.worker.attempt(job.__name__):
            job(chance)
