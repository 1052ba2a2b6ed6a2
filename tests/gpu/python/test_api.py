"""GPU memory in one process: what can be registered, stores, views, and the nixl package."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import pytest
from arrays import download, new_stream, upload
from remote import PATIENCE

import towline
from nixl._api import nixl_agent, nixl_agent_config
from nixl._bindings import nixlBackendError, nixlNotFoundError

SIZE = 3 << 20
DATA = random.Random(0).randbytes(SIZE)


@pytest.fixture
def agent():
    with towline.Agent("near") as near:
        yield near


def test_the_runtime_says_which_it_is_and_why():
    upload(b"the framework comes first")
    runtime = towline.gpu_runtime()
    assert runtime.name in ("cuda", "hip")
    assert runtime.count >= 1
    assert "already" in runtime.explanation


def test_the_kernel_copies_at_any_alignment(agent):
    source, destination, expected = upload(DATA[:70_000]), upload(bytes(70_000)), bytearray(70_000)
    out_of, into = agent.register(source), agent.register(destination)
    for size in (1, 17, 255, 4099):
        for shift in range(16):
            starts = [70_000 - size - n * (size + 1) for n in range(16)]
            sources = [n * size + shift for n in range(16)]
            agent.copy(out_of.ranges(sources, size), into.ranges(starts, size)).wait(PATIENCE)
            for to, start in zip(starts, sources, strict=True):
                expected[to : to + size] = DATA[start : start + size]
            assert download(destination) == expected


def as_cupy(tensor):
    return SimpleNamespace(__dlpack__=tensor.__dlpack__, __dlpack_device__=tensor.__dlpack_device__)


def as_jax(tensor):
    return SimpleNamespace(**vars(as_cupy(tensor)), block_until_ready=lambda: None)


def as_numba(tensor):
    return SimpleNamespace(__cuda_array_interface__=tensor.__cuda_array_interface__)


@pytest.mark.parametrize("disguise", [lambda tensor: tensor, as_cupy, as_jax, as_numba])
def test_arrays_are_found_through_each_protocol(agent, disguise):
    tensor, copy = upload(DATA), bytearray(SIZE)
    region = agent.register(disguise(tensor))
    assert (region.gpu, region.address, region.nbytes) == (0, tensor.data_ptr(), SIZE)
    assert region.read_only == (disguise is as_jax)
    assert "on GPU 0" in repr(region)
    agent.copy(region, agent.register(copy)).wait(PATIENCE)
    assert copy == DATA


def test_mistakes_are_named(agent):
    tensor, on_host = upload(DATA), agent.register(bytearray(SIZE))
    with pytest.raises(towline.InvalidError, match="it is on GPU 0"):
        agent.register_address(tensor.data_ptr(), SIZE)
    with pytest.raises(towline.InvalidError, match="host memory"):
        agent.register_address(on_host.address, SIZE, gpu=0)
    for number in (-1, 63, 64):
        with pytest.raises(towline.InvalidError, match=f"no GPU {number}"):
            agent.register_address(tensor.data_ptr(), SIZE, gpu=number)
    strided = tensor.__cuda_array_interface__ | {"shape": (8,), "strides": (2,)}
    with pytest.raises(towline.InvalidError, match="not contiguous"):
        agent.register(SimpleNamespace(__cuda_array_interface__=strided))
    with pytest.raises(TypeError, match="takes a stream"):
        agent.copy(agent.register(tensor), on_host, after="later")
    with pytest.raises(towline.InvalidError, match="gpu, handle"):
        agent.copy(on_host[:8], on_host[8:16], after=0)
    assert agent.stats()["live_transfers"] == 0


def test_a_stream_can_be_named_in_each_way(agent):
    source, into, stream = agent.register(upload(DATA)), upload(bytes(SIZE)), new_stream()
    handle = stream.cuda_stream
    copy = agent.prepare(source, agent.register(into))
    for after in (
        stream,
        handle,
        (0, handle),
        SimpleNamespace(ptr=handle, device_id=0),
        SimpleNamespace(__cuda_stream__=lambda: (0, handle)),
        None,
    ):
        upload(bytes(SIZE), into)
        copy.post(after=after).wait(PATIENCE)
        assert download(into) == DATA


@pytest.mark.parametrize("gpudirect", [False, True])
@pytest.mark.parametrize("size", [1000, 4096, 1 << 20])
def test_files_take_and_give_gpu_memory(agent, tmp_path, gpudirect, size):
    order = random.Random(size).sample(range(SIZE // size), SIZE // size)
    store, back = agent.open_store("file", gpudirect=gpudirect), upload(bytes(SIZE))
    file = store.register(tmp_path / "pool", SIZE, create=True).blocks(size)
    write = agent.write(agent.register(upload(DATA)).blocks(size)[order], into=file).wait(PATIENCE)
    expected = b"".join(DATA[n * size : (n + 1) * size] for n in order)
    assert (tmp_path / "pool").read_bytes() == expected
    agent.read(file, into=agent.register(back).blocks(size)[order]).wait(PATIENCE)
    assert download(back)[: len(expected)] == DATA[: len(expected)]
    assert ("cuFile" in store.explanation or "staged" in store.explanation) == gpudirect
    assert write.bytes_mapped <= SIZE * (gpudirect and size == 1 << 20)


@pytest.mark.parametrize(("transport", "proxied"), [("shm", 0), ("tcp", 3)])
def test_a_view_lists_blocks_and_holes(agent, transport, proxied):
    own = agent.register(upload(DATA))
    with towline.Agent("far", transports=transport) as far:
        far.register(upload(DATA), "pool")
        theirs = agent.connect(far.metadata())["pool"]
        with agent.view([own, None, theirs.blocks(1 << 20)]) as view:
            assert (len(view), view.gpu, view.proxied) == (5, 0, proxied)
            assert view.handle
            assert ("'far'" in view.explanation) == bool(proxied)
        with pytest.raises(towline.ClosedError):
            _ = view.handle


def test_threads_may_race_to_release_a_view(agent):
    def use(view, barrier):
        barrier.wait(PATIENCE)
        with suppress(towline.ClosedError):
            assert view.handle
        view.release()

    own = agent.register(upload(DATA))
    with ThreadPoolExecutor(4) as pool:
        for _ in range(100):
            view = agent.view([own])
            list(pool.map(use, [view] * 4, [threading.Barrier(4)] * 4))
            with pytest.raises(towline.ClosedError):
                _ = view.handle


def finish(agent, handle):
    state = agent.transfer(handle)
    while state == "PROC":
        state = agent.check_xfer_state(handle)
    assert state == "DONE"


def test_nixl_moves_vram_and_makes_views(caplog):
    near, far = nixl_agent("near"), nixl_agent("far")
    ours, theirs = upload(bytes(SIZE)), upload(DATA)
    assert "VRAM_SEG" in near.get_plugin_mem_types("UCX")
    registration = near.register_memory(ours)
    far.register_memory([(theirs.data_ptr(), SIZE, 5, "")], "cuda")
    assert "given as device 5 is on GPU 0" in caplog.text
    name = near.add_remote_agent(far.get_agent_metadata())
    descs = near.get_xfer_descs(ours), near.get_xfer_descs([(theirs.data_ptr(), SIZE, 5)], "VRAM")
    finish(near, near.initialize_xfer("READ", *descs, name))
    assert download(ours) == DATA

    remote = [(0, 0, 0, "NULL_AGENT"), (theirs.data_ptr(), SIZE, 0, "far")]
    views = near.prep_mem_view(descs[0]), near.prep_mem_view(near.get_remote_descs(remote, "VRAM"))
    assert len(set(views)) == 2
    for view in views:
        near.release_mem_view(view)
    for refused in (remote[:1], [(theirs.data_ptr(), 8, 0, "stranger")]):
        with pytest.raises(nixlNotFoundError):
            near.prep_mem_view(near.get_remote_descs(refused, "VRAM"))
    near.deregister_memory(registration)
    with pytest.raises(nixlBackendError, match="it is on GPU 0"):
        near.register_memory([(ours.data_ptr(), SIZE, 0, "")], "DRAM")


def test_nixl_keeps_memory_private_in_vllms_sleep_mode():
    near, far = nixl_agent("near"), nixl_agent("far", nixl_agent_config(backends=[]))
    far.create_backend("UCX", {"engine_config": "RCACHE_ENABLE=n,TLS=^cuda_ipc"})
    ours, theirs = upload(bytes(SIZE)), upload(DATA)
    near.register_memory(ours)
    far.register_memory(theirs)
    name = near.add_remote_agent(far.get_agent_metadata())
    finish(near, near.initialize_xfer("READ", *map(near.get_xfer_descs, (ours, theirs)), name))
    assert download(ours) == DATA
    assert "gpu_ipc" in near.agent.engine.peer("far").explanation


@pytest.mark.parametrize("backend", ["GDS", "GDS_MT", "POSIX"])
def test_nixl_stores_vram_in_files(tmp_path, backend):
    agent, tensor = nixl_agent("near", nixl_agent_config(backends=[backend])), upload(DATA)
    agent.register_memory(tensor)
    file = agent.register_memory([(0, SIZE, 1, f"rw,create:{tmp_path}/file")], "FILE")
    finish(agent, agent.initialize_xfer("WRITE", agent.get_xfer_descs(tensor), file.trim(), "near"))
    assert (tmp_path / "file").read_bytes() == DATA
