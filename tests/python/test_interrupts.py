"""A signal's handler raises at each place where one can, in turn, and in waits for a hung disk."""

import itertools
import select
import signal
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
from nixl_support import until
from processes import PATIENCE, Remote
from test_files_in_trouble import NO_STALLS, hang, held_calls, start  # noqa: F401

import nixl
import towline


class Interrupt(BaseException):
    pass


def interrupted(call, place):
    """Whether the call got that far. Handlers run as a function starts, and after a built-in."""
    places = itertools.count()

    def handler(frame, event, argument):
        is_ours = frame.f_code.co_filename != __file__ and frame.f_code.co_name != "<genexpr>"
        if is_ours and event in ("call", "c_return") and next(places) == place:
            raise Interrupt

    sys.setprofile(handler)
    try:
        call()
    except Interrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def each_interrupt(call):
    place = 0
    while interrupted(call, place):
        yield
        place += 1
    assert place


@pytest.mark.parametrize(
    "register",
    [
        lambda agent, array: agent.register(array, "kv"),
        lambda agent, array: agent.register_address(array.ctypes.data, 8, "kv", keep=array),
        lambda agent, array: agent.register_addresses([array.ctypes.data] * 3, 8),
    ],
)
def test_a_registration_that_raises_has_no_effect(agent, register):
    array = np.zeros(8)
    for _ in each_interrupt(lambda: register(agent, array)):
        assert not agent.regions
    assert agent.regions


@pytest.mark.parametrize("end", [lambda agent: agent["kv"].deregister(), towline.Agent.close])
def test_memory_goes_exactly_when_its_region_does(agent, end):
    array = np.zeros(8)
    alive = weakref.ref(array)
    agent.register(array, "kv")
    del array
    for _ in each_interrupt(lambda: end(agent)):
        if alive() is None:
            break
        assert "kv" in agent
    assert alive() is None
    with pytest.raises((towline.NotFoundError, towline.ClosedError)):
        agent["kv"]


def test_an_item_that_raises_is_not_left_open(agent, tmp_path):
    store = agent.open_store("file")
    for _ in each_interrupt(lambda: store.register(tmp_path / "item", 8, create=True)):
        assert not store._owner.list_regions()


@pytest.mark.parametrize("offsets", [[0, 8, 16], [0, 8, 8]])
def test_nixl_registers_and_deregisters_all_or_none(offsets):
    agent, pool = nixl.nixl_agent("near"), np.zeros(32, np.uint8)
    engine = agent.agent.engine
    descs = agent.get_reg_descs([(pool.ctypes.data + at, 8, 0, "") for at in offsets], "DRAM")
    for _ in each_interrupt(lambda: agent.register_memory(descs)):
        assert not engine.regions
    for _ in each_interrupt(lambda: agent.deregister_memory(descs)):
        assert len(engine.regions) in (0, len(set(offsets)))
        if not engine.regions:
            agent.register_memory(descs)
    assert not engine.regions


def test_notifications_are_not_lost(agent):
    messages, taken = [b"%d" % number for number in range(100)], []
    for message in messages:
        agent.as_peer.deliver(message).wait(PATIENCE)
    for _ in each_interrupt(lambda: taken.extend(agent.notifications())):
        assert select.select([agent], [], [], PATIENCE)[0]
    assert [each.message for each in taken] == messages
    agent.as_peer.notify(b"next")
    assert agent.notifications(PATIENCE) == [("near", b"next")]


@pytest.mark.parametrize("call", ["get_new_notifs", "update_notifs", "check_remote_xfer_done"])
def test_nixl_loses_no_notification(call):
    agent, arguments = nixl.nixl_agent("near"), ("near", b"a") if "done" in call else ()
    for place in itertools.count():
        for message in (b"a", b"b"):
            agent.agent.engine.as_peer.deliver(message).wait(PATIENCE)
        if not interrupted(lambda: getattr(agent, call)(*arguments), place):
            break
        assert agent.update_notifs().pop("near") == [b"a", b"b"]


def test_a_notification_waits_until_there_is_memory_for_it(remote, peer):
    for message in (b"first", bytes(4 << 20), b"last"):
        peer.deliver(message).wait(PATIENCE)
    remote.execute("""
import resource
hogs, pages = [], int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (8 << 20), -1))
try:
    while True:
        hogs.append(bytes(2 << 20))
except MemoryError:
    hogs.pop()
""")
    sizes = "[len(each.message) for each in agent.notifications()]"
    assert remote.evaluate(sizes) == [5]
    with pytest.raises(MemoryError):
        remote.evaluate(sizes)
    remote.execute("resource.setrlimit(resource.RLIMIT_AS, (-1, -1))")
    assert remote.evaluate(sizes) == [4 << 20, 4]


def test_no_allocation_that_fails_leaves_a_region():
    pytest.importorskip("_testcapi")
    with Remote() as process:
        process.execute("""
import _testcapi
def register(failing):
    _testcapi.set_nomemory(failing, failing + 1)
    try:
        return agent.register(pool, "kv")
    except Exception:
        return None
    finally:
        _testcapi.remove_mem_hooks()
for failing in range(100):
    made = register(failing)
    assert ("kv" in agent) == (made is not None), failing
    if made:
        made.deregister()
""")


def test_a_fetch_that_fails_in_any_way_ends_the_polling():
    agent = nixl.nixl_agent("near")
    agent.fetch_remote_metadata("far", "127.0.0.1", 1 << 16)
    with pytest.raises(nixl._bindings.nixlInvalidParamError):  # noqa: PT012
        while not agent.check_remote_metadata("far"):
            pass


HUNG_WRITE = """
import asyncio, weakref
array = np.ones(4, np.uint8)
region, alive = agent.register(array), weakref.ref(array)
del array
stuck = agent.write(region, into=store.register("hung", 4, create=True))

def leave_sign():
    open("sign", "w").close()

def on_ctrl_c(*_):
    leave_sign()
    raise KeyboardInterrupt

signal.signal(signal.SIGINT, on_ctrl_c)

def abandon_awaiting():
    waiting = stuck.__await__()
    waiting.throw(asyncio.CancelledError())
"""


@pytest.fixture
def hung(start, tmp_path):  # noqa: F811
    """A process whose write from `region` hangs in the disk, until the file "hang" is removed."""
    process = start(**NO_STALLS)
    hang(process, tmp_path, "hang", HUNG_WRITE, 1)
    return process


def interrupt_statement(process, folder, statement, times=1):
    """Sends each SIGINT once the statement has begun, or taken the last one, and sleeps."""
    sign, stat = folder / "sign", Path(f"/proc/{process.process.pid}/stat")
    sign.unlink(missing_ok=True)
    process.begin("is_interrupted(statement)", statement=f"leave_sign(); {statement}")
    for _ in range(times):
        until(lambda: sign.exists() and ") S " in stat.read_text())
        sign.unlink()
        process.process.send_signal(signal.SIGINT)
    assert process.finish()


@pytest.mark.parametrize("statement", ["stuck.cancel()", "stuck.__exit__()", "abandon_awaiting()"])
def test_ctrl_c_ends_a_cancel_and_the_transfer_ends_with_its_call(hung, tmp_path, statement):
    interrupt_statement(hung, tmp_path, statement)
    assert hung.evaluate("stuck.state") == "running"
    (tmp_path / "hang").unlink()
    with pytest.raises(towline.TransferCancelledError):
        hung.execute("stuck.wait(PATIENCE)")


@pytest.mark.parametrize("first", ["region.deregister()", "agent.close()"])
@pytest.mark.parametrize("second", ["region.deregister()", "agent.close()"])
def test_ctrl_c_leaves_memory_pinned_while_a_call_uses_it(hung, tmp_path, first, second):
    for statement in (first, second):
        interrupt_statement(hung, tmp_path, statement)
        assert hung.evaluate("alive() is not None")
    (tmp_path / "hang").unlink()
    hung.execute(second)
    assert hung.evaluate("alive() is None")
    assert (tmp_path / "hung").read_bytes() == b"\1" * 4


def test_an_interrupted_close_keeps_the_memory_of_a_dropped_agent(hung, tmp_path):
    interrupt_statement(hung, tmp_path, "agent.close()")
    hung.execute("import gc; del agent, store, old, new, large, region, stuck; gc.collect()")
    assert hung.evaluate("alive() is not None")


def test_deregistering_raw_memory_takes_a_second_ctrl_c(hung, tmp_path):
    hung.execute("raw = agent.register_address(region.address, 4)")
    hang(hung, tmp_path, "hang", "agent.write(raw, store.register('hung2', 4, create=True))", 2)
    interrupt_statement(hung, tmp_path, "raw.deregister()", times=2)
