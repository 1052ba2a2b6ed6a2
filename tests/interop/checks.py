"""Assertions that the clients' tests share."""

import importlib.metadata
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

PATIENCE = 120  # seconds; only ever reached by a test that is failing


def assert_runs_on_towline(*pids):
    """No test imports towline, so only the client's `nixl` or `mooncake` can have loaded it."""
    assert importlib.metadata.version("nixl").endswith("+towline")
    mapped = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in pids)
    ours = f"{sysconfig.get_path('platlib')}/towline/"
    assert ours in mapped
    assert all(ours in line for line in mapped.splitlines() if "/libnixl" in line)
    assert "/mooncake/engine.so" not in mapped


def library_dir():
    command = [sys.executable, "-m", "nixl", "--library-dir"]
    return subprocess.check_output(command, text=True).strip()


def eventually(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
