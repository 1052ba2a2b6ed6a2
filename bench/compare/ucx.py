"""Towline's ucx plugin beside NIXL, both on the UCX in NIXL's wheel and on its TCP transport.

Each takes its turn in one run: on the defaults, and then with UCX's settings tuned, pinned cores
and a polling target. The better set-up counts. Exits with 1 if Towline is slower in some case.

That transport is software, so a second table gives what limits a real NIC: the operations and the
posting time, at both ends together, that one transfer of many small pieces takes on each path.
"""

import re
import sys
import tempfile
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # for the harness

import numpy as np
from contestants import NixlApi, meet
from harness.rounds import GIB, KIB, MIB, timed
from harness.table import conclude, heading, judged, row, time_label
from measure_bulk import Figures, bulk_cases, cell, label
from turns import NIXL_TUNING, Entry, make_parser, take_turns

SIZES = [512, 4 * KIB, 32 * KIB, 256 * KIB, 16 * MIB]
PIECE, PIECES = 256, 1_300_000
MOST_OPERATIONS = GIB // (256 * KIB)  # for each GiB, when packed
COUNTERS = ["operations", "messages", "posting_seconds"]


class Counted(NixlApi):
    def counters(self) -> list[float]:
        text = self.agent.agent.engine.metrics.text()
        found = dict(re.findall(r"^towline_rdma_(\w+)_total\S* (\S+)", text, re.MULTILINE))
        return [float(found.get(name, 0)) for name in COUNTERS]


def posting_costs() -> Figures:
    ours, target = meet(Counted)
    move = ours.prepare(PIECE)
    for operation in ("READ", "WRITE"):
        move(operation, ours.choose(PIECE, 16384), ours.choose(PIECE, 16384))  # connects
        here, there = ours.choose(PIECE, PIECES), ours.choose(PIECE, PIECES)
        before = np.add(ours.counters(), target.call("counters"))
        seconds = timed(move, operation, here, there)
        counts = np.add(ours.counters(), target.call("counters")) - before
        target.check(ours, PIECE, here, there)
        for name, value in zip([*COUNTERS, "seconds"], [*counts, seconds], strict=True):
            yield f"{operation} {name}", float(value) * GIB / (PIECE * PIECES)


def print_posting_costs(ours: dict[str, str]) -> None:
    settings = {"auto": "Packed", "on": "Direct"}
    paths = [
        Entry(name, posting_costs, environment=ours | NIXL_TUNING | {"TOWLINE_RDMA_DIRECT": value})
        for value, name in settings.items()
    ]
    heading(f"A GiB in pieces of {PIECE} B", "Operations", "Messages", "Posting", "In all")
    for path, column in take_turns(paths, 1, "tcp").items():
        for operation in ("READ", "WRITE"):
            operations, messages, *times = (
                column[f"{operation} {name}"] for name in [*COUNTERS, "seconds"]
            )
            is_missed = path == "Packed" and operations + messages > MOST_OPERATIONS
            cells = judged(f"{operations:,.0f}", is_missed), f"{messages:,.0f}"
            row(f"{path} {operation}", *cells, *map(time_label, times))


def entries(ours: dict[str, str], rivals: str, sizes: list[int]) -> list[Entry]:
    usual, polled = (
        partial(bulk_cases, partial(NixlApi, polled=polled), sizes, False)
        for polled in (False, True)
    )
    return [
        Entry("Towline", usual, environment=ours),
        Entry("NIXL", usual, rivals),
        Entry("Towline, tuned", polled, environment=ours | NIXL_TUNING),
        Entry("NIXL, tuned", polled, rivals, NIXL_TUNING),
    ]


def print_comparison(contestants: list[Entry], runs: int) -> None:
    columns = take_turns(contestants, runs, "tcp")
    heading("", *columns, "Best over best")
    for case in columns["Towline"]:
        times = [column[case] for column in columns.values()]
        ratio = min(times[1::2]) / min(times[::2])
        row(label(case), *(cell(case, time) for time in times), judged(f"{ratio:.2f}", ratio < 1))


def main() -> int:
    options = make_parser(__doc__, SIZES).parse_args()
    environment = Path(options.rivals).absolute().parents[1]
    with tempfile.TemporaryDirectory() as folder:
        bundled = next(environment.glob("lib/python3*/site-packages/nixl_cu*.libs/libucp-*"))
        Path(folder, "libucp.so.0").symlink_to(bundled)
        ours = {
            "TOWLINE_TRANSPORTS": "ucx",  # alone, so that no byte takes Towline's own TCP
            "TOWLINE_RDMA_DEVICES": "tcp",
            "TOWLINE_RDMA_LIBRARY_DIR": folder,
        }
        if options.sizes:
            print_comparison(entries(ours, options.rivals, options.sizes), options.runs)
        print_posting_costs(ours)
    return conclude()


if __name__ == "__main__":
    sys.exit(main())
