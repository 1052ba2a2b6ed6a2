"""Towline's storage beside NIXL's and fio, taking turns in one run.

Files: random blocks of a 1 GiB file, 64 MiB a request, through the `nixl` API. NIXL gets the
better of its io_uring and AIO queues, and fio the best of three engines on the same pattern. S3 is
a MinIO on loopback. Shards along dimension 1 stand beside safetensors' `safe_open`, with numpy and,
if the rivals' Python has it, torch. Exits with 1 if a target is missed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

from chart import size_label
from measure_storage import FILE_SIZE, NEW_FILES, request_bytes, settle_cache
from objects_s3 import minio

KIB, MIB = 1 << 10, 1 << 20
SIZES = [4 * KIB, 32 * KIB, 256 * KIB, 4 * MIB]
FIO_ENGINES = [("io_uring", 64), ("libaio", 64), ("psync", 1)]
ISOLATED = {"UCX_NET_DEVICES": "lo", "NIXL_LOG_LEVEL": "ERROR", "AWS_EC2_METADATA_DISABLED": "true"}
Speeds = dict[str, float]  # GB/s, by case


def measure(script: str, python: str, job: dict[str, object]) -> Speeds:
    command = [python, str(Path(__file__).with_name(script)), json.dumps(job)]
    output = subprocess.check_output(command, env=os.environ | ISOLATED, timeout=900)
    speeds: Speeds = json.loads(output.splitlines()[-1])
    return speeds


def through_nixl_api(python: str, job: dict[str, object]) -> Speeds:
    return measure("measure_storage.py", python, job)


def through_fio(path: Path, sizes: list[int], engine: str, depth: int) -> Speeds:
    """From buffers as large as its queue, which stay in the caches; the others' are 1 GiB."""
    speeds = {}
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
                speeds[f"{mode} {size} {operation.upper()}"] = job[operation]["bw_bytes"] / 1e9
    return speeds


def best_of(set_ups: list[list[Speeds]]) -> Speeds:
    """Each set-up has one result for each run."""
    return {
        case: max(statistics.median(run[case] for run in runs) for runs in set_ups)
        for case in set_ups[0][0]
    }


def report(columns: dict[str, Speeds]) -> int:
    print("| GB/s | Towline | NIXL | fio | Over NIXL | Over fio |\n|---|--:|--:|--:|--:|--:|")
    missed = 0
    for case, ours in columns["Towline"].items():
        words = case.split()
        is_small = words[1] == str(4 * KIB)
        least = (
            {"NIXL": 2 if words[0] == "buffered" else 0, "fio": 0}
            if is_small
            else {"NIXL": 1, "fio": 0.9}
        )
        cells, ratios = [f"{ours:.2f}"], []
        for name in ("NIXL", "fio"):
            theirs = columns[name].get(case)
            is_missed = bool(theirs and ours / theirs < least[name])
            missed += is_missed
            cells.append(f"{theirs:.2f}" if theirs else "")
            ratios.append(f"{ours / theirs:.2f}{' MISSED' * is_missed}" if theirs else "")
        label = " ".join(size_label(int(word)) if word.isdigit() else word for word in words)
        print(f"| {label} | {' | '.join(cells + ratios)} |")
    return missed


def compare_shards(folder: str, rivals: str, runs: int) -> int:
    if subprocess.call([rivals, "-c", "import safetensors"], stderr=subprocess.DEVNULL):
        print(f"\nNo shards were read: {rivals} has no safetensors.")
        return 1
    results: dict[str, list[Speeds]] = {"towline": [], "safe_open": []}
    for _ in range(runs):
        for loader, python in (("towline", sys.executable), ("safe_open", rivals)):
            job: dict[str, object] = {"loader": loader, "folder": folder}
            results[loader].append(measure("measure_shards.py", python, job))
    ours, theirs = (best_of([speeds]) for speeds in results.values())
    print("\n| Shard, GB/s | Towline | `safe_open` | Over it |\n|---|--:|--:|--:|")
    for case, speed in theirs.items():
        ratio = f"{ours[case] / speed:.2f}{' MISSED' * (ours[case] < speed)}"
        print(f"| {case} | {ours[case]:.2f} | {speed:.2f} | {ratio} |")
    return sum(ours[case] < speed for case, speed in theirs.items())


def compare_blocks(options: argparse.Namespace) -> int:
    results: dict[str, dict[object, list[Speeds]]] = {"Towline": {}, "NIXL": {}, "fio": {}}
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
        job = {"path": str(path), "sizes": options.sizes, "s3": s3}
        for _ in range(options.runs):
            ours = through_nixl_api(sys.executable, job | {"posix": {}})
            results["Towline"].setdefault(None, []).append(ours)
            for queue in ("use_uring", "use_aio"):
                theirs = through_nixl_api(options.rivals, job | {"posix": {queue: "true"}})
                results["NIXL"].setdefault(queue, []).append(theirs)
            for engine in FIO_ENGINES:
                results["fio"].setdefault(engine, []).append(
                    through_fio(path, options.sizes, *engine)
                )
    missed = report({name: best_of(list(set_ups.values())) for name, set_ups in results.items()})
    print(f"\nNew files: {NEW_FILES} of 4 MiB, each time registered, written and deregistered.")
    return missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rivals", required=True, help="a Python that has NIXL")
    parser.add_argument("--dir", type=Path, default=Path("build"), help="where to put the files")
    parser.add_argument("--sizes", nargs="*", type=int, default=SIZES, help="in bytes")
    parser.add_argument("--no-s3", action="store_true")
    parser.add_argument("--only-shards", action="store_true")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    missed = 0 if options.only_shards else compare_blocks(options)
    with tempfile.TemporaryDirectory(dir=options.dir) as folder:
        missed += compare_shards(folder, options.rivals, options.runs)
    print(f"{missed} missed" if missed else "Every target met.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
