"""Ranks that are killed, frozen and replaced at random moments, with every result checked.

EP_CHAOS_ROUNDS and EP_CHAOS_SEED make a longer or another run.
"""

import os
import random
import time
from itertools import combinations

import pytest
from ep_ranks import Ranks, check_dispatched, give_back, send
from ep_reference import Case

from towline.ep import State

ALL = [0, 1, 2]
LAYERS = 12


def possible_members(group):
    """A rank that is lost now may have been lost only after the call heard it."""
    lost = group.lost()
    kept = [rank for rank in ALL if rank not in lost]
    for count in range(len(lost) + 1):
        for heard in combinations(lost, count):
            yield sorted([*kept, *heard])


def check_for_some_members(group, check):
    failures = []
    for members in possible_members(group):
        try:
            return check(members)
        except AssertionError as failure:
            failures.append(failure)
    raise failures[0]


def layer_in_trouble(group, seed):
    case, fp8, in_halves = Case(seed, 3), [None, "plain"][seed % 2], seed % 3 == 0
    got = send(group, case, fp8=fp8, send_only=in_halves)
    if in_halves:
        group.receive()
    outputs = check_for_some_members(
        group, lambda members: check_dispatched(case, group.rank, members, got, fp8)
    )
    sums = give_back(group, case, got, outputs).tobytes()
    assert any(sums == case.sums(group.rank, some).tobytes() for some in possible_members(group))


def replace(ranks, victim, transports):
    others = [rank for rank in ALL if rank != victim]
    ranks.evaluate(others, "group.disconnect([victim])", victim=victim)
    ranks.start([victim], transports=transports[victim])
    ranks.execute([victim], "from test_ep_chaos import *")


@pytest.mark.parametrize(
    "transports", [["shm"] * 3, ["tcp"] * 3, [None, "tcp", None]], ids=["mapped", "tcp", "mixed"]
)
def test_every_result_is_exact_over_the_ranks_that_were_heard(transports):
    choices = random.Random(f"{os.environ.get('EP_CHAOS_SEED')} {transports}")
    with Ranks(3, timeout=0.25) as ranks:
        for rank in ALL:
            ranks.start([rank], transports=transports[rank])
        ranks.execute(ALL, "from test_ep_chaos import *")
        ranks.connect(ALL)
        for number in range(int(os.environ.get("EP_CHAOS_ROUNDS", "4"))):
            seeds, victim = range(number * LAYERS, (number + 1) * LAYERS), choices.choice(ALL)
            others, process = [rank for rank in ALL if rank != victim], ranks[victim]
            fate = choices.choice(["kill", "stutter", "freeze", "replace", "reconnect"])
            ranks.begin(ALL, "[layer_in_trouble(group, seed) for seed in seeds]", seeds=seeds)
            time.sleep(choices.uniform(0, 0.04))
            if fate == "kill":
                process.kill()
            else:
                process.freeze()
            if fate == "stutter":  # to about the moment at which the others give up
                time.sleep(choices.uniform(0.24, 0.26))
                process.thaw()
            ranks.finish(others)
            if fate in ("kill", "replace"):
                replace(ranks, victim, transports)
            if fate != "kill":
                process.thaw()
                process.finish()
            if fate == "reconnect":
                ranks.evaluate(others, "group.disconnect([victim])", victim=victim)
                process.evaluate("group.disconnect(others)", others=others)
            # As an engine recovers: all stop, learn who has given up on whom, and unmask.
            for rank, lost in zip(ALL, ranks.evaluate(ALL, "group.lost()"), strict=True):
                for other in (other for other in lost if lost[other] == State.TIMED_OUT):
                    while rank not in ranks[other].evaluate("group.lost()"):
                        time.sleep(0.005)
            ranks.connect(ALL)
        assert ranks.evaluate(ALL, "group.lost()") == [{}] * 3
