"""One side of SGLang's prefill and decode path. numpy arrays stand in for the GPU's cache."""

import numpy as np
from checks import eventually
from sglang.srt import runtime_context
from sglang.srt.disaggregation.base import KVArgs, KVPoll
from sglang.srt.disaggregation.mode import DisaggregationMode
from sglang.srt.disaggregation.utils import KVClassType, TransferBackend, get_kv_class
from sglang.srt.distributed import parallel_state
from sglang.srt.distributed.device_communicators import mooncake_transfer_engine
from sglang.srt.managers.disagg_service import start_disagg_service

HOST = "127.0.0.1"
BUFFERS, PAGES, PAGE_BYTES, PAGE_TOKENS = 8, 128, 8192, 16  # K and V of four layers
SLOTS, SLOT_BYTES = 16, 64  # of the auxiliary data, which holds a request's first token


def pattern(mode):
    random = np.random.default_rng(mode == "prefill")
    shapes = (BUFFERS, PAGES, PAGE_BYTES), (1, SLOTS, SLOT_BYTES)
    return [random.integers(0, 256, shape, np.uint8) for shape in shapes]


def describe(cache, auxiliary):
    args = KVArgs()
    for name, buffers in ("kv", cache), ("aux", auxiliary):
        setattr(args, f"{name}_data_ptrs", [buffer.ctypes.data for buffer in buffers])
        setattr(args, f"{name}_data_lens", [buffer.nbytes for buffer in buffers])
        setattr(args, f"{name}_item_lens", [buffer[0].nbytes for buffer in buffers])
    for name in KVArgs.__annotations__:
        if name.startswith("state_"):
            setattr(args, name, [])
    args.kv_data_mem_kinds = ["DRAM"] * BUFFERS
    args.kv_layer_ids = list(range(BUFFERS // 2)) * 2
    args.engine_rank = args.pp_rank = args.system_dp_rank = args.gpu_id = 0
    args.prefill_start_layer, args.prefill_end_layer = 0, BUFFERS // 2
    args.kv_head_num = args.total_kv_head_num = 2
    args.page_size, args.kv_cache_dtype_str = PAGE_TOKENS, "bfloat16"
    args.ib_device = args.rust_http_port = args.mla_compression_ratios = None
    return args


class Worker:
    def __init__(self, mode, backend, bootstrap_port, own_port):
        server_args = (
            runtime_context.get_context()
            .override_server_args(
                device="cpu",
                host=HOST,
                disaggregation_mode=mode,
                disaggregation_transfer_backend=backend,
                disaggregation_bootstrap_port=bootstrap_port,
            )
            .install()
        )
        ranks = runtime_context.SpawnRanks(world_rank=0, gpu_id=0)
        runtime_context.publish(server_args, role="scheduler", ranks=ranks)
        parallel_state.init_distributed_environment(1, 0, f"tcp://{HOST}:{own_port}", 0, "gloo")
        parallel_state.initialize_model_parallel()
        if backend == "mooncake":
            mooncake_transfer_engine.init_mooncake_transfer_engine(HOST, 0)
        self._bootstrap_server = start_disagg_service()
        self._backend, self._bootstrap = TransferBackend(backend), f"{HOST}:{bootstrap_port}"
        self._memory, self._requests = pattern(mode), {}
        self._manager = get_kv_class(self._backend, KVClassType.MANAGER)(
            describe(*self._memory), DisaggregationMode(mode), server_args
        )

    def _open(self, kind, room):
        request = get_kv_class(self._backend, kind)(self._manager, self._bootstrap, room)
        self._requests[room] = request
        return request

    def receive(self, room, pages, slot):
        eventually(lambda: self._manager.try_ensure_parallel_info(self._bootstrap))
        receiver = self._open(KVClassType.RECEIVER, room)
        receiver.init(0)
        receiver.send_metadata(pages, slot)

    def expect(self, room):
        sender = self._open(KVClassType.SENDER, room)
        eventually(lambda: sender.poll() == KVPoll.WaitingForInput)

    def send(self, room, pages, slot):
        """In two chunks, as chunked prefill does."""
        self._requests[room].init(len(pages), slot)
        for chunk in np.array_split(pages, min(2, len(pages))):
            self._requests[room].send(chunk)

    def succeeds(self, room):
        request = self._requests.pop(room)
        eventually(lambda: request.poll() in (KVPoll.Success, KVPoll.Failed))
        return request.poll() == KVPoll.Success

    def contents(self):
        return self._memory
