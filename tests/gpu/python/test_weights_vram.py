"""Weights on a GPU, at either end of a pull or a load."""

import ctypes
import time

import numpy as np
import pytest
from arrays import ON_STANDIN, download, late_fill, upload
from remote import PATIENCE
from weights_support import safetensors_bytes, values

import towline
from towline import weights

SHAPE = (1100, 2048)


def typed(tensor, dtype, is_transposed=False):
    """The bytes of a GPU tensor, as a matrix of SHAPE."""
    if not ON_STANDIN:
        import torch

        flat = tensor.view(getattr(torch, dtype))
        return flat.view(SHAPE[::-1]).T if is_transposed else flat.view(SHAPE)
    strides = (1, SHAPE[0]) if is_transposed else (SHAPE[1], 1)
    return tensor.as_floats(8 * np.dtype(dtype).itemsize, (ctypes.c_int64 * 4)(*SHAPE, *strides))


def on_gpu(array):
    tensor = upload(bytearray(array.tobytes()))
    return tensor, typed(tensor, array.dtype.name)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize(("held", "wanted"), [("f2", "f2"), ("f4", "f2"), ("f2", "f4")])
def test_a_pull_between_gpus_reshards_and_casts(transport, held, wanted):
    expected = values(SHAPE, held)
    _memory, theirs = on_gpu(expected)
    memory, ours = on_gpu(np.zeros(SHAPE, wanted))
    on_host = weights.Shard(np.zeros((SHAPE[0], 300), wanted), SHAPE, (0, 7))
    with (
        towline.Agent("trainer", transports=transport) as trainer,
        towline.Agent("server") as agent,
    ):
        weights.publish(trainer, "policy", {"w": theirs})
        peer = agent.connect(trainer.metadata())
        weights.pull(agent, "policy", peer, into={"w": [ours, on_host]}).wait(PATIENCE)
    assert download(memory) == expected.astype(wanted).tobytes()
    assert np.array_equal(on_host.tensor, expected[:, 7:307].astype(wanted))


@pytest.mark.parametrize(("wanted", "is_transposed"), [("float32", False), ("float16", True)])
def test_a_load_goes_to_a_gpu(tmp_path, wanted, is_transposed):
    expected = values(SHAPE)
    (tmp_path / "model.safetensors").write_bytes(safetensors_bytes({"w": expected}))
    memory, _ = on_gpu(np.zeros(SHAPE, wanted))
    with towline.Agent("server") as agent:
        weights.load(agent, tmp_path, into={"w": typed(memory, wanted, is_transposed)}).wait(
            PATIENCE
        )
    assert download(memory) == expected.astype(wanted).tobytes("F" if is_transposed else "C")


def test_a_pull_waits_for_the_stream_that_uses_its_tensors():
    expected = values(SHAPE)
    memory, ours = on_gpu(np.zeros(SHAPE, "f4"))
    with towline.Agent("server") as agent:
        weights.publish(agent, "policy", {"w": expected})
        with late_fill(memory, bytearray(expected.nbytes), None):
            pull = weights.pull(agent, "policy", agent.as_peer, into={"w": ours})
            time.sleep(0.02)
            assert not pull.nbytes
        pull.wait(PATIENCE)
    assert download(memory) == expected.tobytes()
