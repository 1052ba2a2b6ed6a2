"""A Buffer's lifetime and membership."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

import towline
from nixl import _settings, nixlInvalidParamError
from nixl_ep._base import require, translating
from nixl_ep._high_throughput import HighThroughput
from nixl_ep._low_latency import LowLatency
from nixl_ep.utils import EventHandle, EventOverlap
from towline.ep import Group, State

DEFAULT_TIMEOUT_MS = 30000

_SCRATCH_SIZE = 1 << 20


class Runtime:
    """What clients may ask of NIXL EP's native object."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._ranks, self._gpu = 0, -1

    def is_available(self) -> bool:
        return self._ranks > 0

    def get_local_device_id(self) -> int:
        return self._gpu

    def get_num_rdma_ranks(self) -> int:
        return max(self._ranks // 8, 1)

    def get_rdma_rank(self) -> int:
        return self._rank // 8

    def get_root_rdma_rank(self, is_global: bool) -> int:
        return self._rank % 8 if is_global else 0


class Buffer(LowLatency, HighThroughput):
    """`device` and `threads` are Towline's own. The device is by default the current GPU, or the
    CPU where there is none; `threads` is as for `towline.ep.Group`."""

    def __init__(
        self,
        disable_ll_nvlink: bool = False,
        explicitly_destroy: bool = False,
        rank: int = 0,
        low_latency_mode: bool = True,
        group: Any = None,
        comm: Any = None,
        tcp_store_group: Any = None,
        timeout_ms: int = DEFAULT_TIMEOUT_MS,
        *,
        device: torch.device | str | None = None,
        threads: int | None = None,
    ) -> None:
        if group is not None and comm is not None:
            raise AssertionError("give group or comm, not both")
        require(timeout_ms >= 0, f"timeout_ms is {timeout_ms}, and cannot be negative")
        self.rank, self.group_size, self.low_latency_mode = rank, 0, low_latency_mode
        self.timeout_ms, self.explicitly_destroy = timeout_ms, explicitly_destroy
        self.group, self.comm, self.tcp_store_group = group, comm, tcp_store_group
        self.runtime: Runtime | None = Runtime(rank)
        self._maps_peers = not (disable_ll_nvlink and low_latency_mode)
        self._device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self._threads = threads
        self._directory: towline.Directory | None = None
        self._scratch: Any = None

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Whether FP8 works, which it does everywhere."""
        return True

    def _options(self, gpu: int | None) -> dict[str, Any]:
        options: dict[str, Any] = _settings.agent_options({})
        if not self._maps_peers:
            options |= {"transports": "tcp"} if gpu is None else {"gpu_ipc": "off"}
        return options

    @translating
    def update_memory_buffers(
        self, num_ranks: int, num_experts_per_rank: int, num_rdma_bytes: int, num_nvl_bytes: int = 0
    ) -> None:
        if self.runtime is None or self._group is not None:
            raise RuntimeError("a buffer's memory is allocated once")
        gpu = None
        if self._device.type != "cpu":
            gpu = torch.cuda.current_device() if self._device.index is None else self._device.index
            self._device = torch.device("cuda", gpu)
        self._group = Group(
            self.rank,
            num_ranks,
            num_experts_per_rank,
            buffer_size=max(num_rdma_bytes, num_nvl_bytes),
            gpu=gpu,
            timeout=self.timeout_ms / 1000,
            allow_missing_ranks=True,  # NIXL EP's clients read the mask
            threads=self._threads,
            **self._options(gpu),
        )
        self.group_size = self.runtime._ranks = num_ranks
        self.runtime._gpu = -1 if gpu is None else gpu
        self.num_rdma_bytes, self.num_nvl_bytes = num_rdma_bytes, num_nvl_bytes

    def destroy(self) -> None:
        if not self.explicitly_destroy:
            raise AssertionError("destroy needs a Buffer with explicitly_destroy=True")
        group, self._group, self.runtime = self._group, None, None
        self._scratch = self._combine_buffer = self._directory = None
        if group is not None:
            group.close()

    def set_tcp_store_group(self, tcp_store_group: Any) -> None:
        self.tcp_store_group = tcp_store_group

    def _meeting(self) -> Any:
        group = self._open
        if self.tcp_store_group is not None:
            return self.tcp_store_group
        if not self.low_latency_mode and self.comm is not None:
            return dict(self.comm.allgather((self.rank, group.contact)))
        if not self.low_latency_mode and self.group is not None:
            contacts: list[Any] = [None] * self.group.size()
            torch.distributed.all_gather_object(contacts, (self.rank, group.contact), self.group)
            return dict(contacts)
        if self._directory is None:
            try:
                self._directory = _settings.open_etcd(group.agent)
            except nixlInvalidParamError as error:
                raise RuntimeError(f"without tcp_store_group: {error.__notes__[0]}") from None
        return self._directory

    @translating
    def connect_ranks(self, remote_ranks: Iterable[int], activate: bool = True) -> None:
        group, ranks = self._open, list(remote_ranks)
        require(ranks, "there are no ranks to connect")
        if not activate and not self.low_latency_mode:
            raise ValueError("high-throughput mode cannot connect ranks without activating them")
        if activate:
            self._stream()
        is_alone = all(rank == self.rank for rank in ranks)
        group.connect(ranks, {} if is_alone else self._meeting(), activate=activate)

    @translating
    def disconnect_ranks(self, remote_ranks: Iterable[int]) -> None:
        group, ranks = self._open, list(dict.fromkeys(remote_ranks))
        require(ranks, "there are no ranks to disconnect")
        for rank in ranks:
            require(rank != self.rank, f"rank {rank} cannot disconnect itself")
            require(group.state(rank) != State.ABSENT, f"rank {rank} is not connected")
        group.disconnect(ranks)

    @translating
    def barrier(self) -> None:
        self._open.barrier(self._stream())

    @translating
    def update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        (self._open.mask if mask else self._open.unmask)(rank_to_mask, self._stream())

    @translating
    def query_mask_buffer(self, mask_status: Tensor) -> None:
        self._open.write_mask(mask_status, self._stream())

    @translating
    def clean_mask_buffer(self) -> None:
        group = self._open
        for rank in range(group.ranks):
            if group.state(rank) != State.ABSENT:
                group.unmask(rank, self._stream())

    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: torch.Size | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> Tensor:
        """Scratch memory, of 1 MiB or as much as was asked for. No call reads or needs it."""
        total = self._open.buffer_size
        end = offset + (0 if size is None else math.prod(size) * dtype.itemsize)
        require(0 <= offset <= end <= total, f"the buffer has {total} bytes")
        if self._scratch is None or len(self._scratch) < end:
            length = -(-max(end, 1) // _SCRATCH_SIZE) * _SCRATCH_SIZE
            self._scratch = torch.zeros(length, dtype=torch.uint8, device=self._device)
        if size is None:
            return self._scratch[offset:].view(dtype)
        return self._scratch[offset:end].view(dtype).view(size)
