"""What each rank of test_nixl_ep.py runs. Results are compared with numpy's, byte for byte."""

import os
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ep_reference import Case, check_dispatched, to_bf16, to_float

import nixl_ep
from towline import DisconnectedError
from towline.ep import Group, Handle

DEVICE = os.environ.get("EP_DEVICE", "cpu")
CAPACITY, EXPERTS, TOKENS, HIDDEN = 4, 3, 24, 2560
FORMATS = {
    None: {"use_fp8": False},
    "plain": {},
    "rounded": {"round_scale": True},
    "ue8m0": {"round_scale": True, "use_ue8m0": True},
}
_buffers = []

torch.set_num_threads(1)


def choose_gpu(rank):
    if DEVICE != "cpu":
        torch.cuda.set_device(rank % torch.cuda.device_count())


def current_gpu():
    return None if DEVICE == "cpu" else torch.cuda.current_device()


def tensor(array):
    if array.dtype == np.uint16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(DEVICE)
    return torch.from_numpy(array).to(DEVICE)


def array(tensor):
    bits = {torch.bfloat16: torch.uint16, torch.float8_e4m3fn: torch.uint8}
    return tensor.view(bits.get(tensor.dtype, tensor.dtype)).cpu().numpy()


def new_buffer(**keywords):
    if DEVICE != "cpu":  # a deadlock must fail its test well within a step of `make gpu-check`
        keywords.setdefault("timeout_ms", 10_000)
    _buffers.append(nixl_ep.Buffer(explicitly_destroy=True, device=DEVICE, **keywords))
    return _buffers[-1]


def connected(rank, store, ranks, **keywords):
    buffer = new_buffer(rank=rank, tcp_store_group=store, **keywords)
    size = nixl_ep.Buffer.get_rdma_size_hint(TOKENS, HIDDEN, CAPACITY, CAPACITY * EXPERTS)
    buffer.update_memory_buffers(CAPACITY, EXPERTS, size)
    buffer.connect_ranks(ranks)
    assert buffer.group_size == CAPACITY
    return buffer


def destroy_all():
    while _buffers:
        _buffers.pop().destroy()


def mask_of(buffer):
    mask = torch.full((CAPACITY,), 7, dtype=torch.int32, device=DEVICE)
    buffer.query_mask_buffer(mask)
    return mask.tolist()


def inputs(case, rank):
    batch = case.batch(rank)
    return map(tensor, (batch.tokens, batch.experts, batch.weights))


def finish(waiting, event, hook):
    assert (hook is not None, event.event is not None) == (waiting == "hook", waiting == "event")
    with event:
        if hook:
            hook()


def as_arrays(rows, scales, counts, handle):
    return SimpleNamespace(
        rows=array(rows),
        scales=None if scales is None else array(scales),
        counts=array(counts),
        handle=Handle(*map(array, handle[:2]), *handle[2:]),
    )


def layer(buffer, members, seed=0, fp8=None, waiting=None, zero_copy=False):
    case = Case(seed, CAPACITY, EXPERTS, TOKENS, HIDDEN, 8, ["int32", "int64"][seed % 2])
    x, experts, weights = inputs(case, buffer.rank)
    how = {"async_finish": waiting == "event", "return_recv_hook": waiting == "hook"}
    totals = torch.zeros(EXPERTS, dtype=torch.int32, device=DEVICE)
    got, counts, handle, *later = buffer.dispatch(
        x, experts, TOKENS, CAPACITY * EXPERTS, totals, **FORMATS[fp8], **how
    )
    finish(waiting, *later)
    rows, scales = got if fp8 else (got, None)
    room = CAPACITY * TOKENS
    assert rows.shape == (EXPERTS, room, HIDDEN)
    assert not fp8 or scales.stride() == (room * scales.shape[2], 1, room)
    assert type(handle) is tuple
    assert totals.equal(counts)
    arrays = as_arrays(rows, scales, counts, handle)
    outputs = tensor(check_dispatched(case, buffer.rank, members, arrays, fp8))
    if zero_copy:
        buffer.get_next_combine_buffer(handle).copy_(outputs)
        outputs.zero_()
    sums, *later = buffer.combine(outputs, experts, weights, handle, zero_copy=zero_copy, **how)
    finish(waiting, *later)
    assert array(sums).tobytes() == case.sums(buffer.rank, members).tobytes()


def check_loss_is_raised(rank, store):
    """Unlike a Buffer, a Group of towline.ep raises: by the next call, if it is on a GPU."""
    case = Case(1, 3)
    with Group(rank, 3, 3, max_tokens=9, hidden=512, gpu=current_gpu()) as group:
        group.connect(range(3), store)
        if rank == 1:
            return
        x, experts, weights = inputs(case, rank)
        errors = []

        def carrying_on(call, *arguments):
            try:
                return call(*arguments)
            except DisconnectedError as error:
                errors.append(str(error))
                return error.result

        for _ in range(3):
            got = carrying_on(group.dispatch, x, experts)
            arrays = as_arrays(*got)
            outputs = tensor(check_dispatched(case, rank, [0, 2], arrays))
            sums = carrying_on(group.combine, outputs, experts, weights, got.handle)
            assert array(sums).tobytes() == case.sums(rank, [0, 2]).tobytes()
            assert len(errors) == 1
        assert "rank 1 (it has left)" in errors[0]


def check_group(rank, store, size):
    members = range(size)
    with Group(rank, size, 3, max_tokens=9, hidden=512, gpu=current_gpu()) as group:
        group.connect(members, store)
        for case in (Case(seed, size) for seed in range(8)):
            x, experts, weights = inputs(case, rank)
            got = group.dispatch(x, experts)
            outputs = tensor(check_dispatched(case, rank, members, as_arrays(*got)))
            sums = group.combine(outputs, experts, weights, got.handle)
            assert array(sums).tobytes() == case.sums(rank, members).tobytes()
        store.set(f"done/{rank}", "")  # a rank that left early would count as lost
        store.wait([f"done/{other}" for other in members])


def sweep(buffer, members):
    cases = [(fp8, waiting) for fp8 in FORMATS for waiting in (None, "event", "hook")]
    for seed, (fp8, waiting) in enumerate(cases):
        layer(buffer, members, seed, fp8, waiting, zero_copy=seed % 4 == 1)
    buffer.barrier()


def capture_layer(buffer):
    """Gives a function that replays the layer, and checks that it ran over the given members."""
    x = torch.ones(2, HIDDEN, dtype=torch.bfloat16, device=DEVICE)
    experts = (EXPERTS * torch.arange(CAPACITY, device=DEVICE)).repeat(2, 1)
    weights = (2.0 ** torch.arange(CAPACITY, device=DEVICE)).repeat(2, 1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rows, _, handle, _, hook = buffer.dispatch(
            x, experts, TOKENS, CAPACITY * EXPERTS, use_fp8=False, return_recv_hook=True
        )
        hook()
        buffer.barrier()
        sums, event, _ = buffer.combine(rows, experts, weights, handle, async_finish=True)
        event.current_stream_wait()

    def replay(members, keep=(x, experts, weights)):
        graph.replay()
        assert (sums == sum(2**rank for rank in members)).all()

    return replay


def check_captured_memory(buffer):
    x = torch.ones(2, HIDDEN, dtype=torch.bfloat16, device=DEVICE)
    experts = torch.zeros(2, 1, dtype=torch.int32, device=DEVICE)
    graph, addresses = torch.cuda.CUDAGraph(), set()
    with torch.cuda.graph(graph):
        for _ in range(16):
            rows, *_, event, _ = buffer.dispatch(
                x, experts, TOKENS, use_fp8=False, async_finish=True
            )
            event.current_stream_wait()
            addresses.add(rows.data_ptr())
    assert len(addresses) < 8


def check_mixture(buffer):
    """Each expert is a small network, which runs a row at a time so batching changes no bit."""
    random = partial(torch.randn, generator=torch.Generator().manual_seed(1))
    count, width = 3 * EXPERTS, 128
    gate, up, down = random(width, count), random(count, width, 32), random(count, 32, width)
    x = random(3, TOKENS, width)[buffer.rank].bfloat16()
    weights, experts = (x.float() @ gate).softmax(1).topk(4)

    def expert(number, row):
        return (torch.nn.functional.silu(row.cpu().float() @ up[number]) @ down[number]).bfloat16()

    routing = experts.to(DEVICE), weights.to(DEVICE)
    rows, counts, handle, _, _ = buffer.dispatch(x.to(DEVICE), routing[0], TOKENS, use_fp8=False)
    assert rows.shape[1] == 3 * TOKENS
    for local, valid in enumerate(counts.tolist()):
        for row in rows[local, :valid]:
            row.copy_(expert(buffer.rank * EXPERTS + local, row))
    split = buffer.combine(rows, *routing, handle)[0].cpu()

    whole = torch.zeros(TOKENS, width)
    for token, pick in np.ndindex(*experts.shape):
        term = weights[token, pick].double() * expert(experts[token, pick], x[token]).double()
        whole[token] = (whole[token] + term).float()
    assert split.equal(whole.bfloat16())


def high_throughput_layer(buffer, seed):
    case, rank = Case(seed, 3, 4, 300, 256, 4, "int64"), buffer.rank
    x, experts, weights = inputs(case, rank)
    waits = {"async_finish": seed % 2 == 1, "previous_event": buffer.capture()}
    per_rank, per_node, per_expert, is_in_rank, event = buffer.get_dispatch_layout(
        experts, 12, **waits
    )
    waits["previous_event"] = event if event.event else None
    pair = x.view(torch.float8_e4m3fn), weights.t().contiguous().t()
    (rows, scales), row_experts, row_weights, counts, handle, event = buffer.ht_dispatch(
        pair, None, per_rank, per_node, is_in_rank, per_expert, experts, weights, 8, **waits
    )
    with event:
        pass
    batches = list(map(case.batch, range(3)))
    chosen = [(batch.experts // 4 == rank).any(axis=1) for batch in batches]
    ours = [
        np.concatenate(
            [getattr(batch, part)[its] for batch, its in zip(batches, chosen, strict=True)]
        )
        for part in ("tokens", "experts", "weights")
    ]
    is_local = ours[1] // 4 == rank
    assert array(rows).tobytes() == ours[0].tobytes()
    assert array(scales).tobytes() == ours[2].tobytes()
    assert row_experts.tolist() == np.where(is_local, ours[1] % 4, -1).tolist()
    assert counts == [-(-int((ours[1] == 4 * rank + local).sum()) // 8) * 8 for local in range(4)]
    assert handle[-4].tolist() == np.cumsum(list(map(sum, chosen))).tolist()

    again, *nothing, _ = buffer.ht_dispatch(x, handle=tuple(part.clone() for part in handle))
    assert nothing == [None] * 4
    sums, summed, _ = buffer.ht_combine(again, handle, row_weights, bias=x)
    copies = 1 + array(is_in_rank).sum(axis=1, keepdims=True, dtype=np.float32)
    assert array(sums).tobytes() == to_bf16(to_float(array(x)) * copies).tobytes()
    assert summed.equal(weights * (experts >= 0))


def check_high_throughput(rank, store, over_the_network):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOWLINE_TRANSPORTS", "tcp" if over_the_network else "shm")
        buffer = new_buffer(rank=rank, tcp_store_group=store, low_latency_mode=False)
        buffer.update_memory_buffers(3, 1, 1 << 10, num_nvl_bytes=5 << 16)
    buffer.connect_ranks(range(3))
    for seed in range(4):
        high_throughput_layer(buffer, seed)
    with pytest.raises(RuntimeError, match="low_latency_mode=True"):
        buffer.dispatch(None, None, 1)


def check_process_group(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=store, rank=rank, world_size=3)
    buffer = new_buffer(rank=rank, group=dist.group.WORLD, low_latency_mode=False)
    buffer.update_memory_buffers(3, 4, 1 << 20)
    buffer.connect_ranks(range(3))
    high_throughput_layer(buffer, 0)
    dist.destroy_process_group()


def check_errors(buffer):
    x = torch.zeros(2, 512, dtype=torch.bfloat16, device=DEVICE)
    experts = torch.zeros(2, 1, dtype=nixl_ep.topk_idx_t, device=DEVICE)

    def bad_index():
        buffer.dispatch(x, experts + EXPERTS, 2)
        mask_of(buffer)  # on a GPU, the call after the kernel reports it
        buffer.barrier()

    for call, words in [
        (bad_index, "picks expert 3"),
        (lambda: buffer.dispatch(x.half(), experts, 2), "must be torch.bfloat16"),
        (lambda: buffer.dispatch(x, experts.to("meta"), 2), "is on meta"),
        (lambda: buffer.dispatch(x, experts, 2, num_experts=4), "not a multiple of 3"),
        (lambda: buffer.dispatch(x, experts, 2, num_experts=15), "for 5 ranks"),
        (lambda: buffer.dispatch(x, experts, 2, use_ue8m0=True), "needs round_scale"),
        (lambda: buffer.update_memory_buffers(4, 3, 1 << 20), "allocated once"),
        (lambda: buffer.update_mask_buffer(0, True), "cannot mask itself"),
        (lambda: buffer.update_mask_buffer(1), "not connected"),
        (lambda: buffer.disconnect_ranks([]), "no ranks"),
        (lambda: buffer.query_mask_buffer(experts), "must have shape"),
        (lambda: nixl_ep.Buffer().barrier(), "update_memory_buffers first"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            call()
    hook = buffer.dispatch(x, experts, 2, return_recv_hook=True)[-1]
    with pytest.raises(RuntimeError, match="call its hook"):
        buffer.dispatch(x, experts, 2)
    hook()
    with pytest.raises(RuntimeError, match="called once"):
        hook()
    with pytest.raises(AssertionError, match="explicitly_destroy"):
        nixl_ep.Buffer().destroy()
    layer(buffer, [0])
