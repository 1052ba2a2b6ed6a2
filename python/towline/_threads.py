"""Awaiting calls that block, each on a thread.

A loop's own executor would not do: a few fetches that wait for their peers would fill it, and the
process would wait for them at exit.
"""

from __future__ import annotations

import _thread

from towline import _native
from towline._errors import LimitError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncio import Future
    from collections.abc import Callable
    from typing import Any, TypeVar

    Result = TypeVar("Result")


class _Call:
    def __init__(self, function: Callable[[], object], future: Future[Any]) -> None:
        self.function, self.future = function, future
        self.cancelled = bytearray(1)  # the extension reads it without the GIL

    def run(self) -> None:
        result, error = None, None
        _native.cancel_on(self.cancelled)
        try:
            result = self.function()
        except BaseException as raised:
            error = raised.with_traceback(None)  # which would hold this call, and so the agent
        finally:
            _native.cancel_on(None)
        try:  # noqa: SIM105 - contextlib is slow to import
            self.future.get_loop().call_soon_threadsafe(self.resolve, result, error)
        except RuntimeError:  # the loop has closed
            pass

    def resolve(self, result: object, error: BaseException | None) -> None:
        if self.future.done():
            return
        if error is None:
            self.future.set_result(result)
        else:
            self.future.set_exception(error)


class Threads:
    """Runs at most `limit` calls at once, in order. A thread ends when no call waits."""

    def __init__(self, limit: int) -> None:
        self.limit, self.running = limit, 0
        self.waiting: dict[_Call, None] = {}
        self.lock = _thread.allocate_lock()

    async def run(self, function: Callable[[], Result]) -> Result:
        """Cancelling returns at once, and has the function's call into the library end early."""
        import asyncio

        future: Future[Result] = asyncio.get_running_loop().create_future()
        call = _Call(function, future)
        try:
            self.submit(call)
            return await future
        finally:
            call.cancelled[0] = 1
            with self.lock:
                self.waiting.pop(call, None)
            del call, future  # a cycle through an error's traceback would keep the agent open

    def submit(self, call: _Call) -> None:
        with self.lock:
            self.waiting[call] = None
            if self.running == self.limit:
                return
            try:
                _thread.start_new_thread(self.serve, ())  # unlike Thread.start(), it does not wait
            except RuntimeError as error:
                if not self.running:
                    raise LimitError(f"{error}; raise the limit on processes") from None
            else:
                self.running += 1

    def take(self) -> _Call | None:
        with self.lock:
            call = next(iter(self.waiting), None)
            if call is None:
                self.running -= 1
            else:
                del self.waiting[call]
            return call

    def serve(self) -> None:
        while call := self.take():
            call.run()


async def in_thread(function: Callable[[], Result]) -> Result:
    """For a call that may wait for its whole timeout, and so must not queue behind another."""
    return await Threads(1).run(function)
