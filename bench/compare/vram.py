"""The bulk cases of compare.py on GPU memory, through the `nixl` API: Towline, and NVIDIA's NIXL.

The initiator uses GPU 0, and the target another GPU where there is one. Every request is checked.
NIXL takes part if the rivals' Python can import it. It gets the better of its default and polled
set-ups. Exits with 1 if Towline is slower in any case.
"""

import argparse
import os
import random
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))  # for the harness

import numpy as np
from arrays import ON_STANDIN, peer_gpu, random_bytes
from contestants import POOL_SIZE, Indices, NixlApi
from gpu_pools import digest, heading, stamp
from harness.partner import BENCH
from harness.rounds import KIB, MIB
from harness.table import conclude, judged, row
from measure_bulk import bulk_cases, cell, label
from turns import NIXL_TUNING, Entry, take_turns

SIZES = [512, 4 * KIB, 32 * KIB, 256 * KIB, 256 * MIB]


class NixlApiOnGpu(NixlApi):
    def __init__(self, name: str, pool_size: int, polled: bool = False) -> None:
        # The base class's pool, which is registered as DRAM, stays unused.
        super().__init__(name, polled, 8 * MIB)
        is_target = name == "target"
        self.gpu: int = peer_gpu() if is_target else 0
        self.other_gpu: int = 0 if is_target else peer_gpu()
        memory = random_bytes(pool_size, int(is_target), self.gpu)
        self.pool, self.base = memory, memory.data_ptr()
        self.agent.register_memory([(self.base, pool_size, self.gpu, "")], "VRAM")

    def spoil(self, size: int, indices: Indices) -> None:
        stamp(self.pool, size, indices, random.getrandbits(63))

    def digest(self, size: int, indices: Indices) -> int:
        return digest(self.pool, size, indices)

    def prepared(self, owner: str, base: int, size: int) -> Any:
        gpu = self.other_gpu if owner == self.other else self.gpu
        blocks = np.array([[base, size, gpu, size, len(self.pool) // size]], np.uint64)
        return self.agent.prep_xfer_dlist(owner, blocks, "VRAM")

    def small_write(self) -> Any:
        words = (self.base, 8, self.gpu), (self.other_base, 8, self.other_gpu)
        sides = (self.agent.get_xfer_descs([word], "VRAM") for word in words)
        return partial(self.complete, self.agent.initialize_xfer("WRITE", *sides, self.other))


def without_towline() -> dict[str, str]:
    """Towline has a package named `nixl` too, which must not be on the rivals' path."""
    folders = os.environ.get("PYTHONPATH", "").split(":")
    return {"PYTHONPATH": ":".join(it for it in folders if not Path(it, "nixl/_agent.py").exists())}


def failure_of(*command: str | Path) -> str:
    """The last line of the command's errors, if it fails."""
    environment = os.environ | without_towline()
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    return result.stderr.strip().rpartition("\n")[2] or "it failed" if result.returncode else ""


def why_not_nixl(rivals: str) -> str:
    probe = "import nixl._api, sys; assert 'towline' not in sys.modules, 'its nixl is Towline\\'s'"
    if failure := failure_of(rivals, "-c", probe):
        return f"{rivals} cannot import it ({failure})"
    return "it needs the real driver" if ON_STANDIN else ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rivals", default=sys.executable, help="a Python with NIXL and torch")
    parser.add_argument("--sizes", nargs="*", type=int, default=SIZES, help="of blocks, in bytes")
    parser.add_argument("--pool", type=int, default=POOL_SIZE // MIB, help="in MiB")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    make = partial(NixlApiOnGpu, pool_size=options.pool * MIB)
    usual, polled = (
        partial(bulk_cases, partial(make, polled=polled), options.sizes, False)
        for polled in (False, True)
    )
    no_namespace = failure_of(BENCH.parent / "tools/on-loopback", "true")
    link, title = None if no_namespace else "host", f"GPU 0 and GPU {peer_gpu()}"

    # Towline's figures are printed first, so that they survive a failure of NIXL's.
    ours = take_turns([Entry("Towline", usual)], options.runs, link)["Towline"]
    heading(title, "Towline")
    for case, seconds in ours.items():
        row(label(case), cell(case, seconds))
    reason = why_not_nixl(options.rivals)
    if not reason and no_namespace:
        reason = f"no network namespace can be made for it ({no_namespace})"
    if reason:
        print(f"\nNVIDIA's NIXL is left out: {reason}.")
        return 0

    rivals = [
        Entry("NIXL", usual, options.rivals, without_towline()),
        Entry("NIXL", polled, options.rivals, without_towline() | NIXL_TUNING),
    ]
    heading(title, "NIXL", "Towline over NIXL", "Target")
    for case, seconds in take_turns(rivals, options.runs, link)["NIXL"].items():
        row(
            label(case),
            cell(case, seconds),
            seconds / ours[case],
            judged("1", seconds < ours[case]),
        )
    return conclude()


if __name__ == "__main__":
    sys.exit(main())
