"""Dynamo's nixl_connect between two processes."""

import asyncio
import multiprocessing
import os
import signal
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

import dynamo_peer
import pytest
import torch
from checks import PATIENCE, assert_runs_on_towline
from dynamo import nixl_connect
from dynamo_peer import completed, described, finish, offer_readable, offer_writable, pattern

LARGE = 8 << 20
SIZES = [[1], [LARGE], [4096, 3, 100_001]]


class Pair:
    """This process's connector, and calls into the other process."""

    def __init__(self, pool):
        self._pool = pool
        self._connector = nixl_connect.Connector()
        self.far_pid = self.far(os.getpid)

    def far(self, function, *arguments):
        return self._pool.submit(function, *arguments).result(PATIENCE)

    def read(self, offer, buffers):
        return asyncio.run(self._connector.begin_read(offer, described(buffers)))

    def write(self, buffers, offer):
        return asyncio.run(self._connector.begin_write(described(buffers), offer))

    def freeze(self):
        os.kill(self.far_pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self.far_pid, os.WSTOPPED | os.WNOWAIT)


@pytest.fixture(params=["shm", "tcp"])
def pair(request, monkeypatch):
    monkeypatch.setenv("TOWLINE_TRANSPORTS", request.param)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), dynamo_peer.set_up) as pool:
        pair = Pair(pool)
        assert_runs_on_towline(os.getpid())
        assert_runs_on_towline(pair.far_pid)
        yield pair
        for child in multiprocessing.active_children():  # it may be frozen
            child.kill()


def zeros(sizes):
    return [torch.zeros(size, dtype=torch.uint8) for size in sizes]


def assert_read(pair, offer, sizes, seed):
    buffers = zeros(sizes)
    assert completed(pair.read(offer, buffers))
    assert all(buffer.equal(pattern(len(buffer), seed)) for buffer in buffers)
    assert pair.far(finish, offer)


def test_readable(pair):
    # Many rounds, so that freed addresses are registered again.
    for seed, sizes in enumerate(SIZES * 5):
        assert_read(pair, pair.far(offer_readable, sizes, seed), sizes, seed)


def test_writable(pair):
    for seed, sizes in enumerate(SIZES * 5):
        offer = pair.far(offer_writable, sizes)
        assert completed(pair.write([pattern(size, seed) for size in sizes], offer))
        assert pair.far(finish, offer, seed)


def test_readable_bytes(pair):
    offer, buffers = pair.far(dynamo_peer.offer_bytes, b"towline"), zeros([7])
    assert completed(pair.read(offer, buffers))
    assert buffers[0].numpy().tobytes() == b"towline"
    assert pair.far(finish, offer)


def test_offers_are_read_in_any_order(pair):
    """Each offer carries the metadata of its moment, so the older ones lack the newer regions."""
    offers = [pair.far(offer_readable, [4096], seed) for seed in range(8)]
    targets = {seed: zeros([4096]) for seed in (5, 7, 0, 3, 6, 1, 4, 2)}
    reads = {seed: pair.read(offers[seed], buffers) for seed, buffers in targets.items()}
    for seed, read in reads.items():
        assert completed(read)
        assert targets[seed][0].equal(pattern(4096, seed))
        assert pair.far(finish, offers[seed])


@pytest.mark.parametrize("pair", ["tcp"], indirect=True)
def test_cancelled_read_leaves_its_buffer_alone(pair):
    assert_read(pair, pair.far(offer_readable, [LARGE], 0), [LARGE], 0)
    offer, buffers = pair.far(offer_readable, [LARGE], 1), zeros([LARGE])
    pair.freeze()  # holds the read open
    with pair.read(offer, buffers) as read:
        assert read.status == nixl_connect.OperationStatus.INITIALIZED  # this posts it
        assert read.status == nixl_connect.OperationStatus.IN_PROGRESS
        read.cancel()
        assert read.status == nixl_connect.OperationStatus.CANCELLED
        os.kill(pair.far_pid, signal.SIGCONT)
        assert_read(pair, offer, [LARGE], 1)
    assert not buffers[0].any()


def test_cancelled_write_can_be_made_again(pair):
    offer = pair.far(offer_writable, [LARGE])
    pair.freeze()
    with pair.write([pattern(LARGE, 1)], offer) as write:
        assert write.status == nixl_connect.OperationStatus.INITIALIZED
        write.cancel()
        assert write.status == nixl_connect.OperationStatus.CANCELLED
    os.kill(pair.far_pid, signal.SIGCONT)
    assert completed(pair.write([pattern(LARGE, 2)], offer))
    assert pair.far(finish, offer, 2)


def test_killed_peer_is_an_error(pair):
    from nixl._bindings import nixlRemoteDisconnectError

    offer = pair.far(offer_readable, [4096], 0)
    os.kill(pair.far_pid, signal.SIGKILL)
    with pytest.raises(BrokenExecutor):
        pair.far(os.getpid)
    with pytest.raises(nixlRemoteDisconnectError):
        asyncio.run(pair.read(offer, zeros([4096])).wait_for_completion())
