"""An agent here and one in another process, each with a pool between two guards.

This process uses GPU 0, and the other process another GPU where there is one.
"""

import functools
import random
from typing import NamedTuple

from arrays import download, peer_gpu, upload
from remote import Process

import towline

GUARD = 4099  # odd, so that the pool is unaligned
POOL_SIZE = 24 << 20  # more than one chunk of torch's expandable segments
ALLOCATORS = {"caching": "", "expandable": "expandable_segments:True"}


class Path(NamedTuple):
    transport: str
    near_on_gpu: bool = True
    far_on_gpu: bool = True
    allocator: str = "caching"

    @property
    def maps(self):
        return self.transport == "shm" and self.near_on_gpu and self.far_on_gpu


PATHS = {
    "ipc": Path("shm"),
    "vmm": Path("shm", allocator="expandable"),
    "tcp": Path("tcp"),
    "gpu-host": Path("shm", far_on_gpu=False),
    "host-gpu": Path("tcp", near_on_gpu=False),
}


@functools.lru_cache(8)
def random_bytes(seed):
    return random.Random(seed).randbytes(POOL_SIZE + 2 * GUARD)


def pattern(seed):
    return bytearray(random_bytes(seed))


class End:
    def __init__(self, name, transport, on_gpu, seed):
        self.agent = towline.Agent(name, transports=transport)
        self.on_gpu = on_gpu
        gpu = peer_gpu() if name == "far" else 0
        self.memory = upload(pattern(seed), gpu=gpu) if on_gpu else pattern(seed)
        if on_gpu:
            start = self.memory.data_ptr() + GUARD
            self.pool = self.agent.register_address(start, POOL_SIZE, "pool", gpu=gpu)
        else:
            self.pool = self.agent.register(memoryview(self.memory)[GUARD:-GUARD], "pool")

    def contents(self):
        return download(self.memory) if self.on_gpu else self.memory

    def fill(self, seed):
        if self.on_gpu:
            upload(pattern(seed), self.memory)
        else:
            self.memory[:] = pattern(seed)


def start_process(allocator):
    return Process(
        "from pair import *",
        PYTORCH_CUDA_ALLOC_CONF=ALLOCATORS[allocator],
        TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC="1",
    )


class Pair:
    """The near pool starts as pattern(1), and the far one as pattern(2)."""

    def __init__(self, path, process):
        self.path, self.process = PATHS[path], process
        process.execute(f"far = End('far', {self.path.transport!r}, {self.path.far_on_gpu}, 2)")
        self.near = End("near", self.path.transport, self.path.near_on_gpu, 1)
        self.agent = self.near.agent
        self.peer = self.agent.connect(process.evaluate("far.agent.metadata()"))
        self.ours, self.theirs = self.near.pool, self.peer["pool"]

    def move(self, direction, ours, theirs, **keywords):
        if direction == "read":
            return self.agent.read(theirs, into=ours, **keywords)
        return self.agent.write(ours, into=theirs, **keywords)

    def endless(self, direction):
        """A transfer that is certain to be caught in flight."""
        again = {"stride": 0, "count": 1_000_000}
        sides = self.ours.blocks(POOL_SIZE, **again), self.theirs.blocks(POOL_SIZE, **again)
        transfer = self.move(direction, *sides)
        while not transfer.bytes_done:
            assert not transfer.poll()
        return transfer

    def far_contents(self):
        return self.process.evaluate("far.contents()")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.agent.close()
        if self.process.process.poll() is None:
            self.process.thaw()
            self.process.execute("far.agent.close()")
