"""Towline's options, from what operators tell NIXL and UCX. A TOWLINE_* variable beats theirs."""

import os
import re
import socket
from collections.abc import Mapping
from pathlib import Path

import towline
from nixl._errors import logger

RDMA_DEVICES = Path("/sys/class/infiniband")
# NIXL's INFO is its quiet default in most deployments, so it does not turn Towline's on.
_LOG_LEVELS = {"TRACE": "debug", "DEBUG": "debug", "ERROR": "error", "FATAL": "off"}


def _interfaces_of(device: str) -> list[str]:
    """An RDMA device such as "mlx5_0:1" stands for the interfaces of the same card."""
    card = RDMA_DEVICES / device.partition(":")[0] / "device/net"
    return sorted(os.listdir(card)) if card.is_dir() else [device]


def _is_usable(interface: str) -> bool:
    try:
        towline.Agent(
            "probe", transports="tcp", interfaces=interface, tcp_port=0, metrics="off"
        ).close()
    except (towline.InvalidError, towline.UnsupportedError):
        return False
    return True


def _choose_interfaces(setting: str, devices: str) -> str | None:
    """UCX's syntax: a list, "all", or "^" and a list of those to leave out."""
    devices = devices.strip()
    names = devices.removeprefix("^").replace(",", " ").split()
    if not names or [name.lower() for name in names] == ["all"]:
        return None
    named = [interface for name in names for interface in _interfaces_of(name)]
    if devices.startswith("^"):
        others = (name for _, name in socket.if_nameindex() if name not in named)
        return ",".join(filter(_is_usable, others)) or "lo"
    usable = list(filter(_is_usable, named))
    if missing := [name for name in named if name not in usable]:
        outcome = f"using {', '.join(usable)}" if usable else "only this host can be reached"
        logger.warning(
            "%s: %s is not up with an IP address; %s", setting, ", ".join(missing), outcome
        )
    return ",".join(usable) or "lo"


def chosen_devices(parameters: Mapping[str, str]) -> str:
    return parameters.get("device_list") or parameters.get("ucx_devices") or ""


def _forbids_gpu_ipc(parameters: Mapping[str, str]) -> bool:
    """vLLM's sleep mode swaps the pages under registered memory, and so leaves out `cuda_ipc`."""
    given = re.search(r"\bTLS=(\S*)", parameters.get("engine_config", ""))
    transports = (given[1] if given else os.environ.get("UCX_TLS", "")).strip().lower()
    return transports.startswith("^") and bool(re.search(r"\b(cuda|rocm)_ipc\b", transports))


def agent_options(parameters: Mapping[str, str]) -> dict[str, str | None]:
    options: dict[str, str | None] = {}
    if devices := chosen_devices(parameters):
        options["interfaces"] = _choose_interfaces("device_list", devices)
    elif not os.environ.get("TOWLINE_INTERFACES"):
        devices = os.environ.get("UCX_NET_DEVICES", "")
        options["interfaces"] = _choose_interfaces("UCX_NET_DEVICES", devices)
    if _forbids_gpu_ipc(parameters) and not os.environ.get("TOWLINE_GPU_IPC"):
        options["gpu_ipc"] = "off"
    options["metrics"] = "off"  # _telemetry.py starts the endpoint
    if not os.environ.get("TOWLINE_LOG"):
        options["log"] = _LOG_LEVELS.get(os.environ.get("NIXL_LOG_LEVEL", "").strip().upper())
    return options
