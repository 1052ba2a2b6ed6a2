"""Towline's storage beside NIXL's and fio, taking turns in one run.

Files: random blocks of a 1 GiB file, 64 MiB a request, through the `nixl` API. NIXL gets the
better of its io_uring and AIO queues, and fio the best of three engines on the same pattern. S3 is
a MinIO on loopback. Shards along dimension 1 stand beside safetensors' `safe_open`, with numpy and,
if the rivals' Python has it, torch. Exits with 1 if a target is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # for the harness

from harness.rounds import KIB, MIB
from harness.table import conclude, heading, judged, row
from measure_bulk import Figures, label
from measure_shards import shard_cases
from measure_storage import FILE_SIZE, NEW_FILES, request_bytes, settle_cache, storage_cases
from objects_s3 import minio
from turns import Column, Entry, make_parser, take_turns

SIZES = [4 * KIB, 32 * KIB, 256 * KIB, 4 * MIB]
FIO_ENGINES = [("io_uring", 64), ("libaio", 64), ("psync", 1)]


def through_fio(path: Path, sizes: list[int], engine: str, depth: int) -> Figures:
    """From buffers as large as its queue, which stay in the caches; the others' are 1 GiB."""
    for mode in ("buffered", "direct"):
        for size in sizes:
            settle_cache(path, mode)
            for operation in ("write", "read"):
                settings = {
                    "filename": path,
                    "size": FILE_SIZE,
                    "io_size": 4 * request_bytes(size),
                    "bs": size,
                    "rw": f"rand{operation}",
                    "ioengine": engine,
                    "iodepth": min(depth, request_bytes(size) // size),
                    "direct": int(mode == "direct"),
                    "invalidate": 0,
                    "output-format": "json",
                    "name": "blocks",
                }
                flags = (f"--{name}={value}" for name, value in settings.items())
                job = json.loads(subprocess.check_output(["fio", *flags]))["jobs"][0]
                yield f"{mode} {size} {operation.upper()}", job[operation]["bw_bytes"] / 1e9


def report(columns: dict[str, Column]) -> None:
    heading("GB/s", *columns, "Over NIXL", "Over fio")
    for case, ours in columns["Towline"].items():
        mode, size, _ = case.split()
        least = (2 if mode == "buffered" else 0, 0) if size == str(4 * KIB) else (1, 0.9)
        speeds = [columns[name].get(case) for name in ("NIXL", "fio")]
        ratios = (
            theirs and judged(f"{ours / theirs:.2f}", ours / theirs < bound)
            for theirs, bound in zip(speeds, least, strict=True)
        )
        row(label(case), ours, *speeds, *ratios)


def compare_shards(folder: Path, rivals: str, runs: int) -> None:
    if subprocess.call([rivals, "-c", "import safetensors"], stderr=subprocess.DEVNULL):
        print(judged(f"\nNo shards were read: {rivals} has no safetensors.", True))
        return
    entries = [
        Entry("Towline", partial(shard_cases, folder, True)),
        Entry("`safe_open`", partial(shard_cases, folder, False), rivals),
    ]
    ours, theirs = (columns := take_turns(entries, runs, None, max)).values()
    heading("Shard, GB/s", *columns, "Over it")
    for case, speed in theirs.items():
        row(case, ours[case], speed, judged(f"{ours[case] / speed:.2f}", ours[case] < speed))


def compare_blocks(options: argparse.Namespace) -> None:
    server = nullcontext() if options.no_s3 else minio(options.dir)
    with tempfile.TemporaryDirectory(dir=options.dir) as folder, server as bucket:
        path = Path(folder, "pool")
        with path.open("wb") as file:
            file.writelines(os.urandom(MIB) for _ in range(FILE_SIZE // MIB))
        s3 = bucket and bucket | {
            "endpoint_override": bucket["endpoint"],
            "scheme": "http",
            "region": "us-east-1",
            "req_checksum": "required",
        }
        job = partial(storage_cases, path, options.sizes, s3=s3)
        entries = [Entry("Towline", partial(job, {}))]
        for queue in ("use_uring", "use_aio"):
            entries.append(Entry("NIXL", partial(job, {queue: "true"}), options.rivals))
        for engine in FIO_ENGINES:
            entries.append(Entry("fio", partial(through_fio, path, options.sizes, *engine)))
        report(take_turns(entries, options.runs, None, max))
    print(f"\nNew files: {NEW_FILES} of 4 MiB, each time registered, written and deregistered.")


def main() -> int:
    parser = make_parser(__doc__, SIZES)
    parser.add_argument("--dir", type=Path, default=Path("build"), help="where to put the files")
    parser.add_argument("--no-s3", action="store_true")
    parser.add_argument("--only-shards", action="store_true")
    options = parser.parse_args()
    if not options.only_shards:
        compare_blocks(options)
    with tempfile.TemporaryDirectory(dir=options.dir) as folder:
        compare_shards(Path(folder), options.rivals, options.runs)
    return conclude()


if __name__ == "__main__":
    sys.exit(main())
