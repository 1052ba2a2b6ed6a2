"""Towline beside NIXL, Mooncake and a plain socket, taking turns in one run.

The bulk cases are single large requests on an idle machine. The serving cases are small and
concurrent requests, and busy cores.

Towline runs on its defaults; NIXL gets the better of its default and tuned set-ups. Everything
runs in a network namespace that has only loopback. Exits with 1 if a target is missed.
"""

import argparse
import sys
from pathlib import Path

import serving
from chart import draw
from turns import (
    LINKS,
    NIXL_TUNING,
    Entry,
    Seconds,
    best_by_column,
    block_size,
    cell,
    gb_per_second,
    label,
)

KIB, MIB = 1 << 10, 1 << 20
SIZES = [128, 512, 1000, 4 * KIB, 10_001, 32 * KIB, 256 * KIB, 256 * MIB]
# The least speed-up over NIXL: for blocks up to each size, and for the other cases if not 1.
BY_SIZE = {
    "host": [(512, 20), (4 * KIB, 6), (32 * KIB, 2.5), (sys.maxsize, 1.5)],
    "tcp": [(512, 15), (4 * KIB, 5), (32 * KIB, 1.3), (sys.maxsize, 1)],
}
BY_CASE = {
    "host": {"8 B WRITE": 2, "notification round trip": 3.0},
    "tcp": {"notification round trip": 0.9},
}
ENOUGH_OF_A_SOCKET = 0.9

# Mooncake's default queues refuse a request of this many blocks.
MOONCAKE_TUNING = {
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": "65535",
}

ENTRIES = [
    Entry("Towline", False, ["nixl"], {}),
    Entry("NIXL", True, ["nixl"], {}),
    Entry("NIXL", True, ["--polled", "nixl"], NIXL_TUNING),
    Entry("Mooncake", True, ["mooncake"], MOONCAKE_TUNING, ("tcp",)),
    Entry("Plain socket", False, ["socket"], {}, ("tcp",)),
]


def report(link: str, columns: dict[str, Seconds]) -> int:
    """Prints a Markdown table, and returns how many targets were missed."""
    print(f"\n| {link} | {' | '.join(columns)} | Over NIXL | Target |")
    print("|---" + "|--:" * (len(columns) + 2) + "|")
    missed = 0
    for case, ours in columns["Towline"].items():
        size, nixl = block_size(case), columns["NIXL"][case]
        target = BY_CASE[link].get(case, 1)
        if size:
            target = next(ratio for most, ratio in BY_SIZE[link] if size <= most)
        verdict = f"{target:g}"
        socket = columns.get("Plain socket", {}).get(case)
        if socket and nixl / target < socket / ENOUGH_OF_A_SOCKET:
            target = nixl / (socket / ENOUGH_OF_A_SOCKET)
            verdict += f", or {target:.2f} for {ENOUGH_OF_A_SOCKET} x the socket"
        if nixl / ours < target:
            missed, verdict = missed + 1, verdict + " MISSED"
        cells = " | ".join(cell(case, column.get(case)) for column in columns.values())
        print(f"| {label(case)} | {cells} | {nixl / ours:.2f} | {verdict} |", flush=True)
    return missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rivals", required=True, help="a Python that has NIXL and Mooncake")
    parser.add_argument("--links", nargs="+", choices=LINKS, default=list(LINKS))
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES, help="in bytes")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="where to draw the READ speeds")
    parser.add_argument("--only", choices=("bulk", "serving"), help="run just those cases")
    serving.add_flags(parser)
    options = parser.parse_args()
    if serving.is_customised(options):
        if options.only == "bulk":
            parser.error("the serving cases' flags do not go with --only bulk")
        options.only = "serving"
    missed, speeds = 0, {}
    for link in options.links:
        if options.only != "bulk":
            missed += serving.compare(link, options)
        if options.only == "serving":
            continue
        columns = best_by_column(ENTRIES, link, options)
        missed += report(link, columns)
        speeds[link] = {
            name: {size: gb_per_second(size, column[f"{size} READ"]) for size in options.sizes}
            for name, column in columns.items()
        }
    if options.chart and speeds:
        draw(speeds, options.chart)
    print(f"\n{missed} missed" if missed else "\nEvery target met.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
