"""The soak test's bytes. Each pool follows from a seed, so any process can tell what is right."""

import random

import numpy as np

import towline

POOL, SLOT, SLOTS, GUARD = 4 << 20, 1 << 20, 32, 4099
GUARD_BYTE, SENTINEL = 0xA5, 0x5A
HANG = 45  # seconds; far beyond every deadline and every freeze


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
