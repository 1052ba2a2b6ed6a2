"""Data between this process and one of another architecture. check-cross runs it."""

import os
import platform

import numpy as np
import pytest
from processes import PATIENCE, pattern
from remote import Process

import towline

SIZE = 4 << 20
SECRET = "correct horse battery staple"


@pytest.fixture(scope="module")
def foreign():
    instead_of_our_python = ["sh", "-c", 'exec "$0" "$2"', os.environ["FOREIGN_PYTHON"]]
    set_up = "import mmap, platform, towline\nfrom processes import np, pattern"
    with Process(set_up, instead_of_our_python) as process:
        assert process.evaluate("platform.machine()") != platform.machine()
        assert process.evaluate("mmap.PAGESIZE") == int(os.environ["QEMU_PAGESIZE"])
        yield process


PATHS = {
    "shm": ({"transports": "shm"}, "bytearray"),
    "shm-alloc": ({"transports": "shm"}, "towline.allocate"),
    "tcp": ({"transports": "tcp"}, "bytearray"),
    "tls": ({"transports": "tcp", "secret": SECRET, "encrypt": "on"}, "bytearray"),
}


@pytest.fixture(params=PATHS)
def link(request, foreign):
    """Each side has a patterned `pool` and knows the other."""
    options, allocator = PATHS[request.param]
    options = options | {"interfaces": "lo"}
    foreign.execute(
        f"agent = towline.Agent('far', **{options})\n"
        f"pool = np.frombuffer({allocator}({SIZE}), np.uint8)\n"
        f"pool[:] = pattern({SIZE}, 2)\n"
        "agent.register(pool, 'pool')"
    )
    with towline.Agent("near", **options) as agent:
        pool = np.frombuffer(eval(allocator)(SIZE), np.uint8)
        pool[:] = pattern(SIZE, 1)
        agent.register(pool, "pool")
        peer = agent.connect(foreign.evaluate("agent.metadata()"))
        foreign.execute("peer = agent.connect(metadata)", metadata=agent.metadata())
        yield agent, peer, pool, options["transports"]
    foreign.execute("agent.close()")


MOVE = """agent.{operation}(
    {source}["pool"].blocks(block)[chosen], {destination}["pool"].blocks(block)[:count], notify=b"n"
).wait(PATIENCE).transport"""
MOVES = {
    "read": MOVE.format(operation="read", source="peer", destination="agent"),
    "write": MOVE.format(operation="write", source="agent", destination="peer"),
}


@pytest.mark.parametrize("block", [1001, 256 << 10])
@pytest.mark.parametrize("operation", MOVES)
@pytest.mark.parametrize("starter", ["near", "far"])
def test_scattered_blocks_arrive(foreign, link, starter, operation, block):
    agent, peer, pool, transport = link
    count = SIZE // block
    chosen = np.random.default_rng(0).permutation(count).tolist()
    values = {"block": block, "chosen": chosen, "count": count, "PATIENCE": PATIENCE}
    move = MOVES[operation]
    if starter == "near":
        assert eval(move, values | {"agent": agent, "peer": peer}) == transport
        assert foreign.evaluate("agent.notifications(PATIENCE)[0].message") == b"n"
    else:
        assert foreign.evaluate(move, **values) == transport
        assert agent.notifications(PATIENCE)[0].message == b"n"

    lands_here = (starter == "near") == (operation == "read")
    expected = pattern(SIZE, 2 if lands_here else 1)[: count * block].reshape(count, block)[chosen]
    landed = pool.tobytes() if lands_here else foreign.evaluate("pool.tobytes()")
    assert landed[: count * block] == expected.tobytes()
