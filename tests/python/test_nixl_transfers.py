"""What NIXL's clients rely on silently: completion, notifications, progress, failure, threads."""

import gc
import os
import threading
import time

import numpy as np
import pytest
from nixl_support import BLOCK, BLOCKS, Pair, descs_of, start_target, until
from processes import POOL_SIZE, run_script

import nixl

pytestmark = pytest.mark.usefixtures("transport")


def test_a_writes_notification_follows_all_its_data(pair):
    pair.remote.execute("""
import threading
seen = []
def watch(): until(agent.get_new_notifs); seen.append(pool.any())
watcher = threading.Thread(target=watch); watcher.start()""")
    pair.run("WRITE", message=b"zeros")
    assert pair.remote.evaluate("watcher.join() or seen") == [False]


def test_a_reads_notification_means_that_the_source_is_free(pair):
    pair.remote.execute("""
import threading
reuser = threading.Thread(target=lambda: (until(agent.get_new_notifs), pool.fill(0)))
reuser.start()""")
    pair.run("READ", message=b"free")
    assert not pair.remote.evaluate("reuser.join() or pool.any()")
    assert np.array_equal(pair.pool, pair.expected)


def test_done_on_a_write_means_visible(pair):
    for value in range(1, 20):
        pair.pool[:] = value
        pair.run("WRITE")
        assert pair.remote.evaluate("pool.min(), pool.max()") == (value, value)


def test_a_notification_comes_once_and_never_for_failed_data(pair):
    handle = pair.run("READ", message=b"good")
    for _ in range(5):
        pair.agent.check_xfer_state(handle)
    pair.remote.execute("agent.deregister_memory(registration)")
    with pytest.raises(nixl.nixlNotFoundError):
        pair.run("READ", message=b"bad")
    pair.agent.send_notif("far", b"end")
    assert pair.their_notifications(2) == [b"good", b"end"]


def test_notifications_keep_their_order(pair):
    messages = [b"%d" % number for number in range(5000)]
    for message in messages:
        pair.agent.send_notif("far", notif_msg=message)
    assert pair.their_notifications(len(messages)) == messages


def test_a_notification_is_sent_and_data_moves_without_any_poll(pair):
    handle = pair.post("READ", message=b"unpolled")
    assert pair.their_notifications(1) == [b"unpolled"]
    assert np.array_equal(pair.pool, pair.expected)
    pair.finish(handle)


def test_get_new_notifs_drains_and_update_notifs_accumulates(pair):
    pair.run("READ", [0], b"one")
    assert pair.remote.evaluate("agent.get_new_notifs(), agent.get_new_notifs()") == (
        {"near": [b"one"]},
        {},
    )
    for count, message in enumerate([b"two", b"three"], 1):
        pair.run("READ", [0], message)
        assert len(pair.remote.evaluate("agent.update_notifs()")["near"]) == count
    done = "agent.check_remote_xfer_done('near', b'ree', tag_is_prefix={})"
    assert [pair.remote.evaluate(done.format(prefix)) for prefix in (True, False)] == [False, True]
    assert pair.remote.evaluate("agent.notifs") == {"near": [b"two"]}


def test_notifications_are_binary_or_text_and_empty_means_none(pair):
    large = bytes(range(256)) * 2048
    for message in (b"\0\xff", "", "tëxt", b"", large):
        pair.run("WRITE", [0], message)
    assert pair.their_notifications(3) == [b"\0\xff", "tëxt".encode(), large]


def test_a_repost_keeps_or_replaces_its_notification(pair):
    handle = pair.run("READ", [0], b"old")
    for message in (b"", b"new", b""):
        pair.agent.transfer(handle, message)
        pair.finish(handle)
    assert pair.their_notifications(4) == [b"old", b"old", b"new", b"new"]


def test_no_control_message_ever_surfaces(pair):
    pair.agent.make_connection("far")
    pair.run("READ")
    pair.agent.remove_remote_agent("far")
    pair.shake_hands()
    pair.run("WRITE")
    assert pair.agent.get_new_notifs() == pair.remote.evaluate("agent.get_new_notifs()") == {}


def test_a_target_that_never_collects_neither_blocks_nor_loses_any(monkeypatch):
    monkeypatch.setenv("TOWLINE_NOTIFICATION_BACKLOG", "16")
    with start_target() as target:
        pair = Pair(target)
        for handle in [pair.post("READ", [0], b"UUID") for _ in range(3000)]:
            pair.finish(handle)
        stats = target.evaluate("agent.agent.engine.stats()")
        assert (stats["notifications_waiting"], stats["notifications_dropped"]) == (3000, 0)


def test_a_target_that_holds_the_gil_is_served():
    with start_target("enable_prog_thread=False") as target:
        pair = Pair(target, enable_prog_thread=False)
        # A call through PyDLL keeps the GIL, and this one returns only for a signal.
        target.execute(
            "import ctypes, threading; hog = threading.Timer(0.05, ctypes.PyDLL(None).pause)"
        )
        target.execute("hog.start()")
        time.sleep(0.2)
        pair.run("READ")
        assert np.array_equal(pair.pool, pair.expected)


def test_a_target_names_a_sender_that_it_never_added(pair):
    pair.run("WRITE", [0], b"hello")
    assert not pair.remote.evaluate("agent.check_remote_metadata('near')")
    assert pair.their_notifications(1) == [b"hello"]


def test_posting_never_waits_and_done_is_repeatable(pair):
    pair.remote.freeze()
    handle = pair.request("WRITE")
    assert (pair.agent.transfer(handle), pair.agent.check_xfer_state(handle)) == ("PROC", "PROC")
    pair.remote.thaw()
    pair.finish(handle)
    assert {pair.agent.check_xfer_state(handle) for _ in range(3)} == {"DONE"}
    own = pair.prepare("near", pair.pool.ctypes.data)
    instant = pair.agent.make_prepped_xfer("READ", pair.ours, [0], own, [1])
    assert pair.agent.transfer(instant) == "PROC"


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="pinning needs two cores")
def test_threads_that_start_later_do_not_inherit_a_pinned_core(monkeypatch):
    monkeypatch.setenv("TOWLINE_STREAMS", "2")
    cores, before = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))
    with start_target() as target:
        pair = Pair(target)
        os.sched_setaffinity(0, [max(cores)])
        try:
            pair.run("READ")
            until(lambda: len(set(os.listdir("/proc/self/task")) - before) == 2)
        finally:
            os.sched_setaffinity(0, cores)
        for thread in set(os.listdir("/proc/self/task")) - before:
            assert until(lambda thread=thread: os.sched_getaffinity(int(thread)) == cores)


def test_host_transfers_need_no_gpu_context_or_framework():
    script = """
import ctypes, sys, threading, nixl
agent, memory = nixl.nixl_agent("a"), ctypes.create_string_buffer(b"ab")
at = ctypes.addressof(memory)
agent.register_memory([(at, 2, 0, "")], "DRAM")
def copy():
    sides = (agent.get_xfer_descs([(at + i, 1, 0)], "DRAM") for i in (0, 1))
    agent.transfer(handle := agent.initialize_xfer("WRITE", *sides, "a"))
    while agent.check_xfer_state(handle) != "DONE": pass
thread = threading.Thread(target=copy); thread.start(); thread.join()
maps = open("/proc/self/maps").read()
print(memory.value, "cuda" in maps or "amdhip" in maps, {"torch", "numpy"} & set(sys.modules))
"""
    assert run_script(script) == "b'aa' False set()\n"


def test_a_dead_peer_raises_and_is_forgotten(pair):
    pair.run("READ")
    pair.remote.freeze()
    handle = pair.post("READ")
    pair.remote.kill()
    for _ in range(2):
        with pytest.raises(nixl.nixlRemoteDisconnectError) as caught:
            pair.finish(handle)
        assert str(caught.value) == "NIXL_ERR_REMOTE_DISCONNECT"
        assert "the read from 'far' failed" in caught.value.__notes__[0]
    assert not pair.agent.check_remote_metadata("far")
    pair.agent.release_xfer_handle(handle)
    pair.agent.release_dlist_handle(pair.theirs)
    pair.agent.remove_remote_agent("far")
    with start_target() as pair.remote:
        pair.shake_hands()
        pair.run("READ")
        pair.agent.send_notif("far", b"again")
        assert pair.their_notifications(1) == [b"again"]


def test_a_peer_that_dies_while_idle_is_forgotten(pair):
    pair.run("READ")
    pair.remote.kill()
    assert until(lambda: not pair.agent.check_remote_metadata("far"))


def test_a_frozen_peer_ends_a_poll_loop_that_has_no_deadline(monkeypatch):
    monkeypatch.setenv("TOWLINE_STALL_TIMEOUT", "300ms")
    with start_target() as target:
        pair = Pair(target)
        metadata = target.evaluate("agent.get_agent_metadata()")
        target.freeze()
        handle = pair.post("READ")
        until(lambda: pair.agent.agent.engine.peer("far").state == "lost")
        pair.agent.add_remote_agent(metadata)
        assert pair.agent.check_remote_metadata("far")  # shaking hands again gives it a new chance
        with pytest.raises(nixl.nixlRemoteDisconnectError):
            pair.finish(handle)


def test_removing_is_silent_and_old_handles_are_not_found(pair):
    pair.agent.remove_remote_agent("nobody")
    handle = pair.request("READ")
    pair.agent.remove_remote_agent(pair.name)
    with pytest.raises(nixl.nixlNotFoundError):
        pair.agent.send_notif("far", b"gone")
    pair.shake_hands()
    with pytest.raises(nixl.nixlNotFoundError):
        pair.agent.transfer(handle)


@pytest.mark.parametrize("how", ["release", "collect"])
def test_releasing_stops_a_running_read(pair, how):
    pair.run("WRITE", [0])
    pair.remote.freeze()
    handle = pair.post("READ")
    if how == "release":
        pair.agent.release_xfer_handle(handle)
    del handle
    gc.collect()
    pair.remote.thaw()
    pair.run("READ", range(8))  # on the same stream, so behind whatever was left of the first
    assert not pair.pool[8 * BLOCK :].any()


def test_each_mistake_fails_where_clients_expect(pair):
    agent = pair.agent
    with pytest.raises(nixl.nixlNotFoundError):
        agent.prep_xfer_dlist("far", [(pair.base + POOL_SIZE - 1, 2, 0)], "DRAM")
    with pytest.raises(nixl.nixlNotFoundError):
        agent.prep_xfer_dlist("nobody", [(pair.base, 1, 0)], "DRAM")
    halves = agent.prep_xfer_dlist("far", [(pair.base, BLOCK // 2, 0)] * 2, "DRAM")
    for here, theirs, there in [
        ([BLOCKS], pair.theirs, [0]),
        ([0], pair.theirs, np.array([2**32])),
        ([-1], pair.theirs, [0]),
        ([0.0], pair.theirs, [0]),
        ([0], halves, [0]),
        ([0], halves, [0, 1]),
        ([0], pair.ours, [1]),
    ]:
        with pytest.raises(nixl.nixlInvalidParamError):
            agent.make_prepped_xfer("READ", pair.ours, here, theirs, there)
    handle = pair.request("READ")
    with pytest.raises(nixl.nixlNotPostedError):
        agent.check_xfer_state(handle)
    pair.remote.freeze()
    agent.transfer(handle)
    with pytest.raises(nixl.nixlRepostActiveError):
        agent.transfer(handle)
    pair.remote.thaw()
    agent.transfer(pair.finish(handle))
    pair.finish(handle)


def test_threads_need_no_sync_mode(pair):
    agent, metadata = pair.agent, pair.remote.evaluate("agent.get_agent_metadata()")
    scratch, handles, registered = np.zeros(64, np.uint8), [], []

    def post():
        handles.extend(pair.post("READ", [block]) for block in range(BLOCKS))

    def register():
        registered.extend(agent.register_memory(descs_of(scratch, ""), "DRAM") for _ in range(500))

    def deregister():
        for _ in range(500):
            until(lambda: registered)
            agent.deregister_memory(registered.pop())

    def shake_hands():
        for _ in range(500):
            agent.add_remote_agent(metadata)

    threads = [threading.Thread(target=job) for job in (post, register, deregister, shake_hands)]
    for thread in threads:
        thread.start()
    for block in range(BLOCKS):
        until(lambda block=block: len(handles) > block)
        pair.finish(handles[block])
    for thread in threads:
        thread.join()
    assert np.array_equal(pair.pool, pair.expected)
    assert agent.agent.engine.stats()["regions"] == 1


def test_a_polling_loop_lets_other_threads_run():
    # With a switch interval of an hour, only a call that drops the GIL lets the other thread in.
    script = """
import sys, threading, nixl
agent, go, ran = nixl.nixl_agent("a"), threading.Event(), []
sys.setswitchinterval(3600)
threading.Thread(target=lambda: (go.wait(), ran.append(1))).start()
go.set()
while not ran: agent.get_new_notifs()
print("ran")
"""
    assert run_script(script) == "ran\n"


def test_importing_starts_no_thread_and_descriptors_close_on_exec():
    script = """
import os, nixl
threads, before = os.listdir("/proc/self/task"), set(os.listdir("/proc/self/fd"))
agent = nixl.nixl_agent("a")
agent.send_notif("a", b"dial")
while not agent.get_new_notifs(): pass
listed = set(os.listdir("/proc/self/fd")) - before
new = [fd for fd in listed if os.path.exists(f"/proc/self/fd/{fd}")]
print(len(threads), len(new) > 0, any(os.get_inheritable(int(fd)) for fd in new))
"""
    assert run_script(script) == "1 True False\n"
