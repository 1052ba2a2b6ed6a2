"""The features that interfaces.py times. One agent in each process serves all three interfaces."""

import asyncio
import time
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from contestants import Indices, NixlApi
from harness.partner import Partner
from harness.rounds import MIB, verify

import towline

INTERFACES = ("towline", "asyncio", "nixl")
HEADS, HEAD_SIZE, PARTS = 3, 360, 3
# The size of a block, the blocks in a request, and the requests in a round.
SHAPES = [(5 * HEADS * HEAD_SIZE, 3, 20), (25 * HEADS * HEAD_SIZE, 603, 1)]


class Host(NixlApi):
    def __init__(self, name: str) -> None:
        super().__init__(name, pool_size=256 * MIB)
        self.engine: towline.Agent = self.agent.agent.engine
        self.region = self.engine.register(self.pool, "pool")
        self.leases: list[towline.Lease] = []
        self.listeners: list[towline.Agent] = []

    def grant(self, size: int, rows: Indices) -> list[bytes]:
        self.leases = [self.engine.lease(self.region.blocks(size)[row], 60) for row in rows]
        return [lease.ticket for lease in self.leases]

    def digest_by_head(self, size: int, indices: Indices) -> int:
        by_token = self.blocks(size)[indices].reshape(len(indices), -1, HEADS, HEAD_SIZE)
        return zlib.crc32(by_token.swapaxes(1, 2).tobytes())

    def echo(self, count: int) -> None:
        peer = self.engine.peer(self.other)
        while count:
            for _, message in self.engine.notifications(timeout=None):
                peer.notify(message)
                count -= 1

    def listen(self, name: str, regions: int) -> int:
        """Starts another agent with that many regions, and gives its port."""
        self.listeners.append(agent := towline.Agent(name))
        agent.register_addresses(range(self.base, self.base + 1024 * regions, 1024), 1000)
        return agent.listen("127.0.0.1:0")


class Feature:
    """A round is some requests in turn. Only they are timed, not drawing or checking them.

    A subclass makes one request in a method `through_NAME` for each of its interfaces.
    """

    name: str
    interfaces: Sequence[str] = INTERFACES

    def __init__(self, ours: Host, target: Partner) -> None:
        self.ours, self.target, self.engine = ours, target, ours.engine
        self.peer = ours.engine.peer(ours.other)

    def draw(self) -> list[Any]:
        raise NotImplementedError

    def check(self) -> None:
        raise NotImplementedError

    async def _seconds(self, interface: str, requests: list[Any]) -> float:
        call = getattr(self, f"through_{interface}")
        start = time.perf_counter()
        if interface == "asyncio":
            for request in requests:
                await call(request)
        else:
            for request in requests:
                call(request)
        return time.perf_counter() - start

    def round(self, interface: str, runner: asyncio.Runner) -> float:
        requests = self.draw()
        seconds = runner.run(self._seconds(interface, requests))
        self.check()
        return seconds / len(requests)


class Read(Feature):
    kind = "READ"

    def __init__(self, ours: Host, target: Partner, size: int, blocks: int, requests: int) -> None:
        super().__init__(ours, target)
        self.name = f"{self.kind}, {blocks} x {size:,} B"
        self.size, self.shape = size, (requests, blocks)
        self.local, self.remote = ours.region.blocks(size), self.peer["pool"].blocks(size)
        self.move = ours.prepare(size)

    def draw(self) -> list[Any]:
        count = self.shape[0] * self.shape[1]
        self.here, self.there = (self.ours.choose(self.size, count) for _ in range(2))
        self.ours.spoil(self.size, self.here)
        self.target.call("spoil", self.size, self.there)
        return list(zip(self.here.reshape(self.shape), self.there.reshape(self.shape), strict=True))

    def start(self, here: Indices, there: Any) -> towline.Transfer:
        return self.engine.read(self.remote[there], into=self.local[here])

    def through_towline(self, request: Any) -> None:
        self.start(*request).wait()

    async def through_asyncio(self, request: Any) -> None:
        await self.start(*request)

    def through_nixl(self, request: Any) -> None:
        self.move(self.kind, *request)

    def check(self) -> None:
        self.target.check(self.ours, self.size, self.here, self.there)


class Write(Read):
    kind = "WRITE"

    def start(self, here: Indices, there: Any) -> towline.Transfer:
        return self.engine.write(self.local[here], into=self.remote[there])


class LeasedRead(Read):
    kind, interfaces = "leased READ", INTERFACES[:2]

    def draw(self) -> list[Any]:
        ours = [here for here, _ in super().draw()]
        tickets = self.target.call("grant", self.size, self.there.reshape(self.shape))
        return list(zip(ours, tickets, strict=True))

    def start(self, here: Indices, there: Any) -> towline.Transfer:
        return self.engine.read(self.peer.redeem(there), into=self.local[here])


class GroupRead(Read):
    kind, interfaces = f"group of {PARTS}", INTERFACES[:2]

    def draw(self) -> list[Any]:
        return [[list(side.reshape(PARTS, -1)) for side in sides] for sides in super().draw()]

    def start(self, here: Indices, there: Any) -> towline.Transfer:
        sources = [self.remote[part] for part in there]
        return self.engine.read(sources, into=[self.local[part] for part in here])


class ReshardedRead(Read):
    """From NHD order into HND."""

    kind, interfaces = "resharded READ", INTERFACES[:2]

    def __init__(self, ours: Host, target: Partner, size: int, blocks: int, requests: int) -> None:
        super().__init__(ours, target, size, blocks, requests)
        count, tokens = len(self.local), size // (HEADS * HEAD_SIZE)
        local, remote = (
            pool.tensor(-1, 1)[: count * size] for pool in (ours.region, self.peer["pool"])
        )
        self.by_head = local.reshape(count, HEADS, tokens, HEAD_SIZE)
        self.by_token = remote.reshape(count, tokens, HEADS, HEAD_SIZE)

    def start(self, here: Indices, there: Any) -> towline.Transfer:
        return self.engine.read(self.by_token[there], into=self.by_head[here].swapaxes(1, 2))

    def check(self) -> None:
        self.target.check(self.ours, self.size, self.here, self.there, "digest_by_head")


class RoundTrip(Feature):
    def __init__(self, ours: Host, target: Partner, size: int) -> None:
        super().__init__(ours, target)
        self.name, self.size = f"notification round trip, {size:,} B", size

    def draw(self) -> list[Any]:
        self.sent = [self.ours.random.bytes(self.size) for _ in range(20)]
        self.echoed: list[bytes] = []
        self.target.begin("echo", len(self.sent))
        return self.sent

    def through_towline(self, request: Any) -> None:
        self.peer.notify(request)
        self.echoed.append(self.engine.notifications(timeout=None)[0].message)

    async def through_asyncio(self, request: Any) -> None:
        self.peer.notify(request)
        self.echoed.append((await self.engine.next_notifications())[0].message)

    def through_nixl(self, request: Any) -> None:
        self.ours.agent.send_notif(self.ours.other, request)
        while not (arrived := self.ours.agent.get_new_notifs()):
            pass
        self.echoed += arrived[self.ours.other]

    def check(self) -> None:
        self.target.finish()
        verify(self.echoed == self.sent, "notifications")


class Discovery(Feature):
    """Fetching metadata by address. It has no coroutine, so asyncio runs it on a thread."""

    def __init__(self, ours: Host, target: Partner, regions: int) -> None:
        super().__init__(ours, target)
        self.name, self.regions = f"fetching {regions:,} regions", regions
        self.owner = f"owner-of-{regions}"
        self.port = target.call("listen", self.owner, regions)

    def draw(self) -> list[Any]:
        return [f"127.0.0.1:{self.port}"]

    def through_towline(self, request: Any) -> None:
        self.engine.fetch(request)

    async def through_asyncio(self, request: Any) -> None:
        await asyncio.to_thread(self.engine.fetch, request)

    def through_nixl(self, request: Any) -> None:
        self.ours.agent.fetch_remote_metadata(self.owner, "127.0.0.1", self.port)
        while not self.ours.agent.check_remote_metadata(self.owner):
            pass

    def check(self) -> None:
        with self.engine.peer(self.owner) as peer:
            starts = sorted(region.address - self.ours.other_base for region in peer.regions)
        verify(starts == list(range(0, 1024 * self.regions, 1024)), f"regions after {self.name}")


def features(ours: Host, target: Partner) -> Iterator[Feature]:
    for kind in (Read, Write, LeasedRead, GroupRead, ReshardedRead):
        yield from (kind(ours, target, *shape) for shape in SHAPES)
    yield from (RoundTrip(ours, target, size) for size in (37, 50_001))
    yield from (Discovery(ours, target, regions) for regions in (3, 7001))
