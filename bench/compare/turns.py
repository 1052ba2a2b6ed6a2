"""One contestant's turn, in a namespace of its own, and how its figures are shown."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from chart import size_label
from measure import blocks_per_request

ON_LOOPBACK = Path(__file__).parents[2] / "tools/on-loopback"

QUIET = {"NIXL_LOG_LEVEL": "ERROR", "MC_LOG_LEVEL": "ERROR", "OPENBLAS_NUM_THREADS": "1"}
LINKS = {"host": {}, "tcp": {"UCX_TLS": "tcp", "TOWLINE_TRANSPORTS": "tcp"}}
NIXL_TUNING = {"UCX_CMA_TX_QUOTA": "64", "UCX_TCP_TX_SEG_SIZE": "1M", "UCX_TCP_RX_SEG_SIZE": "1M"}

Seconds = dict[str, float]  # by case


class Entry(NamedTuple):
    column: str
    is_rival: bool
    arguments: list[str]
    environment: dict[str, str]
    links: tuple[str, ...] = ("host", "tcp")
    program: str = "measure.py"


def measure(entry: Entry, link: str, options: argparse.Namespace) -> Seconds:
    python = options.rivals if entry.is_rival else sys.executable
    environment = os.environ | QUIET | {"UCX_NET_DEVICES": "lo"} | LINKS[link] | entry.environment
    if entry.column == "Mooncake":
        libraries = Path(python).absolute().parents[1].glob("system/**/*-linux-gnu")
        environment["LD_LIBRARY_PATH"] = ":".join(map(str, libraries))
    with tempfile.NamedTemporaryFile() as output:
        command = [python, Path(__file__).with_name(entry.program), *entry.arguments, output.name]
        done = subprocess.run(
            [ON_LOOPBACK, *command, *map(str, options.sizes)],
            env=environment,
            capture_output=True,
            text=True,
            timeout=900,
        )
        if done.returncode:
            sys.exit(f"{entry.column} failed over {link}:\n{done.stderr[-2000:]}")
        seconds: Seconds = json.load(output)
        return seconds


def take_turns(entries: list[Entry], link: str, options: argparse.Namespace) -> list[Seconds]:
    """For each entry and case, the median over the runs."""
    runs = [[measure(entry, link, options) for entry in entries] for _ in range(options.runs)]
    return [
        {case: statistics.median(sample[case] for sample in samples) for case in samples[0]}
        for samples in zip(*runs, strict=True)
    ]


def best_by_column(
    entries: list[Entry], link: str, options: argparse.Namespace
) -> dict[str, Seconds]:
    """For each column and case: the median over the runs, of the better set-up."""
    entries = [entry for entry in entries if link in entry.links]
    columns: dict[str, Seconds] = {}
    for entry, medians in zip(entries, take_turns(entries, link, options), strict=True):
        best = columns.setdefault(entry.column, {})
        for case, median in medians.items():
            best[case] = min(median, best.get(case, median))
    return columns


def block_size(case: str) -> int | None:
    size, _, operation = case.partition(" ")
    return int(size) if operation in ("READ", "WRITE") else None


def gb_per_second(size: int, seconds: float) -> float:
    return size * blocks_per_request(size) / seconds / 1e9


def label(case: str) -> str:
    return f"{size_label(size)} {case.split()[1]}" if (size := block_size(case)) else case


def cell(case: str, seconds: float | None) -> str:
    if seconds is None:
        return ""
    if size := block_size(case):
        return f"{gb_per_second(size, seconds):.2f} GB/s"
    return f"{seconds * 1e3:.2f} ms" if seconds > 1e-3 else f"{seconds * 1e6:.1f} us"
