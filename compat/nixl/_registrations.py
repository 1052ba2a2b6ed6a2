"""NIXL registers and deregisters by value. Equal descriptors share one region, and are counted."""

import threading
from collections import Counter
from collections.abc import Sequence
from itertools import count, repeat

import towline
from nixl._descs import nixlRegDList, nixlXferDList
from nixl._errors import logger, nixlNotFoundError

Row = tuple[int, int, int]
# A place in a list, so that a long registration makes no object for each of its regions.
Place = tuple[towline.RegionList | Sequence[towline.Region], int]


class Registrations:
    def __init__(self, engine: towline.Agent, *, on_gpu: bool) -> None:
        self._engine, self._on_gpu = engine, on_gpu
        self._has_warned = False
        self._lock = threading.RLock()  # a finaliser may deregister in the middle of a call
        self._indexed: dict[Row, Place] = {}
        self._latest: tuple[nixlXferDList, towline.RegionList] | None = None
        self._repeats: Counter[Row] = Counter()  # registrations after the first

    @property
    def _places(self) -> dict[Row, Place]:
        """The latest list is indexed only when it is needed: most are registered once, for good."""
        if self._latest:
            (descs, regions), self._latest = self._latest, None
            self._indexed.update(zip(descs._rows(), zip(repeat(regions), count()), strict=False))
        return self._indexed

    def add(self, descs: nixlRegDList) -> None:
        """All of them, or none."""
        with self._lock:
            if self._on_gpu or not self._add_together(descs.trim()):
                self._add_singly(list(descs._rows()))

    def _add_together(self, descs: nixlXferDList) -> bool:
        """For the usual list: all new, all different and all writable."""
        words, known = memoryview(descs._words), self._places
        if len(set(descs._words[::3])) < descs.descCount():
            return False
        if known and not known.keys().isdisjoint(descs._rows()):
            return False
        try:
            self._latest = descs, self._engine.register_addresses(words[0::3], words[1::3])
        except towline.DeniedError:
            return False
        return True

    def _add_singly(self, rows: list[Row]) -> None:
        for done, row in enumerate(rows):
            if row in self._places:
                self._repeats[row] += 1
                continue
            try:
                self._places[row] = [self._register(*row)], 0
            except BaseException:
                self._drop(rows[:done])
                raise

    def _register_on_gpu(self, address: int, length: int, device: int) -> towline.Region:
        """Some clients give their rank as the device, which NIXL lets pass."""
        try:
            return self._engine.register_address(address, length, gpu=device)
        except towline.InvalidError:
            region = self._engine.register_address(address, length, gpu="any")
        if not self._has_warned:
            self._has_warned = True
            logger.warning("VRAM given as device %d is on GPU %d; using that", device, region.gpu)
        return region

    def _register(self, address: int, length: int, device: int) -> towline.Region:
        """NIXL's callers cannot say that memory is read-only, as a mapped file of weights is."""
        if self._on_gpu:
            return self._register_on_gpu(address, length, device)
        try:
            return self._engine.register_address(address, length)
        except towline.DeniedError:
            return self._engine.register_address(address, length, read_only=True)

    def remove(self, descs: nixlRegDList) -> None:
        """All of them, or none."""
        rows = list(descs._rows())
        with self._lock:
            self._check(Counter(rows))
            self._drop(rows)

    def regions_of(self, descs: nixlRegDList) -> list[towline.Region]:
        wanted = Counter(set(descs._rows()))
        with self._lock:
            self._check(wanted)
            return [regions[at] for regions, at in map(self._places.__getitem__, wanted)]

    def _check(self, wanted: Counter[Row]) -> None:
        for row, times in wanted.items():
            if (held := (row in self._places) + self._repeats[row]) < times:
                address, length, device = row
                raise nixlNotFoundError.because(
                    f"{length} bytes at {address:#x} on device {device} are named {times} time(s) "
                    f"and registered {held} time(s)"
                )

    def _drop(self, rows: list[Row]) -> None:
        for row in rows:
            if row not in self._repeats:
                regions, at = self._places[row]
                regions[at].deregister()  # if it is busy, it stays listed for another try
                del self._places[row]
            elif self._repeats[row] > 1:
                self._repeats[row] -= 1
            else:
                del self._repeats[row]
