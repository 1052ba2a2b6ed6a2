"""KVCR's tiers: its own memory, files, and another runner's memory."""

import itertools
import os

import numpy
import pytest
from checks import assert_runs_on_towline, eventually
from kvcr import KVCR, KVCRBindings
from kvcr.config import G3Options, KVCRBackendConfigs, KVCRConfig, LocalDramOptions
from kvcr.control_channels import ZmqPeerControlChannel
from kvcr.policy import G3FIFOPolicy
from kvcr.types import CacheTier, MemoryRef, RegionDescriptor

BLOCK, BLOCKS = 64 << 10, 8
PORTS = itertools.count(20000)  # the namespace is ours


class Keys:
    def encode(self, number):
        return number.to_bytes(8, "big")

    def decode(self, key):
        return int.from_bytes(key, "big")


KEYS = [Keys().encode(number) for number in range(BLOCKS)]


class Runner:
    """An engine's cache of BLOCKS blocks, and a KVCR with room for `slots` of them."""

    def __init__(self, name, slots, g3):
        self.name = name
        self.cache = numpy.zeros((BLOCKS, BLOCK), numpy.uint8)
        self.pool = numpy.zeros(slots * BLOCK, numpy.uint8)
        self.control = ZmqPeerControlChannel("127.0.0.1", next(PORTS), "127.0.0.1")
        config = KVCRConfig(
            name,
            [("", BLOCK)],
            operation_timeout_ms=30_000,
            abandon_timeout_ms=60_000,
            nixl_listen_port=next(PORTS),
        )
        bindings = KVCRBindings(
            request_pin=lambda keys: 0,
            poll_pin_results=tuple,
            release_pin=lambda pin: True,
            framework_control=self.control,
            key_adapter=Keys(),
            policy=g3 and G3FIFOPolicy(),
        )
        backends = KVCRBackendConfigs(
            [RegionDescriptor(addr=self.cache.ctypes.data, count=BLOCKS, size=BLOCK)],
            LocalDramOptions([("", self.pool.ctypes.data, self.pool.size)]),
            g3,
        )
        self.kvcr = KVCR(config, bindings, backends)

    def places(self, numbers):
        return {KEYS[n]: [MemoryRef(end_point_name=self.name, element_index=n)] for n in numbers}

    def finish(self, operation, *others):
        results = {}

        def is_done():
            for runner in others:
                assert not list(runner.kvcr.poll_completed())
            results.update(self.kvcr.poll_completed())
            return operation in results

        eventually(is_done)
        assert all(entry.success for entry in results[operation].values()), results

    def deposit_random_blocks(self):
        """Gives the blocks, and leaves the engine's cache empty."""
        blocks = numpy.random.default_rng(0).integers(256, size=self.cache.shape, dtype=numpy.uint8)
        self.cache[:] = blocks
        for number in range(BLOCKS):
            self.finish(self.kvcr.deposit(self.places([number])))
        self.cache[:] = 0
        return blocks


@pytest.fixture
def start():
    runners = []

    def start(name, slots=BLOCKS, g3=None):
        runners.append(Runner(name, slots, g3))
        assert_runs_on_towline(os.getpid())
        return runners[-1]

    yield start
    for runner in runners:
        runner.kvcr.close()


def test_blocks_come_back_from_memory(start):
    runner = start("alone")
    blocks = runner.deposit_random_blocks()
    runner.finish(runner.kvcr.deliver(runner.places(range(BLOCKS))))
    assert numpy.array_equal(runner.cache, blocks)


@pytest.mark.parametrize("backend", ["POSIX", "GDS_MT"])
def test_evicted_blocks_come_back_from_a_file(start, tmp_path, backend):
    g3 = G3Options(
        paths=(tmp_path / "g3",), capacity_bytes_per_file=2 * BLOCKS * BLOCK, backend=backend
    )
    runner = start("alone", 2, g3)
    blocks = runner.deposit_random_blocks()
    assert [tier for _, tier in runner.kvcr.query(KEYS[:-2])] == [CacheTier.G3] * (BLOCKS - 2)
    for number in range(BLOCKS):
        runner.finish(runner.kvcr.deliver(runner.places([number])))
    assert numpy.array_equal(runner.cache, blocks)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_blocks_come_from_the_runner_that_a_hint_names(start, monkeypatch, transport):
    monkeypatch.setenv("TOWLINE_TRANSPORTS", transport)
    source, runner = start("source"), start("destination")
    blocks = source.deposit_random_blocks()
    payload = {"source_control_endpoint": source.control.endpoint, "block_hashes": [*range(BLOCKS)]}
    action = {"action_type": "kv.fetch", "action_version": "1.0", "payload": payload}
    runner.kvcr.submit_hint({"protocol_version": "0.1", "actions": [action]}, "request")
    runner.finish(runner.kvcr.deliver(runner.places(range(BLOCKS)), "request"), source)
    assert numpy.array_equal(runner.cache, blocks)
