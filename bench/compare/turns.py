"""Contestants take turns, each in a process of its own."""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from harness.partner import BENCH, Partner

COMMON = {
    "NIXL_LOG_LEVEL": "ERROR",
    "MC_LOG_LEVEL": "ERROR",
    "OPENBLAS_NUM_THREADS": "1",
    "UCX_NET_DEVICES": "lo",
    "AWS_EC2_METADATA_DISABLED": "true",
}
LINKS = {"host": {}, "tcp": {"UCX_TLS": "tcp", "TOWLINE_TRANSPORTS": "tcp"}}
NIXL_TUNING = {"UCX_CMA_TX_QUOTA": "64", "UCX_TCP_TX_SEG_SIZE": "1M", "UCX_TCP_RX_SEG_SIZE": "1M"}

Job = Callable[[], Iterable[tuple[str, float]]]
Column = dict[str, float]  # by case


class Entry(NamedTuple):
    """One set-up of a contestant. Entries of one `column` compete, and the best counts."""

    column: str
    job: Job
    python: str = sys.executable
    environment: dict[str, str] | None = None


def make_parser(description: str | None, sizes: list[int]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rivals", required=True, help="a Python that has the other libraries")
    parser.add_argument("--sizes", nargs="*", type=int, default=sizes, help="of blocks, in bytes")
    parser.add_argument("--runs", type=int, default=3)
    return parser


def collect(job: Job) -> Column:
    return dict(job())


def take_turn(entry: Entry, link: str | None) -> Column:
    """With a `link`, the turn has a network namespace of its own, which has only loopback."""
    command: list[str | Path] = [BENCH.parent / "tools/on-loopback"] if link else []
    environment = os.environ | COMMON | LINKS[link or "host"] | (entry.environment or {})
    with tempfile.TemporaryFile() as log:
        with (
            suppress(EOFError, OSError),
            Partner([*command, entry.python], environment, log) as its,
        ):
            column: Column = its.call(collect, entry.job)
            return column
        log.seek(0)
        sys.exit(f"{entry.column} failed:\n{log.read()[-2000:].decode(errors='replace')}")


def take_turns(
    entries: list[Entry], runs: int, link: str | None, best: Callable[[float, float], float] = min
) -> dict[str, Column]:
    """For each column and case: the median over the runs, of the best entry."""
    results = [[take_turn(entry, link) for entry in entries] for _ in range(runs)]
    columns: dict[str, Column] = {}
    for entry, samples in zip(entries, zip(*results, strict=True), strict=True):
        column = columns.setdefault(entry.column, {})
        for case in samples[0]:
            median = statistics.median(sample[case] for sample in samples)
            column[case] = best(median, column.get(case, median))
    return columns
