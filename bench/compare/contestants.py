"""The libraries that are compared, behind one small interface. Each process runs one of them."""

import mmap
import os
import socket
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
from harness.partner import Partner
from harness.rounds import GIB, MIB, digest
from numpy.typing import NDArray

POOL_SIZE = GIB
Indices = NDArray[np.int32]
# Moves the given blocks, ours and theirs, and returns when they have arrived.
Move = Callable[[str, Indices, Indices], None]


class Contestant:
    """A pool of random bytes in ordinary private pages, and a way to reach another's.

    A `polled` contestant has no progress thread, and is pinned to a core of its own.
    """

    def __init__(self, name: str, polled: bool = False, pool_size: int = POOL_SIZE) -> None:
        if polled:
            os.sched_setaffinity(0, [(max if name == "target" else min)(os.sched_getaffinity(0))])
        self.random = np.random.default_rng(zlib.crc32(name.encode()))
        self.pool = np.frombuffer(mmap.mmap(-1, pool_size, mmap.MAP_PRIVATE), np.uint8)
        for words in self.pool.view(np.uint64).reshape(-1, MIB):
            words[:] = self.random.bit_generator.random_raw(MIB)
        self.base: int = self.pool.ctypes.data

    def blocks(self, size: int) -> NDArray[np.uint8]:
        return self.pool[: len(self.pool) // size * size].reshape(-1, size)

    def choose(self, size: int, count: int) -> Indices:
        return self.random.choice(len(self.pool) // size, count, replace=False).astype(np.int32)

    def spoil(self, size: int, indices: Indices) -> None:
        """Makes the blocks differ from whatever an earlier round left on the other side."""
        self.blocks(size)[indices, -8:] = self.random.integers(256, size=(len(indices), 8))

    def digest(self, size: int, indices: Indices) -> int:
        return digest(self.pool, size, indices)

    def introduce(self) -> Any:
        raise NotImplementedError

    def meet(self, introduction: Any) -> None:
        raise NotImplementedError

    def prepare(self, size: int) -> Move:
        raise NotImplementedError


Kind = TypeVar("Kind", bound=Contestant)


def meet(make: Callable[[str], Kind]) -> tuple[Kind, Partner]:
    """Makes the initiator here and the target in a new process, and introduces them."""
    target = Partner().hold(partial(make, "target"))
    ours = make("initiator")
    theirs = target.call("introduce")
    target.call("meet", ours.introduce())
    ours.meet(theirs)
    return ours, target


class NixlApi(Contestant):
    """Whichever package provides `nixl` in this interpreter."""

    def __init__(
        self, name: str, polled: bool = False, pool_size: int = POOL_SIZE, threaded: bool = False
    ) -> None:
        from nixl._api import nixl_agent, nixl_agent_config, nixl_thread_sync_t

        super().__init__(name, polled, pool_size)
        locking = nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT if threaded else None
        config = nixl_agent_config(enable_prog_thread=not polled, sync_mode=locking)
        self.agent: Any = nixl_agent(name, config)
        self.agent.register_memory([(self.base, pool_size, 0, "")], "DRAM")
        self.other = ""
        self.early: list[bytes] = []
        if polled:  # otherwise the target makes no library call while it is read and written
            self.idle = self.poll

    def introduce(self) -> Any:
        return self.agent.get_agent_metadata(), self.base

    def meet(self, introduction: Any) -> None:
        self.other = self.agent.add_remote_agent(introduction[0]).decode()
        self.other_base = introduction[1]

    def poll(self) -> None:
        """The first ping may come before the order to echo has been read."""
        for _ in range(500):
            for message in self.agent.get_new_notifs().get(self.other, ()):
                self.early.append(message)

    def complete(self, handle: Any) -> None:
        state = self.agent.transfer(handle)
        while state != "DONE":
            state = self.agent.check_xfer_state(handle)

    def prepared(self, owner: str, base: int, size: int) -> Any:
        row = np.array([[base, size, 0, size, len(self.pool) // size]], np.uint64)
        return self.agent.prep_xfer_dlist(owner, row, "DRAM")

    def move(self, local: Any, remote: Any, operation: str, here: Indices, there: Indices) -> None:
        handle = self.agent.make_prepped_xfer(operation, local, here, remote, there)
        self.complete(handle)
        handle.release()

    def both_prepared(self, size: int) -> tuple[Any, Any]:
        ours = self.prepared("NIXL_INIT_AGENT", self.base, size)
        return ours, self.prepared(self.other, self.other_base, size)

    def prepare(self, size: int) -> Move:
        return partial(self.move, *self.both_prepared(size))

    def small_write(self) -> Callable[[], None]:
        sides = (
            self.agent.get_xfer_descs([(at, 8, 0)], "DRAM") for at in (self.base, self.other_base)
        )
        handle = self.agent.initialize_xfer("WRITE", *sides, self.other)
        return lambda: self.complete(handle)

    def round_trip(self, message: bytes = b"ping") -> None:
        self.agent.send_notif(self.other, message)
        while not self.agent.get_new_notifs():
            pass

    def echo_until(self, last: bytes) -> None:
        while self.early:
            self.agent.send_notif(self.other, self.early.pop())
        while True:
            for message in self.agent.get_new_notifs().get(self.other, ()):
                self.agent.send_notif(self.other, message)
                if message == last:
                    return


class Mooncake(Contestant):
    def __init__(self, name: str) -> None:
        from mooncake.engine import TransferEngine

        super().__init__(name)
        self.engine = TransferEngine()
        if self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""):
            raise RuntimeError("Mooncake did not start")
        self.engine.register_memory(self.base, POOL_SIZE)

    def introduce(self) -> Any:
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.base

    def meet(self, introduction: Any) -> None:
        self.other, self.other_base = introduction

    def prepare(self, size: int) -> Move:
        def move(operation: str, here: Indices, there: Indices) -> None:
            ours, theirs = (
                (base + indices.astype(np.int64) * size).tolist()
                for base, indices in ((self.base, here), (self.other_base, there))
            )
            call = getattr(self.engine, f"batch_transfer_sync_{operation.lower()}")
            if call(self.other, ours, theirs, [size] * len(ours)):
                raise RuntimeError("a Mooncake transfer failed")

        return move


class PlainSocket(Contestant):
    """The ceiling: as many bytes, but in one piece, through a blocking socket."""

    def choose(self, size: int, count: int) -> Indices:
        first = self.random.integers(POOL_SIZE // size - count + 1)
        return np.arange(first, first + count, dtype=np.int32)

    def introduce(self) -> Any:
        self.listener = socket.create_server(("127.0.0.1", 0))
        return self.listener.getsockname()

    def meet(self, introduction: Any) -> None:
        self.outgoing = socket.create_connection(introduction)
        self.incoming: socket.socket | None = None

    def _move(self, link: socket.socket, sends: bool, start: int, size: int) -> None:
        span = self.pool[start : start + size].data
        link.sendall(span) if sends else link.recv_into(span, size, socket.MSG_WAITALL)

    def serve_one(self) -> None:
        self.incoming = self.incoming or self.listener.accept()[0]
        is_read, start, size = np.frombuffer(self.incoming.recv(24, socket.MSG_WAITALL), np.int64)
        self._move(self.incoming, is_read, start, size)
        if not is_read:
            self.incoming.sendall(b"!")

    def prepare(self, size: int) -> Move:
        def move(operation: str, here: Indices, there: Indices) -> None:
            is_read, total = operation == "READ", len(here) * size
            self.outgoing.sendall(np.array([is_read, int(there[0]) * size, total], np.int64).data)
            self._move(self.outgoing, not is_read, int(here[0]) * size, total)
            if not is_read:
                self.outgoing.recv(1)

        return move
