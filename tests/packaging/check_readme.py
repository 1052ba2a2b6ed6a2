"""Runs the README's first commands in a new Debian root, as a user who is not root.

The root has only a C compiler, make and Python, so the build has to fetch every library and header.
Arguments choose among the steps; by default, all of them run.
"""

import sys
import tempfile
from pathlib import Path

from replay_dockerfile import bootstrap, copy_project

NEEDED = "ca-certificates gcc libc6-dev make python3-venv"
AS_USER = ["setpriv", "--reuid=user", "--regid=user", "--clear-groups"]
TEST_TOOLS = "numpy pytest pytest-timeout hypothesis boto3 azure-identity azure-storage-blob"
PLUGIN_SUITES = "cli files listener metrics azure s3_credentials directory"

# Each starts in a new checkout. The first two use what they installed after its build has gone.
STEPS = {
    "pip": f"""
        python3 -m venv ~/venv
        ~/venv/bin/pip install --quiet . ./compat
        ~/venv/bin/pip install --quiet {TEST_TOOLS}
        tools/unpack-debian-packages build/cluster etcd-server etcd-client prometheus
        suites=$(printf 'tests/python/test_%s.py ' {PLUGIN_SUITES})
        tools/on-loopback ~/venv/bin/pytest --quiet -m 'not torch' $suites
    """,
    "bench": """
        make bench
        .venv/bin/cmake --install build/release --prefix ~/prefix
        make clean
        tests/packaging/check-plugins ~/prefix/bin/towline
    """,
    "test": "make test",
}


def prepare(machine):
    install = f"apt-get update && apt-get install -y --no-install-recommends {NEEDED}"
    machine.run(["sh", "-c", f"{install} && rm -r /var/lib/apt/lists/* && useradd -m user"])
    machine.variables |= {"HOME": "/home/user", "TOWLINE_INTERFACES": "lo"}


def run_step(machine, step):
    print(f"== {step}", flush=True)
    machine.folder = f"/home/user/{step}"
    copy_project(machine.path(machine.folder))
    machine.run(["chown", "-R", "user:", "."])
    machine.run([*AS_USER, "sh", "-ec", STEPS[step]])


if __name__ == "__main__":
    if not set(sys.argv[1:]) <= set(STEPS):
        sys.exit(f"usage: {sys.argv[0]} [{' | '.join(STEPS)}]...")
    with tempfile.TemporaryDirectory() as folder:
        machine = bootstrap("debian:bookworm", Path(folder) / "root")
        prepare(machine)
        for step in sys.argv[1:] or STEPS:
            run_step(machine, step)
