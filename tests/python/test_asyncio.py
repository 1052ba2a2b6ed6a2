import asyncio
import os
import socket

import numpy as np
import pytest
from nixl_support import until
from processes import PATIENCE, POOL_SIZE, pattern, run_script
from remote import Process
from test_files_in_trouble import held_calls  # noqa: F401

import towline


def test_many_transfers_are_awaited_at_once(transport, agent, remote, peer):
    ours = np.zeros(POOL_SIZE, np.uint8)
    near, far = agent.register(ours).blocks(4096), peer["pool"].blocks(4096)

    async def main():
        agent.read(far[:8], into=near[:8]).wait()
        descriptors = len(os.listdir("/proc/self/fd"))
        remote.freeze()
        transfers = [agent.read(far[number], into=near[number]) for number in range(len(far))]
        asyncio.get_running_loop().call_later(0.05, remote.thaw)  # the loop is not blocked
        assert await asyncio.gather(*transfers) == transfers
        assert len(os.listdir("/proc/self/fd")) == descriptors

    asyncio.run(main())
    assert np.array_equal(ours, pattern(POOL_SIZE))


def test_a_small_transfer_to_a_frozen_peer_is_soon_slept_for(remote, peer):
    async def main():
        with peer.ping() as transfer:
            assert any(transfer.send(None) is not None for _ in range(10_000))

    remote.freeze()
    asyncio.run(main())


def test_a_failure_is_raised_by_await(agent, remote, peer):
    async def main():
        remote.freeze()
        asyncio.get_running_loop().call_later(0.05, remote.kill)
        await peer.ping()

    with pytest.raises(towline.LinkError):
        asyncio.run(main())


def test_cancelling_the_task_cancels_the_transfer(agent, remote, peer):
    remote.freeze()
    transfer = peer.ping()
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(transfer, 0.05))
    with pytest.raises(towline.TransferCancelledError):
        transfer.poll()


def test_several_tasks_await_notifications_until_the_agent_closes(agent):
    async def main():
        waiting = {asyncio.create_task(agent.next_notifications()) for _ in range(2)}
        await asyncio.sleep(0)
        agent.as_peer.notify(b"one")
        (first,), (second,) = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
        assert first.result() == [("near", b"one")]
        agent.close()
        with pytest.raises(towline.ClosedError):
            await second

    asyncio.run(main())


def test_a_wait_after_a_run_of_notifications_still_sleeps(agent):
    async def main():
        for number in range(100):
            asyncio.get_running_loop().call_soon(agent.as_peer.notify, b"%d" % number)
            assert await agent.next_notifications() == [("near", b"%d" % number)]
        waiting = agent.next_notifications()
        assert any(waiting.send(None) is not None for _ in range(10_000))
        waiting.close()

    asyncio.run(main())


def test_a_task_that_is_cancelled_before_its_first_step_cancels_the_transfer(remote, peer):
    async def main():
        task = asyncio.ensure_future(transfer)
        task.cancel()
        await asyncio.wait([task])

    remote.freeze()
    transfer = peer.ping()
    asyncio.run(main())
    assert transfer.state == "failed"


@pytest.mark.parametrize("error", [GeneratorExit, KeyboardInterrupt, MemoryError])
def test_any_exception_in_await_cancels_the_transfer(remote, peer, error):
    async def wait():
        await transfer

    async def main():
        waiting = wait()
        waiting.send(None)
        with pytest.raises(error):
            waiting.throw(error)

    remote.freeze()
    transfer = peer.ping()
    asyncio.run(main())
    assert transfer.state == "failed"


def test_a_transfer_that_cannot_be_awaited_is_cancelled(remote, peer):
    remote.freeze()
    transfer = peer.ping()
    with pytest.raises(RuntimeError, match="no running event loop"):
        next(transfer.__await__())
    assert transfer.state == "failed"


def test_several_tasks_await_one_transfer(remote, peer):
    async def main():
        tasks = [asyncio.create_task(transfer) for _ in range(3)]
        asyncio.get_running_loop().call_later(0.01, remote.thaw)
        assert await asyncio.gather(*tasks) == [transfer] * 3

    remote.freeze()
    transfer = peer.ping()
    asyncio.run(main())


def test_awaiting_needs_no_free_descriptor(transport, agent, remote):
    script = """
import asyncio, contextlib, os, resource, signal, sys, towline
async def main():
    agent, loop = towline.Agent("starved"), asyncio.get_running_loop()
    peer, pid = agent.connect(bytes.fromhex(sys.argv[1])), int(sys.argv[2])
    peer.ping().wait()
    agent.as_peer.deliver(b"links it to itself").wait()
    agent.notifications()
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
    with contextlib.suppress(OSError):
        while True:
            os.dup(0)
    os.kill(pid, signal.SIGSTOP)
    loop.call_later(0.05, os.kill, pid, signal.SIGCONT)
    print((await peer.ping()).state, await agent.lease(agent.register(b"kv"), 0.02))
    loop.call_later(0.02, agent.as_peer.notify, b"late")
    print((await agent.next_notifications())[0].message)
asyncio.run(main())
"""
    output = run_script(script, remote.evaluate("agent.metadata().hex()"), str(remote.process.pid))
    assert output == "done expired\nb'late'\n"


def thread_ids():
    return set(os.listdir("/proc/self/task"))


def test_metadata_by_address_is_awaited(agent, remote):
    address = f"127.0.0.1:{remote.evaluate('agent.listen()')}"
    shown, _ = (agent.register(bytearray(8), name) for name in ("shown", "hidden"))

    async def main():
        remote.freeze()
        asyncio.get_running_loop().call_later(0.05, remote.thaw)  # the loop is not blocked
        calls = agent.fetch_async(address, PATIENCE), agent.announce_async(address, [shown])
        peer, _ = await asyncio.gather(*calls)
        assert peer["pool"].nbytes == POOL_SIZE
        assert remote.evaluate("[region.name for region in agent.peer('near').regions]") == [
            "shown"
        ]
        await agent.withdraw_async(address)
        assert remote.evaluate("agent.stats()['peers']") == 0
        assert agent.fetch(address).name == "far"  # the plain form still blocks here

    asyncio.run(main())


def test_waiting_fetches_hold_nobody_up_and_end_when_cancelled(agent, remote):
    address = f"127.0.0.1:{remote.evaluate('agent.listen()')}"
    before = thread_ids()

    async def main(silent):
        waiting = [asyncio.create_task(agent.fetch_async(silent, None)) for _ in range(40)]
        await asyncio.sleep(0)
        assert (await agent.fetch_async(address)).name == "far"
        with pytest.raises(towline.UnreachableError, match=silent):
            await agent.announce_async(silent, timeout=0.01)
        assert not any(task.done() for task in waiting)

    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        asyncio.run(main(f"127.0.0.1:{refusing.getsockname()[1]}"))  # which cancels the rest
        until(lambda: thread_ids() <= before)


def test_a_fetch_that_still_waits_does_not_hold_up_the_exit():
    script = """
import asyncio, socket, towline
silent = socket.create_server(("127.0.0.1", 0))
loop = asyncio.new_event_loop()
address = f"127.0.0.1:{silent.getsockname()[1]}"
task = loop.create_task(towline.Agent("a").fetch_async(address, None))
loop.set_exception_handler(lambda *_: None)
loop.run_until_complete(asyncio.sleep(0.02))
"""
    assert run_script(script) == ""


def test_many_queries_are_awaited_at_once(agent, tmp_path):
    store = agent.open_store("file")
    for size in range(3):
        (tmp_path / str(size)).write_bytes(bytes(size))

    async def main():
        queries = (store.query_async(iter([tmp_path / str(i % 4)])) for i in range(200))
        assert await asyncio.gather(*queries) == [[0], [1], [2], [None]] * 50
        with pytest.raises(TypeError, match="list of names"):
            await store.query_async("one")
        store.close()
        with pytest.raises(towline.ClosedError):
            await store.query_async(["one"])

    asyncio.run(main())


def test_a_query_of_a_hung_disk_is_cancelled_at_once(held_calls, tmp_path):  # noqa: F811
    script = """
import asyncio, os, towline
os.chdir(folder)
store = towline.Agent("a").open_store("file")
async def main():
    hung = asyncio.create_task(store.query_async(["slow"]))
    while not os.path.exists("held-stat"):
        await asyncio.sleep(0.001)
    sizes = await store.query_async(["held-stat"])
    hung.cancel()
    await asyncio.wait([hung])
    return sizes, hung.cancelled()
"""
    (tmp_path / "hold-stat").touch()
    with Process("", LD_PRELOAD=str(held_calls)) as process:
        process.execute(script, folder=tmp_path)
        assert process.evaluate("asyncio.run(main())") == ([0], True)
