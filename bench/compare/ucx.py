"""Towline's ucx plugin beside NIXL, both on the UCX in NIXL's wheel and on its TCP transport.

Each takes its turn in one run: on the defaults, and then with UCX's settings tuned, pinned cores
and a polling target. The better set-up counts. Exits with 1 if Towline is slower in some case.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from turns import NIXL_TUNING, Entry, cell, label, take_turns

KIB, MIB = 1 << 10, 1 << 20
SIZES = [512, 4 * KIB, 32 * KIB, 256 * KIB, 16 * MIB]


def entries(library_dir: str) -> list[Entry]:
    ours = {
        "TOWLINE_TRANSPORTS": "ucx",  # alone, so that no block is packed into Towline's own TCP
        "TOWLINE_RDMA_DEVICES": "tcp",
        "TOWLINE_RDMA_LIBRARY_DIR": library_dir,
    }
    return [
        Entry("Towline", False, ["--moves-only", "nixl"], ours),
        Entry("NIXL", True, ["--moves-only", "nixl"], {}),
        Entry("Towline", False, ["--moves-only", "--polled", "nixl"], ours | NIXL_TUNING),
        Entry("NIXL", True, ["--moves-only", "--polled", "nixl"], NIXL_TUNING),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rivals", required=True, help="a Python that has NIXL")
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES, help="in bytes")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    environment = Path(options.rivals).absolute().parents[1]
    with tempfile.TemporaryDirectory() as folder:
        bundled = next(environment.glob("lib/python3*/site-packages/nixl_cu*.libs/libucp-*"))
        Path(folder, "libucp.so.0").symlink_to(bundled)
        medians = take_turns(entries(folder), "tcp", options)
    print("| | Towline | NIXL | Towline, tuned | NIXL, tuned | Best over best |")
    print("|---" + "|--:" * 5 + "|")
    is_slower = False
    for case in medians[0]:
        times = [column[case] for column in medians]
        ratio = min(times[1::2]) / min(times[::2])
        is_slower |= ratio < 1
        print(f"| {label(case)} | {' | '.join(cell(case, time) for time in times)} | {ratio:.2f} |")
    return is_slower


if __name__ == "__main__":
    sys.exit(main())
