"""Towline's options, from what operators tell NIXL and UCX. A TOWLINE_* variable beats theirs."""

import os
import re
import socket
from collections.abc import Mapping
from pathlib import Path

import towline
from nixl._errors import logger

YES = ("1", "y", "yes", "on", "true", "enable")
NO = ("0", "n", "no", "off", "false", "disable")
RDMA_DEVICES = Path("/sys/class/infiniband")
# NIXL's INFO is its quiet default in most deployments, so it does not turn Towline's on.
_LOG_LEVELS = {"TRACE": "debug", "DEBUG": "debug", "ERROR": "error", "FATAL": "off"}


def _is_set(name: str) -> bool:
    return bool(os.environ.get(f"TOWLINE_{name}", "").strip())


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


def _expand(name: str) -> list[str]:
    """UCX takes one range in a name, as in "mlx5_[0-3]:1"."""
    if not (found := re.fullmatch(r"(.*)\[(\d{1,3})-(\d{1,3})\](.*)", name)):
        return [name]
    return [f"{found[1]}{number}{found[4]}" for number in range(int(found[2]), int(found[3]) + 1)]


def _parse(devices: str) -> tuple[list[str], bool]:
    """UCX's syntax: a list, "all", or "^" and a list of those to leave out."""
    given = devices.strip().removeprefix("^").replace(",", " ").split()
    names = [each for name in given for each in _expand(name) or [name]]
    is_all = [name.lower() for name in names] == ["all"]
    return [] if is_all else names, devices.strip().startswith("^")


def _choose_cards(devices: str) -> list[str] | None:
    """The RDMA NICs that the list allows; None if it does not narrow the choice."""
    names, leaves_out = _parse(devices)
    cards = sorted(path.parent.name for path in RDMA_DEVICES.glob("*/device"))
    named = [name for name in names if name.partition(":")[0] in cards]
    if not leaves_out:
        return named if names and cards else None
    left_out = {name.partition(":")[0] for name in named}
    return [card for card in cards if card not in left_out] if left_out else None


def _choose_interfaces(setting: str, devices: str) -> str | None:
    names, leaves_out = _parse(devices)
    if not names:
        return None
    named = [interface for name in names for interface in _interfaces_of(name)]
    if leaves_out:
        others = (name for _, name in socket.if_nameindex() if name not in named)
        return ",".join(filter(_is_usable, others)) or "lo"
    usable = list(filter(_is_usable, named))
    if not usable and _choose_cards(devices):
        return None  # InfiniBand without IP: the link goes over any interface
    if missing := [name for name in named if name not in usable]:
        outcome = f"using {', '.join(usable)}" if usable else "only this host can be reached"
        logger.warning(
            "%s: %s is not up with an IP address; %s", setting, ", ".join(missing), outcome
        )
    return ",".join(usable) or "lo"


def chosen_devices(parameters: Mapping[str, str]) -> str:
    given = ((parameters.get(name) or "").strip() for name in ("device_list", "ucx_devices"))
    return next(filter(None, given), "")


def _forbids_gpu_ipc(parameters: Mapping[str, str]) -> bool:
    given = re.search(r"\bTLS=(\S+)", parameters.get("engine_config", ""))
    transports = (given[1] if given else os.environ.get("UCX_TLS", "")).strip().lower()
    return transports.startswith("^") and bool(re.search(r"\b(cuda|rocm)_ipc\b", transports))


def agent_options(parameters: Mapping[str, str]) -> dict[str, str | None]:
    options: dict[str, str | None] = {}
    if devices := chosen_devices(parameters):
        options["interfaces"] = _choose_interfaces("device_list", devices)
    elif not _is_set("INTERFACES"):
        devices = os.environ.get("UCX_NET_DEVICES", "")
        options["interfaces"] = _choose_interfaces("UCX_NET_DEVICES", devices)
    cards = _choose_cards(chosen_devices(parameters) or os.environ.get("UCX_NET_DEVICES", ""))
    if cards is not None and not _is_set("RDMA_DEVICES"):
        if cards:
            options["rdma_devices"] = ",".join(cards)
        elif not _is_set("TRANSPORTS"):
            options["transports"] = "shm,tcp"
    if _forbids_gpu_ipc(parameters) and not _is_set("GPU_IPC"):
        options["gpu_ipc"] = "off"
    options["metrics"] = "off"  # _telemetry.py starts the endpoint
    if not _is_set("LOG"):
        options["log"] = _LOG_LEVELS.get(os.environ.get("NIXL_LOG_LEVEL", "").strip().upper())
    return options
