"""The error that a call raises when it goes without a rank, and what the survivors do next."""

import numpy as np
import pytest
from ep_ranks import Ranks, check_dispatched, check_sums, give_back, send
from ep_reference import Case, to_bf16, to_float

from towline import DisconnectedError
from towline.ep import Group, State

ALL, SURVIVORS = [0, 1, 2], [0, 2]
CASE = Case(1, 3)


@pytest.fixture
def ranks(transport):
    with Ranks(3, allow_missing_ranks=False, timeout=2).join(ALL) as ranks:
        ranks.execute(ALL, "from test_ep_losses import *")
        yield ranks


def missing(words, call, *arguments, **keywords):
    with pytest.raises(DisconnectedError, match=words) as caught:
        call(*arguments, **keywords)
    return caught.value.result


def go_on_with_the_result(group, words, in_halves):
    if in_halves:
        got = send(group, CASE, send_only=True)
        assert missing(words, group.receive) is got
    else:
        got = missing(words, send, group, CASE)
    outputs = check_dispatched(CASE, group.rank, SURVIVORS, got)
    check_sums(group, CASE, SURVIVORS, give_back(group, CASE, got, outputs))


@pytest.mark.parametrize(
    ("fate", "words", "in_halves"),
    [("kill", "died", False), ("close", "left", True), ("freeze", "in time", False)],
)
def test_the_first_call_without_a_rank_raises_and_has_happened(ranks, fate, words, in_halves):
    if fate == "close":
        ranks[1].evaluate("group.close()")
    else:
        getattr(ranks[1], fate)()
    call = "go_on_with_the_result(group, words, in_halves)"
    ranks.evaluate(SURVIVORS, call, words=rf"rank 1 \(.*{words}", in_halves=in_halves)
    ranks.layer(SURVIVORS, seed=2)


def test_a_combine_raises_and_so_does_the_loss_of_a_replacement(ranks):
    for _ in range(2):
        ranks.execute(ALL, "got = send(group, CASE)")
        ranks.execute(ALL, "outputs = check_dispatched(CASE, group.rank, ALL, got)")
        ranks[1].kill()
        ranks.execute(SURVIVORS, "sums = missing('rank 1', give_back, group, CASE, got, outputs)")
        ranks.evaluate(SURVIVORS, "check_sums(group, CASE, SURVIVORS, sums)")
        ranks.start([1])
        ranks[1].execute("from test_ep_losses import *")
        ranks.connect(ALL)


def test_a_loss_in_a_barrier_is_raised_later_unless_the_caller_has_dealt_with_it(ranks):
    ranks[1].kill()
    assert ranks.evaluate(SURVIVORS, "group.barrier(), group.lost()")[0][1] == {1: State.DEAD}
    ranks[0].begin("group.mask(1), layer(group, CASE, SURVIVORS)")
    ranks[2].evaluate("go_on_with_the_result(group, 'rank 1', False)")
    ranks[0].finish()


def low_latency_layer(group, seed, in_halves=False):
    case, totals = Case(seed, 3), np.zeros(3, np.int32)
    batch = case.batch(group.rank)
    got = group.dispatch(
        batch.tokens, batch.experts, max_tokens=9, ranks=3, totals=totals, send_only=in_halves
    )
    if in_halves:
        batch.tokens[:] = 0
        group.receive()
    if seed:
        assert (totals == got.counts).all()
    outputs = check_dispatched(case, group.rank, SURVIVORS, got) if seed else got.rows
    check_sums(group, case, SURVIVORS, give_back(group, case, got, outputs))


def bulk_layer(group, seed):
    tokens = to_bf16(np.full((1500, 8), seed))  # two rounds
    got = group.bulk_dispatch(tokens, group.plan(np.tile([0, 3, 6], (1500, 1))))
    assert (to_float(group.bulk_combine(got.rows, got.handle)[0]) == 2 * seed).all()


LAYERS = {
    "whole": low_latency_layer,
    "halves": lambda group, seed: low_latency_layer(group, seed, in_halves=True),
    "bulk": bulk_layer,
}


def drop_the_first_layer(group, kind, meets):
    with pytest.raises(DisconnectedError, match="dropped" if group.rank else "rank 1"):
        LAYERS[kind](group, 0)
    if meets:
        group.barrier()
    for seed in (1, 2):
        LAYERS[kind](group, seed)
    assert group.state(2 - group.rank) == State.ACTIVE


@pytest.mark.parametrize(
    ("kind", "meets"), [("whole", False), ("whole", True), ("halves", False), ("bulk", False)]
)
def test_a_rank_that_drops_its_layer_takes_the_others_along(ranks, kind, meets):
    """Only rank 0's dispatch raises, so rank 2 goes on to combine."""
    ranks[2].evaluate("group.mask(1)")
    ranks[1].kill()
    ranks.evaluate(SURVIVORS, "drop_the_first_layer(group, kind, meets)", kind=kind, meets=meets)


def finish_a_bulk_layer(group):
    plan = group.plan(np.tile([0, 3, 6], (4, 1)))
    got = missing("rank 1", group.bulk_dispatch, to_bf16(np.ones((4, 8))), plan)
    assert (to_float(group.bulk_combine(got.rows, got.handle)[0]) == 2).all()


def test_a_high_throughput_dispatch_raises_with_its_result(ranks):
    ranks[1].kill()
    ranks.evaluate(SURVIVORS, "finish_a_bulk_layer(group)")


@pytest.mark.parametrize("is_bulk", [False, True])
def test_tokens_for_a_rank_that_was_never_connected_raise(is_bulk):
    def dispatch(expert):
        tokens, experts = np.ones((1, 128), np.uint16), np.array([[0, expert]])
        if is_bulk:
            return group.bulk_dispatch(tokens, group.plan(experts))
        return group.dispatch(tokens, experts, ranks=3)

    with Group(0, 3, 1, hidden=128) as group:
        dispatch(-1)
        missing(r"rank 1 \(it is not connected", dispatch, 1)
        group.mask(2)
        dispatch(2)


def test_ranks_that_the_caller_left_out_are_no_error():
    with Ranks(3, allow_missing_ranks=False) as ranks:
        ranks.start(ALL)
        ranks.connect(ALL, activate=False)
        ranks.layer([0], seed=1)
        ranks.connect(ALL)
        ranks.evaluate(SURVIVORS, "group.disconnect([1])")
        ranks.layer(SURVIVORS, seed=2)
