"""SGLang's prefill and decode managers, each in a process of its own, without a model."""

import itertools

import numpy as np
import pytest
from checks import assert_runs_on_towline
from child import Child
from sglang_worker import HOST, PAGES, Worker, pattern

pytestmark = pytest.mark.timeout(600)

_ports = itertools.count(8400)  # the namespace is ours, so they are free


@pytest.fixture(params=itertools.product(["mooncake", "nixl"], ["shm", "tcp"]), ids="-".join)
def workers(request, monkeypatch):
    backend, transport = request.param
    monkeypatch.setenv("TOWLINE_TRANSPORTS", transport)
    monkeypatch.setenv("SGLANG_HOST_IP", HOST)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    bootstrap_port = next(_ports)
    with (
        Child(Worker, "prefill", backend, bootstrap_port, next(_ports)) as prefill,
        Child(Worker, "decode", backend, bootstrap_port, next(_ports)) as decode,
    ):
        for worker in prefill, decode:
            worker.started.result()
            assert_runs_on_towline(worker.pid)
        yield prefill, decode


def test_pages_arrive_and_prefill_outlives_decode(workers):
    prefill, decode = workers
    sources, destinations = (
        np.split(np.random.default_rng(seed).permutation(PAGES).astype(np.int32), [1, 8, 40, 100])
        for seed in (0, 1)
    )
    rooms = range(1, 5)
    (cache, auxiliary), expected = pattern("prefill"), pattern("decode")
    for room, source, destination in zip(rooms, sources, destinations, strict=False):
        decode.call("receive", room, destination, room + 8)
        prefill.call("expect", room)
        prefill.call("send", room, source, room)
        expected[0][:, destination], expected[1][:, room + 8] = cache[:, source], auxiliary[:, room]
    assert all(worker.call("succeeds", room) for room in rooms for worker in workers)
    assert all(map(np.array_equal, decode.call("contents"), expected))

    decode.call("receive", 5, destinations[4], 0)
    prefill.call("expect", 5)
    decode.kill()
    prefill.call("send", 5, sources[4], 0)
    assert not prefill.call("succeeds", 5)
