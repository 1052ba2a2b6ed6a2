"""Waiting in asyncio, on descriptors, with no thread and no polling. Imported on first use."""

import asyncio
import itertools
import os

from towline import _native


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


class _Watcher:
    """One completion queue for an agent in a loop. It exists while something is awaited."""

    def __init__(self, agent: _native.Agent, loop: asyncio.AbstractEventLoop) -> None:
        self.queue = _native.Queue(agent)
        self.futures: dict[int, asyncio.Future[None]] = {}
        self.tags = itertools.count()
        loop.add_reader(self.queue.fileno(), self.drain)

    def drain(self) -> None:
        while (tag := self.queue.take()) is not None:
            if future := self.futures.get(tag):
                _resolve(future)


_watchers: dict[tuple[_native.Agent, asyncio.AbstractEventLoop], _Watcher] = {}


async def _until_ended(agent: _native.Agent, handle: _native.Transfer | _native.Lease) -> None:
    loop = asyncio.get_running_loop()
    while not handle.poll():
        watcher = _watchers.get((agent, loop))
        if watcher is None:
            watcher = _watchers[agent, loop] = _Watcher(agent, loop)
        tag = next(watcher.tags)
        watcher.futures[tag] = loop.create_future()
        try:
            watcher.queue.watch(handle, tag)
            await watcher.futures[tag]
        finally:
            del watcher.futures[tag]
            if not watcher.futures:
                loop.remove_reader(watcher.queue.fileno())
                del _watchers[agent, loop]


async def wait(agent: _native.Agent, transfer: _native.Transfer) -> _native.Transfer:
    """Cancelling the task cancels the transfer, so that its memory is safe to reuse."""
    try:
        await _until_ended(agent, transfer)
    except asyncio.CancelledError:
        transfer.cancel()
        raise
    return transfer


async def wait_for_lease(agent: _native.Agent, lease: _native.Lease) -> str:
    await _until_ended(agent, lease)
    return lease.state


async def readable(descriptor: int) -> None:
    loop = asyncio.get_running_loop()
    future = loop.create_future()
    own = os.dup(descriptor)  # a loop allows one reader for each descriptor
    try:
        loop.add_reader(own, _resolve, future)
        await future
    finally:
        loop.remove_reader(own)
        os.close(own)
