"""Ranks that join, leave, die, freeze and come back."""

import time

import pytest
from ep_ranks import Ranks
from ep_reference import Case
from remote import PATIENCE
from servers import Etcd

import towline
from towline.ep import Group, State

ALL = [0, 1, 2]
SHORT = 1.0  # a timeout that only a frozen rank reaches
PLANS = {
    "single_rank": [[0]],
    "no_expansion": [[0, 1, 2, 3]],
    "single_expansion": [[*range(4)], [*range(8)]],
    "single_expansion_16_ranks": [[*range(8)], [*range(16)]],
    "double_expansion": [[*range(4)], [*range(6)], [*range(8)]],
    "expansion_contraction": [[*range(4)], [*range(8)], [0, 1, 2, 3, 4, -6, 7], [*range(8)]],
    "expansion_fault_contraction": [[0, 1], [0, 1, 2, 3], [0, 1, -2, 3], [0, 3]],
}


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)
def test_a_plan_of_phases(plan, transport):
    """New numbers join, missing ones leave, and negative ones are killed in their first call."""
    capacity, members = 1 + max(abs(rank) for phase in plan for rank in phase), []
    with Ranks(capacity, experts=2) as ranks:
        for seed, phase in enumerate(plan):
            named, victims = [abs(rank) for rank in phase], [-rank for rank in phase if rank < 0]
            leavers = [rank for rank in members if rank not in named]
            ranks.evaluate(leavers, "group.close()")
            stayers = [rank for rank in members if rank in named]
            ranks.evaluate(stayers, "group.disconnect(leavers)", leavers=leavers)
            ranks.start([rank for rank in named if rank not in members])
            ranks.connect(named)
            members, case = [rank for rank in named if rank not in victims], Case(seed, capacity, 2)
            ranks.begin(members, "layer(group, case, members)", case=case, members=members)
            for victim in victims:
                ranks[victim].kill()
            ranks.finish(members)
            ranks.layer(members, 100 + seed, fp8="ue8m0", in_halves=True)
            for mask, lost in ranks.evaluate(members, "mask_of(group), group.lost()"):
                assert mask == [rank not in members for rank in range(capacity)]
                assert lost == dict.fromkeys(victims, State.DEAD)
            ranks.evaluate(members, "group.disconnect(victims)", victims=victims)


def test_a_killed_rank_is_masked_without_any_call(transport):
    with Ranks(2).join([0, 1]) as ranks:
        ranks[1].kill()
        eventually(lambda: ranks[0].evaluate("mask_of(group)") == [0, 1])
        ranks[0].evaluate("group.unmask(1)")
        assert ranks[0].evaluate("mask_of(group), group.span") == ([0, 1], 2)


def test_a_mapped_ranks_death_is_seen_while_its_sockets_are_still_open():
    hold = "import os, subprocess; fds = [int(fd) for fd in os.listdir('/proc/self/fd')]"
    with Ranks(2).join([0, 1]) as ranks:
        ranks[1].execute(hold)
        sockets = "[fd for fd in fds if fd > 2 and os.path.exists(f'/proc/self/fd/{fd}')]"
        ranks[1].execute(f"holder = subprocess.Popen('cat', pass_fds={sockets}, close_fds=True)")
        ranks[1].kill()  # `cat` lives until the test closes the input that they shared
        assert ranks[0].evaluate("group.barrier(), group.lost()") == (None, {1: State.DEAD})


def test_a_rank_that_dies_between_dispatch_and_combine_is_left_out_of_the_sums(transport):
    with Ranks(3).join(ALL) as ranks:
        ranks.execute(ALL, "got = send(group, case)", case=Case(1, 3))
        ranks.execute(ALL, "outputs = check_dispatched(case, group.rank, range(3), got)")
        ranks[1].kill()
        ranks.evaluate(
            [0, 2], "check_sums(group, case, [0, 2], give_back(group, case, got, outputs))"
        )


@pytest.mark.parametrize("calls", [1, 2])
def test_a_new_process_takes_a_dead_ranks_number_at_once(transport, calls):
    with Ranks(3).join(ALL) as ranks:
        ranks.evaluate(ALL, f"[group.barrier() for _ in range({calls})]")
        stale = ranks.contacts(ALL)
        ranks[1].kill()
        ranks.evaluate([0, 2], "group.barrier()")
        ranks.start([1])
        # The survivors have only the dead one's contact, as a store might give them.
        ranks.evaluate(ALL, "group.connect(range(3), contacts)", contacts=stale)
        ranks.layer(ALL, seed=1)


def test_the_hello_of_a_rank_that_died_while_connecting_is_passed_over(transport):
    with Ranks(2) as ranks:
        ranks.start([0, 1])
        ranks.begin([1], "group.connect([0], contacts)", contacts=ranks.contacts([0]))
        eventually(lambda: ranks[0].evaluate("group.agent.stats()['notifications_waiting']"))
        ranks[1].kill()
        ranks.start([1])
        ranks.begin([0], "group.connect([1], contacts)", contacts=ranks.contacts([1]))
        ranks[1].evaluate("group.connect([0], {})")
        ranks[0].finish()
        ranks.layer([0, 1], seed=1)


def test_a_frozen_rank_is_masked_at_the_timeout_and_rejoins_once_both_unmask(transport):
    with Ranks(3, timeout=SHORT).join(ALL) as ranks:
        for seed in (1, 2):
            ranks[1].freeze()
            ranks.layer([0, 2], seed)
            assert ranks.evaluate([0, 2], "group.lost()") == [{1: State.TIMED_OUT}] * 2
            ranks[1].thaw()
            eventually(lambda: ranks[1].evaluate("mask_of(group)") == [1, 0, 1])
            assert ranks[1].evaluate("group.lost()") == dict.fromkeys([0, 2], State.GAVE_UP)
            ranks.layer([1], seed)
            assert ranks[1].evaluate("group.lost()") == dict.fromkeys([0, 2], State.GAVE_UP)
            ranks.evaluate(ALL, "list(map(group.unmask, range(3)))")
            ranks.layer(ALL, seed)
            ranks.evaluate(ALL, "group.barrier()")


def test_a_rank_that_answers_only_some_peers_before_it_freezes_takes_no_other_with_it(transport):
    with Ranks(3, timeout=SHORT).join(ALL) as ranks:
        ranks[1].evaluate("group.mask(2)")
        ranks.begin([0, 1], "group.barrier()")
        ranks.begin([2], "group.barrier(), __import__('time').sleep(0.2), group.barrier()")
        ranks.finish([0, 1])
        ranks[1].freeze()
        ranks[0].evaluate("group.barrier()")
        ranks[2].finish()
        assert ranks.evaluate([0, 2], "group.lost()") == [{1: State.TIMED_OUT}] * 2
        ranks.layer([0, 2], seed=1)


def test_a_rank_that_thaws_in_mid_traffic_harms_neither_its_peers_nor_its_successor(transport):
    with Ranks(3, timeout=SHORT).join(ALL) as ranks:
        zombie = ranks[1]
        traffic = """
import os, signal, threading
tokens, experts = np.ones((40, 1024), np.uint16), np.tile([0, 3, 6], (40, 1))
stop = threading.Timer(0.002, os.kill, (os.getpid(), signal.SIGSTOP))
for call in range(50 if group.rank == 1 else 500):
    if (group.rank, call) == (1, 10):
        stop.start()
    group.dispatch(tokens, experts)
if group.rank == 1:
    stop.join()
    group.barrier()
"""
        ranks.begin(ALL, traffic, "exec")
        ranks.finish([0, 2])
        ranks.evaluate([0, 2], "group.disconnect([1])")
        ranks.start([1])
        ranks.connect(ALL)
        ranks.begin(ALL, "[layer(group, Case(seed, 3), range(3)) for seed in range(20)]")
        zombie.thaw()
        zombie.finish()
        ranks.finish(ALL)
        assert zombie.evaluate("mask_of(group)") == [1, 0, 1]


def test_ranks_connect_on_another_thread_while_calls_run(transport):
    with Ranks(3).join([0, 1]) as ranks:
        ranks.start([2])
        start = """
import threading
thread = threading.Thread(target=group.connect, args=([2], contacts), kwargs={"activate": False})
thread.start()
"""
        ranks.execute([0, 1], start, contacts=ranks.contacts([2]))
        contacts = ranks.contacts([0, 1])
        ranks.begin([0, 1], "[layer(group, Case(seed, 2), [0, 1]) for seed in range(30)]")
        ranks[2].evaluate("group.connect([0, 1], contacts, activate=False)", contacts=contacts)
        ranks[2].evaluate("layer(group, Case(0, 3), [2])")  # a newcomer warms up alone
        ranks.finish([0, 1])
        staged = ranks.evaluate([0, 1], "thread.join(), group.state(2), group.span")
        assert staged == [(None, State.MASKED, 2)] * 2
        ranks.evaluate(ALL, "list(map(group.unmask, range(3)))")
        ranks.layer(ALL, seed=1)


def test_a_pair_that_masks_each_other_resumes_where_it_was(transport):
    with Ranks(3).join(ALL) as ranks:
        ranks.evaluate(ALL, "group.barrier()")
        ranks.evaluate([0, 1], "group.mask(2)")
        ranks[2].evaluate("group.mask(0), group.mask(1)")
        ranks.evaluate([0, 1], "group.barrier(), layer(group, Case(1, 2), [0, 1])")
        ranks.evaluate(ALL, "list(map(group.unmask, range(3)))")
        ranks.layer(ALL, seed=2)


def test_a_rank_that_exits_right_after_its_last_call_has_left_and_its_rows_count(transport):
    with Ranks(2).join([0, 1]) as ranks:
        ranks[0].execute("got = send(group, case, send_only=True)", case=Case(3, 2, 3, 40, 1024))
        ranks[1].begin("send(group, case), exit()", case=Case(3, 2, 3, 40, 1024))
        assert ranks[1].process.wait() == 0
        ranks[0].execute("group.receive(); check_dispatched(case, 0, [0, 1], got)")
        assert ranks[0].evaluate("mask_of(group), group.lost()") == ([0, 0], {1: State.LEFT})
        ranks.layer([0], seed=1)
        assert ranks[0].evaluate("mask_of(group)") == [0, 1]


def test_two_live_ranks_disconnect_and_connect_again_and_keep_nothing(transport):
    held = "[group.agent.stats()[kind] for kind in ('regions', 'peers')]"
    count = f"len(__import__('os').listdir('/proc/self/fd')), {held}"
    with Ranks(2).join([0, 1]) as ranks:
        ranks.layer([0, 1], seed=0)
        before = ranks.evaluate([0, 1], count)
        for seed in range(5):
            ranks[seed % 2].evaluate(f"group.disconnect([{1 - seed % 2}])")
            ranks.connect([0, 1])
            ranks.layer([0, 1], seed)
        eventually(lambda: ranks.evaluate([0, 1], count) == before)


def test_a_signal_interrupts_a_wait(transport):
    with Ranks(2).join([0, 1]) as ranks:
        ranks[0].execute("import signal; signal.signal(signal.SIGALRM, lambda *_: 1 / 0)")
        with pytest.raises(ZeroDivisionError):
            ranks[0].evaluate("signal.setitimer(signal.ITIMER_REAL, 0.3), group.barrier()")
        assert ranks[0].evaluate("group.lost()") == {1: State.INTERRUPTED}
        eventually(lambda: ranks[1].evaluate("mask_of(group)") == [1, 0])
        ranks.evaluate([0, 1], "group.unmask(1 - group.rank)")
        ranks.layer([0, 1], seed=1)


def test_an_interrupted_first_half_leaves_nothing_pending(transport):
    with Ranks(2).join([0, 1]) as ranks:
        ranks[1].freeze()
        ranks[0].execute("import signal; signal.signal(signal.SIGALRM, lambda *_: 1 / 0)")
        # After the first, the send waits for that rank to learn that it was given up on.
        for call in ("group.barrier()", "send(group, Case(1, 2), send_only=True)"):
            ranks[0].evaluate("group.unmask(1)")
            with pytest.raises(ZeroDivisionError):
                ranks[0].evaluate(f"signal.setitimer(signal.ITIMER_REAL, 0.2), {call}")
        ranks.layer([0], seed=1)


@pytest.mark.parametrize("thaws", [False, True])
def test_disconnecting_does_not_wait_for_a_frozen_rank(thaws):
    """It has sent its half of a call and not taken ours, and the third rank owes it nothing."""
    with Ranks(3, timeout=2 * SHORT, transports="tcp").join(ALL) as ranks:
        ranks[2].evaluate("group.disconnect([1])")
        ranks[1].evaluate("group.disconnect([2])")
        ranks[1].execute("got = send(group, case, send_only=True)", case=Case(3, 3))
        eventually(lambda: ranks[0].evaluate("group.agent.stats()['notifications_waiting']"))
        ranks[1].freeze()
        ranks.evaluate([0, 2], "send(group, case).counts", case=Case(3, 3))
        ranks.begin([0], "group.disconnect([1]), group.barrier(), group.lost()")
        assert ranks[2].evaluate("group.barrier(), group.lost()") == (None, {})
        assert ranks[0].finish() == (None, None, {})
        if thaws:
            ranks[1].thaw()
            ranks[1].execute("group.receive(); check_dispatched(case, 1, [0, 1], got)")
            eventually(lambda: ranks[1].evaluate("group.lost()") == {0: State.LEFT})


def test_a_rank_that_was_disconnected_while_frozen_learns_it_and_connects_again(transport):
    with Ranks(2, timeout=SHORT / 4).join([0, 1]) as ranks:
        ranks[1].freeze()
        ranks[0].evaluate("group.barrier(), group.disconnect([1])")
        ranks[1].thaw()
        eventually(lambda: ranks[1].evaluate("group.state(0)") in (State.LEFT, State.DEAD))
        ranks.connect([0, 1])
        assert ranks.evaluate([0, 1], "group.lost(), mask_of(group)") == [({}, [0, 0])] * 2


def test_a_dead_rank_is_replaced_while_a_receive_is_pending(transport):
    with Ranks(3).join(ALL) as ranks:
        ranks[1].kill()
        ranks.evaluate([0, 2], "group.barrier()")
        ranks.execute([0, 2], "got = send(group, case, send_only=True)", case=Case(1, 3))
        with pytest.raises(towline.BusyError, match="only been sent"):
            ranks[0].evaluate("group.disconnect([2])")
        ranks.start([1])
        ranks.connect(ALL, activate=False)
        ranks.execute([0, 2], "group.receive(); check_dispatched(case, group.rank, [0, 2], got)")
        ranks.evaluate(ALL, "list(map(group.unmask, range(3)))")
        ranks.layer(ALL, seed=2)


def test_a_group_that_is_dropped_has_left(transport):
    with Ranks(2).join([0, 1]) as ranks:
        ranks[1].execute("del group")
        eventually(lambda: ranks[0].evaluate("group.lost()"))
        assert ranks[0].evaluate("group.lost()") == {1: State.LEFT}


@pytest.mark.cluster
def test_ranks_meet_through_etcd_where_a_dead_one_has_left_its_entry(tmp_path, monkeypatch):
    with Etcd(tmp_path).start() as etcd, Ranks(2) as ranks:
        monkeypatch.setenv("TOWLINE_ETCD_ENDPOINTS", etcd.address)
        for newcomers in ([0, 1], [1]):
            ranks.start(newcomers)
            ranks.execute(newcomers, "directory = group.agent.open_directory()")
            ranks.evaluate([0, 1], "group.connect([0, 1], directory, timeout=PATIENCE)")
            ranks.layer([0, 1], seed=1)
            ranks[1].kill()
            ranks.layer([0], seed=2)


def test_connecting_names_who_did_not_come():
    with Group(0, 4, 1, hidden=128) as group, Group(1, 4, 1, hidden=128) as idle:
        with pytest.raises(towline.UnreachableError, match="rank 1, 3 did not connect to rank 0"):
            group.connect([1, 3], {1: idle.contact}, timeout=0.1)
        assert group.state(1) == State.ABSENT
        assert group.agent.stats()["regions"] == 0


def test_ranks_whose_buffers_differ_both_hear_of_it():
    with Ranks(2) as ranks:
        ranks.start([0])
        ranks.start([1], hidden=512)
        ranks.begin([0, 1], "group.connect([0, 1], contacts)", contacts=ranks.contacts([0, 1]))
        for rank in (0, 1):
            with pytest.raises(towline.InvalidError, match="they must agree"):
                ranks[rank].finish()


def test_bad_ranks_are_refused():
    with Group(1, 3, 1, hidden=128) as group:
        for call, words in [
            (lambda: group.connect([3], {}), "no rank 3"),
            (lambda: group.connect([0], None), "ranks meet through a store"),
            (lambda: group.disconnect([1]), "cannot disconnect itself"),
            (lambda: group.disconnect([0]), "rank 0 is not connected"),
            (lambda: group.mask(1), "cannot mask itself"),
            (lambda: group.mask(-1), "no rank -1"),
            (lambda: group.unmask(2), "rank 2 is not connected"),
        ]:
            with pytest.raises(towline.TowlineError, match=words):
                call()
