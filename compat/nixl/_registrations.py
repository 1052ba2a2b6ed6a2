"""NIXL registers and deregisters by value. Equal descriptors share one region, and are counted."""

import threading
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, count, repeat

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
        self._latest: tuple[Iterator[Row], towline.RegionList, Iterator[int]] | None = None
        self._repeats: dict[Row, int] = {}  # registrations after the first

    @property
    def _places(self) -> dict[Row, Place]:
        """The latest list is indexed only when it is needed: most are registered once, for good.

        The iterators are shared, so indexing resumes after an interrupt, or in a nested call.
        """
        if latest := self._latest:
            rows, regions, numbers = latest
            self._indexed.update(zip(rows, zip(repeat(regions), numbers), strict=False))
            if self._latest is latest:
                self._latest = None
        return self._indexed

    def add(self, descs: nixlRegDList) -> None:
        """Registers all of the rows, or none.

        A signal's handler raises only at a call or a loop's end, so none may come between
        registering a row and recording it in `added`.
        """
        added: list[Iterable[Row]] = []
        try:
            with self._lock:
                is_list = descs.descCount() > 1 and not self._on_gpu
                if not (is_list and self._add_together(descs.trim(), added)):
                    self._add_singly(list(descs._rows()), added)
        except BaseException:
            with self._lock:
                self._drop(deque(chain.from_iterable(added)))
            raise

    def _add_together(self, descs: nixlXferDList, added: list[Iterable[Row]]) -> bool:
        """For the usual list: all new, all different and all writable."""
        words, known = memoryview(descs._words), self._places
        if len(set(descs._words[::3])) < descs.descCount():
            return False
        if known and not known.keys().isdisjoint(descs._rows()):
            return False
        rows, same_rows, numbers = descs._rows(), descs._rows(), count()
        try:
            self._latest = rows, self._engine.register_addresses(words[0::3], words[1::3]), numbers
        except towline.DeniedError:
            return False
        added += [same_rows]
        return True

    def _add_singly(self, rows: list[Row], added: list[Iterable[Row]]) -> None:
        places = self._places
        for row in rows:
            if row in places:
                self._repeats[row] = self._repeats.get(row, 0) + 1
            else:
                places[row] = [self._register(row[0], row[1], row[2])], 0
            added += [[row]]
            if self._on_gpu:
                self._warn_of_wrong_device(row)

    def _warn_of_wrong_device(self, row: Row) -> None:
        regions, at = self._places[row]
        if not self._has_warned and (gpu := regions[at].gpu) != row[2]:
            self._has_warned = True
            logger.warning("VRAM given as device %d is on GPU %d; using that", row[2], gpu)

    def _register(self, address: int, length: int, device: int) -> towline.Region:
        register = self._engine.register_address
        if self._on_gpu:
            try:
                return register(address, length, gpu=device)
            except towline.InvalidError:  # some clients give their rank, which NIXL lets pass
                return register(address, length, gpu="any")
        try:
            return register(address, length)
        except towline.DeniedError:  # clients cannot say that memory, as of weights, is read-only
            return register(address, length, read_only=True)

    def remove(self, descs: nixlRegDList) -> None:
        """Deregisters all rows, or none, even after an interrupt: the memory is about to go."""
        rows = deque(descs._rows())
        with self._lock:
            self._check(Counter(rows))
            try:
                self._drop(rows)
            except towline.BusyError:
                raise
            except BaseException:
                self._drop(rows)
                raise

    def regions_of(self, descs: nixlRegDList) -> list[towline.Region]:
        wanted = Counter(set(descs._rows()))
        with self._lock:
            self._check(wanted)
            return [regions[at] for regions, at in map(self._places.__getitem__, wanted)]

    def _check(self, wanted: Counter[Row]) -> None:
        for row, times in wanted.items():
            if (held := (row in self._places) + self._repeats.get(row, 0)) < times:
                address, length, device = row
                raise nixlNotFoundError.because(
                    f"{length} bytes at {address:#x} on device {device} are named {times} time(s) "
                    f"and registered {held} time(s)"
                )

    def _drop(self, rows: deque[Row]) -> None:
        """Deregisters the rows, and after an exception leaves the rest in `rows`."""
        places = self._places
        while rows:
            row = rows[0]
            if row not in self._repeats:
                regions, at = places[row]
                # remove() tries again after an interrupt, so deregister() must not do so too.
                with suppress(towline.NotFoundError, towline.ClosedError):
                    regions[at]._deregister()  # a busy region stays listed for another try
                del places[row]
            elif self._repeats[row] > 1:
                self._repeats[row] -= 1
            else:
                del self._repeats[row]
            del rows[0]
