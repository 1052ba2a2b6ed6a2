"""LMCache's transfer channels between two processes, on `nixl` and on `mooncake.engine`."""

import itertools
import os
import signal

import numpy as np
import pytest
from checks import assert_runs_on_towline, eventually
from child import Child
from lmcache.v1.distributed.internal_api import L1MemoryDesc
from lmcache.v1.distributed.transfer_channel.factory import create_transfer_channel_context

PAGE, PAGES = 32 << 10, 256

_ports = itertools.count(8300)  # the namespace is ours, so they are free


def pattern(seed):
    return np.random.default_rng(seed).integers(0, 256, (PAGES, PAGE), np.uint8)


class Node:
    def __init__(self, kind, url, seed):
        self.kind, self.pool, self.tasks = kind, pattern(seed), []
        memory = L1MemoryDesc(self.pool.ctypes.data, self.pool.nbytes, PAGE)
        self.context = create_transfer_channel_context(kind, memory, url, url)

    def submit(self, url, ours, theirs):
        self.client = self.context.get_transfer_channel_client(url)
        local, remote = (
            self.context.get_transfer_channel_address([(int(page) * PAGE, PAGE) for page in pages])
            for pages in (ours, theirs)
        )
        self.tasks.append(self.client.submit_read(local, remote))

    def _finish(self, task):
        results = []

        def has_finished():
            results[:] = [self.client.query_read_status(task)]
            return results[0].finished

        eventually(has_finished)
        return results[0].succeeded_mask

    def finish(self):
        """Whether each page of the submitted reads arrived."""
        tasks, self.tasks = self.tasks, []
        return [arrived for task in tasks for arrived in self._finish(task)]

    def contents(self):
        return self.pool


@pytest.fixture(params=itertools.product(["mooncake_te", "nixl"], ["shm", "tcp"]), ids="-".join)
def nodes(request, monkeypatch):
    kind, transport = request.param
    monkeypatch.setenv("TOWLINE_TRANSPORTS", transport)
    monkeypatch.setenv("TOWLINE_CMA", "off")  # or a frozen owner could still be read
    near_url, far_url = (f"127.0.0.1:{next(_ports)}" for _ in range(2))
    with Child(Node, kind, far_url, 1) as far:
        near = Node(kind, near_url, 0)
        far.started.result()
        assert_runs_on_towline(os.getpid())
        assert_runs_on_towline(far.pid)
        yield near, near_url, far, far_url
        near.context.close()


def test_pages_are_read_both_ways_until_the_peer_is_killed(nodes):
    near, near_url, far, far_url = nodes
    here, there = (np.random.default_rng(seed).permutation(PAGES) for seed in (2, 3))
    for start in range(0, 128, 16):
        near.submit(far_url, here[start : start + 16], there[start : start + 16])
    assert near.finish() == [True] * 128
    far.call("submit", near_url, there[128:200], here[128:200])
    assert far.call("finish") == [True] * 72

    ours, theirs = pattern(0), pattern(1)
    ours[here[:128]], theirs[there[128:200]] = theirs[there[:128]], ours[here[128:200]]
    assert np.array_equal(near.pool, ours)
    assert np.array_equal(far.call("contents"), theirs)

    os.kill(far.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, far.pid, os.WSTOPPED | os.WNOWAIT)
    near.submit(far_url, [0, 1], [0, 1])
    far.kill()
    if near.kind == "nixl":  # that channel passes on what `nixl` raises
        with pytest.raises(Exception, match="NIXL_ERR_REMOTE_DISCONNECT"):
            near.finish()
    else:
        assert near.finish() == [False] * 2
