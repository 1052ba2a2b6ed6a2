"""SGLang's HiCacheNixl on POSIX, over SGLang's own host pool.

Only the batch_*_v1 calls are driven: HiCacheNixl's older get and set raise NotImplementedError.
The pool's layout decides whether those copy through a bounce buffer or move pages in place.
"""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from checks import assert_runs_on_towline
from sglang.srt.mem_cache.device_pool_info import KVBufferLayout, KVBuffers, MHABufferInfo
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.storage.nixl.hicache_nixl import HiCacheNixl

LAYERS, HEADS, HEAD_SIZE, PAGE_TOKENS, PAGES = 4, 2, 64, 16, 64
DTYPE = torch.bfloat16
PAGE_BYTES = 2 * LAYERS * HEADS * HEAD_SIZE * PAGE_TOKENS * DTYPE.itemsize
IS_ZERO_COPY = {"layer_first": False, "page_first": True, "page_first_direct": True}


def host_pool(layout):
    """CPU tensors stand in for the GPU's cache, of which the host pool only takes the shape."""
    k, v = map(tuple, torch.zeros(2, LAYERS, PAGE_TOKENS, HEADS, HEAD_SIZE, dtype=DTYPE))
    k_table, v_table = (torch.tensor([layer.data_ptr() for layer in half]) for half in (k, v))
    device_cache = MHABufferInfo(
        buffers=KVBuffers(
            k=k, v=v, layout=KVBufferLayout.NHD, k_data_ptrs=k_table, v_data_ptrs=v_table
        ),
        page_size=PAGE_TOKENS,
        head_num=HEADS,
        head_dim=HEAD_SIZE,
        v_head_dim=HEAD_SIZE,
        dtype=DTYPE,
        device=torch.device("cpu"),
    )
    return MHATokenToKVPoolHost(
        device_cache,
        host_to_device_ratio=PAGES,
        host_size=0,
        page_size=PAGE_TOKENS,
        layout=layout,
        pin_memory=False,  # pinning needs a GPU
        device_capacity_tokens=PAGE_TOKENS,
        start_layer=0,
        end_layer=LAYERS,
    )


@pytest.fixture(params=IS_ZERO_COPY)
def layout(request):
    return request.param


@pytest.fixture(params=[{}, {"use_direct_io": False}], ids=["direct", "buffered"])
def opened(request, layout, tmp_path):
    @contextlib.contextmanager
    def opened():
        config = HiCacheStorageConfig(
            tp_rank=0,
            tp_size=1,
            pp_rank=0,
            pp_size=1,
            attn_cp_rank=0,
            attn_cp_size=1,
            is_mla_model=False,
            enable_storage_metrics=False,
            is_page_first_layout=layout == "page_first",
            model_name="org/model",
            # On a disk that is nearly full, the cleaner would delete what the tests store.
            extra_config={"l3_cleaner_enabled": False, **request.param},
        )
        with contextlib.closing(HiCacheNixl(config, str(tmp_path))) as cache:
            cache.register_mem_pool_host(host_pool(layout))
            assert_runs_on_towline(os.getpid())
            # HiCache probes for each of these, and carries on without it.
            assert cache.backend_selector.backend_name == "POSIX"
            assert cache.registry.path_mode
            assert cache.file_manager.use_direct_io == request.param.get("use_direct_io", True)
            assert cache.is_zero_copy == IS_ZERO_COPY[layout]
            yield cache

    return opened


@pytest.fixture
def cache(opened):
    with opened() as cache:
        yield cache


def keys(numbers):
    return [f"{number:064x}" for number in numbers]


def tokens_of(pages):
    return torch.cat([torch.arange(PAGE_TOKENS) + page * PAGE_TOKENS for page in pages])


def pattern(number):
    generator = torch.Generator().manual_seed(number)
    return torch.randint(256, (PAGE_BYTES,), dtype=torch.uint8, generator=generator)


def stored_files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def put(cache, numbers):
    """From the pool's first pages, which no read goes to."""
    for page, number in enumerate(numbers):
        cache.mem_pool_host.set_from_flat_data_page(page * PAGE_TOKENS, pattern(number).view(DTYPE))
    pages = range(len(numbers))
    assert cache.batch_set_v1(keys(numbers), tokens_of(pages)) == [True] * len(numbers)


def last_pages(count):
    return range(PAGES - 1, PAGES - 1 - 2 * count, -2)


def get(cache, numbers):
    return cache.batch_get_v1(keys(numbers), tokens_of(last_pages(len(numbers))))


def assert_holds(cache, numbers):
    assert cache.batch_exists(keys(numbers)) == len(numbers)
    assert get(cache, numbers) == [True] * len(numbers)
    for number, page in zip(numbers, last_pages(len(numbers)), strict=True):
        found = cache.mem_pool_host.get_data_page(page * PAGE_TOKENS, flat=True)
        assert found.view(torch.uint8).equal(pattern(number))


def test_batch_comes_back(cache, tmp_path):
    put(cache, range(6))
    assert_holds(cache, [4, 0, 5, 2, 1, 3])
    assert sum(file.stat().st_size for file in stored_files(tmp_path)) == 6 * PAGE_BYTES


def test_miss(cache, tmp_path):
    put(cache, [0, 1])
    files = stored_files(tmp_path)
    assert not cache.exists(*keys([2]))
    assert cache.batch_exists(keys([0, 2, 1])) == 1
    assert get(cache, [0, 2]) == [False, False]
    assert stored_files(tmp_path) == files
    assert_holds(cache, [0, 1])


def test_truncated_file_fails_the_read(cache, tmp_path):
    put(cache, [0])
    os.truncate(stored_files(tmp_path)[0], 4096)
    assert get(cache, [0]) == [False]
    put(cache, [0])
    assert_holds(cache, [0])


def test_files_outlive_the_cache(opened):
    with opened() as cache:
        put(cache, range(3))
    with opened() as cache:
        assert_holds(cache, range(3))


def test_backup_and_prefetch_threads_share_the_agent(cache, tmp_path):
    def back_up():
        for first in range(8, 88, 4):
            put(cache, range(first, first + 4))

    put(cache, range(8))
    with ThreadPoolExecutor(1) as pool:
        backup = pool.submit(back_up)
        for turn in range(20):
            assert_holds(cache, range(turn % 2, 8, 2))
        backup.result()
    for first in range(8, 88, 16):
        assert_holds(cache, range(first, first + 16))
    assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]
