"""Storage figures for whichever package provides `nixl`, as JSON: {case: GB/s}."""

import json
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from contestants import MIB, POOL_SIZE, Indices, NixlApi
from measure import timed

FILE_SIZE = POOL_SIZE
NEW_FILES = 128
ROUNDS = 4
Figures = Iterator[tuple[str, float]]


def request_bytes(size: int) -> int:
    return max(64 * MIB // size, 1) * size


def settle_cache(path: str | Path, mode: str) -> None:
    """The same start for everyone: nothing dirty, and for buffered I/O the file freshly read."""
    os.sync()
    with open(path, "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        while mode == "buffered" and file.read(MIB):
            pass


class Storing(NixlApi):
    def __init__(self, backend: str, parameters: dict[str, str]) -> None:
        from nixl._api import nixl_agent, nixl_agent_config

        super(NixlApi, self).__init__("storing", polled=False)
        self.agent = nixl_agent("storing", nixl_agent_config(False, backends=[]))
        self.agent.create_backend(backend, parameters)
        self.agent.register_memory([(self.base, POOL_SIZE, 0, "")], "DRAM")

    def move(self, operation: str, ours: Any, here: Indices, theirs: Any, there: Indices) -> None:
        handle = self.agent.make_prepped_xfer(operation, ours, here, theirs, there)
        self.complete(handle)
        handle.release()

    def write_and_read(self, case: str, size: int, theirs: Any, places: int, count: int) -> Figures:
        """Each round reads back what it wrote, into other blocks, and compares."""
        ours, writes, reads = self.prepared("", self.base, size), [], []
        for _ in range(1 + ROUNDS):
            source, destination = self.choose(size, 2 * count).reshape(2, -1)
            there = self.random.choice(places, count, replace=False).astype(np.int32)
            self.spoil(size, destination)
            writes.append(timed(self.move, "WRITE", ours, source, theirs, there))
            reads.append(timed(self.move, "READ", ours, destination, theirs, there))
            if self.digest(size, source) != self.digest(size, destination):
                raise RuntimeError(f"WRONG BYTES from {case}")
        for operation, times in (("WRITE", writes), ("READ", reads)):
            yield f"{case} {operation}", size * count / statistics.median(times[1:]) / 1e9

    def blocks_of_a_file(self, path: str, mode: str, sizes: list[int]) -> Figures:
        fd = os.open(path, os.O_RDWR | (os.O_DIRECT if mode == "direct" else 0))
        registration = self.agent.register_memory([(0, FILE_SIZE, fd, "")], "FILE")
        for size in sizes:
            settle_cache(path, mode)
            places = FILE_SIZE // size
            rows = np.array([[0, size, fd, size, places]], np.uint64)
            theirs = self.agent.prep_xfer_dlist("storing", rows, "FILE")
            count = request_bytes(size) // size
            yield from self.write_and_read(f"{mode} {size}", size, theirs, places, count)
        self.agent.deregister_memory(registration)
        os.close(fd)

    def save_new_files(self, folder: str, flags: str, blocks: Indices) -> None:
        size, agent = 4 * MIB, self.agent
        files = [(0, size, n, f"rw,create{flags}:{folder}/{n}") for n in range(len(blocks))]
        registration = agent.register_memory(files, "FILE")
        ours = agent.get_xfer_descs(
            [(self.base + n * size, size, 0) for n in blocks.tolist()], "DRAM"
        )
        handle = agent.initialize_xfer("WRITE", ours, registration.trim(), "storing")
        self.complete(handle)
        handle.release()
        agent.deregister_memory(registration)

    def new_files(self, parent: Path, mode: str) -> Figures:
        size, times = 4 * MIB, []
        for _ in range(1 + ROUNDS):
            blocks = self.choose(size, NEW_FILES)
            os.sync()
            with tempfile.TemporaryDirectory(dir=parent) as folder:
                times.append(
                    timed(self.save_new_files, folder, ",direct" * (mode == "direct"), blocks)
                )
                for number, block in enumerate(blocks):
                    if Path(folder, str(number)).read_bytes() != self.blocks(size)[block].tobytes():
                        raise RuntimeError("WRONG BYTES in a new file")
        yield f"{mode} new files", size * NEW_FILES / statistics.median(times[1:]) / 1e9

    def objects(self, size: int) -> Figures:
        count = request_bytes(size) // size
        keys = [(0, size, n, f"compare/{size}/{n}") for n in range(count)]
        registration = self.agent.register_memory(keys, "OBJ")
        theirs = self.agent.prep_xfer_dlist("storing", registration.trim())
        yield from self.write_and_read(f"S3 {size}", size, theirs, count, count)
        self.agent.deregister_memory(registration)


def figures(job: dict[str, Any]) -> Figures:
    if job["sizes"]:
        files = Storing("POSIX", job["posix"])
        for mode in ("buffered", "direct"):
            yield from files.blocks_of_a_file(job["path"], mode, job["sizes"])
            yield from files.new_files(Path(job["path"]).parent, mode)
    if job["s3"]:
        bucket = Storing("OBJ", job["s3"])
        for size in (MIB // 4, 4 * MIB, 64 * MIB):
            yield from bucket.objects(size)


if __name__ == "__main__":
    print(json.dumps(dict(figures(json.loads(sys.argv[1])))), flush=True)
    os._exit(0)
