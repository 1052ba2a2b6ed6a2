"""wait_any() samples a long collection before it looks at all of it."""

from collections import deque

import pytest
from processes import PATIENCE

import towline

COUNT = 3000


@pytest.fixture
def running(remote, peer):
    remote.freeze()
    transfers = [peer.ping() for _ in range(COUNT)]
    yield transfers
    for transfer in transfers:
        transfer.cancel()


@pytest.mark.parametrize("kind", [list, tuple, set, deque, dict.fromkeys, iter])
def test_an_ended_transfer_is_found_wherever_it_lies(running, kind):
    with pytest.raises(towline.WaitTimeoutError):
        towline.wait_any(kind(running), 0)
    for position in (0, 7, 8, 600, COUNT // 2, -9, -1):
        running[position].cancel()
        assert towline.wait_any(kind(running), PATIENCE) is running[position]
        del running[position]


def test_the_work_follows_the_position_and_not_the_length(running):
    taken = []

    class Counting(deque):
        def __iter__(self):
            return (taken.append(each) or each for each in super().__iter__())

    running[3].cancel()
    assert towline.wait_any(Counting(running)) is running[3]
    assert len(taken) < 10
