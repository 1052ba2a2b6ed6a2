"""LMCache's NixlChannel, with which a prefill process writes pages into a decode process."""

import os
from unittest import mock

import numpy
import pytest
from checks import assert_runs_on_towline
from child import Child
from lmcache.inprocess.v1.transfer_channel.nixl_channel import MemoryObj, NixlChannel

PAGE, PAGES = 64 << 10, 32
RECEIVER = "127.0.0.1:20000"  # the namespace is ours


class Side:
    def __init__(self, role, url):
        self.pool = numpy.zeros((PAGES, PAGE), numpy.uint8)
        self.channel = NixlChannel(
            device="cpu",
            role=role,
            buffer_ptr=self.pool.ctypes.data,
            buffer_size=self.pool.size,
            align_bytes=PAGE,
            tp_rank=0,
            peer_init_url=url,
        )

    def pages(self):
        return self.pool


def page_at(index):
    return mock.Mock(MemoryObj, meta=mock.Mock(address=index))


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_pages_arrive_where_the_receiver_wants_them(monkeypatch, transport):
    monkeypatch.setenv("TOWLINE_TRANSPORTS", transport)
    random = numpy.random.default_rng(0)
    places = random.permutation(PAGES).tolist()
    with Child(Side, "receiver", RECEIVER) as receiver:
        assert not receiver.call("pages").any()
        sender = Side("sender", None)
        sender.pool[:] = random.integers(256, size=sender.pool.shape, dtype=numpy.uint8)
        sender.channel.lazy_init_peer_connection("sender", "receiver", RECEIVER)
        spec = {"receiver_id": "receiver", "remote_indexes": places}
        assert sender.channel.batched_write([*map(page_at, range(PAGES))], spec) == PAGES
        assert numpy.array_equal(receiver.call("pages")[places], sender.pool)
        assert_runs_on_towline(os.getpid())
        assert_runs_on_towline(receiver.pid)
