"""NIXL's metadata calls without an address go through etcd. TOWLINE_ETCD_* beats NIXL_ETCD_*."""

import os

import towline
from nixl import _config
from nixl._errors import nixlInvalidParamError, translated

PATIENCE = 30.0  # seconds


def setting(name: str) -> str:
    own = os.environ.get(f"TOWLINE_ETCD_{name}", "").strip()
    return own or _config.setting(f"NIXL_ETCD_{name}")


def open_directory(engine: towline.Agent) -> towline.Directory:
    namespace = setting("NAMESPACE") or "/nixl/agents"
    return engine.open_directory(endpoints=setting("ENDPOINTS"), namespace=namespace)


class Etcd:
    def __init__(self, engine: towline.Agent, timeout: float) -> None:
        if not setting("ENDPOINTS"):
            raise nixlInvalidParamError.because("give ip_addr, or set NIXL_ETCD_ENDPOINTS")
        try:
            self.directory = open_directory(engine)
        except towline.TowlineError as error:
            raise translated(error) from None
        self._timeout = max(timeout, PATIENCE)
        self._labels: dict[str, set[str]] = {}

    def want(self, name: str, label: str) -> None:
        self._labels.setdefault(name, set()).add(label)

    def follow(self, name: str, label: str) -> None:
        """Fetches and watches an entry. A peer that the client removes meanwhile stays removed."""
        peer = self.directory.fetch(name, label, self._timeout, watch=True)
        if label not in self._labels.get(name, ()):
            self.directory.unwatch(name, label)
            peer.remove()

    def forget(self, name: str) -> None:
        for label in tuple(self._labels.pop(name, ())):
            self.directory.unwatch(name, label)
