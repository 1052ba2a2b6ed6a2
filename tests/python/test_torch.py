import gc
import mmap
from pathlib import Path

import numpy as np
import pytest
from processes import PATIENCE, POOL_SIZE, pattern, run_script

import towline

pytestmark = pytest.mark.torch


@pytest.fixture
def torch():
    return pytest.importorskip(
        "torch", reason="torch is not installed; run `make test LABEL=torch`"
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int64"])
def test_a_view_of_a_tensor_is_filled_in_place(torch, agent, peer, dtype):
    whole = torch.zeros(3, 64, dtype=torch.uint8).view(getattr(torch, dtype))
    blocks = peer["pool"].blocks(32)[torch.tensor([5, 0, 1], dtype=torch.int32)[::2]]
    agent.read(blocks, into=agent.register(whole[1])).wait(PATIENCE)
    middle = pattern(POOL_SIZE).reshape(-1, 32)[[5, 1]].tobytes()
    assert whole.view(torch.uint8).numpy().tobytes() == bytes(64) + middle + bytes(64)


def test_a_registered_tensor_is_sliced_with_a_tensor_of_ids(torch, agent):
    source, into = torch.randn(5, 4, 6).bfloat16(), torch.zeros(2, 3, 4, dtype=torch.bfloat16)
    ids = torch.tensor([4, 1])
    chosen = agent.register(source).tensor()[ids, :, 2:5].swapaxes(1, 2)
    agent.copy(chosen, into=agent.register(into).tensor(dtype=torch.bfloat16)).wait(PATIENCE)
    assert torch.equal(into, source[ids, :, 2:5].swapaxes(1, 2))


def test_the_storage_outlives_a_tensor_that_is_pointed_elsewhere(torch, agent):
    tensor, copy = torch.full([1 << 22], 7, dtype=torch.uint8), bytearray(1 << 22)
    region = agent.register(tensor)
    tensor.set_()
    gc.collect()
    agent.copy(region, into=agent.register(copy)).wait(PATIENCE)
    assert copy == bytes([7]) * len(copy)


def test_a_registered_tensor_cannot_move(torch, agent):
    tensor = torch.ones(8)
    with agent.register(tensor[:4]):
        agent.register(tensor).deregister()
        for move in (tensor.share_memory_, lambda: tensor.untyped_storage().resize_(0)):
            with pytest.raises(BufferError, match="is registered"):
                move()
        if hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
            with pytest.raises(RuntimeError, match="not resizable"):
                torch.ones(0).set_(tensor.untyped_storage()).resize_(1 << 20)
    assert tensor.resize_(1 << 20).share_memory_()[:8].sum() == 8
    with agent.register(tensor):
        tensor.share_memory_()


def test_the_mapping_under_a_tensor_stays_open(torch, agent):
    mapping = mmap.mmap(-1, 4096)
    for wrap in (
        lambda: torch.frombuffer(mapping, dtype=torch.uint8),
        lambda: torch.from_numpy(np.ndarray(8, buffer=mapping)).numpy(),
    ):
        with agent.register(wrap()), pytest.raises(BufferError):
            mapping.close()
    mapping.close()


def test_dtypes_are_compared_across_frameworks(torch, agent):
    halves = agent.register(np.zeros(8, np.float16)).tensor()
    agent.copy(halves, into=agent.register(torch.zeros(8).half()).tensor()).wait(PATIENCE)
    with pytest.raises(towline.InvalidError, match="is float16 and the destination bfloat16"):
        agent.copy(halves, into=agent.register(torch.zeros(8).bfloat16()).tensor())


def test_a_boolean_is_no_index(torch, agent):
    region, truth = agent.register(torch.zeros(4, 4)), torch.tensor(True)
    assert region.tensor()[torch.tensor(1), [torch.tensor(2)]].shape == (1,)
    for indexed in (region.tensor(), region.blocks(4), towline.stack([region.tensor()] * 2)):
        for key in (truth, [truth]):
            with pytest.raises(TypeError):
                indexed[key]


def test_tensors_that_are_refused_or_empty(torch, agent):
    assert agent.register(torch.empty(0, 3)).nbytes == 0
    assert agent.register(torch.nn.Parameter(torch.ones(2))).nbytes == 8
    with pytest.raises(towline.InvalidError, match="not contiguous"):
        agent.register(torch.zeros(2, 3).T)
    with pytest.raises(towline.UnsupportedError, match="on meta, not on the host"):
        agent.register(torch.zeros(2, device="meta"))


@pytest.mark.timeout(900)
def test_prefill_and_decode_write_what_one_process_does(torch, transport):
    output = run_script(Path(__file__).parents[2] / "examples/prefill_decode.py", timeout=900)
    assert f"bytes of KV cache over {transport}." in output
    assert "The lease ended as 'used'" in output
    assert "A late read is refused" in output
    assert output.endswith("The same as one process.\n")
