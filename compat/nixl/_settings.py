"""NIXL's and UCX's settings, for agents that are not NIXL's own, as in `nixl_ep`."""

from collections.abc import Mapping
from pathlib import Path

import towline
from towline import _native

RDMA_DEVICES: Path | None = None  # the kernel's folder, unless a test supplies another


def agent_options(parameters: Mapping[str, str]) -> dict[str, str]:
    """Towline's options, given the parameters of a network backend."""
    folder = str(RDMA_DEVICES) if RDMA_DEVICES else None
    return _native.nixl_agent_options(tuple(parameters.items()), folder)


def open_etcd(agent: towline.Agent) -> towline.Directory:
    return towline.Directory(_native.nixl_open_etcd(agent))
