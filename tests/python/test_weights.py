"""What a pull moves: names, shards, strides, casts, and what it refuses."""

import asyncio
import contextlib
import gc
import mmap
import os
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import PATIENCE
from weights_support import MIB, assert_equal, served, split, state, values, zeros_like

import towline
from towline import weights


@pytest.fixture
def publish(agent):
    """Publishes each dict from an agent of its own, and gives the peers."""
    with contextlib.ExitStack() as agents:

        def start(*parts):
            peers = []
            for tensors in parts:
                trainer = agents.enter_context(towline.Agent(f"trainer-{len(start.agents)}"))
                start.agents.append(trainer)
                start.models.append(weights.publish(trainer, "policy", tensors))
                peers.append(agent.connect(trainer.metadata()))
            return peers

        start.agents, start.models = [], []
        yield start


def pulled(agent, peers, into):
    return weights.pull(agent, "policy", peers, into=into).wait(PATIENCE)


def test_a_whole_model_arrives(agent, publish, transport):
    tensors = state()
    into = zeros_like(tensors)
    pull = pulled(agent, publish(tensors | {"extra": values(3)}), into)
    assert_equal(into, tensors)
    assert (pull.state, pull.version) == ("done", 1)
    assert pull.nbytes == pull.bytes_done == sum(tensor.nbytes for tensor in tensors.values())


@pytest.mark.parametrize("cast", [None, np.float16])
@pytest.mark.parametrize("axes", [(0, 1), (1, 0), (2, 2)])
def test_two_shards_fill_three(agent, publish, transport, axes, cast):
    tensors = state()
    peers = publish(*(split(tensors, rank, 2, axes[0]) for rank in range(2)))
    for rank in range(3):
        into = split(zeros_like(tensors, cast), rank, 3, axes[1])
        pulled(agent, peers, into)
        assert_equal(into, tensors)


@st.composite
def strided(draw, shape, dtype):
    """Zeros of that shape, in any order of axes, with gaps and backwards."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 2, -1])) for _ in shape]
    base = np.zeros([shape[axis] * abs(steps[axis]) for axis in order], dtype)
    return base.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]


@st.composite
def boxes(draw, shape):
    starts = [draw(st.integers(0, size)) for size in shape]
    return starts, [draw(st.integers(0, size - at)) for size, at in zip(shape, starts, strict=True)]


@settings(max_examples=120)
@given(st.data())
def test_any_boxes_strides_and_casts(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 5, 17, 40]), min_size=1, max_size=3))
    dtypes = [data.draw(st.sampled_from([np.float32, np.float16])) for _ in range(2)]
    whole = values(shape, dtypes[0])

    def shard(start, size, dtype):
        return weights.Shard(data.draw(strided(size, dtype)), shape, start)

    axis = data.draw(st.integers(0, len(shape) - 1))
    parts = [split({"w": whole}, rank, 3, axis)["w"] for rank in range(3)]
    held = [shard(part.offset, part.tensor.shape, dtypes[0]) for part in parts]
    held += [shard(*data.draw(boxes(shape)), dtypes[0]) for _ in range(2)]
    for each in held:
        box = zip(each.offset, each.tensor.shape, strict=True)
        each.tensor[...] = whole[tuple(slice(start, start + size) for start, size in box)]
    wanted = [shard(*data.draw(boxes(shape)), dtypes[1]), shard([0] * len(shape), shape, dtypes[1])]
    with towline.Agent("trainer") as trainer, towline.Agent("server") as server:
        weights.publish(trainer, "policy", {"w": held})
        pulled(server, server.connect(trainer.metadata()), {"w": wanted})
    for each in wanted:
        assert_equal({"w": each}, {"w": whole})
        assert np.count_nonzero(each.tensor.base) == np.count_nonzero(each.tensor)


def test_three_names_fill_a_fused_weight(agent, publish):
    tensors = {name: values((8, 6), seed=i) for i, name in enumerate("qkv")}
    fused = np.zeros((12, 6), np.float32)
    into = {
        name: weights.Shard(fused[4 * i : 4 * i + 4], (8, 6), (4, 0))
        for i, name in enumerate("qkv")
    }
    pulled(agent, publish(tensors), into)
    assert np.array_equal(fused, np.concatenate([tensors[name][4:] for name in "qkv"]))


@pytest.mark.parametrize(
    ("tied_there", "tied_here"), [(True, True), (True, False), (False, True), (None, True)]
)
def test_tied_weights_move_once(agent, publish, tied_there, tied_here):
    embed = values((512, 512))
    theirs = {"embed": embed, "head": embed if tied_there else embed.copy()}
    if tied_there is None:
        del theirs["embed"]
    ours = np.zeros_like(embed)
    into = {"embed": ours, "head": ours if tied_here else ours.copy()}
    assert pulled(agent, publish(theirs), into).nbytes == embed.nbytes
    assert_equal(into, {"embed": embed, "head": embed})
    assert embed.nbytes <= served(publish.agents[0]) < embed.nbytes + 4096


def test_replicas_share_the_work(agent, publish):
    tensors = {"large": values((12, MIB // 4))} | {f"small.{i}": values(999) for i in range(300)}
    into = zeros_like(tensors)
    total = pulled(agent, publish(tensors, tensors, tensors), into).nbytes
    assert_equal(into, tensors)
    assert all(abs(served(trainer) - total / 3) <= MIB for trainer in publish.agents)


@pytest.mark.parametrize(("held", "wanted"), [(np.float32, np.float16), (np.float16, np.float32)])
def test_the_wire_carries_the_narrow_type(agent, publish, transport, held, wanted):
    tensors = {"w": values((5000, 2001), held)}
    into = zeros_like(tensors, wanted)
    pulled(agent, publish(tensors), into)
    assert_equal(into, tensors)
    assert 0 <= served(publish.agents[0]) - 2 * tensors["w"].size < 4096


class Exported:
    """A tensor that is known only through DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_dlpack_tensors_of_any_strides(agent, publish):
    theirs, ours = values((30, 20)).T, np.zeros((20, 60), np.float16)[:, ::2]
    pulled(agent, publish({"w": Exported(theirs)}), {"w": Exported(ours)})
    assert_equal({"w": ours}, {"w": theirs})


def test_a_cast_from_a_truncated_file_fails_and_the_publisher_lives(agent, publish, tmp_path):
    values(MIB).tofile(tmp_path / "w")
    with open(tmp_path / "w", "r+b") as file:
        mapped = np.frombuffer(mmap.mmap(file.fileno(), 0), np.float32)
    into = {"w": np.zeros(MIB, np.float16)}
    pull = pulled(agent, publish({"w": mapped}), into)
    assert_equal(into, {"w": values(MIB)})
    os.truncate(tmp_path / "w", 0)
    with pytest.raises(towline.StorageError, match="truncated"):
        pull.post().wait(PATIENCE)


def test_an_agent_pulls_from_itself(agent):
    tensors = state()
    into = zeros_like(tensors, np.float16)
    weights.publish(agent, "policy", tensors)
    pulled(agent, agent.as_peer, into)
    assert_equal(into, tensors)


def test_a_hundred_thousand_tensors(agent, publish):
    theirs, ours = values((100_000, 3))[:, :2], np.zeros((100_000, 3), np.float16)[:, :2]
    peers = publish({f"expert.{i}": row for i, row in enumerate(theirs)})
    pulled(agent, peers, {f"expert.{i}": row for i, row in enumerate(ours)})
    assert_equal({"w": ours}, {"w": theirs})
    assert len(publish.agents[0].metadata()) < 4096


def test_posting_again_keeps_the_plan(agent, publish):
    tensors = state()
    into = zeros_like(tensors)
    pull = pulled(agent, publish(tensors), into)
    assert pull.plan_duration > 0
    with publish.models[0].update():
        tensors["embed"] += 1
    before = served(publish.agents[0])
    assert pull.post().wait(PATIENCE).version == 2
    assert_equal(into, tensors)
    assert pull.plan_duration == 0
    assert served(publish.agents[0]) - before == pull.nbytes


def test_a_pull_is_awaited(agent, publish):
    tensors = state()
    into = zeros_like(tensors)
    peers = publish(tensors)

    async def main():
        assert (await weights.pull(agent, "policy", peers, into=into)).version == 1
        with publish.models[0].update():
            pull = weights.pull(agent, "policy", peers, into=into)
            task = asyncio.create_task(pull)
            task.cancel()
            await asyncio.wait([task])
            assert pull.state == "failed"
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(pull.post(), 0.02)
            task = asyncio.create_task(pull.post())
        return (await task).version

    assert asyncio.run(main()) == 2
    assert_equal(into, tensors)


@pytest.mark.parametrize(
    ("wanted", "error", "message"),
    [
        ({"absent": np.zeros(3, np.float32)}, towline.NotFoundError, "no tensor is named 'absent'"),
        ({"absent": np.zeros(0, np.float32)}, towline.NotFoundError, "no tensor is named 'absent'"),
        ({"half": np.zeros((4, 6), np.float32)}, towline.NotFoundError, r"\[2:4, 0:6\] of 'half'"),
        ({"w": np.zeros((6, 4), np.float32)}, towline.InvalidError, r"'w' has the shape \[6, 4\]"),
        ({"w": np.zeros(24, np.float32)}, towline.InvalidError, r"'w' .* and \[4, 6\] at 'trainer"),
        ({"w": np.zeros((4, 6), np.int32)}, towline.InvalidError, "'w' is int32 here, and float32"),
        ({"w": np.zeros((4, 6))}, towline.InvalidError, "'w' is float64 here"),
        ({"w": np.zeros((4, 6), ">f4")}, towline.UnsupportedError, "for 'w', its dtype"),
        ({"w": np.zeros((4, 6), object)}, towline.UnsupportedError, "for 'w', its dtype"),
        ({"w": np.frombuffer(bytes(96), np.float32)}, towline.InvalidError, "'w', it is read-only"),
        ({"w": np.zeros([1] * 9, np.float32)}, towline.LimitError, "'w' has 9 dimensions"),
        ({"w": None}, TypeError, "for 'w', a NoneType is not a tensor"),
        ({3: np.zeros(1)}, TypeError, "name is a str, unlike 3"),
        ({"w\0x": np.zeros(1)}, towline.InvalidError, "zero byte"),
        (
            {"w": np.lib.stride_tricks.as_strided(np.zeros(6, np.float32), (4, 6), (0, 4))},
            towline.InvalidError,
            "'w' repeats its elements",
        ),
        (
            {"w": weights.Shard(np.zeros((2, 6), np.float32), (4, 6), (3, 0))},
            towline.InvalidError,
            r"\[3:5, 0:6\] of 'w' lies outside",
        ),
        (
            {"w": weights.Shard(np.zeros((2, 6), np.float32), (4, 6), (-1, 0))},
            towline.InvalidError,
            "for 'w', a shard",
        ),
    ],
)
def test_bad_input_is_refused_before_any_byte_moves(agent, publish, wanted, error, message):
    half = weights.Shard(values((2, 6)), (4, 6), (0, 0))
    peers = publish({"first": values(MIB), "w": values((4, 6)), "half": half})
    first = np.zeros(MIB, np.float32)
    with pytest.raises(error, match=message):
        pulled(agent, peers, {"first": first} | wanted)
    assert not first.any()
    assert publish.models[0].pulls == 0


def test_replicas_must_agree_on_the_dtype(agent, publish):
    peers = publish({"w": values(4)}, {"w": values(4, np.float16)})
    with pytest.raises(towline.InvalidError, match=r"'w' is float\d+ at 'trainer-\d', and float"):
        pulled(agent, peers, {"w": np.zeros(4, np.float32)})


def test_metadata_is_the_permission(agent):
    into = {"w": np.zeros(4, np.float32)}
    with towline.Agent("trainer") as trainer:
        other = trainer.register(bytearray(8))
        model = weights.publish(trainer, "policy", {"w": values(4)})
        assert [region.name for region in trainer.regions] == [None, "weights/policy"]
        with pytest.raises(towline.NotFoundError, match="has no model 'policy'"):
            pulled(agent, agent.connect(trainer.metadata([other])), into)
        pulled(agent, agent.connect(trainer.metadata([model.region])), into)
    assert_equal(into, {"w": values(4)})


def test_tensors_are_held_until_the_close_and_no_longer(agent):
    theirs, ours = values(4), np.zeros(4, np.float32)
    model = weights.publish(agent, "policy", {"w": theirs})
    pull = pulled(agent, agent.as_peer, {"w": ours})
    with pytest.raises(towline.InvalidError, match="published 'policy' already"):
        weights.publish(agent, "policy", {})
    references = [weakref.ref(theirs), weakref.ref(ours)]
    del theirs, ours
    gc.collect()
    assert all(reference() is not None for reference in references)
    model.close()
    with pytest.raises(towline.StaleError):
        pull.post().wait(PATIENCE)
    pull.close()
    assert all(reference() is None for reference in references)
    assert agent.stats()["regions"] == agent.stats()["peers"] == 0
    with pytest.raises(towline.ClosedError):
        pull.post()
    with pytest.raises(towline.ClosedError), model.update():
        pass


def test_interleaved_tensors_are_filled_and_overlapping_ones_refused(agent, publish):
    tensors = {"a": values((4, 3)), "b": values((4, 3), seed=1)}
    peers, fused = publish(tensors), np.zeros((4, 6), np.float32)
    for into in {"a": fused[:, :3], "b": fused[:, 3:]}, {"a": fused[:, ::2], "b": fused[:, 1::2]}:
        pulled(agent, peers, into)
        assert_equal(into, tensors)
    flat = fused.reshape(-1)
    with pytest.raises(towline.InvalidError, match="end of 'a' overlaps the start of 'b'"):
        pulled(agent, peers, {"a": flat[:12].reshape(4, 3), "b": flat[11:23].reshape(4, 3)})
    with pytest.raises(towline.InvalidError, match="'a' repeats its elements"):
        pulled(agent, peers, {"a": np.lib.stride_tricks.as_strided(flat, (4, 3), (8, 4))})
