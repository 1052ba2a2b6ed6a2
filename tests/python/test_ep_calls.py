"""Low-latency dispatch and combine: results, the order of calls, and bad input."""

import os

import numpy as np
import pytest
from ep_ranks import Ranks, give_back, layer, send
from ep_reference import Case, f32, fused, quantise, to_bf16, to_float

import towline
from towline.ep import Group, State, buffer_size

ALL = [0, 1, 2]


@pytest.fixture(scope="module", params=["mapped", "tcp", "mixed"])
def ranks(request):
    with Ranks(3) as ranks:
        for rank in ALL:
            over_tcp = request.param == "tcp" or (request.param, rank) == ("mixed", 1)
            ranks.start([rank], transports="tcp" if over_tcp else None)
        ranks.connect(ALL)
        expected = {"mixed": ["tcp", "mapped"]}.get(request.param, [request.param] * 2)
        assert ranks[0].evaluate("list(map(group.transport, range(3)))") == ["self", *expected]
        yield ranks


@pytest.fixture
def alone():
    with Group(0, 1, 3, max_tokens=1024, hidden=1024, log="off") as group:
        yield group


@pytest.mark.parametrize("in_halves", [False, True])
@pytest.mark.parametrize("fp8", [None, "plain", "rounded", "ue8m0"])
def test_results_are_exact(ranks, fp8, in_halves):
    shapes = [
        (9, 512, 4, "int32"),
        (40, 1024, 16, "int64"),
        (1, 512, 1, "int64"),
        (33, 384, 3, "int32"),
    ]
    cases = [Case(seed, 3, 3, *shape) for seed, shape in enumerate(shapes * 2)]
    cases = [case for case in cases if fp8 != "ue8m0" or case.hidden % 512 == 0]
    calls = "[layer(group, case, range(3), *options) for case in cases]"
    ranks.evaluate(ALL, calls, cases=cases, options=(fp8, in_halves))


def test_calls_may_come_in_any_order(ranks):
    statements = """
first, second = Case(1, 3), Case(2, 3, max_tokens=20)
got = [send(group, case) for case in (first, second, first)]
outputs = [check_dispatched(case, group.rank, range(3), got[case is second])
           for case in (first, second)]
group.barrier()
copied = got[0]._replace(handle=got[0].handle._replace(ranges=got[0].handle.ranges.copy()))
for case, one, rows in ((second, got[1], outputs[1]), (first, copied, outputs[0])) * 2:
    check_sums(group, case, range(3), give_back(group, case, one, rows))
"""
    ranks.execute(ALL, statements)


def test_statistics_add_up_and_rows_may_have_gaps(ranks):
    statements = """
case, totals, waits = Case(3, 3), np.full(3, 100, np.int32), np.zeros(3, np.int64)
got = [send(group, case, totals=totals, waits=waits) for _ in range(2)][1]
assert (totals == 100 + 2 * got.counts).all() and (waits > 0).all()
padded = np.zeros((3, 27, 520), np.uint16)[..., 1:513]
padded[:] = check_dispatched(case, group.rank, range(3), got)
out = np.empty_like(case.batch(group.rank).tokens)
assert give_back(group, case, got, padded, out=out) is out
check_sums(group, case, range(3), out)
"""
    ranks.execute(ALL, statements)


@pytest.mark.parametrize(
    ("ours", "theirs", "words"),
    [
        ("Case(0, 3, hidden=256)", "Case(0, 3)", "hidden size: (512 and 1024|1024 and 512)"),
        ("Case(0, 3, max_tokens=10)", "Case(0, 3)", "most tokens in a call: (10 and 9|9 and 10)"),
        ("Case(0, 3), fp8='plain'", "Case(0, 3), fp8='rounded'", "FP8 with rounded scales"),
    ],
)
def test_ranks_that_disagree_get_errors_and_go_on(ranks, ours, theirs, words):
    ranks.begin([0], f"send(group, {ours})")
    ranks.begin([1, 2], f"send(group, {theirs})")
    for rank in ALL:
        with pytest.raises(towline.InvalidError, match=words):
            ranks[rank].finish()
    ranks.layer(ALL, seed=4)


def test_ranks_that_make_different_calls_mask_each_other_until_both_unmask(ranks):
    ranks.begin([0], "group.barrier()")
    ranks.begin([1, 2], "send(group, Case(0, 3))")
    for rank in ALL:
        with pytest.raises(towline.InvalidError, match="made a barrier"):
            ranks[rank].finish()
    assert ranks[1].evaluate("group.lost()") == {0: State.OUT_OF_STEP}
    ranks.layer([1, 2], seed=5)
    ranks.evaluate(ALL, "list(map(group.unmask, range(3)))")
    ranks.layer(ALL, seed=6)


def test_a_refused_call_sends_nothing(ranks):
    bad = "group.dispatch(np.zeros((2, 512), np.uint16), np.array([[0], [9]]), max_tokens=9)"
    with pytest.raises(towline.RangeError, match=r"token 1 picks expert 9, .* ranks 0 to 2"):
        ranks[0].evaluate(bad)
    ranks.layer(ALL, seed=7)


def quantised(group, tokens, fp8):
    got = group.dispatch(tokens, np.zeros((len(tokens), 1), np.int32), fp8=fp8)
    return got.rows[0, : len(tokens)], got.scales[0, : len(tokens)]


@pytest.mark.parametrize(
    ("channels", "plain", "rounded"),
    [
        ([0, 0, 0, 0], "346facad 00000000", "34800000 00000000"),
        ([1, -0.5, 0.30078125, 2**-10], "3b124925 7ef6702e", "3b800000 78f06a28"),
        ([448, 17, 19, -0.0], "3f800000 7e585a80", "3f800000 7e585a80"),
        ([450, 3, -100, 1], "3f80924a 7e44ec38", "40000000 763ce430"),
        ([3.5, 1, -2, 0.125], "3c000000 7e70f858", "3c000000 7e70f858"),
    ],
)
def test_fp8_matches_what_cudas_converter_gives(alone, channels, plain, rounded):
    token = to_bf16(np.array([channels + [0] * 124], f32))
    for fp8, expected in (("plain", plain), ("rounded", rounded)):
        data, scales = quantised(alone, token, fp8)
        assert f"{scales.view(np.uint32)[0, 0]:08x} {data[0, :4].tobytes().hex()}" == expected


@pytest.mark.parametrize("fp8", ["plain", "rounded", "ue8m0"])
def test_every_bf16_value_is_quantised_exactly(alone, fp8):
    values, random = np.arange(1 << 16, dtype=np.uint16), np.random.default_rng(0)
    # Among their neighbours, among values within E4M3's range of them, and among any.
    nearby = values[np.argsort((values & 0x7FFF) + random.integers(0, 3000, 1 << 16))]
    tokens = np.concatenate([values, nearby, random.permutation(values)]).reshape(-1, 512)
    for actual, expected in zip(quantised(alone, tokens, fp8), quantise(tokens, fp8), strict=True):
        assert actual.tobytes() == expected.tobytes()


def test_sums_are_fused_in_order_and_rounded_once(alone):
    random = np.random.default_rng(1)
    experts, weights = np.tile([2, 0, 1], (64, 1)), random.standard_normal((64, 3)).astype(f32)
    got = alone.dispatch(np.zeros((64, 1024), np.uint16), experts, max_tokens=64)
    rows = random.integers(0, 1 << 16, got.rows.shape, np.uint16)
    rows[:, :32] = to_bf16(random.standard_normal((3, 32, 1024)))
    sums = np.zeros((64, 1024), f32)
    for column, expert in enumerate(experts[0]):
        sums = fused(weights[:, column, None], to_float(rows[expert]), sums)
    assert alone.combine(rows, experts, weights, got.handle).tobytes() == to_bf16(sums).tobytes()


def test_an_output_that_is_still_held_is_never_reused(alone):
    experts = np.zeros((64, 1), np.int32)

    def rows_of(value):
        return alone.dispatch(np.full((64, 1024), value, np.uint16), experts).rows[0, :64]

    held = [rows_of(value) for value in range(8)]
    assert [int(rows.min()) for rows in held] == [int(rows.max()) for rows in held] == [*range(8)]
    address = held.pop().ctypes.data
    assert rows_of(9).ctypes.data == address


def test_the_buffer_is_under_half_of_nixls():
    assert buffer_size(32, 8, 128, 7168) <= 1_908_412_544 // 2


TOKENS, EXPERTS = np.zeros((2, 512), np.uint16), np.zeros((2, 2), np.int32)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"tokens": TOKENS.astype(f32)}, "`tokens` must be uint16, not float32"),
        ({"tokens": TOKENS[0]}, r"\[tokens, hidden\], not \[512\]"),
        ({"tokens": TOKENS[:, ::2]}, "`tokens` must be contiguous"),
        ({"tokens": TOKENS[:, :200].copy()}, "200, is not a multiple of 128"),
        ({"tokens": TOKENS[:, :128].copy(), "fp8": "ue8m0"}, "multiple of 512, not 128"),
        ({"tokens": [[0]]}, "torch tensors or numpy arrays, not a list"),
        ({"tokens": np.zeros((2, 65536), np.uint16)}, "need a buffer of [0-9]+ bytes"),
        ({"experts": EXPERTS.astype(np.int16)}, "int32 or int64, not int16"),
        ({"experts": EXPERTS[:1]}, r"shape \[2, 2\], not \[1, 2\]"),
        ({"experts": np.zeros((2, 33), np.int32)}, "top-k is 33"),
        ({"experts": np.array([[0], [1 << 32]])}, "token 1 picks expert 16777215 or more"),
        ({"experts": None}, "not a NoneType"),
        ({"fp8": True}, "it takes None, 'plain'"),
        ({"max_tokens": 1}, "2 tokens, and the most in a call is 1"),
        ({"max_tokens": 1 << 40}, "from 0 to 16384"),
        ({"ranks": 2}, "for 2 ranks, and the group has 1"),
        ({"totals": np.zeros(2, np.int32)}, r"`totals` must have shape \[3\]"),
        ({"waits": np.frombuffer(bytes(8), np.int64)}, "contiguous and writable"),
    ],
)
def test_a_bad_dispatch_is_refused(alone, change, words):
    with pytest.raises(towline.TowlineError, match=words):
        alone.dispatch(**{"tokens": TOKENS, "experts": EXPERTS} | change)
    layer(alone, Case(0, 1), [0])


def test_a_bad_combine_is_refused(alone):
    got, weights = alone.dispatch(TOKENS, EXPERTS, max_tokens=2), np.ones((2, 2), f32)
    good = {"rows": got.rows, "experts": EXPERTS, "weights": weights, "handle": got.handle}
    for change, words in [
        ({"rows": got.rows[:, :1]}, r"`rows` must have shape \[3, 2, 512\]"),
        ({"rows": np.zeros((3, 4, 512), np.uint16)[:, :2]}, "equal gaps"),
        ({"weights": weights.astype(np.float64)}, "must be float32"),
        ({"out": TOKENS[:1]}, "`out` must have shape"),
        ({"experts": EXPERTS + 3}, "picks expert 3"),
        ({"experts": EXPERTS + 1}, "returned no row for token"),
        ({"handle": got.handle._replace(ranges=got.handle.ranges + 3)}, "do not fit"),
        ({"handle": got.handle._replace(ranges=~got.handle.ranges)}, "do not fit"),
        ({"handle": got.handle._replace(sources=got.handle.sources - 9)}, "returned no row"),
    ]:
        with pytest.raises(towline.TowlineError, match=words):
            alone.combine(**good | change)
    layer(alone, Case(0, 1), [0])


def test_a_handle_with_more_rows_than_any_dispatch_gives_is_refused():
    with Group(0, 2, 1, buffer_size=64 << 20) as group:
        tokens, experts = np.zeros((0, 128), np.uint16), np.zeros((0, 1), np.int32)
        got = group.dispatch(tokens, experts, max_tokens=16384, ranks=2)
        got.handle.ranges[0, 0] = 2 * 16384
        with pytest.raises(towline.InvalidError, match="do not fit"):
            group.combine(got.rows, experts, experts.astype(f32), got.handle)


def test_a_second_call_is_refused_until_the_first_is_received(alone):
    case = Case(1, 1)
    with pytest.raises(towline.InvalidError, match="no call is waiting"):
        alone.receive()
    got = send(alone, case, send_only=True)
    for call in (
        lambda: send(alone, case),
        lambda: give_back(alone, case, got, got.rows),
        alone.barrier,
        lambda: alone.unmask(0),
    ):
        with pytest.raises(towline.BusyError, match="only been sent"):
            call()
    alone.receive()
    layer(alone, case, [0])


@pytest.mark.parametrize(
    ("arguments", "keywords", "words"),
    [
        ((2, 2, 1), {"hidden": 128}, "the rank is 2"),
        ((0, 0, 1), {"hidden": 128}, "number of ranks is 0"),
        ((0, 1, 2000), {"hidden": 128}, "experts on a rank is 2000"),
        ((0, 1, 1), {}, "give the hidden size"),
        ((0, 2, 1), {"buffer_size": 100}, "buffer's size is 100"),
        ((0, 1, 1), {"hidden": 128, "timeout": None}, "needs a timeout"),
    ],
)
def test_a_bad_group_is_refused(arguments, keywords, words):
    with pytest.raises(towline.TowlineError, match=words):
        Group(*arguments, **keywords)


def test_a_forked_child_cannot_use_or_disturb_the_group(alone):
    if not (child := os.fork()):
        try:
            alone.barrier()
        except towline.ClosedError:
            alone.close()
            os._exit(0)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    layer(alone, Case(0, 1), [0])


def test_a_closed_group_says_so(alone):
    alone.close()
    with pytest.raises(towline.ClosedError, match="group is closed"):
        alone.dispatch(TOKENS, EXPERTS)


def thread_count():
    return len(os.listdir("/proc/self/task"))


@pytest.mark.parametrize("fp8", [None, "ue8m0"])
def test_threads_start_for_large_calls_only_and_end_with_the_group(fp8):
    with Group(0, 1, 3, max_tokens=512, hidden=8192, threads=3) as group:
        before = thread_count()
        layer(group, Case(0, 1), [0], fp8)
        assert thread_count() == before
        cases = (Case(seed, 1, 3, 512, 8192) for seed in range(100))
        layer(group, next(case for case in cases if len(case.batch(0).tokens) == 512), [0], fp8)
        assert thread_count() in (before + 1, before + 2)
    assert thread_count() < before


@pytest.mark.parametrize("threads", [-1, 65])
def test_a_bad_number_of_threads_is_refused(threads):
    with pytest.raises(towline.TowlineError, match=f"the number of threads is {threads}"):
        Group(0, 1, 1, hidden=128, threads=threads)
