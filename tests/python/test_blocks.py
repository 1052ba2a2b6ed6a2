import array

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from processes import PATIENCE, pattern

import towline

SIZE = 4096
DATA = pattern(SIZE)


@pytest.fixture(scope="module")
def region():
    with towline.Agent("blocks") as agent:
        yield agent.register(DATA, name="data")


def contents(region, blocks):
    agent, result = region._owner.agent, bytearray(blocks.nbytes)
    with agent.register(result) as destination:
        agent.copy(blocks, into=destination).wait(PATIENCE)
    return bytes(result)


@given(
    size=st.integers(1, 90), stride=st.integers(1, 90), offset=st.integers(0, 99), data=st.data()
)
def test_indexing_matches_a_list(region, size, stride, offset, data):
    blocks = region.blocks(size, stride=stride, offset=offset)
    model = [DATA[at : at + size].tobytes() for at in range(offset, SIZE - size + 1, stride)]
    for _ in range(3):
        if data.draw(st.booleans()) or not model:
            key = data.draw(st.slices(len(model)))
            blocks, model = blocks[key], model[key]
        else:
            key = data.draw(st.lists(st.integers(0, len(model) - 1), max_size=20))
            blocks, model = blocks[key], [model[index] for index in key]
        assert len(blocks) == len(model)
    joined = towline.concat([blocks, region[5:9], blocks])
    assert contents(region, joined) == b"".join([*model, DATA[5:9].tobytes(), *model])


class TorchLikeBoolean(np.ndarray):
    def __index__(self):
        return int(self.item())


class OnlyDLPack:
    def __init__(self, values):
        self.__dlpack__ = np.array(values).__dlpack__


@pytest.mark.parametrize(
    "indices",
    [
        *(np.array([3, 0, 2], kind) for kind in ["i1", "u1", "i2", "u2", "i4", "u4", "u8", ">i4"]),
        np.array([2, 9, 0, 9, 3])[::-2],
        array.array("l", [3, 0, 2]),
        (np.int16(3), 0, 2),
        OnlyDLPack([3, 0, 2]),
    ],
    ids=repr,
)
def test_every_kind_of_index_array(region, indices):
    assert contents(region, region.blocks(1)[indices]) == DATA[[3, 0, 2]].tobytes()


@pytest.mark.parametrize("three", [3, np.uint8(3), np.array(3)], ids=repr)
def test_every_kind_of_single_integer(region, three):
    assert contents(region, region.blocks(1)[three]) == DATA[3:4].tobytes()
    assert contents(region, region.ranges([0, 3], three)) == DATA[:6].tobytes()


@pytest.mark.parametrize(
    ("indices", "named"),
    [
        ([0, SIZE], f"index {SIZE} at position 1"),
        (np.array([-1], np.int8), "index -1 at position 0"),
        (np.array([1, 2**32 + 1]), "index 4294967297 at position 1"),
        (np.array([2**64 - 1], np.uint64), f"index {2**64 - 1} "),
        ([2**70], f"index {2**70} at position 0"),
        (-1, "index -1 "),
        (2**70, f"index {2**70} "),
    ],
)
def test_a_bad_index_is_named(region, indices, named):
    with pytest.raises(towline.RangeError, match=named):
        region.blocks(1)[indices]


@pytest.mark.parametrize(
    "indices",
    [
        [1.0],
        np.ones(2),
        np.ones(2, bool),
        [True],
        np.ones((2, 2), int),
        "1",
        OnlyDLPack([True]),
        np.array(True),
        np.array(True).view(TorchLikeBoolean),
        np.array(1.0),
    ],
    ids=repr,
)
def test_what_is_not_an_index_is_refused(region, indices):
    with pytest.raises(TypeError):
        region.blocks(1)[indices]


def test_ranges_and_addresses(region):
    agent, rows = region._owner.agent, np.array([[7, 2], [100, 3]], np.uint64)
    expected = DATA[7:9].tobytes() + DATA[100:103].tobytes()
    assert contents(region, region.ranges([7, 100], [2, 3])) == expected
    assert contents(region, region.ranges(rows[:, 0], rows[:, 1].astype(np.int16))) == expected
    strided = agent.blocks_at(rows[:, 0] + np.uint64(region.address), 1, 10, rows[:, 1])
    assert contents(region, strided) == DATA[[7, 17, 100, 110, 120]].tobytes()
    assert [len(block) for block in strided] == [1] * 5


@pytest.mark.parametrize(
    ("make", "error", "named"),
    [
        (lambda r: r[: SIZE + 1], towline.RangeError, "outside region 'data'"),
        (lambda r: r[-4:], towline.RangeError, "not a range"),
        (lambda r: r.blocks(SIZE + 1), towline.RangeError, "which has 4096 bytes"),
        (lambda r: r.blocks(1000, count=5), towline.RangeError, "block 4 "),
        (lambda r: r.blocks(8, offset=-8), towline.RangeError, "-8"),
        (lambda r: r.blocks(0), towline.InvalidError, "positive"),
        (lambda r: r.ranges([1, 2], [1]), towline.InvalidError, "unequal lengths"),
        (lambda r: r.ranges(np.array([-1]), 1), towline.RangeError, "outside"),
        (lambda r: r._owner.agent.blocks_at(r.address - 1, 2), towline.RangeError, "not inside"),
        (lambda r: r.blocks(1, stride=0, count=2**32), towline.LimitError, "at most"),
        (lambda r: towline.concat([]), towline.InvalidError, "nothing"),
    ],
)
def test_bad_ranges_name_their_cause(region, make, error, named):
    with pytest.raises(error, match=named):
        make(region)


def test_a_read_only_region_does_not_hide_a_writable_one_around_it(agent):
    pool = bytearray(8)
    whole = agent.register(pool)
    agent.register(memoryview(pool)[2:4], read_only=True)
    agent.copy(agent.register(b"ab"), into=agent.blocks_at(whole.address + 2, 2)).wait(PATIENCE)
    assert pool[2:4] == b"ab"


def test_unequal_sides_change_nothing(agent):
    target = bytearray(12)
    source, into = agent.register(b"x" * 12), agent.register(target)
    with pytest.raises(ValueError, match="source has 3 blocks and the destination has 4"):
        agent.copy(source.blocks(4), into.blocks(3))
    with pytest.raises(ValueError, match="block 0 has 4 bytes at the source and 8"):
        agent.copy(source.ranges([0, 4], [4, 8]), into.ranges([0, 8], [8, 4]))
    assert target == bytes(12)
