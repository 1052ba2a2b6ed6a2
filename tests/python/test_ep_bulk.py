"""High-throughput dispatch and combine."""

import numpy as np
import pytest
from ep_ranks import Ranks
from ep_reference import Case, f32, to_bf16, to_float

import towline
from towline.ep import Group

ALL = [0, 1, 2]


def goes_to(case, batch, rank):
    return ((batch.experts >= 0) & (batch.experts // case.experts == rank)).any(axis=1)


def scales_of(batch):
    """With the tokens adjacent in memory, as engines keep them."""
    return np.asfortranarray(to_float(batch.tokens[:, :3]))


def check_plan(case, batch, plan):
    expected = np.stack([goes_to(case, batch, rank) for rank in range(case.ranks)], axis=1)
    np.testing.assert_array_equal(plan.is_in_rank, expected)
    np.testing.assert_array_equal(plan.per_rank, expected.sum(axis=0))
    used = batch.experts[batch.experts >= 0]
    np.testing.assert_array_equal(
        plan.per_expert, np.bincount(used, minlength=len(plan.per_expert))
    )


def check_rows(case, rank, members, got):
    batches = [case.batch(member) for member in members]
    chosen = [goes_to(case, batch, rank) for batch in batches]

    def gathered(part):
        return np.concatenate(
            [part(batch)[its] for batch, its in zip(batches, chosen, strict=True)]
        )

    experts = gathered(lambda batch: batch.experts)
    is_ours = (experts >= 0) & (experts // case.experts == rank)
    local = np.where(is_ours, experts % case.experts, -1)
    np.testing.assert_array_equal(got.rows, gathered(lambda batch: batch.tokens))
    np.testing.assert_array_equal(got.scales, gathered(scales_of))
    np.testing.assert_array_equal(got.experts, local, strict=True)
    np.testing.assert_array_equal(got.weights, gathered(lambda batch: batch.weights) * is_ours)
    np.testing.assert_array_equal(
        got.handle.sources, np.concatenate([*map(np.flatnonzero, chosen)])
    )
    np.testing.assert_array_equal(got.handle.ends[members], np.cumsum([*map(sum, chosen)]))
    assert got.per_expert == np.bincount(local[is_ours], minlength=case.experts).tolist()


def bulk_layer(group, case, members):
    batch = case.batch(group.rank)
    plan = group.plan(batch.experts, per_rank=case.experts)
    check_plan(case, batch, plan)
    got = group.bulk_dispatch(
        batch.tokens, plan, scales=scales_of(batch), experts=batch.experts, weights=batch.weights
    )
    check_rows(case, group.rank, members, got)
    again = group.bulk_dispatch(batch.tokens.view(np.uint8) ^ 1, got.handle)
    np.testing.assert_array_equal(again.rows, got.rows.view(np.uint8) ^ 1)
    assert again[1:5] == (None,) * 4

    outputs, is_used = got.rows ^ np.uint16(group.rank), batch.experts >= 0
    for biases, weights in (([], None), ([batch.tokens ^ 5, batch.tokens ^ 9], got.weights)):
        sums, summed = group.bulk_combine(outputs, got.handle, weights=weights, biases=biases)
        expected = sum(map(to_float, biases), np.zeros(batch.tokens.shape, f32))
        for rank in members:
            chosen = goes_to(case, batch, rank)
            expected[chosen] += to_float(batch.tokens ^ np.uint16(rank))[chosen]
        np.testing.assert_array_equal(sums, to_bf16(expected))
    is_used &= np.isin(batch.experts // case.experts, members)
    np.testing.assert_array_equal(summed, batch.weights * is_used)


def run_layers(ranks, members, cases):
    ranks.execute(members, "from test_ep_bulk import *")
    calls = "[bulk_layer(group, case, members) for case in cases]"
    ranks.evaluate(members, calls, cases=cases, members=members)


def test_results_are_exact_in_one_round_or_many(transport):
    shapes = [(3, 5, 8, 4, "int64"), (5, 700, 200, 8, "int32"), (1, 2500, 8, 2, "int64")]
    with Ranks(3, buffer_size=5 << 17).join(ALL) as ranks:
        run_layers(ranks, ALL, [Case(seed, 3, *shape) for seed, shape in enumerate(shapes * 3)])
        ranks.layer(ALL, seed=1)


def check_without_rank_1(group, tokens, first):
    """Only rank 0 was due rows from it, and must stay in step with rank 2."""
    experts, weights = np.tile([0, 3, 6], (4, 1)), np.ones((4, 3), f32)
    got = group.bulk_dispatch(
        tokens, first.handle, scales=weights, experts=experts, weights=weights
    )
    came = np.repeat([True, False, True] if group.rank == 0 else [True, True], 4)
    assert (got.rows == tokens[0] * came[:, None]).all()
    assert (got.scales == came[:, None]).all()
    assert (got.weights.sum(axis=1) == came).all()
    assert (got.experts.max(axis=1) == came - 1).all()
    assert ((got.handle.sources >= 0) == came).all()
    assert (to_float(group.bulk_combine(got.rows, got.handle)[0]) == 2).all()


def test_the_rows_of_a_rank_that_dies_after_the_count_are_blank(transport):
    with Ranks(3).join(ALL) as ranks:
        picks = "np.tile([0] if group.rank == 1 else [0, 3, 6], (4, 1))"
        first = f"from test_ep_bulk import *; got = group.bulk_dispatch(ones, group.plan({picks}))"
        ranks.execute(ALL, first, ones=to_bf16(np.ones((4, 8))))
        ranks[1].kill()
        ranks.evaluate([0, 2], "check_without_rank_1(group, ones, got)")
        run_layers(ranks, [0, 2], [Case(seed, 3) for seed in range(3)])


def test_ranks_that_disagree_on_the_row_get_errors():
    with Ranks(2).join([0, 1]) as ranks:
        rows = "np.ones((2, 8 << group.rank), np.uint16)"
        ranks.begin([0, 1], f"group.bulk_dispatch({rows}, group.plan(np.array([[0], [3]])))")
        for rank in (0, 1):
            with pytest.raises(towline.InvalidError, match="disagree on the bytes in a row"):
                ranks[rank].finish()


def test_bad_calls_are_refused():
    tokens, experts = np.ones((4, 8), np.uint16), np.zeros((4, 1), np.int32)
    with Group(0, 1, 3, buffer_size=1 << 14) as group:
        plan = group.plan(experts)
        handle = group.bulk_dispatch(tokens, plan).handle
        for call, words in [
            (lambda: group.plan(experts + 3), "picks expert 3"),
            (lambda: group.plan(experts, per_rank=0), "from 1 to 1024 experts"),
            (lambda: group.bulk_dispatch(tokens[:3], plan), r"shape \[4, 8\]"),
            (lambda: group.bulk_dispatch(tokens[:, :4].copy(), plan), "multiple of 16 bytes"),
            (lambda: group.bulk_dispatch(tokens, plan, experts=experts), "both"),
            (lambda: group.bulk_dispatch(tokens.astype(object), plan), "Python objects"),
            (lambda: group.bulk_dispatch(np.ones((4, 9000), f32), plan), "needs a buffer of"),
            (lambda: group.bulk_dispatch(tokens, plan._replace(per_rank=plan.per_rank - 1)), "fit"),
            (lambda: group.bulk_combine(tokens[:3], handle), r"`rows` must have shape \[4, 8\]"),
            (lambda: group.bulk_combine(tokens, handle, biases=[tokens] * 3), "at most 2"),
            (lambda: group.bulk_combine(tokens, handle._replace(ends=handle.ends - 1)), "no row"),
        ]:
            with pytest.raises(towline.TowlineError, match=words):
                call()
        bulk_layer(group, Case(1, 1, hidden=64), [0])
