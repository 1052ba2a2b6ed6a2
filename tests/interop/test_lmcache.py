"""LMCache's NIXL storage on POSIX: the in-process backend, and the cache server's L2 adapters.

Without a GPU, LMCache itself puts ordinary memory where it would pin some.
"""

import asyncio
import contextlib
import gc
import mmap
import os
import threading

import psutil
import pytest
import torch
from checks import assert_runs_on_towline, eventually
from lmcache.inprocess.v1.config import LMCacheEngineConfig
from lmcache.inprocess.v1.metadata import LMCacheMetadata
from lmcache.inprocess.v1.storage_backend import CreateStorageBackends
from lmcache.utils import CacheEngineKey
from lmcache.v1.distributed.api import ObjectKey
from lmcache.v1.distributed.internal_api import L1MemoryDesc
from lmcache.v1.distributed.l2_adapters import create_l2_adapter
from lmcache.v1.distributed.l2_adapters.nixl_store_dynamic_l2_adapter import (
    DynamicNixlStoreL2AdapterConfig,
)
from lmcache.v1.distributed.l2_adapters.nixl_store_l2_adapter import NixlStoreL2AdapterConfig
from lmcache.v1.memory_allocators.tensor_memory_allocator import TensorMemoryAllocator

KV_SHAPE = (4, 2, 256, 2, 64)  # layers, K and V, tokens, heads, head size
CHUNK_BYTES = 2 * torch.Size(KV_SHAPE).numel()
METADATA = LMCacheMetadata(
    model_name="org/model",
    world_size=1,
    local_world_size=1,
    worker_id=0,
    local_worker_id=0,
    kv_dtype=torch.bfloat16,
    kv_shape=KV_SHAPE,
)
STATIC = {"nixl_pool_size": 8}
DYNAMIC = {"nixl_pool_size": 0}
MODES = {"static": STATIC, "dynamic": DYNAMIC, "async": {**DYNAMIC, "nixl_async_put": True}}
every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


@pytest.fixture(autouse=True)
def no_usage_statistics(monkeypatch):
    monkeypatch.setenv("LMCACHE_TRACK_USAGE", "false")


@pytest.fixture
def loop():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield loop
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture(params=[False, True], ids=["buffered", "direct"])
def is_direct(request):
    return request.param


@pytest.fixture
def opened(is_direct, loop, tmp_path):
    @contextlib.contextmanager
    def opened(mode):
        config = LMCacheEngineConfig.from_defaults(
            chunk_size=KV_SHAPE[2],
            local_cpu=False,
            max_local_cpu_size=32 * CHUNK_BYTES / 2**30,
            save_unfull_chunk=False,
            nixl_buffer_device="cpu",
            extra_config={
                "enable_nixl_storage": True,
                "nixl_backend": "POSIX",
                "nixl_path": str(tmp_path),
                "use_direct_io": is_direct,
                **mode,
            },
        )
        config.validate()
        backends = CreateStorageBackends(config, METADATA, loop)
        try:
            assert_runs_on_towline(os.getpid())
            yield backends["NixlStorageBackend"]
        finally:
            for backend in reversed(backends.values()):
                backend.close()

    yield opened
    gc.collect()  # LMCache warns of each page that it never used; now, pytest captures that


def keys(numbers):
    return [CacheEngineKey(METADATA.model_name, 1, 0, n, METADATA.kv_dtype) for n in numbers]


def pattern(number):
    generator = torch.Generator().manual_seed(number)
    return torch.randint(256, (CHUNK_BYTES,), dtype=torch.uint8, generator=generator)


def bytes_of(chunk):
    return chunk.tensor.view(torch.uint8).flatten()


def release(chunks):
    """Wiped, or a read that moved nothing could find the right bytes in a recycled page."""
    for chunk in chunks:
        bytes_of(chunk).zero_()
        chunk.ref_count_down()


def put(backend, numbers):
    chunks = backend.batched_allocate(
        METADATA.get_shapes(), METADATA.get_dtypes(), len(numbers), busy_loop=False
    )
    for number, chunk in zip(numbers, chunks, strict=True):
        bytes_of(chunk).copy_(pattern(number))
    backend.batched_submit_put_task(keys(numbers), chunks)
    eventually(lambda: not any(map(backend.exists_in_put_tasks, keys(numbers))))
    release(chunks)


def assert_holds(backend, numbers):
    assert backend.batched_contains(keys(numbers)) == len(numbers)
    chunks = backend.batched_get_blocking(keys(numbers))
    for number, chunk in zip(numbers, chunks, strict=True):
        assert bytes_of(chunk).equal(pattern(number))
    release(chunks)


@every_mode
def test_batch_comes_back(opened, mode, tmp_path):
    with opened(mode) as backend:
        put(backend, range(6))
        assert_holds(backend, [4, 0, 5, 2, 1, 3])
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) == 6 * CHUNK_BYTES


@every_mode
def test_miss(opened, mode):
    with opened(mode) as backend:
        put(backend, [0, 1])
        [absent] = keys([2])
        assert not backend.contains(absent)
        assert backend.get_blocking(absent) is None
        assert backend.batched_contains(keys([0, 2, 1])) == 1
        assert_holds(backend, [0, 1])


def test_full_pool_evicts_the_least_recently_used(opened, tmp_path):
    with opened(STATIC) as backend:
        put(backend, range(8))
        assert_holds(backend, [0, 1])
        put(backend, [8, 9, 10])
        assert not any(map(backend.contains, keys([2, 3, 4])))
        assert_holds(backend, [0, 1, *range(5, 11)])
    assert len(list(tmp_path.iterdir())) == 8


def test_reused_descriptor_numbers_name_their_new_files(opened, tmp_path):
    """Each batch opens and closes its files, so the kernel hands out the same numbers."""
    with opened(DYNAMIC) as backend:
        for first in range(0, 40, 4):
            put(backend, range(first, first + 4))
        for first in range(10):
            assert_holds(backend, range(first, 40, 10))
        assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]


def test_files_outlive_the_backend(opened):
    with opened(DYNAMIC) as backend:
        put(backend, range(3))
    with opened(DYNAMIC) as backend:
        assert_holds(backend, range(3))


def test_truncated_file_is_a_miss(opened, tmp_path):
    with opened(DYNAMIC) as backend:
        put(backend, [0])
        [file] = tmp_path.iterdir()
        os.truncate(file, CHUNK_BYTES // 2)
        assert backend.batched_get_blocking(keys([0])) == [None]
        put(backend, [0])
        assert_holds(backend, [0])


def outcome(query, *arguments):
    """An adapter gives each result once."""
    results = []

    def has_come():
        results.append(query(*arguments))
        return results[-1] not in (None, {})

    eventually(has_come)
    return results[-1]


@pytest.mark.parametrize(
    "kind", [NixlStoreL2AdapterConfig, DynamicNixlStoreL2AdapterConfig], ids=["static", "dynamic"]
)
def test_l2_adapter(kind, is_direct, tmp_path):
    """These move a chunk as many pages, and the static one lets it straddle two files."""
    memory = torch.frombuffer(mmap.mmap(-1, 8 * CHUNK_BYTES), dtype=torch.uint8)
    allocator = TensorMemoryAllocator(memory, mmap.PAGESIZE)
    chunks = allocator.batched_allocate(METADATA.get_shapes(), METADATA.get_dtypes(), 8)
    sources, targets = chunks[:4], chunks[4:]
    for number, chunk in enumerate(sources):
        bytes_of(chunk).copy_(pattern(number))
    names = [ObjectKey(bytes([number]) * 32, METADATA.model_name, 0) for number in range(5)]
    parameters = {
        "file_path": str(tmp_path),
        "file_size": str(3 * CHUNK_BYTES // 2),
        "max_capacity_gb": "1",
        "use_direct_io": str(is_direct),
    }
    config = kind.from_dict({"backend": "POSIX", "backend_params": parameters, "pool_size": 4})
    registered = L1MemoryDesc(memory.data_ptr(), len(memory), mmap.PAGESIZE)
    with contextlib.closing(create_l2_adapter(config, registered)) as adapter:
        assert_runs_on_towline(os.getpid())
        task = adapter.submit_store_task(names[:4], sources)
        assert outcome(adapter.pop_completed_store_tasks)[task].is_successful()

        task = adapter.submit_lookup_and_lock_task(names, {})
        hits = outcome(adapter.query_lookup_and_lock_result, task)
        assert [hits.test(number) for number in range(5)] == [True] * 4 + [False]

        order = [2, 0, 3, 1]
        task = adapter.submit_load_task([names[number] for number in order], targets)
        assert outcome(adapter.query_load_result, task).popcount() == 4
        for number, chunk in zip(order, targets, strict=True):
            assert bytes_of(chunk).equal(pattern(number))
    release(chunks)
