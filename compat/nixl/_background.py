"""NIXL's metadata calls return at once. Towline's block, so they run in the background, in
order for each address, so that one absent peer delays no other."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic

import towline
from nixl._errors import logger

DEFAULT_COMM_PORT = 8888
MOST_REMEMBERED = 65536  # peers; those that others remove would otherwise pile up
_SPINNING_GAP, _LONGEST_PAUSE = 100e-6, 1e-3  # seconds


def address_of(host: str, port: int) -> str:
    """Empty without a host, which stands for etcd."""
    host, port = host.strip().strip("[]"), port or DEFAULT_COMM_PORT
    return host and (f"[{host}]:{port}" if ":" in host else f"{host}:{port}")


Call = Callable[[], object]


class BackgroundCalls:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queues: dict[str, deque[Call]] = {}  # each has a thread

    def start(self, address: str, call: Call) -> None:
        with self._lock:
            if (queue := self._queues.get(address)) is None:
                queue = deque()
                threading.Thread(target=self._work, args=(address, queue), daemon=True).start()
                self._queues[address] = queue
            queue.append(call)

    def _next(self, address: str, queue: deque[Call]) -> Call | None:
        with self._lock:
            if queue:
                return queue.popleft()
            if self._queues.get(address) is queue:  # start() may have been interrupted
                del self._queues[address]
            return None

    def _work(self, address: str, queue: deque[Call]) -> None:
        """No exception ends this thread, or later calls for the address would wait for ever."""
        while call := self._next(address, queue):
            try:
                call()
            except (towline.ClosedError, SystemExit):  # the agent, or the process, is ending
                pass
            except BaseException as error:
                with suppress(BaseException):  # an application's log handler can raise too
                    is_expected = isinstance(error, towline.TowlineError)
                    logger.error("%s", error, exc_info=not is_expected)


class Fetches:
    """The outcomes of background fetches, which clients poll for."""

    def __init__(self) -> None:
        self.failures: dict[str, Exception] = {}  # by the peer's name
        self._one_has_ended = threading.Event()
        self._one_has_ended.set()
        self._last_poll: tuple[object, float] = None, 0

    def track(self, name: str, fetch: Call) -> Call:
        self.failures.pop(name, None)
        self._one_has_ended.clear()
        return partial(self._run, name, fetch)

    def _run(self, name: str, fetch: Call) -> None:
        try:
            fetch()
        except Exception as error:
            if len(self.failures) >= MOST_REMEMBERED:
                self.failures.clear()
            self.failures[name] = error
            raise
        finally:
            self._one_has_ended.set()

    def pause_if_spinning(self, name: object) -> None:
        """A client that polls for one peer back to back takes the fetch's core, and the GIL."""
        last_name, last_time = self._last_poll
        if name == last_name and monotonic() - last_time < _SPINNING_GAP:
            self._one_has_ended.wait(_LONGEST_PAUSE)
        self._last_poll = name, monotonic()
