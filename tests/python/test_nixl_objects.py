"""What NIXL's clients rely on silently: names, handles, descriptor lists and telemetry."""

import gc
import importlib.metadata
import json
import os
import pickle
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nixl_support import BLOCK, descs_of
from nixl_surface import surface

import nixl


@pytest.fixture(scope="module")
def alone():
    return nixl.nixl_agent("alone")


def test_every_name_and_signature_of_nixl_is_there():
    theirs = json.loads(Path(__file__).with_name("nixl_surface.json").read_text())
    ours = surface()
    assert {name: ours.get(name, "missing") for name in theirs} == theirs


@pytest.mark.parametrize("name", ["nixl_cu12", "nixl_cu13", "nixl_rocm"])
def test_the_distribution_and_its_other_names(name):
    api, bindings = (importlib.import_module(f"{name}.{part}") for part in ("_api", "_bindings"))
    assert importlib.metadata.version("nixl") == nixl.__version__ == "1.5.2+towline"
    assert "Not NVIDIA's" in importlib.metadata.metadata("nixl")["Summary"]
    assert api.nixl_agent is importlib.import_module(name).nixl_agent is nixl._api.nixl_agent
    assert not [path for path in importlib.metadata.files("nixl") if "mooncake" in str(path)]
    assert bindings.nixlXferTelemetry is nixl._api.nixlBind.nixlXferTelemetry


def test_backends_and_what_is_not_supported(alone):
    agent = nixl.nixl_agent("a", nixl.nixl_agent_config(backends=["HF3FS", "UCX"]))
    assert list(agent.backends) == ["UCX"]
    assert "HF3FS" not in agent.get_plugin_list()
    with pytest.raises(nixl.nixlNotFoundError):
        agent.create_backend("PIGEON")
    for call in (
        lambda: agent.create_backend("HF3FS"),
        lambda: agent.prep_mem_view(agent.get_remote_descs([(0, 8, 0, "b")], "DRAM")),
        lambda: agent.query_memory([(0, 0, 0, "key")], "UCX", "DRAM"),
    ):
        with pytest.raises(nixl.nixlNotSupportedError, match="NIXL_ERR_NOT_SUPPORTED"):
            call()


def test_the_lower_agent_can_be_replaced():
    agent, config = (
        nixl.nixl_agent("a", nixl.nixl_agent_config(backends=[])),
        nixl.nixlAgentConfig(),
    )
    config.useProgThread, config.syncMode = True, nixl.NIXL_THREAD_SYNC_RW
    agent.agent = replacement = nixl._api.nixlBind.nixlAgent("a", config)
    agent.plugin_list = agent.agent.getAvailPlugins()
    agent.create_backend("UCX")
    pool = np.zeros(8)
    agent.register_memory(descs_of(pool, ""), "cpu")
    assert replacement.engine.stats()["regions"] == 1


def test_handles_are_true_hashable_and_outlive_their_agent(pair):
    descriptors = len(os.listdir("/proc/self/fd"))
    handle, prepared = pair.run("READ"), pair.theirs
    assert all([handle, prepared])
    assert len({handle, handle, prepared}) == 2
    del pair.agent, pair.ours, pair.theirs
    gc.collect()
    for _ in range(2):
        handle.release()
        prepared.release()
    del handle, prepared
    assert len(os.listdir("/proc/self/fd")) < descriptors  # the last handle closed the agent


NUMBERS = st.integers(0, 2**64 - 1)


@given(
    st.lists(st.tuples(NUMBERS, NUMBERS, NUMBERS, st.binary())), st.sampled_from(["DRAM", "OBJ"])
)
def test_lists_are_true_and_survive_pickling(alone, rows, mem_type):
    registered = alone.get_reg_descs(rows, mem_type)
    for descs in (registered, registered.trim()):
        assert descs
        assert (descs.descCount(), descs.isEmpty()) == (len(rows), not rows)
        assert alone.deserialize_descs(alone.get_serialized_descs(descs)) == descs
        assert alone.deserialize_descs(pickle.dumps(descs, 3)) == descs
        assert pickle.loads(alone.get_serialized_descs(descs)) == descs
    assert list(registered) == rows


def test_a_list_is_pickled_into_another_process(pair):
    assert pair.remote.evaluate("registration.trim()")[0] == (pair.base, pair.pool.nbytes, 0)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_deserializing_runs_no_code(alone, tmp_path):
    descs = alone.get_xfer_descs([(1, 2, 3)], "DRAM")
    trap = Trap(bytes(tmp_path / "ran"))
    for value in (trap, [descs, trap], {(1, 2): descs}, {descs.getType(): os.getpid}):
        with pytest.raises(ValueError, match="not descriptor lists"):
            alone.deserialize_descs(pickle.dumps(value))
    assert not list(tmp_path.iterdir())


@given(st.data())
def test_damaged_lists_give_a_list_or_a_value_error(alone, data):
    good = bytearray(
        alone.get_serialized_descs(alone.get_reg_descs([(1, 2, 3, "meta")] * 2, "OBJ"))
    )
    good[data.draw(st.integers(0, len(good) - 1))] = data.draw(st.integers(0, 255))
    try:
        result = alone.deserialize_descs(bytes(good))
    except ValueError:
        return
    if isinstance(result, nixl.nixlRegDList):
        assert result.descCount() == len(list(result)) == 2


def test_editing_a_list():
    descs = nixl.nixlXferDList(nixl.DRAM_SEG, init_size=2)
    descs[1] = (np.uint64(2**63), np.int32(5), 0)
    descs.append((7, 8, 9))
    descs.remDesc(0)
    assert (list(descs), descs.index((7, 8, 9))) == ([(2**63, 5, 0), (7, 8, 9)], 1)
    with pytest.raises(IndexError):
        descs.remDesc(2)
    descs.clear()
    assert descs == nixl.nixlXferDList(nixl.DRAM_SEG, np.zeros((0, 3), np.uint64))


@pytest.mark.parametrize(
    "malformed",
    [[(1, 2)], [(1, 2, 3), (1,)], [(-1, 2, 3)], [(1.5, 2, 3)], "abc", 5, np.zeros((2, 3)), None],
    ids=repr,
)
def test_malformed_descriptors_give_none(alone, malformed):
    assert alone.get_xfer_descs(malformed, "DRAM") is None
    assert alone.get_reg_descs(malformed, "DRAM") is None
    assert alone.get_xfer_descs([(1, 2, 3)]) is None


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "u4", "i8", "u8"])
def test_indices_of_any_integer_type(pair, dtype):
    here, there = np.array([1, 0], dtype), np.array([9, 4], dtype)
    handle = pair.agent.make_prepped_xfer(
        operation="READ",
        local_xfer_side=pair.ours,
        local_indices=here,
        remote_xfer_side=pair.theirs,
        remote_indices=there,
        backends=["UCX"],
    )
    pair.agent.transfer(handle)
    pair.finish(handle)
    assert np.array_equal(
        pair.pool.reshape(-1, BLOCK)[here], pair.expected.reshape(-1, BLOCK)[there]
    )


def test_strided_rows_are_indexed_as_if_expanded(pair):
    agent, at = pair.agent, pair.base
    rows = np.array([[at, 4, 0, 16, 3], [at + 4, 4, 0, 16, 2], [at + 999, 4, 0, 4, 1]], np.int64)
    with pytest.raises(ValueError, match="mem_type"):
        agent.prep_xfer_dlist("far", rows)
    with pytest.raises(ValueError, match="C-contiguous"):
        agent.prep_xfer_dlist("far", np.asfortranarray(rows), "DRAM")
    theirs = agent.prep_xfer_dlist(agent_name="far", xfer_list=rows, mem_type="DRAM")
    flat = np.array([[pair.pool.ctypes.data + 4 * n, 4, 3] for n in range(6)], np.uint64)
    ours = agent.prep_xfer_dlist("", flat, "cpu")
    agent.transfer(
        handle := agent.make_prepped_xfer("READ", ours, range(6), theirs, range(5, -1, -1))
    )
    pair.finish(handle)
    expected = [pair.expected[start : start + 4] for start in (999, 20, 4, 32, 16, 0)]
    assert np.array_equal(pair.pool[:24], np.concatenate(expected))


def test_telemetry(pair):
    before = time.monotonic() * 1e6
    handle = pair.run("READ", [0, 1, 2, 7])
    telemetry = pair.agent.get_xfer_telemetry(handle)
    assert (telemetry.totalBytes, telemetry.descCount) == (4 * BLOCK, 2)
    assert before - 1 <= telemetry.startTime <= time.monotonic() * 1e6
    assert min(telemetry.postDuration, telemetry.xferDuration) >= 1
    assert pickle.loads(pickle.dumps(telemetry)) == telemetry
    assert pair.agent.query_xfer_backend(handle) == "UCX"
    assert pair.agent.estimate_xfer_cost(handle) == (0, 0, "UNKNOWN")
    with pytest.raises(nixl.nixlNoTelemetryError):
        nixl.nixl_agent("quiet").get_xfer_telemetry(handle)


def test_utils():
    first, second = nixl.malloc_passthru(16), nixl.malloc_passthru(16)
    nixl.ba_buf(first, 8)
    nixl.verify_transfer(first + 8, second, 8)
    with pytest.raises(AssertionError):
        nixl.verify_transfer(first, second, 16)
    nixl.free_passthru(first)
    nixl.free_passthru(second)


@pytest.mark.torch
def test_tensors(alone):
    torch = pytest.importorskip(
        "torch", reason="torch is not installed; run `make test LABEL=torch`"
    )
    tensor, empty = torch.zeros(4, 6, dtype=torch.bfloat16), torch.zeros(0)
    registered = alone.register_memory([tensor[1], empty])
    assert registered.getType() == nixl.DRAM_SEG
    assert list(registered.trim()) == [(tensor.data_ptr() + 12, 12, 0), (empty.data_ptr(), 0, 0)]
    assert alone.get_xfer_descs(tensor).descCount() == 1
    assert alone.get_xfer_descs(tensor.T) is None
    alone.deregister_memory(registered)
