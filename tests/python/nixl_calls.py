"""Calls of NIXL's Python API, and their outcomes under whichever package provides it.

Run with NVIDIA's package installed, where only loopback can be reached, this writes
nixl_calls.json to the path that it is given. Each line of nixl_calls.txt runs in a fresh `Scene`,
whose attributes are its names.
"""

import json
import multiprocessing
import os
import pickle
import random
import sys
import tempfile
import time
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np

from nixl import _api, _bindings

BLOCK, BLOCKS = 256, 16
SIZE = BLOCK * BLOCKS
SEEDS, STEPS = 12, 40


def lines():
    text = Path(__file__).with_suffix(".txt").read_text()
    return [line for line in text.splitlines() if line and not line.startswith("#")]


def until(condition):
    end = time.monotonic() + 20
    while not (result := condition()):
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.0002)
    return result


class Scene:
    """Agent `a` knows agent `b`. Each has one registered pool, at `here` and at `there`. Whatever
    is slow to make is made on first use."""

    def __init__(self, folder):
        self.folder, self.api, self.bind, self.np, self.pickle = folder, _api, _bindings, np, pickle
        self.os, self.until, self.Config = os, until, _api.nixl_agent_config
        self.ours, self.theirs = np.zeros(2 * SIZE, np.uint8), np.arange(2 * SIZE, dtype=np.uint8)
        self.here, self.there = self.ours.ctypes.data, self.theirs.ctypes.data
        self.descriptors = []

    def __getitem__(self, name):
        if not hasattr(self, name):
            if not hasattr(self, f"make_{name}"):
                raise KeyError(name)
            setattr(self, name, getattr(self, f"make_{name}")())
        return getattr(self, name)

    def agent(self, name="c", environment=(), **config):
        with patch.dict(os.environ, environment):
            return _api.nixl_agent(name, self.Config(**config))

    def make_b(self):
        agent = self.agent("b")
        self.reg_b = agent.register_memory([(self.there, SIZE, 0, "")], "DRAM")
        return agent

    def make_a(self, **config):
        agent = self.a = self.agent("a", **config)
        self.reg_a = agent.register_memory([(self.here, SIZE, 0, "")], "DRAM")
        agent.add_remote_agent(self["b"].get_agent_metadata())
        return agent

    def make_f(self):
        """An agent with files."""
        agent = self.agent("f", backends=["POSIX"])
        agent.register_memory([(self.here, SIZE, 0, "")], "DRAM")
        return agent

    def make_path(self):
        Path(self.folder, "file").write_bytes(bytes(self.theirs[:SIZE]))
        os.chmod(f"{self.folder}/file", 0o640)
        os.utime(f"{self.folder}/file", (1_000_000, 1_000_000))
        return f"{self.folder}/file"

    def make_fd(self):
        self.descriptors.append(os.open(self["path"], os.O_RDWR))
        return self.descriptors[-1]

    def make_local(self):
        return self["a"].prep_xfer_dlist("", self.rows(self.here), "DRAM")

    def make_remote(self):
        return self["a"].prep_xfer_dlist("b", self.rows(self.there), "DRAM")

    def rows(self, base, count=BLOCKS):
        return [(base + block * BLOCK, BLOCK, 0) for block in range(count)]

    def xfer(self, rows, kind="DRAM"):
        return _bindings.nixlXferDList(getattr(_bindings, f"{kind}_SEG"), rows)

    def reg(self, rows, kind="DRAM"):
        return _bindings.nixlRegDList(getattr(_bindings, f"{kind}_SEG"), rows)

    def request(self, ours=(0,), theirs=(1,), operation="READ", **named):
        sides = self["local"], ours, self["remote"], theirs
        return self["a"].make_prepped_xfer(operation, *sides, **named)

    def direct(self, ours, theirs, operation="READ", name="b", **named):
        lists = self.xfer(ours), self.xfer(theirs)
        return self["a"].initialize_xfer(operation, *lists, name, **named)

    def finish(self, handle, *message, agent=None):
        agent = agent or self["a"]
        agent.transfer(handle, *message)
        until(lambda: agent.check_xfer_state(handle) == "DONE")
        return handle

    def moved(self, handle, **named):
        """The first byte of each block of our pool, afterwards."""
        self.theirs[::BLOCK] = range(1, 2 * BLOCKS + 1)
        self.finish(handle, **named)
        return self.ours[:SIZE:BLOCK].tolist()

    def heard(self, count=1, agent=None):
        agent = agent or self["b"]
        until(lambda: sum(map(len, agent.update_notifs().values())) >= count)
        return agent.notifs

    def on_file(self, rows, operation="READ"):
        ours = self.xfer([(self.here, length, 0) for _, length, _ in rows])
        handle = self["f"].initialize_xfer(operation, ours, self.xfer(rows, "FILE"), "f")
        self.finish(handle, agent=self["f"])
        return self.ours[:4].tolist()

    def telemetry(self, handle):
        found = self["a"].get_xfer_telemetry(self.finish(handle))
        return found.totalBytes, found.descCount, type(found.startTime), type(found.xferDuration)

    def lower_config(self, **config):
        """What the upper layer passes on to the lower."""
        with patch.object(_bindings, "nixlAgent", wraps=_bindings.nixlAgent) as made:
            self.agent(backends=[], **config)
        return made.call_args.args[1]

    def describe(self, value):
        """Addresses become offsets, and handles their kinds."""
        if isinstance(value, type):
            return value.__name__
        if hasattr(type(value), "__members__"):
            return f"{type(value).__module__.endswith('_api')}, {value.name}"
        if hasattr(value, "descCount") and callable(value.descCount):
            rows = [value[row] for row in range(value.descCount())]
            return [type(value).__name__, value.getType().name, self.describe(rows)]
        if isinstance(value, dict):
            return {repr(key): self.describe(item) for key, item in sorted(value.items())}
        if isinstance(value, list | tuple):
            return [type(value).__name__, *map(self.describe, value)]
        for name in ("here", "there"):
            if isinstance(value, int) and 0 <= value - self[name] < 2 * SIZE:
                return f"{name} + {value - self[name]}"
        if value is None or isinstance(value, bool | int | str | bytes):
            return repr(value)
        return type(value).__name__

    def outcome(self, line):
        """Of statements that end in an expression."""
        *statements, last = line.split("; ")
        try:
            for statement in statements:
                exec(statement, {}, self)
            return self.describe(eval(last, {}, self))
        except Exception as error:
            return f"raises {type(error).__name__}"

    def __setitem__(self, name, value):
        setattr(self, name, value)


@contextmanager
def scene():
    with tempfile.TemporaryDirectory() as folder:
        made = Scene(folder)
        yield made
        for descriptor in made.descriptors:
            os.close(descriptor)
        vars(made).clear()


def outcome_of(line):
    with scene() as made:
        return made.outcome(line)


def random_lines(seed):
    """Valid and invalid calls, each of which has ended before the next. None makes a peer use
    memory that has been deregistered, which NIXL lets it do."""
    chance = random.Random(seed)

    def blocks(count, limit=BLOCKS):
        return chance.sample(range(limit), count)

    def extra():
        return f"[(here + {SIZE + BLOCK * chance.randrange(4)}, {BLOCK}, 0, '')]"

    def prepared():
        count, limit = chance.randint(1, 5), BLOCKS + (chance.random() < 0.2)
        other = count + (chance.random() < 0.1)
        return f"moved(request({blocks(count, limit)}, {blocks(other)}))"

    def direct():
        size, at = chance.choice([1, BLOCK]), chance.randrange(BLOCKS + 4) * BLOCK
        theirs = f"[(there + {blocks(1)[0] * BLOCK}, {size}, 0)]"
        return f"moved(direct([(here + {at}, {size}, 0)], {theirs}))"

    def notify():
        text = chance.choice([b"x", b"xy", b"yx"])
        count = "sum(map(len, b.update_notifs().values()))"
        return f"n = {count}; a.send_notif('b', {text}); heard(n + 1)"

    makers = [
        prepared,
        prepared,
        direct,
        direct,
        notify,
        lambda: f"a.register_memory({extra()}, 'DRAM')",
        lambda: f"a.deregister_memory(reg({extra()}))",
        lambda: f"b.check_remote_xfer_done('a', b'x', tag_is_prefix={chance.random() < 0.5})",
        lambda: (
            f"a.check_remote_metadata('b', xfer([(there + {chance.randrange(2 * SIZE)}, 9, 0)]))"
        ),
        lambda: "a.add_remote_agent(b.get_agent_metadata())",
    ]
    return [chance.choice(makers)() for _ in range(STEPS)]


def outcomes_of_seed(seed):
    with scene() as made:
        return [made.outcome(line) for line in random_lines(seed)]


def in_child(function, argument):
    """Some calls end the process under NVIDIA's package."""
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            return pool.submit(function, argument).result()
    except BrokenProcessPool:
        return "crashes"


if __name__ == "__main__":
    found = {line: in_child(outcome_of, line) for line in lines()}
    found |= {f"seed {seed}": in_child(outcomes_of_seed, seed) for seed in range(SEEDS)}
    rows = (f"{json.dumps(call)}: {json.dumps(result)}" for call, result in found.items())
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(rows) + "\n}\n")
