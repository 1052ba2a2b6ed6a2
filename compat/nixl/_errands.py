"""NIXL's metadata calls return at once. These run Towline's blocking ones in the background, in
order for each address, so that one absent peer delays no other."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import towline
from nixl._errors import logger

DEFAULT_COMM_PORT = 8888


def address_of(host: str, port: int) -> str:
    host, port = host.strip().strip("[]"), port or DEFAULT_COMM_PORT
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


Line = deque[Callable[[], object]]


class Errands:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lines: dict[str, Line] = {}  # each has a thread

    def start(self, address: str, errand: Callable[[], object]) -> None:
        with self._lock:
            if (line := self._lines.get(address)) is None:
                line = deque()
                threading.Thread(target=self._work, args=(address, line), daemon=True).start()
                self._lines[address] = line
            line.append(errand)

    def _next(self, address: str, line: Line) -> Callable[[], object] | None:
        with self._lock:
            if line:
                return line.popleft()
            if self._lines.get(address) is line:  # start() may have been interrupted
                del self._lines[address]
            return None

    def _work(self, address: str, line: Line) -> None:
        """No exception ends this thread, or later errands for the address would wait for ever."""
        while errand := self._next(address, line):
            try:
                errand()
            except (towline.ClosedError, SystemExit):  # the agent, or the process, is ending
                pass
            except BaseException as error:
                with suppress(BaseException):  # an application's handler can raise too
                    is_expected = isinstance(error, towline.TowlineError)
                    logger.error("%s", error, exc_info=not is_expected)
