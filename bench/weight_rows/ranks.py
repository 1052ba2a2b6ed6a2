"""Trainer and receiver processes, and timed rounds of moving a model between them."""

import os
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
from harness.partner import Partner, on_all
from harness.rounds import verify

import towline
from towline import weights
from weight_rows.models import WHOLE, Model, Split, StateDict


class Rank:
    def __init__(self, model: Model, dtype: str, split: Split = WHOLE) -> None:
        self.state = StateDict(model, dtype, split)
        self.agent = towline.Agent(f"rank-{os.getpid()}", log="error")

    def span(self, method: str, *arguments: object) -> tuple[float, float]:
        """When a call started and ended, on the clock that all processes share."""
        start = time.monotonic()
        getattr(self, method)(*arguments)
        return start, time.monotonic()

    def metadata(self) -> bytes:
        return self.agent.metadata()

    def register_flat(self, size: int) -> None:
        """One buffer from the tensors' allocator, for the contiguous transfer."""
        flat = self.state.library.empty(size, dtype=self.state.library.uint8)
        self.flat_region, self.flat = self.agent.register(flat, "flat"), np.asarray(flat)

    def flat_digest(self) -> int:
        return zlib.crc32(self.flat.data)

    def join_gloo(self, *arguments: Any) -> None:
        from weight_rows.gloo import Broadcast

        self.broadcast = Broadcast(self.state, *arguments)

    def prepare_gloo(self, bucket_bytes: int) -> None:
        self.broadcast.prepare(bucket_bytes)

    def run_gloo(self) -> None:
        self.broadcast.run()


class Trainer(Rank):
    def __init__(self, model: Model, dtype: str, split: Split = WHOLE) -> None:
        super().__init__(model, dtype, split)
        self.state.fill()

    def publish(self) -> None:
        self.model = weights.publish(self.agent, "policy", self.state.shards)

    def update(self) -> int:
        """Starts a new version, so that no receiver has anything left to pass on."""
        with self.model.update():
            pass
        return self.model.version

    def fill_flat(self) -> int:
        self.register_flat(self.state.nbytes)
        self.flat[:] = np.frombuffer(np.random.default_rng(0).bytes(len(self.flat)), np.uint8)
        return len(self.flat)


class Receiver(Rank):
    pull: Any = None

    def connect(self, trainers: list[bytes]) -> None:
        self.peers = [self.agent.connect(metadata) for metadata in trainers]
        for peer in self.peers:
            peer.ping().wait()

    def clear(self, drops_pull: bool = False) -> None:
        if drops_pull and self.pull:
            self.pull.close()
            self.pull = None
        self.state.clear()

    def first_call(self) -> None:
        start = time.monotonic()
        self.pull = weights.pull(self.agent, "policy", self.peers, into=self.state.shards)
        self.call_duration = time.monotonic() - start
        self.pull.wait()

    def repost(self) -> None:
        self.pull.post().wait()

    def check(self, version: int | None = None) -> None:
        verify(version is None or self.pull.version == version, "VERSION")
        self.state.check()

    def planning(self) -> tuple[float, float]:
        """The seconds until `weights.pull` returned, and then to get the shapes and to plan."""
        return self.call_duration, self.pull.plan_duration

    def clear_flat(self) -> None:
        self.flat.fill(0)
        self.read = self.agent.prepare(self.peers[0]["flat"], self.flat_region)

    def read_flat(self) -> None:
        self.read.post().wait()


def seconds(partners: list[Partner], method: str, *arguments: object) -> float:
    """From the first process's start to the last one's end."""
    starts, ends = zip(*on_all(partners, "span", method, *arguments), strict=True)
    return float(max(ends) - min(starts))


class Job:
    """Trainers that have published, and receivers with links to them. Each round is checked."""

    def __init__(self, trainers: list[Partner], receivers: list[Partner]) -> None:
        self.trainers, self.receivers = trainers, receivers
        on_all(trainers, "metadata")  # waits for the processes to be ready
        on_all(receivers, "metadata")
        self.publish_seconds = seconds(trainers, "publish")
        self.connect()

    def connect(self) -> None:
        on_all(self.receivers, "connect", on_all(self.trainers, "metadata"))

    def add_flat_buffers(self) -> None:
        on_all(self.receivers, "register_flat", self.trainers[0].call("fill_flat"))
        self.flat_digest = self.trainers[0].call("flat_digest")
        self.connect()

    def pull(self, method: str, count: int | None = None) -> float:
        """A "first_call" or a "repost", by the first `count` receivers or by all."""
        receivers = self.receivers[:count]
        on_all(receivers, "clear", method == "first_call")
        (version,) = set(on_all(self.trainers, "update"))
        duration = seconds(receivers, method)
        on_all(receivers, "check", version)
        return duration

    def read_flat(self, count: int | None = None) -> float:
        receivers = self.receivers[:count]
        on_all(receivers, "clear_flat")
        duration = seconds(receivers, "read_flat")
        verify(set(on_all(receivers, "flat_digest")) == {self.flat_digest}, "BYTES")
        return duration

    def broadcast(self) -> float:
        on_all(self.receivers, "clear")
        duration = seconds(self.trainers + self.receivers, "run_gloo")
        on_all(self.receivers, "check")
        return duration


@contextmanager
def processes(
    role: type[Rank], model: Model, dtype: str, splits: Iterable[Split] = (WHOLE,)
) -> Iterator[list[Partner]]:
    with ExitStack() as stack:
        yield [
            stack.enter_context(Partner()).hold(partial(role, model, dtype, split))
            for split in splits
        ]
