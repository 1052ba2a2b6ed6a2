import asyncio
import os

import numpy as np
import pytest
from processes import POOL_SIZE, pattern, run_script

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
