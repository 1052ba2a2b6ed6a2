"""Closing agents when the process ends: before the interpreter frees registered memory, and so
that last notifications get out."""

from __future__ import annotations

import atexit
import os
import sys
from weakref import WeakSet

from towline import _native
from towline._errors import _begin_exit

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Self

    from towline._agent import Agent
    from towline.ep import Group

_FORKING_MODULES = ("multiprocessing.popen_fork", "multiprocessing.forkserver")
_CLOSER = "towline-exit"
_LAST = -1000  # as a priority among multiprocessing's finalisers

_open_agents: WeakSet[Agent] = WeakSet()
# Expert groups close first, so that peers get the last messages and see a rank leave, not die.
open_groups: WeakSet[Group] = WeakSet()
_watched_process = 0
is_pool_worker = False


class Closing:
    """A context manager that calls its own `close` on leaving. contextlib is slow to import."""

    __slots__ = ()

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@atexit.register
def _close_all() -> None:
    _begin_exit()
    agents = iter(list(_open_agents))
    try:
        for group in list(open_groups):
            group.close()
        for agent in agents:
            agent._close()
    except BaseException:  # an agent whose close was interrupted goes on closing by itself
        list(map(_native.Agent._close, agents))  # runs no bytecode, so no signal comes in between
        raise


def _was_forked_as_worker() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") not in _FORKING_MODULES:
        frame = frame.f_back
    return frame is not None


def _close_after_threads() -> None:
    """A forked worker leaves by os._exit(), without atexit, once its other threads have ended."""
    import threading

    def find_running() -> list[threading.Thread]:
        """The finaliser may be registered twice, and two closers must not wait for each other."""
        others = (t for t in threading.enumerate() if t is not threading.main_thread())
        return [t for t in others if t.is_alive() and not t.daemon and t.name != _CLOSER]

    def close() -> None:
        while running := find_running():
            running[0].join()
        _close_all()

    if not _was_forked_as_worker():
        return
    if find_running():
        threading.Thread(target=close, name=_CLOSER, daemon=False).start()
    else:
        _close_all()


def _watch_worker(agents: object = None) -> None:
    global is_pool_worker
    from multiprocessing import current_process, util

    util.Finalize(None, _close_after_threads, exitpriority=_LAST)
    is_pool_worker = "PoolWorker" in current_process().name


def close_at_exit(agent: Agent) -> None:
    global _watched_process
    _open_agents.add(agent)
    util = sys.modules.get("multiprocessing.util")
    if util is not None and _watched_process != os.getpid():
        _watch_worker()
        # A worker drops its finalisers as it starts, which is after it has imported __main__.
        util.register_after_fork(_open_agents, _watch_worker)
        _watched_process = os.getpid()
