"""Storage figures for whichever package provides `nixl`: each case, and its GB/s."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from contestants import POOL_SIZE, Indices, NixlApi
from harness.rounds import MIB, median_of, medians, repeat, timed, verify
from measure_bulk import Figures

FILE_SIZE = POOL_SIZE
NEW_FILES = 128
ROUNDS = 4


def request_bytes(size: int) -> int:
    return max(64 * MIB // size, 1) * size


def settle_cache(path: Path, mode: str) -> None:
    """The same start for everyone: nothing dirty, and for buffered I/O the file freshly read."""
    os.sync()
    with open(path, "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        while mode == "buffered" and file.read(MIB):
            pass


class Storing(NixlApi):
    def __init__(self, backend: str, parameters: dict[str, str]) -> None:
        from nixl._api import nixl_agent, nixl_agent_config

        super(NixlApi, self).__init__("storing")
        self.agent = nixl_agent("storing", nixl_agent_config(False, backends=[]))
        self.agent.create_backend(backend, parameters)
        self.agent.register_memory([(self.base, POOL_SIZE, 0, "")], "DRAM")

    def write_and_read(self, case: str, size: int, theirs: Any, places: int, count: int) -> Figures:
        """Each round reads back what it wrote, into other blocks, and compares."""
        ours = self.prepared("", self.base, size)

        def one_round() -> list[float]:
            source, destination = self.choose(size, 2 * count).reshape(2, -1)
            there = self.random.choice(places, count, replace=False).astype(np.int32)
            self.spoil(size, destination)
            writing = timed(self.move, ours, theirs, "WRITE", source, there)
            reading = timed(self.move, ours, theirs, "READ", destination, there)
            verify(
                self.digest(size, source) == self.digest(size, destination), f"BYTES from {case}"
            )
            return [writing, reading]

        for name, seconds in zip(
            ("WRITE", "READ"), medians(repeat(one_round, ROUNDS)), strict=True
        ):
            yield f"{case} {name}", size * count / seconds / 1e9

    def blocks_of_a_file(self, path: Path, mode: str, sizes: list[int]) -> Figures:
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
        def one_round() -> float:
            blocks = self.choose(4 * MIB, NEW_FILES)
            os.sync()
            with tempfile.TemporaryDirectory(dir=parent) as folder:
                seconds = timed(self.save_new_files, folder, ",direct" * (mode == "direct"), blocks)
                for number, block in enumerate(blocks):
                    saved = Path(folder, str(number)).read_bytes()
                    verify(saved == self.blocks(4 * MIB)[block].tobytes(), "BYTES in a new file")
            return seconds

        yield f"{mode} new files", 4 * MIB * NEW_FILES / median_of(one_round, ROUNDS) / 1e9

    def objects(self, size: int) -> Figures:
        count = request_bytes(size) // size
        keys = [(0, size, n, f"compare/{size}/{n}") for n in range(count)]
        registration = self.agent.register_memory(keys, "OBJ")
        theirs = self.agent.prep_xfer_dlist("storing", registration.trim())
        yield from self.write_and_read(f"S3 {size}", size, theirs, count, count)
        self.agent.deregister_memory(registration)


def storage_cases(
    path: Path, sizes: list[int], posix: dict[str, str], s3: dict[str, str] | None
) -> Figures:
    """`posix` and `s3` are the backends' parameters."""
    if sizes:
        files = Storing("POSIX", posix)
        for mode in ("buffered", "direct"):
            yield from files.blocks_of_a_file(path, mode, sizes)
            yield from files.new_files(path.parent, mode)
    if s3:
        bucket = Storing("OBJ", s3)
        for size in (MIB // 4, 4 * MIB, 64 * MIB):
            yield from bucket.objects(size)
