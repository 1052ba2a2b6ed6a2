import contextlib
import ctypes
import gc
import mmap
import weakref

import numpy as np
import pytest
from processes import PATIENCE, POOL_SIZE, pattern

import towline


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


class OldDLPack:
    def __init__(self, array):
        self.__dlpack__ = lambda: array.__dlpack__()


@pytest.mark.parametrize(
    "wrap",
    [
        memoryview,
        lambda buffer: np.frombuffer(buffer, "datetime64[s]").reshape(2, 4),
        lambda buffer: (ctypes.c_char * 64).from_buffer(buffer),
        lambda buffer: OnlyDLPack(np.frombuffer(buffer, np.float16).reshape(4, 1, 8)),
        lambda buffer: OldDLPack(np.frombuffer(buffer, np.float32)),
    ],
)
def test_each_protocol_gives_the_objects_own_memory(agent, peer, wrap):
    buffer = bytearray(64)
    agent.read(peer["pool"][:64], into=agent.register(wrap(buffer))).wait(PATIENCE)
    assert buffer == pattern(POOL_SIZE)[:64].tobytes()


def frozen_array():
    array = np.zeros(8, np.uint8)
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytes(8),
        frozen_array,
        lambda: OnlyDLPack(frozen_array()),
        lambda: mmap.mmap(-1, 8, prot=mmap.PROT_READ),
    ],
)
def test_immutable_memory_is_read_only(agent, peer, make):
    region = agent.register(make())
    assert region.read_only
    with pytest.raises(towline.DeniedError, match="read-only"):
        agent.read(peer["pool"][:8], into=region)


@pytest.mark.parametrize("view", [np.zeros((4, 4)).T, np.zeros(8)[::2], np.zeros(8)[::-1]])
@pytest.mark.parametrize("wrap", [np.asarray, OnlyDLPack])
def test_memory_that_is_not_row_major_is_refused(agent, view, wrap):
    with pytest.raises(towline.InvalidError, match="not contiguous"):
        agent.register(wrap(view))


def test_what_cannot_be_registered(agent):
    with pytest.raises(TypeError, match="cannot register a list"):
        agent.register([1, 2])
    on_tpu = {"data_ptr": 0, "untyped_storage": 0, "device": type("Device", (), {"type": "xla"})}
    with pytest.raises(towline.UnsupportedError, match="not on the host, CUDA or ROCm"):
        agent.register(type("Tensor", (), on_tpu)())
    for dtype in (object, [("size", int), ("owner", object)]):
        with pytest.raises(towline.InvalidError, match="references to objects"):
            agent.register(np.zeros(4, dtype))
    with pytest.raises(towline.RangeError, match="not all mapped"):
        agent.register_address(4096, 16)
    with pytest.raises(towline.RangeError):
        agent.register_address(-1, 16)
    agent.register(b"", name="twice")
    with pytest.raises(towline.InvalidError, match="'twice' is registered already"):
        agent.register(b"x", name="twice")
    assert agent.stats()["regions"] == 1


@pytest.mark.parametrize("end", ["deregister", "close"])
def test_memory_is_kept_alive_exactly_while_registered(agent, end):
    array = np.zeros(8)
    alive = weakref.ref(array)
    agent.register(array, name="kept")
    del array
    gc.collect()
    assert alive() is not None
    agent["kept"].deregister() if end == "deregister" else agent.close()
    assert alive() is None


@pytest.mark.parametrize("count", [0, 3, 2000])  # a long list is checked in another way
def test_many_ranges_are_registered_all_or_none(agent, peer, count):
    pool, frozen = np.zeros(2 * count, np.uint8), mmap.mmap(-1, 8, prot=mmap.PROT_READ)
    addresses = pool.ctypes.data + 2 * np.arange(count)
    for bad, error in [
        (4096, towline.RangeError),
        (np.frombuffer(frozen, np.uint8).ctypes.data, towline.DeniedError),
    ]:
        with pytest.raises(error):
            agent.register_addresses([*addresses, bad], 2)
    assert agent.stats()["regions"] == 0
    regions = agent.register_addresses(addresses, 2)
    assert [(region.address, region.nbytes) for region in regions] == [(at, 2) for at in addresses]
    for region in list(regions)[-1:]:
        agent.read(peer["pool"][:2], into=region).wait(PATIENCE)
        assert np.array_equal(pool[-2:], pattern(POOL_SIZE)[:2])
        regions[-1].deregister()
    assert agent.stats()["regions"] == max(count - 1, 0)


def test_a_registered_buffer_cannot_move(agent):
    buffer = bytearray(8)
    with agent.register(buffer) as region, pytest.raises(BufferError):
        buffer.extend(bytes(1 << 20))
    region.deregister()
    buffer.extend(b"now it can")


def test_metadata_is_refreshed_in_place(agent, remote, peer):
    ours = agent.register(bytearray(4))
    stale = peer["pool"][:4]
    remote.execute("extra = agent.register(b'more', name='extra'); region.deregister()")
    with pytest.raises(towline.StaleError, match="region 'pool' is no longer registered"):
        agent.read(stale, into=ours).wait(PATIENCE)
    assert agent.connect(remote.evaluate("agent.metadata([extra])")) == peer
    assert [region.name for region in peer.regions] == ["pool", "extra"]
    agent.connect(remote.evaluate("agent.metadata()"))
    assert ("pool" in peer, "extra" in peer) == (False, True)
    with pytest.raises(KeyError, match="'far' has no region 'pool'"):
        peer["pool"]
    with pytest.raises(towline.InvalidError, match="only 'far' can deregister"):
        peer["extra"].deregister()
    agent.read(peer["extra"], into=ours).wait(PATIENCE)


def test_bad_metadata_changes_nothing(agent, remote):
    good = remote.evaluate("agent.metadata()")
    flipped = good[:40] + bytes([good[40] ^ 1]) + good[41:]
    for bad, named in [(good[:-1], "cut short"), (flipped, "damaged"), (b"nixl", "not Towline")]:
        with pytest.raises(towline.MetadataError, match=named):
            agent.connect(bad)
    assert agent.stats()["peers"] == 0
    assert agent.connect(good).ping().wait(PATIENCE).transport == "shm"


def test_without_a_gpu_a_request_for_one_names_what_is_missing(agent):
    with contextlib.suppress(towline.UnsupportedError):
        pytest.skip(f"this machine has {towline.gpu_runtime()}")
    with pytest.raises(towline.UnsupportedError, match=r"CUDA: .* HIP: "):
        agent.register_address(4096, 8, gpu=0)
    pool = agent.register(bytearray(b"ab"))
    with pytest.raises(towline.UnsupportedError, match="no GPU runtime"):
        agent.copy(pool[:1], pool[1:], after=(0, 0))
    assert agent.copy(pool[:1], pool[1:]).wait().bytes_done == 1
