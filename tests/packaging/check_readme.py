"""Runs the README's first commands in a new Debian root, with only what it says that they need."""

import tempfile
from pathlib import Path

from replay_dockerfile import bootstrap, copy_project

NEEDED = "ca-certificates gcc libc6-dev make python3-dev python3-venv"

with tempfile.TemporaryDirectory() as folder:
    machine = bootstrap("debian:bookworm", Path(folder) / "root")
    machine.run(
        ["sh", "-c", f"apt-get update && apt-get install -y --no-install-recommends {NEEDED}"]
    )
    copy_project(machine.path("project"))
    machine.folder = "/project"
    machine.variables["TOWLINE_INTERFACES"] = "lo"
    machine.run(["make", "bench"])
    machine.run(["make", "test"])
