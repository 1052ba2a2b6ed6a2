"""Towline beside NIXL, Mooncake and a plain socket, taking turns in one run.

The bulk cases are single large requests on an idle machine. The serving cases are small and
concurrent requests, and busy cores.

Towline runs on its defaults; NIXL gets the better of its default and tuned set-ups. Everything
runs in a network namespace that has only loopback. Exits with 1 if a target is missed.
"""

import sys
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # for the harness

import serving
from chart import draw
from contestants import Mooncake, NixlApi, PlainSocket
from harness.rounds import KIB, MIB
from harness.table import conclude, heading, judged, row
from measure_bulk import block_size, bulk_cases, cell, gb_per_second, label
from turns import LINKS, NIXL_TUNING, Column, Entry, make_parser, take_turns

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


def entries(link: str, rivals: str, sizes: list[int]) -> list[Entry]:
    ours, polled, mooncake, socket = (
        partial(bulk_cases, make, sizes, True)
        for make in (NixlApi, partial(NixlApi, polled=True), Mooncake, PlainSocket)
    )
    libraries = Path(rivals).absolute().parents[1].glob("system/**/*-linux-gnu")
    for_mooncake = MOONCAKE_TUNING | {"LD_LIBRARY_PATH": ":".join(map(str, libraries))}
    over_tcp = [Entry("Mooncake", mooncake, rivals, for_mooncake), Entry("Plain socket", socket)]
    return [
        Entry("Towline", ours),
        Entry("NIXL", ours, rivals),
        Entry("NIXL", polled, rivals, NIXL_TUNING),
        *(over_tcp if link == "tcp" else []),
    ]


def report(link: str, columns: dict[str, Column]) -> None:
    heading(link, *columns, "Over NIXL", "Target")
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
        cells = (cell(case, column.get(case)) for column in columns.values())
        row(label(case), *cells, nixl / ours, judged(verdict, nixl / ours < target))


def main() -> int:
    parser = make_parser(__doc__, SIZES)
    parser.add_argument("--links", nargs="+", choices=LINKS, default=list(LINKS))
    parser.add_argument("--chart", type=Path, help="where to draw the READ speeds")
    parser.add_argument("--only", choices=("bulk", "serving"), help="run just those cases")
    serving.add_flags(parser)
    options = parser.parse_args()
    if serving.is_customised(options):
        if options.only == "bulk":
            parser.error("the serving cases' flags do not go with --only bulk")
        options.only = "serving"
    speeds = {}
    for link in options.links:
        if options.only != "bulk":
            serving.compare(link, options)
        if options.only == "serving":
            continue
        columns = take_turns(entries(link, options.rivals, options.sizes), options.runs, link)
        report(link, columns)
        speeds[link] = {
            name: {size: gb_per_second(size, column[f"{size} READ"]) for size in options.sizes}
            for name, column in columns.items()
        }
    if options.chart and speeds and options.sizes:
        draw(speeds, options.chart)
    return conclude()


if __name__ == "__main__":
    sys.exit(main())
