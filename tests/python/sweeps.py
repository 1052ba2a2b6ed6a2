"""Running `towline bench` with nixlbench's flags."""

import json
import subprocess
import sys
from pathlib import Path

from remote import PATIENCE

PROGRAM = Path(sys.executable).with_name("towline")
SMALL = "--max_block_size 8192 --num_iter 8 --warmup_iter 2 --check_consistency"
# The first row comes at once, and the rest would move 64 GiB.
LONG = "--num_iter 1000 --large_blk_iter_ftr 1 --max_block_size 32m"


def command(flags, *more):
    return [PROGRAM, "bench", *SMALL.split(), *flags.split(), *more]


def run(flags, *more):
    return subprocess.run(command(flags, *more), capture_output=True, text=True, timeout=PATIENCE)


def measure(flags, *more):
    """The rows of a sweep whose bytes were all right."""
    result = run(flags, *more, "--json")
    assert result.returncode == 0, result.stderr
    document = json.loads(result.stdout)
    assert document["verified"]
    return document["results"]


def complaint(flags, *more, status=1):
    result = run(flags, *more)
    assert result.returncode == status, result.stderr
    return result.stderr
