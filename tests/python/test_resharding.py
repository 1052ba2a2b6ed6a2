"""Tensors against numpy, and groups."""

from contextlib import ExitStack

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import PATIENCE, pattern

import towline


def random_key(draw, shape):
    """For our Tensor, and as steps for numpy, which moves an axis of ids next to a number."""
    key = []
    ids_at = draw(st.integers(0, 2 * len(shape)))
    for axis, count in enumerate(shape):
        if axis == ids_at:
            order = draw(st.permutations(range(count)))[draw(st.integers(0, count // 2)) :]
            key.append(draw(st.sampled_from([list, np.int16, np.uint64]))(order))
        elif count and draw(st.integers(0, 5)) == 0:
            key.append(draw(st.integers(0, count - 1)))
        elif draw(st.integers(0, 3)) == 0:
            ends = st.none() | st.integers(-count - 1, count + 1)
            key.append(slice(draw(st.none() | st.integers(0, 1)), draw(ends), None))
        else:
            key.append(slice(None, None, draw(st.sampled_from([1, 1, 1, 2, -1, -3]))))
    return key


def index_like_a_tensor(array, key):
    for axis, entry in reversed(list(enumerate(key))):
        entry = entry if isinstance(entry, int | slice) else np.array(entry, np.int64)
        array = array[(slice(None),) * axis + (entry, ...)]
    return array


def random_view(draw, tensor, numbers, is_stack):
    """Does the same to a Tensor and to an array that holds the numbers of its elements."""
    for _ in range(draw(st.integers(0, 4))):
        step = draw(st.sampled_from(["index", "index", "permute", "reshape"]))
        if step == "index":
            key = random_key(draw, tensor.shape)
            is_stack = is_stack and not isinstance(key[0], int)
            tensor, numbers = tensor[tuple(key)], index_like_a_tensor(numbers, key)
        elif step == "permute":
            order = [0] * is_stack + draw(st.permutations(range(is_stack, tensor.ndim)))
            tensor, numbers = tensor.permute(order), numbers.transpose(order)
        elif tensor.ndim > is_stack and numbers.size:
            axis = draw(st.integers(int(is_stack), tensor.ndim - 1))
            end = axis + draw(st.integers(1, 3))
            parts = [2] * draw(st.integers(0, int(np.prod(tensor.shape[axis:end]) % 2 == 0)))
            shape = (*tensor.shape[:axis], -1, *parts, *tensor.shape[end:])
            tensor, numbers = tensor.reshape(shape), numbers.reshape(shape)
            try:
                tensor[...]
            except towline.InvalidError:
                break
        assert tensor.shape == numbers.shape
    return tensor, numbers


@pytest.mark.parametrize("way", ["read", "write", "leased by the owner", "sliced by the holder"])
def test_random_views_move_as_numpy_says(transport, agent, way):
    def check(draw, held):
        shape = draw(st.lists(st.integers(1, 8), min_size=1, max_size=5))
        dtype = draw(st.sampled_from(["u1", "u2", "V3", "u8", "V256"]))
        size = np.dtype(dtype).itemsize
        theirs = pattern(np.prod(shape) * size).view(dtype).reshape(shape)
        is_stack = way != "sliced by the holder" and len(shape) > 1 and draw(st.booleans())
        parts = list(theirs) if is_stack else [theirs]
        regions = [held(owner.register(part, name=str(at))) for at, part in enumerate(parts)]
        peer = agent.connect(owner.metadata())
        if way == "sliced by the holder":
            lease = owner.lease(regions[0].blocks(theirs[0:1].nbytes)[::-1], None)
            wholes, theirs = [peer.redeem(lease.ticket).tensor(shape, size)], theirs[::-1]
        elif way == "leased by the owner":
            wholes = [region.tensor() for region in regions]
        else:
            wholes = [peer[region.name].tensor(parts[0].shape, theirs.dtype) for region in regions]
        whole = towline.stack(wholes) if is_stack else wholes[0]
        far, numbers = random_view(draw, whole, np.arange(theirs.size).reshape(shape), is_stack)
        if way == "leased by the owner":
            lease = owner.lease(far, None)
            far = peer.redeem(lease.ticket).tensor(far.shape, size)

        order = draw(st.permutations(range(far.ndim)))
        padded = [far.shape[axis] + draw(st.integers(0, 1)) for axis in order]
        ours = pattern(np.prod(padded, dtype=int) * size, seed=1).view(dtype).reshape(padded)
        key, back = (*(slice(far.shape[axis]) for axis in order), ...), np.argsort(order)
        near = held(agent.register(ours)).tensor()[key].permute(back)
        expected_ours, expected_theirs = ours.copy(), theirs.flatten()
        if way == "write":
            expected_theirs[numbers] = ours[key].transpose(back)
            agent.write(near, into=far).wait(PATIENCE)
        else:
            expected_ours[key].transpose(back)[...] = expected_theirs[numbers]
            agent.read(far, into=near).wait(PATIENCE)
        assert ours.tobytes() == expected_ours.tobytes()
        assert theirs.tobytes() == expected_theirs.tobytes()

    @settings(max_examples=100)
    @given(st.data())
    def examples(data):
        with ExitStack() as stack:
            check(data.draw, stack.enter_context)

    with towline.Agent("owner") as owner:
        examples()


def test_heads_block_size_and_order_change_in_one_call(transport, agent, remote, peer):
    """From [layer, block, 16 tokens, 8 heads] to half the heads, as [block, heads, 32 tokens]."""
    shape, their_ids, our_ids = (4, 32, 16, 8, 128), [30, 2, 3, 17, 0, 9], [5, 0, 2]
    layers = [np.zeros((7, 4, 32, 128), np.float16) for _ in range(4)]
    ours = towline.stack(agent.register(layer).tensor() for layer in layers)
    source = peer["pool"].tensor(shape, np.float16)[:, their_ids, :, 4:]
    into = ours[:, our_ids].swapaxes(2, 3)
    transfer = agent.read(source.reshape(into.shape), into=into).wait(PATIENCE)
    theirs = remote.evaluate("pool").view(np.float16).reshape(shape)
    expected = np.zeros_like(layers)
    expected[:, our_ids] = theirs[:, their_ids, :, 4:].reshape(into.shape).swapaxes(2, 3)
    assert np.array(layers).tobytes() == expected.tobytes()
    assert (transfer.nbytes, transfer.segments) == (into.nbytes, 4 * 96 * 4)


def test_every_frameworks_way_to_name_a_dtype(agent):
    like_jax = type("float16", (), {"dtype": np.dtype(np.float16)})
    region = agent.register(bytearray(8))
    for dtype in (2, np.float16, np.dtype(np.float16), like_jax):
        assert region.tensor(-1, dtype).shape == (4,)


def test_a_view_of_a_trillion_elements_costs_nothing_to_make(agent):
    row = agent.register(np.zeros((1, 1, 64), np.uint8)).tensor()
    vast = row[[0] * 200_000][:, [0] * 100_000][..., None, ::2]
    assert (vast.shape, len(vast)) == ((200_000, 100_000, 1, 32), 200_000)
    assert agent.lease(vast, 1).nbytes == vast.nbytes == 64 * 10**10


def test_a_group_ends_and_notifies_once(transport, agent, remote, peer):
    first, second = bytearray(100_000), np.zeros((4, 2), np.uint8)
    sources = [peer["pool"][:100_000], peer["pool"].tensor((-1, 4), 1)[:2].swapaxes(0, 1)]
    destinations = (agent.register(first), agent.register(second).tensor())
    group = agent.read(sources, into=destinations, notify="both").wait(PATIENCE)
    pool = remote.evaluate("pool")
    assert first == pool[:100_000].tobytes()
    assert np.array_equal(second, pool[:8].reshape(2, 4).T)
    assert (group.nbytes, group.bytes_done, group.transport) == (100_008, 100_008, transport)
    group.post(notify="again").wait(PATIENCE)
    assert remote.evaluate("[message for _, message in agent.notifications()]") == [
        b"both",
        b"again",
    ]

    ours, theirs = destinations[0], peer["pool"]
    mixed = agent.prepare([ours[:8], theirs[8:16]], into=[theirs[:8], ours[8:16]])
    assert mixed.post().wait(PATIENCE).nbytes == 16
    remote.execute("region.deregister()")
    with pytest.raises(towline.StaleError, match=r"in part \d, the read from 'far' failed"):
        group.post().wait(PATIENCE)
    assert remote.evaluate("agent.notifications()") == []


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        ("t[4]", towline.RangeError, "index 4 is out of range: the axis has 4"),
        ("t[-1]", towline.RangeError, "index -1"),
        ("t[:, np.int8([0, -1])]", towline.RangeError, "index -1 at position 1"),
        ("t[[1, 2]][[2]]", towline.RangeError, "the axis has 2"),
        ("t[0, 0, 0, 0]", towline.RangeError, "too many indices"),
        ("t[..., ...]", towline.RangeError, "more than one"),
        ("t[[0], [1]]", TypeError, "one array of ids"),
        ("t[np.array([True, False, True, True])]", TypeError, "bool"),
        ("t[True]", TypeError, "bool"),
        ("t[np.zeros((2, 2), int)]", TypeError, "one dimension"),
        ("t[1.5]", TypeError, "float"),
        ("t[::0]", ValueError, "zero"),
        ("t.permute(0, 1)", towline.InvalidError, "not an order of 3 axes"),
        ("t.permute(0, 1, 1)", towline.InvalidError, "not an order"),
        ("t.swapaxes(0, 3)", towline.InvalidError, "no axes 0 and 3"),
        ("t.reshape(5, -1)", towline.InvalidError, "cannot reshape"),
        ("t.reshape(-1, -1)", towline.InvalidError, "cannot reshape"),
        ("t.reshape(-4, -48)", towline.InvalidError, "cannot reshape"),
        ("t.reshape(4.0, 48)", TypeError, "integers"),
        ("t[[1, 0]].reshape(-1)[:3]", towline.InvalidError, "must come last"),
        ("len(t[0, 0, 0])", TypeError, "no axes"),
        ("region.tensor((4, 6))", towline.InvalidError, "does not come to the region's 384"),
        ("region.tensor((-1,), 5)", towline.InvalidError, "does not come to"),
        ("region.tensor(dtype=0)", towline.InvalidError, "at least 1 byte"),
        ("region.tensor(dtype='float16')", TypeError, "a dtype or a number"),
        ("agent.register(bytearray(8)).tensor()", towline.InvalidError, "give a shape and a dtype"),
        ("towline.stack([])", towline.InvalidError, "nothing to stack"),
        ("towline.stack([region])", TypeError, "call tensor"),
        ("towline.stack([t[0], t[1]])", towline.InvalidError, "not the same view"),
        ("towline.stack([towline.stack([t])])", towline.InvalidError, "a stack already"),
        ("towline.stack([t, t]).swapaxes(0, 1)", towline.InvalidError, "stays first"),
        ("towline.concat([t, t])", towline.InvalidError, "resharded"),
        ("agent.copy(t, into=u.swapaxes(1, 2))", towline.InvalidError, "unequal shapes"),
        ("agent.copy(t[1:], into=other)", towline.InvalidError, "288 bytes"),
        ("agent.copy(t[::-1], into=t)", towline.InvalidError, "overlap"),
        ("agent.copy(t[(None,) * 14], into=other)", towline.LimitError, "16 axes"),
        ("agent.copy([t], into=u)", TypeError, "both sides are lists"),
        ("agent.copy([], into=[])", towline.InvalidError, "at least one"),
        ("agent.copy([t, t], into=[u])", towline.InvalidError, "for each source"),
        ("agent.copy([t, None], into=[u, u])", TypeError, "expected Blocks"),
        ("agent.copy([t, t[0]], into=[u, other])", towline.InvalidError, "in part 1"),
        ("agent.copy([t, t], into=[u, u[0]])", towline.InvalidError, "(?s)shapes.*in part 1"),
        ("agent.copy([t] * 5000, into=[u] * 5000)", towline.LimitError, "4096 parts"),
    ],
)
def test_bad_input(agent, call, error, words):
    region, other = (agent.register(np.zeros((4, 6, 8), np.float16)) for _ in range(2))
    scope = {"towline": towline, "np": np, "agent": agent, "region": region, "other": other}
    with pytest.raises(error, match=words):
        eval(call, scope | {"t": region.tensor(), "u": other.tensor()})
