"""From Mooncake's arguments and variables to an agent that listens. TOWLINE_* variables win."""

import ipaddress
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

import towline
from mooncake.engine._types import logger

RDMA_DEVICES = Path("/sys/class/infiniband")
DEFAULT_TIMEOUT, LEAST_TIMEOUT = 30, 5  # seconds


def transfer_timeout() -> float:
    """Mooncake reads the variable with atoi(), so trailing text is ignored."""
    if (text := os.environ.get("MC_TRANSFER_TIMEOUT")) is None:
        return DEFAULT_TIMEOUT
    number = re.match(r"\s*\+?(\d{1,9})", text)
    return max(int(number[1]) if number else 0, LEAST_TIMEOUT)


def split_address(text: str) -> tuple[str, int]:
    """Takes "host", "host:port", "[IPv6]:port" or a bare IPv6 address. No port gives 0."""
    found = re.fullmatch(r"(?:\[(.*)\]|([^:]*))(?::(\d{1,5}))?", text)
    return (found[1] or found[2] or "", int(found[3] or 0)) if found else (text, 0)


def _is_set(option: str) -> bool:
    return bool(os.environ.get(f"TOWLINE_{option.upper()}", "").strip())


def _rdma_options(devices: str) -> dict[str, str]:
    """Like Mooncake, this passes over absent NICs, and uses TCP if that leaves none."""
    without_rdma = {} if _is_set("rdma_devices") else {"transports": "shm,tcp"}
    if "MC_FORCE_TCP" in os.environ:
        return without_rdma
    names = devices.replace(",", " ").split()
    present = [name for name in names if (RDMA_DEVICES / name.partition(":")[0]).exists()]
    if absent := [name for name in names if name not in present]:
        logger.warning("this host has no RDMA device %s; see `towline doctor`", ", ".join(absent))
    if present:
        return {"rdma_devices": ",".join(present)}
    return without_rdma if names else {}


def open_agent(devices: str, timeout: float) -> towline.Agent:
    """The name is random, so a peer's name tells one process from its successor on a port."""
    options = {"stall_timeout": str(timeout), **_rdma_options(devices)}
    chosen = {option: value for option, value in options.items() if not _is_set(option)}
    return towline.Agent(f"mooncake-{secrets.token_hex(8)}", **chosen)


def listen(agent: towline.Agent, local_hostname: str) -> int:
    """Listens on the host's address, and gives the port.

    A name may resolve differently for peers, and an address behind NAT cannot be bound. Both get
    the wildcard address, which Mooncake always uses.
    """
    host, port = split_address(local_hostname)
    port = port if "MC_LEGACY_RPC_PORT_BINDING" in os.environ else 0
    is_ipv6 = ":" in host
    with suppress(ValueError, towline.SystemCallError):
        ipaddress.ip_address(host)
        return agent.listen(f"[{host}]:{port}" if is_ipv6 else f"{host}:{port}")
    return agent.listen(f"[::]:{port}" if is_ipv6 else f"0.0.0.0:{port}")
