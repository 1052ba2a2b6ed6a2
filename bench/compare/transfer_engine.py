"""Towline's mooncake.engine beside Mooncake's own, over TCP. Both run the same code.

Everything runs in a network namespace that has only loopback. Exits with 1 if a target is missed.
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # for the harness

from compare import entries
from harness.rounds import KIB, MIB
from harness.table import conclude, heading, judged, row
from measure_bulk import block_size, cell, label
from turns import Entry, make_parser, take_turns

SIZES = [512, 4 * KIB, 32 * KIB, 256 * KIB, 4 * MIB, 256 * MIB]
PACKAGE = Path(__file__).absolute().parents[2] / "compat/mooncake"


def main() -> int:
    options = make_parser(__doc__, SIZES).parse_args()
    others = {entry.column: entry for entry in entries("tcp", options.rivals, options.sizes)}
    theirs = others["Mooncake"]
    ours = Entry("Towline", theirs.job, environment={"PYTHONPATH": str(PACKAGE)})
    columns = take_turns([ours, theirs, others["Plain socket"]], options.runs, "tcp")
    heading("tcp", *columns, "Over Mooncake", "Target")
    for case, seconds in columns["Towline"].items():
        ratio = columns["Mooncake"][case] / seconds
        target = 10 if block_size(case) == 4 * KIB else 2
        cells = (cell(case, column[case]) for column in columns.values())
        row(label(case), *cells, ratio, judged(str(target), ratio < target))
    return conclude()


if __name__ == "__main__":
    sys.exit(main())
