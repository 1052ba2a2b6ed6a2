"""From Mooncake's arguments and variables to an agent that listens. TOWLINE_* variables win."""

import ipaddress
import os
import re
import secrets
import socket
from pathlib import Path

import towline
from mooncake.engine._types import FAILED, CodedError, logger

RDMA_DEVICES = Path("/sys/class/infiniband")
DEFAULT_TIMEOUT, LEAST_TIMEOUT = 30, 5  # seconds
DEFAULT_PORTS = range(15000, 17001)
PORT_ATTEMPTS = 500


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


def _ports() -> range:
    """The ports that firewalls open for Mooncake. "PRC" is its older spelling."""

    def limit(end: str, default: int) -> int:
        text = os.environ.get(f"MC_{end}_RPC_PORT") or os.environ.get(f"MC_{end}_PRC_PORT", "")
        return int(text) if re.fullmatch(r"[0-9]{1,5}", text) else default

    first, last = limit("MIN", DEFAULT_PORTS[0]), limit("MAX", DEFAULT_PORTS[-1])
    return range(first, last + 1) if 0 < first <= last < 1 << 16 else DEFAULT_PORTS


def _bindable(host: str) -> str:
    """A name may resolve differently for peers, and an address behind NAT cannot be bound.

    Both get the wildcard address.
    """
    is_ipv6 = ":" in host
    try:
        ipaddress.ip_address(host)
        with socket.socket(socket.AF_INET6 if is_ipv6 else socket.AF_INET) as trial:
            trial.bind((host, 0))
    except (OSError, ValueError):
        host = "::" if is_ipv6 else "0.0.0.0"
    return f"[{host}]" if is_ipv6 else host


def listen(agent: towline.Agent, local_hostname: str) -> int:
    """Gives the port. As in Mooncake, a port in `local_hostname` is ignored."""
    host, ports = _bindable(split_address(local_hostname)[0]), _ports()
    # The system's generator, because engines give the global one the same seed in every rank.
    for port in secrets.SystemRandom().sample(ports, min(len(ports), PORT_ATTEMPTS)):
        try:
            return agent.listen(f"{host}:{port}")
        except towline.SystemCallError as error:
            cause = str(error)
    raise CodedError(
        FAILED,
        f"no port from {ports[0]} to {ports[-1]} is free ({cause}); "
        "widen MC_MIN_RPC_PORT and MC_MAX_RPC_PORT",
    )
