"""NIXL's storage backends, on Towline's stores.

A storage descriptor is (offset, length, id). Registering binds the id to a descriptor, a path or a
key, which transfers then name by the id alone.
"""

import fcntl
import os
import re
import threading
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import Any

import towline
from nixl._config import setting
from nixl._descs import nixlRegDList
from nixl._enums import nixl_mem_t
from nixl._errors import logger, nixlInvalidParamError, nixlNotFoundError
from nixl._settings import YES

_PATH_MODE = re.compile(rb"(ro|rw)((?:,(?:direct|sync|noatime|create))*):(.+)", re.DOTALL)
_ANY_SIZE = 1 << 62
_DESCRIPTOR = b"descriptor "  # begins the name of a file that is registered by one
Options = dict[str, str | None]
Row = tuple[int, int, int, bytes]  # offset, length, id and name


def _s3_options(given: Mapping[str, str]) -> Options:
    passed_on = ("region", "access_key", "secret_key", "session_token", "ca_bundle")
    options: Options = {name: given.get(name) or None for name in passed_on}
    options["bucket"] = given.get("bucket") or setting("AWS_DEFAULT_BUCKET") or None
    endpoint = given.get("endpoint_override") or setting("AWS_ENDPOINT_OVERRIDE")
    if endpoint and "://" not in endpoint:
        endpoint = f"{given.get('scheme') or 'https'}://{endpoint}"
    options["endpoint"] = endpoint or None
    if addressing := given.get("use_virtual_addressing"):
        options["addressing"] = "virtual" if addressing.strip().lower() in YES else "path"
    return options


def _azure_options(given: Mapping[str, str]) -> Options:
    passed_on = ("account_name", "account_key", "sas_token", "connection_string", "ca_bundle")
    options: Options = {name: given.get(name) or None for name in passed_on}
    for ours, theirs in (("account_url", "account_url"), ("container", "container_name")):
        options[ours] = given.get(theirs) or setting(f"AZURE_STORAGE_{theirs.upper()}") or None
    return options


# For each backend: Towline's kind of store, its memory type, and its options from NIXL's.
STORES: dict[str, tuple[str, nixl_mem_t, Callable[[Mapping[str, str]], Options]]] = {
    "POSIX": ("file", nixl_mem_t.FILE_SEG, lambda given: {}),
    "GDS": ("file", nixl_mem_t.FILE_SEG, lambda given: {"gpudirect": "on"}),
    "GDS_MT": ("file", nixl_mem_t.FILE_SEG, lambda given: {"gpudirect": "on"}),
    "OBJ": ("s3", nixl_mem_t.OBJ_SEG, _s3_options),
    "AZURE_BLOB": ("azure", nixl_mem_t.OBJ_SEG, _azure_options),
}


class _Binding:
    """What one id stands for, and the ranges of it that are registered."""

    def __init__(self, name: bytes) -> None:
        self.name = name
        self.ranges: Counter[tuple[int, int]] = Counter()
        self.items: dict[int, towline.Region] = {}  # by size
        self.index: tuple[list[int], list[int]] | None = (
            None  # of `ranges`, unless they have changed
        )

    def covers(self, start: int, end: int) -> bool:
        """Whether the bytes lie within one range. A length of 0 takes all that follows."""
        if self.index is None:
            ranges = sorted(self.ranges)
            ends = accumulate((first + (length or _ANY_SIZE) for first, length in ranges), max)
            self.index = [first for first, _ in ranges], [-1, *ends]
        starts, farthest = self.index
        return end <= farthest[bisect_right(starts, start)]


def _name_of_descriptor(number: int) -> bytes:
    """Tells a descriptor from an earlier one of that number, which was closed while registered."""
    try:
        file, flags = os.fstat(number), fcntl.fcntl(number, fcntl.F_GETFL)
    except (OSError, OverflowError):  # opening it as an item gives the error
        return _DESCRIPTOR
    return _DESCRIPTOR + b"%d %d %d" % (file.st_dev, file.st_ino, flags)


def _describe_file(path: bytes, size: int | None) -> dict[str, str] | None:
    try:
        file = os.stat(path)
    except (OSError, ValueError):
        return None
    facts = {"size": size or file.st_size, "mode": file.st_mode, "mtime": int(file.st_mtime)}
    return {name: str(value) for name, value in facts.items()}


class Storage:
    def __init__(self, engine: towline.Agent, backend: str, parameters: Mapping[str, str]) -> None:
        kind, self.mem_type, options = STORES[backend]
        given = {name: value for name, value in parameters.items() if str(value).strip()}
        self._store = engine.open_store(kind, **options(given))
        if "staged" in self._store.explanation:
            logger.warning("%s: %s", backend, self._store.explanation)
        self._holds_files = self.mem_type == nixl_mem_t.FILE_SEG
        self._is_s3 = kind == "s3"
        self._lock = threading.RLock()
        self._bindings: dict[int, dict[bytes, _Binding]] = {}  # by id, then by name

    def _key(self, text: bytes) -> bytes:
        """NIXL's AWS SDK drops leading and repeated slashes. vLLM's keys have them."""
        return re.sub(rb"/+", b"/", text).lstrip(b"/") if self._is_s3 else text

    def _named_rows(self, descs: nixlRegDList) -> Iterator[Row]:
        for (start, length, number), text in zip(descs._rows(), descs._texts, strict=True):
            if self._holds_files:
                is_path = _PATH_MODE.fullmatch(text)
                yield start, length, number, text if is_path else _name_of_descriptor(number)
            else:
                yield start, length, number, self._key(text) or b"%d" % number

    def _open_file(self, number: int, name: bytes) -> towline.Region:
        if not (mode := _PATH_MODE.fullmatch(name)):
            return self._store.register(number, _ANY_SIZE)
        flags, writes = mode[2].split(b","), mode[1] == b"rw"
        return self._store.register(
            mode[3],
            _ANY_SIZE,
            write=writes,
            create=writes and b"create" in flags,
            direct=b"direct" in flags,
            sync=b"sync" in flags,
            no_atime=b"noatime" in flags,
        )

    def add(self, descs: nixlRegDList) -> None:
        """Registers all of the rows, or none. Files are opened now, so a missing one fails now."""
        added = []
        try:
            with self._lock:
                for row in self._named_rows(descs):
                    start, length, number, name = row
                    binding = self._bindings.get(number, {}).get(name) or _Binding(name)
                    times = binding.ranges[start, length] + 1
                    named = self._bindings.setdefault(number, {})
                    if name in named and len(named) > 1:
                        del named[name]  # the latest comes last
                    named[name] = binding
                    binding.ranges[start, length], binding.index = times, None
                    added += [row]  # no call, so no signal's handler comes in between
                    if self._holds_files and not binding.items:
                        binding.items[_ANY_SIZE] = self._open_file(number, name)
        except BaseException:
            with self._lock:
                self._drop(Counter(added))
            raise

    def _name_to_remove(
        self, start: int, length: int, number: int, text: bytes, taken: Counter[Row]
    ) -> bytes:
        """NIXL ignores the text. Here it picks among several names, and else the oldest goes."""
        names = [
            name
            for name, binding in self._bindings.get(number, {}).items()
            if binding.ranges[start, length] > taken[start, length, number, name]
        ]
        if not names:
            raise nixlNotFoundError.because(
                f"{length} bytes at {start} of id {number} are not registered"
            )
        return text if text in names else names[0]

    def remove(self, descs: nixlRegDList) -> None:
        """Deregisters all of the rows, or none."""
        wanted: Counter[Row] = Counter()
        with self._lock:
            for row, text in zip(descs._rows(), descs._texts, strict=True):
                wanted[*row, self._name_to_remove(*row, self._key(text), wanted)] += 1
            self._drop(wanted)

    def _drop(self, rows: Counter[Row]) -> None:
        for (start, length, number, name), times in rows.items():
            binding = self._bindings[number][name]
            binding.ranges[start, length] -= times
            if not binding.ranges[start, length]:
                del binding.ranges[start, length]
            binding.index = None
            if binding.ranges:
                continue
            del self._bindings[number][name]
            if not self._bindings[number]:
                del self._bindings[number]
            for item in binding.items.values():
                item.deregister()

    def _binding(self, number: int) -> _Binding:
        """A descriptor's number stands for the file that it was last registered with."""
        bindings = list(self._bindings.get(number, {}).values())
        if len(bindings) > 1 and not all(each.name.startswith(_DESCRIPTOR) for each in bindings):
            names = " and ".join(repr(binding.name) for binding in bindings)
            raise nixlInvalidParamError.because(f"id {number} is registered for both {names}")
        return bindings[-1] if bindings else _Binding(b"")

    def _check(self, number: int, start: int, end: int) -> None:
        if not self._binding(number).covers(start, end):
            raise nixlNotFoundError.because(
                f"bytes {start} to {end} of id {number} are not within one registration"
            )

    def _item(self, number: int, end: int) -> towline.Region:
        binding = self._binding(number)
        # An object is written whole, so it ends where this list's last range in it ends.
        items, size = binding.items, _ANY_SIZE if self._holds_files else end
        if size not in items:
            items[size] = self._store.register(binding.name, size, write=True)
        return items[size]

    def blocks(self, words: Any, width: int) -> towline.Blocks:
        """From rows of (offset, length, id), and in a width of 5, (stride, count) too."""
        if len(words) == 3:  # one range, as in most small requests
            start, length, number = words
            with self._lock:
                self._check(number, start, start + length)
                return self._item(number, start + length).ranges(start, length)
        with memoryview(words) as view:
            starts, lengths, numbers, *strided = (view[at::width].tolist() for at in range(width))
        ends = [start + length for start, length in zip(starts, lengths, strict=True)]
        if strided:
            rows = zip(ends, *strided, strict=True)
            ends = [end + stride * max(count - 1, 0) for end, stride, count in rows]
        spans: dict[int, tuple[int, int]] = {}
        for number, start, end in zip(numbers, starts, ends, strict=True):
            least, most = spans.get(number, (start, end))
            spans[number] = min(least, start), max(most, end)
        with self._lock:
            # One check covers all of an id's rows, unless they lie in several registrations.
            apart = {each for each, span in spans.items() if not self._binding(each).covers(*span)}
            for number, start, end in zip(numbers, starts, ends, strict=True) if apart else ():
                if number in apart:
                    self._check(number, start, end)
            items = {number: self._item(number, span[1]) for number, span in spans.items()}
        return self._store.ranges(map(items.__getitem__, numbers), starts, lengths, *strided)

    def query(self, descs: nixlRegDList) -> list[dict[str, str] | None]:
        names = list(map(self._key, descs._texts))
        if self._holds_files:
            names = [mode[3] if (mode := _PATH_MODE.fullmatch(name)) else name for name in names]
        sizes = self._store.query(names)  # waits for a slow disk, in a way that Ctrl-C can end
        if self._holds_files:
            return list(map(_describe_file, names, sizes))
        return [None if size is None else {"size": str(size)} for size in sizes]
