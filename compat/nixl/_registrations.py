"""NIXL registers and deregisters by value. Equal descriptors share one region, and are counted."""

import threading
from collections import Counter

import towline
from nixl._descs import nixlRegDList
from nixl._errors import nixlNotFoundError

Row = tuple[int, int, int]


class Registrations:
    def __init__(self, engine: towline.Agent) -> None:
        self._engine = engine
        self._lock = threading.RLock()  # a finaliser may deregister in the middle of a call
        self._regions: dict[Row, towline.Region] = {}
        self._counts: Counter[Row] = Counter()

    def add(self, descs: nixlRegDList) -> None:
        """All of them, or none."""
        rows, regions = list(descs._rows()), self._regions
        with self._lock:
            try:
                for row in rows:
                    if row not in regions:
                        regions[row] = self._register(row[0], row[1])
            except BaseException:
                self._drop_unused(rows)
                raise
            self._counts.update(rows)

    def _register(self, address: int, length: int) -> towline.Region:
        """NIXL's callers cannot say that memory is read-only, as a mapped file of weights is."""
        try:
            return self._engine.register_address(address, length)
        except towline.DeniedError:
            return self._engine.register_address(address, length, read_only=True)

    def remove(self, descs: nixlRegDList) -> None:
        """All of them, or none."""
        with self._lock:
            wanted = self._check(descs, Counter(descs._rows()))
            self._counts.subtract(wanted)
            self._drop_unused(list(wanted))

    def regions_of(self, descs: nixlRegDList) -> list[towline.Region]:
        with self._lock:
            return [self._regions[row] for row in self._check(descs, Counter(set(descs._rows())))]

    def _check(self, descs: nixlRegDList, wanted: Counter[Row]) -> Counter[Row]:
        for (address, length, device), times in wanted.items():
            if (held := self._counts[address, length, device]) < times:
                raise nixlNotFoundError.because(
                    f"{length} bytes at {address:#x} on device {device} are named {times} time(s) "
                    f"and registered {held} time(s)"
                )
        return wanted

    def _drop_unused(self, rows: list[Row]) -> None:
        for row in rows:
            if not self._counts[row] and row in self._regions:
                del self._counts[row]
                self._regions.pop(row).deregister()
