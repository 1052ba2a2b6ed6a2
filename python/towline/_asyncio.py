"""Waiting in asyncio, on descriptors, with no thread. While no descriptor is free, waits poll.

This module is imported with the package, because importing takes a descriptor too. asyncio is slow
to import, and is there already by the time that anything is awaited.
"""

from __future__ import annotations

import os
from time import monotonic
from weakref import WeakValueDictionary

from towline import _native
from towline._errors import LimitError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future

    Handle = _native.Transfer | _native.Lease | _native.Pull

_POLL_INTERVAL = 0.005  # seconds
# Sleeping on a descriptor and waking again costs a loop about this long, so a small transfer is
# polled for as long first.
_POLLING_TIME, _MOST_POLLED_BYTES = 80e-6, 256 << 10
_NO_DESCRIPTOR = (OSError, LimitError)


def _running_loop() -> AbstractEventLoop:
    import asyncio

    return asyncio.get_running_loop()


def _resolve(future: Future[None] | None) -> None:
    if future is not None and not future.done():
        future.set_result(None)


class _Watcher:
    """One completion queue for an agent in a loop. The loop holds it while something is awaited."""

    def __init__(self, agent: _native.Agent, loop: AbstractEventLoop) -> None:
        self.queue, self.loop = _native.Queue(agent), loop
        self.futures: dict[int, Future[None]] = {}

    def watch(self, handle: Handle, future: Future[None]) -> None:
        future.add_done_callback(self.forget)
        if not self.futures:
            self.loop.add_reader(self.queue.fileno(), self.drain)
        self.futures[id(future)] = future
        self.queue.watch(handle, id(future))

    def forget(self, future: Future[None]) -> None:
        self.futures.pop(id(future), None)
        if not self.futures:
            self.loop.remove_reader(self.queue.fileno())

    def drain(self) -> None:
        """Waking a task for nothing is harmless, since the task polls and waits again."""
        try:
            for tag in memoryview(self.queue.take()).cast("Q"):
                _resolve(self.futures.get(tag))
        except BaseException:  # the tags that were taken are lost
            for future in self.futures.values():
                _resolve(future)
            raise


_watchers: WeakValueDictionary[tuple[int, int], _Watcher] = WeakValueDictionary()


def _when_ended(agent: _native.Agent, handle: Handle) -> Future[None]:
    """A future that is resolved once the handle has ended, or sooner."""
    loop = _running_loop()
    future = loop.create_future()
    try:
        if (watcher := _watchers.get((id(agent), id(loop)))) is None:
            watcher = _watchers[id(agent), id(loop)] = _Watcher(agent, loop)
        watcher.watch(handle, future)
    except _NO_DESCRIPTOR:
        loop.call_later(_POLL_INTERVAL, _resolve, future)
    except BaseException:
        future.cancel()
        raise
    return future


def step(agent: _native.Agent, transfer: _native.Transfer) -> Future[None] | None:
    """For the extension: what a running transfer yields to its task.

    After None, the task runs again once the loop has done its other work, as with sleep(0).
    """
    _running_loop()  # raises if there is none
    age = monotonic() - (transfer.posted_at or 0)
    if age < _POLLING_TIME and transfer.nbytes <= _MOST_POLLED_BYTES:
        return None
    return next(iter(_when_ended(agent, transfer)))  # type: ignore[no-any-return]


async def wait_for_lease(agent: _native.Agent, lease: _native.Lease) -> str:
    while not lease.poll():
        future = _when_ended(agent, lease)
        try:
            await future
        except BaseException:
            if not future.get_loop().is_closed():
                future.cancel()
            raise
    return lease.state


class NotificationWaiter:
    """Polls before it sleeps, but only while an agent's notifications follow each other closely."""

    def __init__(self) -> None:
        self.expects_one_soon = False

    async def pause(self, agent: _native.Agent, start: float) -> None:
        """One step of a wait that began at `start`."""
        if self.expects_one_soon and monotonic() - start < _POLLING_TIME:
            import asyncio

            await asyncio.sleep(0)
        else:
            await _until_notified(agent)
            # The time includes the polling, and the sleep's own cost.
            self.expects_one_soon = monotonic() - start < 3 * _POLLING_TIME


async def _until_notified(agent: _native.Agent) -> None:
    """Returns once notifications wait, or sooner."""
    loop, own = _running_loop(), -1
    future = loop.create_future()
    try:
        try:
            own = os.dup(agent.fileno())  # a loop allows one reader for each descriptor
            loop.add_reader(own, _resolve, future)
        except _NO_DESCRIPTOR:
            loop.call_later(_POLL_INTERVAL, _resolve, future)
        await future
    finally:
        if own >= 0:
            loop.remove_reader(own)
            os.close(own)
