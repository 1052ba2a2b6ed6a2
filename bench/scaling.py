"""`towline bench` on host memory: its speed by cores, and then by peers and by streams.

Both processes share the first so many CPUs that this process may use. Some of those may be
hardware threads of one core.
"""

import argparse
import json
import os
import subprocess

from harness.table import heading, row, size_label

PATHS, SIZES = "shm,shm-alloc,tcp", "4k,256k"


def read_speeds(bench: list[str], cpus: list[int]) -> dict[str, float]:
    pinned = ["taskset", "--cpu-list", ",".join(map(str, cpus))]
    flags = ["--paths", PATHS, "--sizes", SIZES, "--scaling", "off", "--json"]
    results = json.loads(subprocess.check_output([*pinned, *bench, *flags]))["results"]
    return {
        f"{result['path']}, {size_label(result['block_bytes'])}": result["gb_per_s"]
        for result in results
        if result["operation"].upper() == "READ" and result["blocks"] > 1
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="towline")
    parser.add_argument("--pool", default="512m")
    parser.add_argument("--time", default="300ms", help="for each case")
    options = parser.parse_args()
    bench = [options.program, "bench", "--pool", options.pool, "--time", options.time]
    cpus = sorted(os.sched_getaffinity(0))
    for count in sorted({min(1 << power, len(cpus)) for power in range(6)}):
        speeds = read_speeds(bench, cpus[:count])
        if count == 1:
            heading("CPUs, and READs in GB/s", *speeds)
        row(count, *speeds.values())
    print(flush=True)
    subprocess.run([*bench, "--paths", "shm,tcp", "--scaling", "only"], check=True)


if __name__ == "__main__":
    main()
