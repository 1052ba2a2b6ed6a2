"""NIXL's metadata calls return at once. These run Towline's blocking ones in the background, in
order for each address, so that one absent peer delays no other."""

import threading
from collections import deque
from collections.abc import Callable

import towline
from nixl._errors import logger

DEFAULT_COMM_PORT = 8888


def address_of(host: str, port: int) -> str:
    host, port = host.strip().strip("[]"), port or DEFAULT_COMM_PORT
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class Errands:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lines: dict[str, deque[Callable[[], object]]] = {}

    def start(self, address: str, errand: Callable[[], object]) -> None:
        with self._lock:
            if address not in self._lines:
                threading.Thread(target=self._work, args=(address,), daemon=True).start()
            self._lines.setdefault(address, deque()).append(errand)

    def _next(self, address: str) -> Callable[[], object] | None:
        with self._lock:
            if self._lines[address]:
                return self._lines[address].popleft()
            del self._lines[address]
            return None

    def _work(self, address: str) -> None:
        while errand := self._next(address):
            try:
                errand()
            except towline.ClosedError:
                pass
            except towline.TowlineError as error:
                logger.error("%s", error)
