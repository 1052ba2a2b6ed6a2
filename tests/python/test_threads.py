"""Threads that share one agent and its handles. Without the GIL, they really do run at once."""

import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from processes import PATIENCE, POOL_SIZE, pattern, run_script

import towline

THREADS = 8
BLOCK = 1024


def together(work):
    barrier = threading.Barrier(THREADS)

    def begin(index):
        barrier.wait(PATIENCE)
        return work(index)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(begin, range(THREADS)))


@pytest.mark.skipif(
    not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="this interpreter always has the GIL"
)
def test_importing_leaves_the_gil_off():
    assert run_script("import sys, towline, nixl; print(sys._is_gil_enabled())") == "False\n"
    assert not sys._is_gil_enabled()


def test_every_thread_registers_reads_and_notifies(transport, agent, remote, peer):
    expected = pattern(POOL_SIZE).reshape(-1, BLOCK)
    theirs = peer["pool"].blocks(BLOCK)
    rounds = 100

    def work(index):
        random = np.random.default_rng(index)
        for turn in range(rounds):
            chosen = random.integers(0, len(theirs), 16)
            landing = np.zeros((16, BLOCK), np.uint8)
            region = agent.register(landing)
            agent.read(theirs[chosen], into=region, notify=f"{index} {turn}").wait(PATIENCE)
            assert (landing == expected[chosen]).all()
            assert agent.metadata()
            region.deregister()

    together(work)
    arrived = remote.evaluate("[note.message.split() for note in agent.notifications()]")
    for index in range(THREADS):
        assert [int(turn) for who, turn in arrived if int(who) == index] == list(range(rounds))
    assert agent.stats()["regions"] == agent.stats()["live_transfers"] == 0


def test_threads_post_poll_and_cancel_one_transfer(transport, agent, peer):
    landing = np.zeros(POOL_SIZE, np.uint8)
    transfer = agent.prepare(peer["pool"], into=agent.register(landing))
    calls = [
        transfer.post,
        lambda: transfer.post(notify=b"again"),
        transfer.poll,
        transfer.cancel,
        lambda: (repr(transfer), transfer.transport, transfer.segments),
    ]
    transfer.post()

    def work(index):
        for turn in range(500):
            with suppress(towline.BusyError, towline.TransferCancelledError):
                calls[(index + turn) % len(calls)]()

    together(work)
    transfer.cancel()
    landing[:] = 0
    transfer.post().wait(PATIENCE)
    assert (landing == pattern(POOL_SIZE)).all()


def test_each_notification_reaches_one_thread(agent):
    each = 500

    def work(index):
        taken = []
        for turn in range(each):
            agent.as_peer.notify(str(index * each + turn))
            taken += agent.notifications()
        return taken

    taken = [note for notes in together(work) for note in notes]
    while len(taken) < THREADS * each and (late := agent.notifications(PATIENCE)):
        taken += late
    assert sorted(int(note.message) for note in taken) == list(range(THREADS * each))


def test_closing_ends_every_thread_cleanly(transport, remote):
    metadata = remote.evaluate("agent.metadata()")

    def use(agent, has_begun):
        for _ in range(1_000_000):
            region = agent.register(bytearray(BLOCK))
            agent.read(agent.connect(metadata)["pool"].blocks(BLOCK)[0], region).wait(PATIENCE)
            region.deregister()
            has_begun.set()

    def race(agent, has_begun):
        def work(index):
            if index < 2:
                assert has_begun.wait(PATIENCE)
                agent.close()
                return
            with pytest.raises(towline.ClosedError):
                use(agent, has_begun)

        together(work)

    for _ in range(10):
        race(towline.Agent("near"), threading.Event())
