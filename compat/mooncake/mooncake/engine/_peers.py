"""Peers by Mooncake's name for them, "host:port"."""

import socket
import threading
from contextlib import suppress

import towline
from mooncake.engine._settings import split_address
from mooncake.engine._types import FAILED, CodedError


class Peers:
    def __init__(self, agent: towline.Agent, timeout: float) -> None:
        self._agent, self._timeout = agent, timeout
        self._lock = threading.Lock()
        self._by_target: dict[str, towline.Peer] = {}

    def get(self, target: str) -> towline.Peer:
        return self._by_target.get(target) or self.fetch(target)

    def _check_port(self, target: str) -> None:
        """Fails at once for a closed port, where Agent.fetch() would wait for a listener."""
        host, port = split_address(target)
        if not host or not 0 < port < 1 << 16:
            raise CodedError(FAILED, f"{target!r} is no peer's name; write host:port")
        try:
            socket.create_connection((host, port), self._timeout).close()
        except (OSError, ValueError) as error:
            raise CodedError(FAILED, f"cannot reach {target!r}: {error}") from None

    def fetch(self, target: str) -> towline.Peer:
        """Loads the current metadata of whichever engine listens at `target` now."""
        known = self._by_target.get(target)
        try:
            self._check_port(target)
            peer = self._agent.fetch(target, self._timeout)
        except (CodedError, towline.TowlineError):
            self.forget(target, known)
            raise
        if known and known.name != peer.name:
            self.forget(target, known)
        with self._lock:
            self._by_target[target] = peer
        return peer

    def refresh(self, target: str, known: towline.Peer) -> towline.Peer:
        """Addresses that were meant for one process must never be tried on its successor."""
        peer = self.fetch(target)
        if peer.name != known.name:
            raise CodedError(FAILED, f"another engine now answers at {target!r}; ask it anew")
        return peer

    def forget(self, target: str, peer: towline.Peer | None) -> None:
        """Lets the peer's running transfers finish."""
        with self._lock:
            if peer is None or self._by_target.get(target) != peer:
                return
            del self._by_target[target]
        with suppress(towline.TowlineError):
            peer.remove()
