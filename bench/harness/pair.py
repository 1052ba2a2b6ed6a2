"""Two Towline agents with a pool each, one here and one in a partner process."""

import random
from array import array
from collections.abc import Callable
from functools import partial
from typing import Any

import towline
from harness.partner import Partner
from harness.rounds import digest


class Host:
    """`fill(seed)` makes the pool's random bytes."""

    def __init__(self, number: int, fill: Callable[[int], Any], **options: Any) -> None:
        self.agent = towline.Agent(f"host-{number}", **options)
        self.memory = fill(number)
        self.pool = self.agent.register(self.memory, "pool")

    def metadata(self) -> bytes:
        return self.agent.metadata()

    def digest(self, size: int, indices: Any) -> int:
        return digest(self.memory, size, indices)


class Pair:
    """`make(number)` makes each host. The remote host replaces the object that `remote` holds."""

    def __init__(self, remote: Partner, make: Callable[[int], Host]) -> None:
        self.remote = remote
        remote.hold(partial(make, 1))
        self.local = make(2)
        self.agent, self.ours = self.local.agent, self.local.pool
        self.peer = self.agent.connect(self.remote.call("metadata"))
        self.theirs, self.random = self.peer["pool"], random.Random(0)

    def choose(self, size: int, count: int) -> tuple[Any, Any]:
        """The numbers of random blocks, ours and theirs."""
        total = len(self.ours.blocks(size))
        here, there = (array("I", self.random.sample(range(total), count)) for _ in range(2))
        return here, there

    def prepare(self, operation: str, size: int, count: int) -> towline.Transfer:
        """A READ or WRITE of random blocks, which are kept for check_latest()."""
        _, here, there = self.latest = size, *self.choose(size, count)
        sides = self.ours.blocks(size)[here], self.theirs.blocks(size)[there]
        return self.agent.prepare(*(sides[::-1] if operation == "READ" else sides))

    def check_latest(self) -> None:
        self.check(*self.latest)

    def check(self, size: int, here: Any, there: Any) -> None:
        self.remote.check(self.local, size, here, there)
