"""What a serving engine asks of the `nixl` API: each case, and the seconds for one request."""

import argparse
import math
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from contestants import Indices, NixlApi, meet
from harness import load
from harness.partner import Partner
from harness.rounds import KIB, MIB, repeat, timed, verify
from measure_bulk import Figures

THREADS, NOTIFICATIONS = 4, 10_000
MATMUL_CASE = "the matmul's slowdown"
# Makes the requests, one for each row of ours and theirs, and gives the case's seconds.
Pattern = Callable[[Indices, Indices], float]


class Server(NixlApi):
    """The target, which also takes a stream of notifications."""

    def receive(self, count: int) -> None:
        while len(self.early) < count:
            self.early += self.agent.get_new_notifs().get(self.other, ())

    def received(self) -> list[bytes]:
        messages, self.early = self.early, []
        return messages


class Requests:
    """The ways in which an engine reads blocks of one size."""

    def __init__(self, ours: Server, target: Partner, size: int) -> None:
        self.ours, self.agent, self.target, self.size = ours, ours.agent, target, size
        self.local, self.remote = ours.both_prepared(size)

    def make(self, here: Indices, there: Indices) -> Any:
        return self.agent.make_prepped_xfer("READ", self.local, here, self.remote, there)

    def in_turn(self, here: Indices, there: Indices) -> float:
        rows, start = list(zip(here, there, strict=True)), time.perf_counter()
        for row in rows:
            handle = self.make(*row)
            self.ours.complete(handle)
            handle.release()
        return (time.perf_counter() - start) / len(rows)

    def at_once(self, here: Indices, there: Indices) -> float:
        rows, start = list(zip(here, there, strict=True)), time.perf_counter()
        handles = [self.make(*row) for row in rows]
        running = [handle for handle in handles if self.agent.transfer(handle) != "DONE"]
        while running:
            running = [each for each in running if self.agent.check_xfer_state(each) != "DONE"]
        for handle in handles:
            handle.release()
        return (time.perf_counter() - start) / len(rows)

    def as_tuples(self, here: Indices, there: Indices) -> float:
        def describe(base: int, indices: list[int]) -> Any:
            tuples = [(base + index * size, size, 0) for index in indices]
            return self.agent.get_xfer_descs(tuples, "DRAM")

        ours, size = self.ours, self.size
        rows, start = list(zip(here.tolist(), there.tolist(), strict=True)), time.perf_counter()
        for local, remote in rows:
            sides = describe(ours.base, local), describe(ours.other_base, remote)
            handle = self.agent.initialize_xfer("READ", *sides, ours.other)
            ours.complete(handle)
            handle.release()
        return (time.perf_counter() - start) / len(rows)

    def on_threads(self, here: Indices, there: Indices) -> float:
        shares = (side.reshape(THREADS, -1, side.shape[1]) for side in (here, there))
        with ThreadPoolExecutor(THREADS) as threads:
            return timed(lambda: list(threads.map(self.in_turn, *shares))) / len(here)

    def behind_the_rest(self, here: Indices, there: Indices) -> float:
        """The time for the first block, which is posted after all the others."""
        large = self.make(here[0, 1:], there[0, 1:])
        start = time.perf_counter()  # a library may move the large one inside its post
        state = self.agent.transfer(large)
        self.in_turn(here[:, :1], there[:, :1])
        seconds = time.perf_counter() - start
        self.doze_until_done(large, state)
        return seconds

    def doze_until_done(self, handle: Any, state: str) -> None:
        """Polls once a millisecond, as an engine does between its steps."""
        while state != "DONE":
            time.sleep(0.001)
            state = self.agent.check_xfer_state(handle)
        handle.release()

    def paced(self, here: Indices, there: Indices, interval: float) -> None:
        start = time.perf_counter()
        for number, row in enumerate(zip(here, there, strict=True), 1):
            handle = self.make(*row)
            self.doze_until_done(handle, self.agent.transfer(handle))
            time.sleep(max(start + number * interval - time.perf_counter(), 0))

    def cpu_for_a_gigabyte(self, here: Indices, there: Indices) -> float:
        """The CPU time of both processes."""
        before: float = self.target.call(time.process_time) + time.process_time()
        self.paced(here, there, 0)
        after: float = time.process_time() + self.target.call(time.process_time)
        return (after - before) * 1e9 / (here.size * self.size)


class Session:
    def __init__(self, options: argparse.Namespace, polled: bool) -> None:
        self.options = options
        pool_size = 256 * MIB * math.ceil(options.scale)
        self.ours, self.target = meet(
            partial(Server, polled=polled, pool_size=pool_size, threaded=True)
        )
        self.small, self.medium, self.large = (
            Requests(self.ours, self.target, max(round(size * KIB * options.scale), 8))
            for size in (4, 16, 32)
        )

    def summary(self, one_round: Callable[[], float]) -> float:
        """A median would hide the pauses that a quota makes."""
        if self.options.quota:
            return statistics.mean(repeat(one_round, 6))
        return statistics.median(repeat(one_round, 3))

    def checked(self, size: int, pattern: Pattern, requests: int, blocks: int) -> float:
        here, there = (self.ours.choose(size, requests * blocks) for _ in range(2))
        self.target.call("spoil", size, there)
        figure = pattern(here.reshape(requests, blocks), there.reshape(requests, blocks))
        self.target.check(self.ours, size, here, there)
        return figure

    def case(self, way: Any, requests: int, blocks: int) -> float:
        """`way` is a bound method of one of the `Requests`."""
        return self.summary(partial(self.checked, way.__self__.size, way, requests, blocks))

    def notifications(self) -> float:
        agent, other = self.ours.agent, self.ours.other
        data = self.ours.random.bytes(20 * NOTIFICATIONS)
        messages = [data[start : start + 20] for start in range(0, len(data), 20)]
        self.target.begin("receive", len(messages))
        start = time.perf_counter()
        for message in messages:
            agent.send_notif(other, message)
        while not self.target.pipe.poll():
            agent.get_new_notifs()  # without a progress thread, this is what sends them
        seconds = time.perf_counter() - start
        self.target.finish()
        verify(sorted(self.target.call("received")) == sorted(messages), "notifications")
        return seconds / len(messages)

    def idle_cases(self) -> Figures:
        small, large = self.small, self.large
        yield "1 x 32 KiB", self.case(large.in_turn, 100, 1)
        yield "16 x 4 KiB", self.case(small.in_turn, 50, 16)
        yield "16 x 32 KiB", self.case(large.in_turn, 20, 16)
        yield "64 x 32 KiB", self.case(large.in_turn, 8, 64)
        yield "128 at once, 16 x 32 KiB", self.case(large.at_once, 128, 16)
        yield "2,000 at once, 1 x 4 KiB", self.case(small.at_once, 2000, 1)
        yield "tuples, 512 x 16 KiB", self.case(self.medium.as_tuples, 3, 512)
        yield f"{THREADS} threads, 64 x 32 KiB", self.case(large.on_threads, 6 * THREADS, 64)
        yield "32 KiB behind 128 MiB", self.case(large.behind_the_rest, 1, 1 + 4096)
        yield "CPU for 1 GB of 32 KiB", self.case(large.cpu_for_a_gigabyte, 1, 2048)
        yield "a stream of notifications", self.summary(self.notifications)

    def busy_cases(self) -> Figures:
        yield "busy cores, 16 x 32 KiB", self.case(self.large.in_turn, 20, 16)
        yield "busy cores, 2,048 x 32 KiB", self.case(self.large.in_turn, 1, 2048)
        # The first case has only the first milliseconds of contention, before a library adapts.
        yield "still busy, 16 x 32 KiB", self.case(self.large.in_turn, 20, 16)

    def matmul_seconds(self, seconds_during: Callable[[Callable[[], object]], float]) -> float:
        """Every library gets the same traffic: a request of 256 blocks every 25 ms."""

        def pattern(here: Indices, there: Indices) -> float:
            return seconds_during(partial(self.large.paced, here, there, 0.025))

        return self.summary(partial(self.checked, self.large.size, pattern, 24, 256))


def serving_cases(options: argparse.Namespace, polled: bool) -> Figures:
    """The options are those of serving.add_flags()."""
    cores = os.sched_getaffinity(0)  # before a polled contestant pins this process
    if options.matmul:
        with load.matmul(options.matmul) as seconds_during:
            alone = seconds_during(partial(time.sleep, 1.5))  # before any agent can spin
            session = Session(options, polled)
            yield MATMUL_CASE, session.matmul_seconds(seconds_during) / alone
            yield from session.busy_cases()
    else:
        session = Session(options, polled)
        yield from session.idle_cases()
        with load.spinners(cores, options.spinners):
            yield from session.busy_cases()
