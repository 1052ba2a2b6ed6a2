"""Elements are never converted, so sides of different known dtypes are refused."""

import numpy as np
import pytest
from processes import PATIENCE

import towline


def zeros(agent, dtype):
    return agent.register(np.zeros(8, dtype))


@pytest.mark.parametrize(
    ("source", "into", "words"),
    [
        (np.int16, np.float16, "int16 .* float16"),
        (np.dtype("float32"), np.dtype("float32").newbyteorder(), "float32 .*-endian float32"),
        (np.uint8, np.bool_, "uint8 .* bool"),
        (np.dtype("M8[s]"), np.dtype("M8[ms]"), r"64\[s\] .*64\[ms\]"),
        (np.dtype("i4,f4"), np.dtype("f4,i4"), "int32.*float32.*float32.*int32"),
    ],
)
def test_unequal_dtypes_are_refused_by_name(agent, peer, source, into, words):
    ours = zeros(agent, into).tensor()
    lease = agent.lease(zeros(agent, source), PATIENCE)
    for theirs in (
        zeros(agent, source).tensor()[::-1].reshape(2, 4).swapaxes(0, 1).reshape(8),
        towline.stack([zeros(agent, source).tensor()] * 2)[1],
        peer["pool"].tensor(-1, source)[:8],
        agent.redeem(lease.ticket).tensor(8, source),
    ):
        for sides in ((theirs, ours), ([theirs], [ours])):
            with pytest.raises(towline.InvalidError, match=words):
                agent.prepare(*sides)
    with pytest.raises(towline.InvalidError, match="unequal dtypes: tensor 1"):
        towline.stack([zeros(agent, source).tensor(), ours])


@pytest.mark.parametrize("dtype", [2, np.int64(2), np.dtype("V2"), np.float16, np.dtype("=f2")])
def test_a_number_of_bytes_goes_with_any_dtype(agent, peer, dtype):
    theirs = peer["pool"].tensor(-1, dtype)[:8]
    agent.read(theirs, into=zeros(agent, np.float16).tensor()).wait(PATIENCE)


def test_a_typed_memoryview_has_a_dtype(agent):
    view = agent.register(memoryview(bytearray(32)).cast("f")).tensor()
    agent.copy(view, into=zeros(agent, np.float32).tensor()).wait(PATIENCE)
    with pytest.raises(towline.InvalidError, match=r"float32 .* int32"):
        agent.copy(view, into=zeros(agent, np.int32).tensor())


def test_a_whole_region_has_its_arrays_dtype_unless_that_is_bytes(agent):
    floats, integers = zeros(agent, np.float16), zeros(agent, np.int16)
    for sides in ((floats, integers), (floats.tensor(), integers), (floats, integers.tensor())):
        with pytest.raises(towline.InvalidError, match=r"float16 .* int16.* region\[:\]"):
            agent.copy(*sides)
    for raw in (integers[:], *map(agent.register, (np.zeros(16, np.uint8), bytearray(16)))):
        agent.copy(floats, into=raw).wait(PATIENCE)
        agent.copy(raw, into=floats.tensor()).wait(PATIENCE)
