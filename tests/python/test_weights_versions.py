"""One version or an error, with ranks that freeze and die."""

import contextlib
import os
import signal
import threading
import time

import numpy as np
import pytest
from processes import PATIENCE
from weights_support import MIB, Receiver, split, until

import towline
from towline import weights

SIZE = 6 * MIB  # elements


def start_pull(agent, trainers, dtype=np.float32, size=SIZE):
    into = np.zeros(size, dtype)
    peers = [agent.connect(metadata) for metadata in trainers]
    return weights.pull(agent, "policy", peers, into={"w": into}), into


@pytest.fixture
def ranks():
    """Two ranks in this process, as (metadata, model, shard). Every element is its version."""
    with towline.Agent("rank-0") as first, towline.Agent("rank-1") as second:
        made = []
        for rank, trainer in enumerate((first, second)):
            shards = split({"w": np.ones(SIZE, np.float32)}, rank, 2)
            model = weights.publish(trainer, "policy", shards)
            made.append((trainer.metadata(), model, shards["w"].tensor))
        yield tuple(zip(*made, strict=True))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_pulls_beside_training_get_one_version_or_an_error(agent, ranks, transport, dtype):
    trainers, models, shards = ranks
    barrier, is_done = threading.Barrier(2), threading.Event()

    def train(model, shard):
        with contextlib.suppress(threading.BrokenBarrierError):
            while not is_done.is_set() and model.version < 2000:
                with model.update(timeout=model.version % 3 * 0.05):
                    barrier.wait()  # as a collective would
                    shard += 1

    threads = [
        threading.Thread(target=train, args=rank) for rank in zip(models, shards, strict=True)
    ]
    list(map(threading.Thread.start, threads))
    pull, into = start_pull(agent, trainers, dtype)
    versions = set()
    try:
        while len(versions) < 4:
            with contextlib.suppress(towline.StaleError):
                versions.add(pull.wait(PATIENCE).version)
                assert (into == pull.version).all()
            pull.post()
    finally:
        is_done.set()
        barrier.abort()
        list(map(threading.Thread.join, threads))


def test_a_pull_waits_for_an_update_and_for_the_rank_that_is_behind(agent, ranks):
    trainers, models, shards = ranks
    with models[0].update():
        pull, into = start_pull(agent, trainers)
        with pytest.raises(towline.WaitTimeoutError):
            pull.wait(0.15)
        shards[0][:] = 2
    until(lambda: models[0].pulls)
    assert not pull.poll()
    with models[1].update(timeout=None):  # the pull holds no pin here, or this would never start
        shards[1][:] = 2
    assert pull.wait(PATIENCE).version == 2
    assert (into == 2).all()


def test_ranks_that_stay_out_of_step_are_an_error(ranks):
    trainers, models, _ = ranks
    with models[1].update():
        pass
    with towline.Agent("server", stall_timeout=0.4) as agent:
        pull, into = start_pull(agent, trainers)
        with pytest.raises(towline.StaleError, match="'rank-0' is at version 1 and 'rank-1' at 2"):
            pull.wait(PATIENCE)
    assert not into.any()


def test_an_update_that_raises_leaves_nothing_to_pull_until_the_next(agent, ranks):
    trainers, models, shards = ranks
    for model in models:
        with contextlib.suppress(ZeroDivisionError), model.update():
            raise ZeroDivisionError
    pull, into = start_pull(agent, trainers)
    with pytest.raises(towline.StaleError, match="update to version 2 was broken off"):
        pull.wait(PATIENCE)
    for model, shard in zip(models, shards, strict=True):
        with model.update():
            shard[:] = 3
            with pytest.raises(towline.BusyError), model.update():
                pass
    assert pull.post().wait(PATIENCE).version == 3
    assert (into == 3).all()


def test_a_pull_that_is_cancelled_while_it_waits_leaves_no_pin(agent, ranks):
    trainers, models, _ = ranks
    with models[0].update(), models[1].update():
        pull, _ = start_pull(agent, trainers)
        with pytest.raises(towline.WaitTimeoutError):
            pull.wait(0.05)
        pull.cancel()
        for peer in map(agent.connect, trainers):  # behind the pull's last message
            peer.ping().wait(PATIENCE)
    assert [model.pulls for model in models] == [0, 0]


def test_an_interrupt_as_an_update_begins_leaves_none_open(reader):
    model, _, rank = reader
    pin_frozen(*reader)
    threading.Timer(0.02, lambda: (os.kill(os.getpid(), signal.SIGINT), rank.kill())).start()
    with pytest.raises(KeyboardInterrupt), model.update(timeout=None):
        until(lambda: False)
    with model.update(timeout=None):
        pass


def test_closing_the_agent_ends_a_pull_that_waits(ranks):
    trainers, models, _ = ranks
    with models[0].update():
        with towline.Agent("server") as agent:
            pull, _ = start_pull(agent, trainers)
        with pytest.raises(towline.ClosedError):
            pull.wait(0)


def test_a_forked_child_finds_both_closed(agent, ranks):
    pull, _ = start_pull(agent, ranks[0])
    if not (child := os.fork()):
        try:
            with pytest.raises(towline.ClosedError):
                pull.wait()
            with pytest.raises(towline.ClosedError), ranks[1][0].update():
                pass
            pull.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert pull.wait(PATIENCE).version == 1


@pytest.fixture
def reader(agent, transport, request):
    """A model in this process, its tensor, and a rank that has pulled it once."""
    shard = np.ones(SIZE, np.float32)
    model = weights.publish(agent, "policy", {"w": shard})
    with Receiver("server", agent, SIZE, getattr(request, "param", "float32")) as rank:
        assert rank.is_right()
        yield model, shard, rank


def pin_frozen(model, shard, rank):
    """Leaves the rank frozen, with a pull of the current version that has read nothing."""
    while not model.pulls:
        rank.thaw()
        with model.update():
            shard += 1
            rank.execute("pull.cancel(); pull.post()")
            time.sleep(0.02)
            rank.freeze()


@pytest.mark.parametrize("reader", ["float32", "float16"], indirect=True)
def test_an_update_does_not_wait_long_for_a_frozen_reader(reader):
    model, shard, rank = reader
    pin_frozen(*reader)
    with model.update(timeout=0.05):
        shard += 1
    rank.thaw()
    with pytest.raises(towline.StaleError, match="began an update"):
        rank.is_right()
    rank.execute("pull.post()")
    assert rank.is_right()


def test_an_update_waits_for_a_live_reader_and_not_for_a_dead_one(reader):
    model, shard, rank = reader
    pin_frozen(*reader)
    threading.Timer(0.05, rank.thaw).start()
    with model.update(timeout=None):
        shard += 1
    assert rank.is_right()
    pin_frozen(*reader)
    rank.kill()
    with model.update(timeout=None):
        assert not model.pulls
