"""High-throughput mode's tuning. Here it only sizes buffers, and never changes a result."""

from dataclasses import astuple, dataclass


def _round_up(value: int, grain: int) -> int:
    return -(-value // grain) * grain


@dataclass
class Config:
    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def __post_init__(self) -> None:
        sms, nvl_send, nvl_receive, rdma_send, rdma_receive = astuple(self)
        if sms < 0 or min(nvl_send, nvl_receive, rdma_send, rdma_receive) <= 0:
            raise RuntimeError(f"sizes must be positive in {self}")
        self.num_max_rdma_chunked_recv_tokens = rdma_receive = _round_up(rdma_receive, rdma_send)
        if nvl_send >= nvl_receive or rdma_send > rdma_receive // 2:
            raise RuntimeError(f"the receive sizes are too small for the send sizes in {self}")

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        queue = self.num_max_nvl_chunked_recv_tokens * (hidden_bytes + 2056)
        per_peer = 8 * max(num_ranks // 8, 1) + 12 + queue
        return _round_up(self.num_sms // 2 * min(num_ranks, 8) * per_peer, 128)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        per_node = 144 + 2 * self.num_max_rdma_chunked_recv_tokens * (hidden_bytes + 2072)
        nodes = num_ranks // 8 if num_ranks > 8 else 0
        return _round_up(self.num_sms // 2 * nodes * per_node, 128)
