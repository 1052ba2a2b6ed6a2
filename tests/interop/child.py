"""Another process, which holds one object of a client's and runs its methods."""

import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor

from checks import PATIENCE

_held = []


def _hold(make, arguments):
    _held.append(make(*arguments))


def _call(method, arguments):
    return getattr(_held[0], method)(*arguments)


class Child:
    def __init__(self, make, *arguments):
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.pid = self._pool.submit(os.getpid).result(PATIENCE)
        self.started = self._pool.submit(_hold, make, arguments)
        self._is_alive = True

    def call(self, method, *arguments):
        self.started.result(PATIENCE)
        return self._pool.submit(_call, method, arguments).result(PATIENCE)

    def kill(self):
        if self._is_alive:
            self._is_alive = False
            os.kill(self.pid, signal.SIGKILL)
            self._pool.shutdown()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
