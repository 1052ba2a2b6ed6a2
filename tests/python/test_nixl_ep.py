"""`nixl_ep` and torch tensors, in real processes. EP_DEVICE=cuda puts the ranks on GPUs."""

import inspect
import os
from contextlib import ExitStack, contextmanager
from unittest.mock import Mock, call

import pytest
from remote import Process

pytestmark = pytest.mark.torch

ON_GPU = os.environ.get("EP_DEVICE") == "cuda"
# `make gpu-check` picks tests by these names.
EACH_ROUTE = pytest.mark.parametrize("over_the_network", [False, True], ids=["mapped", "unmapped"])


class World(ExitStack):
    def __init__(self, folder, size=3):
        pytest.importorskip("torch", reason="torch is not installed; run `make test LABEL=torch`")
        super().__init__()
        self.folder, self.uses = folder, 0
        self.ranks = [self.enter_context(Process("")) for _ in range(size)]
        self.run("from nixl_ep_rank import *; choose_gpu(rank)")

    @contextmanager
    def in_use(self):
        """Each rank has its `rank`, and a fresh `store`."""
        self.uses += 1
        path = str(self.folder / str(self.uses))
        self.run("store = dist.PrefixStore('ep', dist.FileStore(path, -1))", path=path)
        yield self
        self.run("destroy_all()")

    def run(self, statements, ranks=None, **values):
        ranks = ranks or range(len(self.ranks))
        for rank in ranks:
            self.ranks[rank].begin(statements, "exec", rank=rank, **values)
        errors = []
        for rank in ranks:
            try:
                self.ranks[rank].finish()
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    with World(tmp_path_factory.mktemp("stores")) as world:
        yield world


@pytest.fixture
def world(processes):
    with processes.in_use():
        yield processes


@pytest.fixture
def world_for_route(request, over_the_network, tmp_path):
    """On GPUs, unmapped peers get new processes, which have loaded none of torch's kernels.

    A kernel's first launch blocks other threads' driver calls until the GPU is idle, so it would
    deadlock with a dispatch that waits for such a call.
    """
    if ON_GPU and over_the_network:
        with World(tmp_path) as world, world.in_use():
            yield world
    else:
        yield request.getfixturevalue("world")


@pytest.fixture
def nixl_ep():
    return pytest.importorskip(
        "nixl_ep", reason="torch is not installed; run `make test LABEL=torch`"
    )


@EACH_ROUTE
def test_every_format_and_way_of_waiting(world_for_route, over_the_network):
    world = world_for_route
    world.run(f"buffer = connected(rank, store, range(3), disable_ll_nvlink={over_the_network})")
    world.run("sweep(buffer, range(3))")


def test_a_layer_of_experts_split_over_ranks_equals_the_layer_in_one_process(world):
    world.run("check_mixture(connected(rank, store, range(3)))")


@pytest.mark.skipif(not ON_GPU, reason="needs GPUs; `make gpu-check` runs this")
def test_a_group_with_a_rank_on_every_gpu(tmp_path):
    count = pytest.importorskip("torch").cuda.device_count()
    if count <= 3:
        pytest.skip("the other tests' three ranks use every GPU here")
    with World(tmp_path, count) as world, world.in_use():
        world.run(f"check_group(rank, store, {count})")


@EACH_ROUTE
def test_high_throughput_mode(world_for_route, over_the_network):
    world_for_route.run(f"check_high_throughput(rank, store, {over_the_network})")


def test_high_throughput_ranks_can_meet_through_a_process_group(world):
    world.run("check_process_group(rank, store)")


def test_scaling_up_and_down_as_vllm_does(world):
    world.run("buffer = connected(rank, store, range(2)); layer(buffer, range(2))", [0, 1])
    world.run("buffer = connected(rank, store, [rank]); layer(buffer, [rank])", [2])
    world.run("""
buffer.set_tcp_store_group(dist.PrefixStore("larger", store))
buffer.connect_ranks(range(3), activate=False)
assert mask_of(buffer) == [[0, 0, 1, 1], [0, 0, 1, 1], [1, 1, 0, 1]][rank]
assert not buffer.tcp_store_group.check([f"towline/ep/{rank}"])
for other in range(3):
    buffer.update_mask_buffer(other, mask=False)
layer(buffer, range(3))
""")
    world.run("buffer.disconnect_ranks([1]); layer(buffer, [0, 2])", [0, 2])


def test_recovering_from_a_timeout_as_vllm_does(world):
    world.run("buffer = connected(rank, store, range(3), timeout_ms=2000)")
    world.run("layer(buffer, [0, 2]); assert mask_of(buffer) == [0, 1, 0, 1]", [0, 2])
    world.run("""
buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()
buffer.clean_mask_buffer()
buffer.clean_buffer(8, 512, 12)
layer(buffer, range(3))
""")


def test_a_group_of_tensors_raises_once_for_a_lost_rank(world):
    world.run("check_loss_is_raised(rank, store)")


@pytest.mark.skipif(not ON_GPU, reason="graphs need a GPU; `make gpu-check` runs this")
def test_a_graph_outlives_changes_of_membership(world):
    world.run("buffer = connected(rank, store, [rank]); replay = capture_layer(buffer)")
    world.run("replay([rank])")
    world.run("buffer.connect_ranks(range(3)); replay(range(3)); replay(range(3))")
    world.run("buffer.disconnect_ranks([1]); replay([0, 2])", [0, 2])


@pytest.mark.skipif(not ON_GPU, reason="graphs need a GPU; `make gpu-check` runs this")
def test_the_layers_of_a_graph_share_their_outputs_memory(world):
    world.run("check_captured_memory(connected(rank, store, [rank]))", [0])


@pytest.mark.parametrize("is_awaited", [False, True])
def test_only_an_event_that_is_dropped_unawaited_ties_tensors_to_its_stream(nixl_ep, is_awaited):
    stream, tensor = Mock(), Mock()
    event = nixl_ep.EventHandle(stream, (tensor, None))
    if is_awaited:
        event.current_stream_wait()
    del event
    assert tensor.mock_calls == ([] if is_awaited else [call.record_stream(stream)])


def test_a_call_follows_the_last_on_any_stream_but_not_across_a_capture(nixl_ep, monkeypatch):
    buffer, first, second, captured = nixl_ep.Buffer(), Mock(), Mock(), Mock()
    buffer._group = Mock(gpu=0)
    monkeypatch.setattr("nixl_ep._base._is_capturing", lambda stream: stream is captured)
    for stream in (first, first, second, captured):
        monkeypatch.setattr("torch.cuda.current_stream", Mock(return_value=stream))
        buffer.barrier()
    assert first.mock_calls == captured.mock_calls == []
    assert second.mock_calls == [call.wait_stream(first)]


def test_misuse_raises_what_nixl_ep_raises(world):
    world.run("check_errors(connected(rank, store, [rank]))", [0])


def test_signatures_are_nixl_eps(nixl_ep):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        names = (one.name for one in parameters if one.kind == one.POSITIONAL_OR_KEYWORD)
        return " ".join(name for name in names if name != "self")

    streams = "previous_event async_finish allocate_on_comm_stream"
    for name, expected in {
        "__init__": "disable_ll_nvlink explicitly_destroy rank low_latency_mode group comm "
        "tcp_store_group timeout_ms",
        "update_memory_buffers": "num_ranks num_experts_per_rank num_rdma_bytes num_nvl_bytes",
        "get_rdma_size_hint": "num_max_dispatch_tokens_per_rank hidden num_ranks num_experts",
        "dispatch": "x topk_idx num_max_dispatch_tokens_per_rank num_experts "
        "cumulative_local_expert_recv_stats dispatch_wait_recv_cost_stats use_fp8 round_scale "
        "use_ue8m0 async_finish return_recv_hook",
        "combine": "x topk_idx topk_weights handle use_logfmt zero_copy async_finish "
        "return_recv_hook out combine_wait_recv_cost_stats",
        "get_dispatch_layout": f"topk_idx num_experts {streams}",
        "ht_dispatch": "x handle num_tokens_per_rank num_tokens_per_rdma_rank is_token_in_rank "
        f"num_tokens_per_expert topk_idx topk_weights expert_alignment config {streams}",
        "ht_combine": f"x handle topk_weights bias config {streams}",
    }.items():
        assert positional(getattr(nixl_ep.Buffer, name)) == expected
    assert nixl_ep.buffer.DEFAULT_TIMEOUT_MS == 30000
    assert nixl_ep.Config().get_nvl_buffer_size_hint(14336, 16) == 335_710_464
    assert nixl_ep.Config().get_rdma_buffer_size_hint(14336, 8) == 0
