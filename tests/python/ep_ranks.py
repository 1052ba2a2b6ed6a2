"""Ranks in real processes, and the checked calls that tests have them make."""

from contextlib import ExitStack

import numpy as np
from ep_reference import Case, check_dispatched, f32, to_bf16, to_float  # noqa: F401
from remote import PATIENCE, Process

import towline  # noqa: F401
from towline.ep import Group, State  # noqa: F401


def send(group, case, **keywords):
    batch = case.batch(group.rank)
    return group.dispatch(
        batch.tokens, batch.experts, max_tokens=case.max_tokens, ranks=case.ranks, **keywords
    )


def give_back(group, case, got, outputs, **keywords):
    batch = case.batch(group.rank)
    return group.combine(outputs, batch.experts, batch.weights, got.handle, **keywords)


def check_sums(group, case, members, sums):
    assert sums.tobytes() == case.sums(group.rank, members).tobytes()


def layer(group, case, members, fp8=None, in_halves=False):
    """One dispatch and one combine, which must be exact over the members."""
    got = send(group, case, fp8=fp8, send_only=in_halves)
    if in_halves:
        group.receive()
    outputs = check_dispatched(case, group.rank, members, got, fp8)
    sums = give_back(group, case, got, outputs, send_only=in_halves)
    if in_halves:
        outputs[:] = 0  # the input is free once it has been sent
        group.receive()
    check_sums(group, case, members, sums)


def mask_of(group):
    mask = np.full(group.ranks, 7, np.int32)
    group.write_mask(mask)
    return mask.tolist()


class Ranks(ExitStack):
    """Each process has a `group`. Calls go to all the ranks that are named, at the same time."""

    def __init__(self, capacity, experts=3, **keywords):
        super().__init__()
        defaults = {"max_tokens": 40, "hidden": 1024, "timeout": PATIENCE / 2, "log": "error"}
        defaults["allow_missing_ranks"] = True  # test_ep_losses.py has the errors
        self.arguments, self.keywords = (capacity, experts), defaults | keywords
        self.processes = {}

    def __getitem__(self, rank):
        return self.processes[rank]

    def start(self, ranks, **keywords):
        for rank in ranks:
            self.processes[rank] = self.enter_context(Process("", OPENBLAS_NUM_THREADS="1"))
        self.execute(ranks, "from ep_ranks import *")
        for rank in ranks:
            self[rank].execute(
                "group = Group(*arguments, **keywords)",
                arguments=(rank, *self.arguments),
                keywords=self.keywords | keywords,
            )

    def begin(self, ranks, code, mode="eval", **values):
        for rank in ranks:
            self[rank].begin(code, mode, **values)

    def finish(self, ranks):
        return [self[rank].finish() for rank in ranks]

    def evaluate(self, ranks, expression, **values):
        self.begin(ranks, expression, **values)
        return self.finish(ranks)

    def execute(self, ranks, statements, **values):
        self.begin(ranks, statements, "exec", **values)
        self.finish(ranks)

    def contacts(self, ranks):
        return dict(zip(ranks, self.evaluate(ranks, "group.contact"), strict=True))

    def connect(self, ranks, **keywords):
        call = "group.connect(contacts, contacts, timeout=PATIENCE, **options)"
        self.evaluate(ranks, call, contacts=self.contacts(ranks), options=keywords)

    def join(self, ranks):
        self.start(ranks)
        self.connect(ranks)
        return self

    def layer(self, members, seed, **keywords):
        case = Case(seed, *self.arguments)
        call = "layer(group, case, members, **options)"
        self.evaluate(members, call, case=case, members=members, options=keywords)
