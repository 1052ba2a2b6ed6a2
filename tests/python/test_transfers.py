import gc
import os
import select
import signal
import threading
import time

import numpy as np
import pytest
from processes import PATIENCE, POOL_SIZE, Remote, pattern, run_script

import towline


@pytest.mark.parametrize("size", [1, 500, 4096, 70_001])
def test_scattered_blocks_arrive_both_ways(transport, agent, remote, peer, size):
    ours, theirs = pattern(POOL_SIZE, seed=1), pattern(POOL_SIZE)
    near, far = agent.register(ours).blocks(size), peer["pool"].blocks(size)
    random = np.random.default_rng(size)
    here, there = (random.choice(len(near), min(len(near) // 2, 9999), False) for _ in range(2))

    def rows(pool):
        return pool[: len(near) * size].reshape(-1, size)

    expected = ours.copy()
    rows(expected)[here] = rows(theirs)[there]
    read = agent.read(far[there], into=near[here]).wait(PATIENCE)
    assert np.array_equal(ours, expected)
    assert (read.transport, read.state, read.bytes_done) == (transport, "done", len(here) * size)

    rows(theirs)[here] = rows(ours)[there]
    agent.write(near[there], into=far[here]).wait(PATIENCE)
    assert np.array_equal(remote.evaluate("pool"), theirs)


def test_one_range_gathers_many_blocks(agent, peer):
    gathered = bytearray(300)
    agent.read(peer["pool"].blocks(100)[[7, 2, 5]], into=agent.register(gathered)).wait(PATIENCE)
    assert gathered == pattern(POOL_SIZE)[:800].reshape(8, 100)[[7, 2, 5]].tobytes()


def test_shareable_memory_takes_the_one_copy_path(agent, remote, peer):
    shared = np.frombuffer(towline.allocate(POOL_SIZE), np.uint8)
    assert not shared.any()
    shared[:] = pattern(POOL_SIZE, seed=5)
    transfer = agent.write(agent.register(shared), into=peer["pool"]).wait(PATIENCE)
    assert transfer.bytes_mapped == POOL_SIZE
    assert np.array_equal(remote.evaluate("pool"), shared)


def test_a_prepared_transfer_is_posted_again_and_again(agent, remote, peer):
    value = bytearray(8)
    transfer = agent.prepare(agent.register(value), into=peer["pool"][:8], notify=b"first")
    assert (transfer.state, transfer.duration) == ("new", None)
    with pytest.raises(towline.InvalidError, match="has not been posted"):
        transfer.wait()
    before = time.monotonic()
    for number, arguments in enumerate([(), (), ("second",), (None,)]):
        value[0] = number
        transfer.post(*arguments).wait(PATIENCE)
        assert remote.evaluate("pool[0]") == number
    messages = remote.evaluate("[message for _, message in agent.notifications()]")
    assert messages == [b"first", b"first", b"second"]
    assert before <= transfer.posted_at <= transfer.posted_at + transfer.duration
    assert transfer.post_duration > 0


def test_neighbours_on_both_sides_merge(agent, peer):
    near, far = agent.register(bytearray(80)).blocks(10), peer["pool"].blocks(10)
    assert agent.prepare(far[[4, 5, 6, 9]], near[:4]).segments == 2
    assert agent.prepare(far[[4, 5, 6, 9]], near[::2]).segments == 4


def test_a_copy_within_the_agent(agent):
    pool = bytearray(b"aabbccdd")
    blocks = agent.register(pool).blocks(2)
    transfer = agent.copy(blocks[[0, 1]], into=blocks[[3, 2]], notify="copied").wait(PATIENCE)
    assert (pool, transfer.transport) == (b"aabbbbaa", "self")
    assert agent.notifications() == [("near", b"copied")]
    with pytest.raises(towline.InvalidError, match="overlap"):
        agent.copy(blocks[:2], into=blocks[1:3])


def test_swapped_sides_are_refused(agent, peer):
    ours, theirs = agent.register(bytearray(8)), peer["pool"][:8]
    with pytest.raises(towline.InvalidError, match=r"read\(\) goes into this agent's own"):
        agent.read(ours, into=theirs)
    with pytest.raises(towline.InvalidError, match=r"write\(\) takes this agent's own"):
        agent.write(theirs, into=ours)
    with pytest.raises(TypeError, match="register memory first"):
        agent.read(theirs, into=bytearray(8))
    with towline.Agent("other") as other, pytest.raises(towline.InvalidError, match="another"):
        other.read(theirs, into=ours)


def test_waits_deadlines_and_cancelling_with_a_frozen_peer(transport, agent, remote, peer):
    ours = np.zeros(POOL_SIZE, np.uint8)
    region, theirs = agent.register(ours), peer["pool"]
    peer.ping().wait(PATIENCE)
    remote.freeze()

    with agent.read(theirs, into=region) as transfer:
        for timeout in (0, -1, 0.07):
            with pytest.raises(towline.WaitTimeoutError, match="still running"):
                transfer.wait(timeout)
        assert not transfer.poll()
        with pytest.raises(towline.BusyError):
            transfer.post()
    with pytest.raises(towline.TransferCancelledError):
        transfer.poll()

    late = agent.read(theirs, into=region, deadline=0.05)
    waiting = peer.ping()
    assert towline.wait_any([waiting, late], PATIENCE) is late
    with pytest.raises(TimeoutError, match=r"deadline of 0\.05 s"):
        late.wait()
    with pytest.raises(towline.WaitTimeoutError):
        towline.wait_any([waiting], timeout=0)

    remote.thaw()
    waiting.wait(PATIENCE)
    agent.read(theirs, into=agent.register(bytearray(POOL_SIZE))).wait(PATIENCE)
    assert not ours.any()


@pytest.mark.parametrize("call", ["wait", "wait_any", "notifications"])
def test_ctrl_c_interrupts_a_wait(agent, remote, peer, call):
    remote.freeze()
    transfer = peer.ping()
    block = {
        "wait": transfer.wait,
        "wait_any": lambda: towline.wait_any([transfer]),
        "notifications": lambda: agent.notifications(None),
    }[call]
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()  # needs the GIL, too
    with pytest.raises(KeyboardInterrupt):
        block()
    remote.thaw()
    assert transfer.wait(PATIENCE).state == "done"


def test_ctrl_c_loses_no_notification(agent):
    def interrupt_and_notify():
        os.kill(os.getpid(), signal.SIGINT)
        agent.as_peer.notify(b"kept")

    threading.Timer(0.11, interrupt_and_notify).start()
    with pytest.raises(KeyboardInterrupt):
        agent.notifications(None)
    assert agent.notifications(PATIENCE) == [("near", b"kept")]


def test_a_dropped_transfer_runs_on(agent, remote, peer):
    remote.freeze()
    agent.write(agent.register(b"onwards!"), into=peer["pool"][:8], notify=b"landed")
    gc.collect()
    remote.thaw()
    assert remote.evaluate("agent.notifications(PATIENCE)") == [("near", b"landed")]
    assert remote.evaluate("bytes(pool[:8])") == b"onwards!"


def test_a_restarted_peer_is_a_new_incarnation(transport, agent, remote, peer):
    ours, old = agent.register(bytearray(8)), peer["pool"][:8]
    agent.read(old, into=ours).wait(PATIENCE)
    late_metadata = remote.evaluate("agent.metadata()")
    remote.kill()
    with pytest.raises(ConnectionError, match="the read from 'far' failed"):
        agent.read(old, into=ours).wait(PATIENCE)
    assert peer.state == "lost"
    with Remote() as successor:
        renewed = agent.connect(successor.evaluate("agent.metadata()"))
        with pytest.raises(towline.StaleError, match="from before 'far' restarted"):
            agent.connect(late_metadata)
        agent.read(renewed["pool"][:8], into=ours).wait(PATIENCE)
        assert (renewed != peer, peer.state) == (True, "removed")
        with pytest.raises(towline.StaleError, match="restarted"):
            agent.read(old, into=ours)


def test_notifications_keep_their_order_and_wake_select(transport, agent, remote, peer):
    remote.execute("near = agent.connect(metadata)", metadata=agent.metadata())
    assert not select.select([agent], [], [], 0)[0]
    assert agent.notifications(timeout=0.01) == []
    remote.execute("for n in range(999): near.notify(str(n))\nnear.deliver(b'').wait(PATIENCE)")
    assert select.select([agent], [], [], PATIENCE)[0]
    arrived = agent.notifications()
    assert [each.message for each in arrived] == [b"%d" % n for n in range(999)] + [b""]
    assert {each.sender for each in arrived} == {"far"}
    assert not select.select([agent], [], [], 0)[0]


def test_threads_share_an_agent(transport, agent, peer):
    ours, expected = np.zeros(POOL_SIZE, np.uint8), pattern(POOL_SIZE)
    near, far = agent.register(ours).blocks(1024), peer["pool"].blocks(1024)

    def pull(share):
        for start in range(share, 512, 8):
            agent.read(far[start::512], into=near[start::512]).wait(PATIENCE)

    threads = [threading.Thread(target=pull, args=(share,)) for share in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert np.array_equal(ours, expected)


def test_an_agents_threads_keep_to_the_cores_that_it_is_given():
    script = """
import os, towline
core = min(os.sched_getaffinity(0))
before = set(os.listdir("/proc/self/task"))
agent = towline.Agent("pinned", cpus={core})
started = set(os.listdir("/proc/self/task")) - before
print(started and all(os.sched_getaffinity(int(thread)) == {core} for thread in started))
"""
    assert run_script(script).strip() == "True"
