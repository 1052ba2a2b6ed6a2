"""The Prometheus endpoint, from NIXL's variables. TOWLINE_METRICS beats them."""

import os

import towline
from nixl._config import setting
from nixl._errors import logger
from nixl._settings import NO, YES


def _setting(name: str) -> str:
    return setting(f"NIXL_TELEMETRY_{name}").lower()


def is_on(by_default: bool = False) -> bool:
    if (given := _setting("ENABLE")) and given not in (*YES, *NO):
        raise RuntimeError(f"NIXL_TELEMETRY_ENABLE is {given!r}, which is neither yes nor no")
    return given in YES if given else by_default


def _address() -> str | None:
    if own := os.environ.get("TOWLINE_METRICS", "").strip():
        return None if own.lower() in NO and own != "0" else own
    if not is_on() or not (exporter := _setting("EXPORTER")):
        return None
    if exporter != "prometheus":
        logger.warning("NIXL_TELEMETRY_EXPORTER: there is only 'prometheus', not %r", exporter)
        return None
    host = "0.0.0.0" if _setting("PROMETHEUS_LOCAL") in NO else ""
    return f"{host}:{_setting('PROMETHEUS_PORT') or 9090}"


def export(engine: towline.Agent) -> None:
    """Every rank is given the same port, and clients expect a process that loses it to run on."""
    if address := _address():
        try:
            engine.metrics.serve(address, nixl_names=True)
        except (towline.SystemCallError, towline.UnsupportedError) as error:
            logger.warning("agent %r exports no metrics: %s", engine.name, error)
