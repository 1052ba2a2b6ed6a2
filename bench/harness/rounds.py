"""Timed rounds, the memory that they take, and checks of what they moved."""

import statistics
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
Result = TypeVar("Result")


def timed(action: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def repeat(
    one_round: Callable[[], Result], count: int, warm_ups: int = 1, seconds: float = 0
) -> list[Result]:
    """The results of `count` rounds after the warm-up, or of as many as begin in `seconds`."""
    results: list[Result] = []
    end = time.perf_counter() + seconds
    while len(results) < warm_ups + count or time.perf_counter() < end:
        results.append(one_round())
    return results[warm_ups:]


def median_of(one_round: Callable[[], float], count: int, warm_ups: int = 1) -> float:
    return statistics.median(repeat(one_round, count, warm_ups))


def medians(rounds: Iterable[Sequence[float]]) -> list[float]:
    """For rounds that each give several figures, the median of each figure."""
    return [statistics.median(figures) for figures in zip(*rounds, strict=True)]


def median_seconds(action: Callable[[], object], count: int, seconds: float = 0) -> float:
    return statistics.median(repeat(lambda: timed(action), count, 0, seconds))


def digest(memory: Any, size: int, indices: Any) -> int:
    """The CRC of some blocks of a buffer. `indices` is an array."""
    contents, crc = memoryview(memory), 0
    for index in indices.tolist():
        crc = zlib.crc32(contents[index * size : (index + 1) * size], crc)
    return crc


def memory_bytes(*fields: str) -> int:
    """The sum of those fields of /proc/self/status."""
    rows = (line.split() for line in Path("/proc/self/status").read_text().splitlines())
    return sum(int(words[1]) * KIB for words in rows if words[0].rstrip(":") in fields)


def verify(is_right: object, what: str) -> None:
    if not is_right:
        raise RuntimeError(f"WRONG {what}")
