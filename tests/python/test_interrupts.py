"""A signal's handler raises at each place where one can, in turn."""

import itertools
import select
import sys
import threading
import weakref

import numpy as np
import pytest
from processes import PATIENCE, Remote

import nixl
import towline
from nixl._errands import Errands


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


@pytest.mark.parametrize("error", [ValueError, MemoryError, SystemExit, KeyboardInterrupt])
def test_background_calls_go_on_after_any_exception(error):
    def fail():
        raise error

    errands, done = Errands(), threading.Event()
    errands.start("address", fail)
    errands.start("address", done.set)
    assert done.wait(PATIENCE)


def test_a_fetch_that_fails_in_any_way_ends_the_polling():
    agent = nixl.nixl_agent("near")
    agent.fetch_remote_metadata("far", "127.0.0.1\0", 1)
    with pytest.raises(nixl._bindings.nixlBackendError):  # noqa: PT012
        while not agent.check_remote_metadata("far"):
            pass
