import asyncio
import os

import numpy as np
import pytest
from processes import POOL_SIZE, pattern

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
