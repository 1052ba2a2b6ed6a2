"""Second processes, with an agent and a pool of patterned bytes."""

import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
from remote import PATIENCE, Process

POOL_SIZE = 4 << 20

TOWLINE_SET_UP = """
import towline
agent = towline.Agent("far")
pool = pattern(POOL_SIZE)
region = agent.register(pool, name="pool")
"""


def pattern(size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


class Remote(Process):
    def __init__(self, set_up=TOWLINE_SET_UP):
        super().__init__("from processes import POOL_SIZE, np, pattern\n" + set_up)


def run_script(script, *arguments, **keywords):
    """Runs a file, or else text, in a fresh interpreter; returns what it printed."""
    source = [script] if isinstance(script, Path) else ["-c", script]
    keywords.setdefault("timeout", PATIENCE)
    return subprocess.check_output([sys.executable, *source, *arguments], text=True, **keywords)


def has_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def need_plugin(name):
    import pytest  # only here, since every child process imports this file

    import towline

    if not Path(towline.__file__).with_name("plugins").joinpath(f"towline-{name}.so").exists():
        pytest.skip(f"this build has no {name} plugin, for lack of its library")
