"""Towline's ucx plugin beside NIXL, both on the UCX in NIXL's wheel and on its TCP transport.

Each takes its turn in one run: on the defaults, and then with UCX's settings tuned, pinned cores
and a polling target. The better set-up counts. Exits with 1 if Towline is slower in some case.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # for the harness

from contestants import NixlApi
from harness.rounds import KIB, MIB
from harness.table import conclude, heading, judged, row
from measure_bulk import bulk_cases, cell, label
from turns import NIXL_TUNING, Entry, make_parser, take_turns

SIZES = [512, 4 * KIB, 32 * KIB, 256 * KIB, 16 * MIB]


def entries(library_dir: str, rivals: str, sizes: list[int]) -> list[Entry]:
    ours = {
        "TOWLINE_TRANSPORTS": "ucx",  # alone, so that no block is packed into Towline's own TCP
        "TOWLINE_RDMA_DEVICES": "tcp",
        "TOWLINE_RDMA_LIBRARY_DIR": library_dir,
    }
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


def main() -> int:
    options = make_parser(__doc__, SIZES).parse_args()
    environment = Path(options.rivals).absolute().parents[1]
    with tempfile.TemporaryDirectory() as folder:
        bundled = next(environment.glob("lib/python3*/site-packages/nixl_cu*.libs/libucp-*"))
        Path(folder, "libucp.so.0").symlink_to(bundled)
        columns = take_turns(entries(folder, options.rivals, options.sizes), options.runs, "tcp")
    heading("", *columns, "Best over best")
    for case in columns["Towline"]:
        times = [column[case] for column in columns.values()]
        ratio = min(times[1::2]) / min(times[::2])
        row(label(case), *(cell(case, time) for time in times), judged(f"{ratio:.2f}", ratio < 1))
    return conclude()


if __name__ == "__main__":
    sys.exit(main())
