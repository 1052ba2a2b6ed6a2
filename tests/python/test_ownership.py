"""Registration holds the object that really owns the memory, and does not hold it for ever."""

import ctypes
import gc
import mmap
import os
import weakref
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest
from processes import PATIENCE, POOL_SIZE, pattern, run_script

import towline

SIZE = 1 << 16


def plain_array(buffer):
    return np.ndarray(SIZE, np.uint8, buffer=buffer)


def by_address(buffer):
    return (ctypes.c_char * SIZE).from_address(plain_array(buffer).ctypes.data)


WRAPPERS = [
    memoryview,
    plain_array,
    lambda buffer: np.frombuffer(buffer, np.uint8),
    lambda buffer: plain_array(memoryview(buffer))[8:].view(np.int16),
    lambda buffer: memoryview(plain_array(buffer)),
    lambda buffer: np.lib.stride_tricks.as_strided(plain_array(buffer)),
    lambda buffer: (ctypes.c_char * SIZE).from_buffer(plain_array(buffer)),
    lambda buffer: (ctypes.c_int * 8 * 2).from_buffer(plain_array(buffer))[1],
]


@pytest.mark.parametrize(
    "wrap", [*WRAPPERS, by_address, lambda buffer: np.from_dlpack(plain_array(buffer))]
)
def test_a_mapping_stays_open_while_a_view_of_it_is_registered(agent, wrap):
    mapping = mmap.mmap(-1, SIZE)
    with agent.register(wrap(mapping)):
        for free in (mapping.close, lambda: mapping.resize(4096)):
            with pytest.raises(BufferError):
                free()
    mapping.close()


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_an_owner_cannot_be_resized_while_a_view_of_it_is_registered(agent, wrap):
    buffer, array = bytearray(SIZE), np.zeros(SIZE, np.uint8)
    with agent.register(wrap(buffer)), pytest.raises(BufferError):
        buffer.clear()
    with agent.register(wrap(array)), pytest.raises(ValueError, match="cannot resize"):
        array.resize(1 << 24, refcheck=False)
    buffer.clear()
    array.resize(1 << 24, refcheck=False)


def test_a_mapped_file_stays_open(agent, tmp_path):
    array = np.memmap(tmp_path / "kv", np.uint8, "w+", shape=SIZE)
    with agent.register(array[8:]), pytest.raises(BufferError):
        array.base.close()


def test_shared_memory_outlives_its_close(agent, peer):
    shared = SharedMemory(create=True, size=SIZE)
    shared.unlink()
    array = plain_array(shared.buf)
    with agent.register(array) as region:
        with pytest.raises(BufferError):
            shared.close()
        agent.read(peer["pool"][:SIZE], into=region).wait(PATIENCE)
        assert np.array_equal(array, pattern(POOL_SIZE)[:SIZE])
    shared.close()


def test_a_view_whose_owner_has_let_go_is_refused(agent):
    mapping, buffer = mmap.mmap(-1, SIZE), bytearray(SIZE)
    views = {"mmap": plain_array(mapping), "bytearray": plain_array(buffer)}
    mapping.close()
    buffer.clear()
    for kind in views:
        with pytest.raises(towline.InvalidError, match=f"the {kind} .* closed or resized"):
            agent.register(views[kind])


@pytest.mark.parametrize("wrap", [lambda buffer: buffer, memoryview])
@pytest.mark.parametrize(
    ("base", "arguments"), [(bytearray, [8]), (np.ndarray, [8]), (ctypes.c_char * 8, [])]
)
def test_a_buffer_that_refers_to_its_agent_is_collected_once_that_is_closed(base, arguments, wrap):
    seen = []
    kind = type("Buffer", (base,), {"__del__": lambda self: seen.append(repr(self.agent))})
    buffer = kind(*arguments)
    buffer.agent = towline.Agent("cyclic")
    buffer.agent.register(wrap(buffer))
    alive = weakref.ref(buffer.agent)
    del buffer
    gc.collect()
    assert (alive(), seen) == (None, ["<Agent 'cyclic' closed>"])


def test_the_agent_is_closed_before_what_it_keeps_is_finalised():
    class Allocation:
        def __del__(self):
            seen.append(repr(self.agent))

    seen, array, keep = [], np.zeros(8), Allocation()
    keep.agent = towline.Agent("cyclic")
    keep.agent.register_address(array.ctypes.data, 8, keep=keep)
    del keep
    gc.collect()
    assert seen == ["<Agent 'cyclic' closed>"]


def test_the_agent_is_closed_before_a_weak_finaliser_frees_its_memory(agent):
    def try_to_reach():
        with pytest.raises(towline.LinkError):
            peer.ping().wait(PATIENCE)
        seen.append("closed")

    seen, buffer = [], (ctypes.c_char * 8)()
    weakref.finalize(buffer, try_to_reach)
    buffer.agent = towline.Agent("cyclic")
    buffer.agent.register(buffer)
    peer = agent.connect(buffer.agent.metadata())
    del buffer
    gc.collect()
    assert seen == ["closed"]


def test_handles_are_freed_as_the_interpreter_ends():
    script = """
import sys, towline
sys.stderr = sys.stdout
agent = towline.Agent("last")
agent.register(memoryview(cyclic := type("Buffer", (bytearray,), {})(8)))
cyclic.handles = agent, agent.lease(agent.register(towline.allocate(8)), 9), agent.as_peer.ping()
"""
    assert run_script(script) == ""


def test_many_allocations_hold_few_descriptors_and_all_work(agent):
    before = len(os.listdir("/proc/self/fd"))
    blocks = [towline.allocate(64) for _ in range(3000)]
    assert len(os.listdir("/proc/self/fd")) <= before + 128
    blocks[0][:] = bytes(range(64))
    first, last = agent.register(blocks[0]), agent.register(blocks[-1])
    agent.copy(first, into=last).wait()
    assert bytes(blocks[-1]) == bytes(range(64))
