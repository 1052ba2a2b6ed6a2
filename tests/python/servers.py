"""Real servers for `make test-cluster`, which unpacks Debian's into build/cluster."""

import shutil
import socket
from pathlib import Path

import pytest
from objects_http import require_isolation


def program(name):
    require_isolation()
    unpacked = Path(__file__).parents[2] / "build/cluster/usr/bin"
    found = shutil.which(name, path=unpacked) or shutil.which(name)
    return found or pytest.skip(f"needs {name} on PATH, or from `make test-cluster`")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
