"""The contract, for GPU memory in two processes."""

import random
import time

import pytest
from arrays import download, late_fill, new_stream, upload
from pair import GUARD, POOL_SIZE, Pair, pattern, start_process
from remote import PATIENCE

import towline

BOTH_WAYS = pytest.mark.parametrize("direction", ["read", "write"])


def same(actual, expected):
    """Without the diff that pytest would try to print."""
    return actual == expected


def with_pool_of(guards, pool):
    return guards[:GUARD] + pool[GUARD:-GUARD] + guards[-GUARD:]


@BOTH_WAYS
def test_scattered_blocks_of_any_size_and_alignment_arrive(pair, direction):
    near, far, chance = pattern(1), pattern(2), random.Random(0)
    source, destination = (far, near) if direction == "read" else (near, far)
    for size in (1, 15, 16, 100, 1001, 4096, 16385, 70001, 3_000_017):
        stride = size + chance.choice((0, 1, 16, 29))
        count = min(20_000, POOL_SIZE // stride // 2)
        here, there = (chance.sample(range(POOL_SIZE // stride), count) for _ in range(2))
        ours, theirs = (pool.blocks(size, stride=stride) for pool in (pair.ours, pair.theirs))
        transfer = pair.move(direction, ours[here], theirs[there]).wait(PATIENCE)
        assert transfer.transport == pair.path.transport
        assert transfer.bytes_mapped == size * count * pair.path.maps, pair.peer.explanation
        pairs = (
            zip(here, there, strict=True) if direction == "read" else zip(there, here, strict=True)
        )
        for to, start in ((GUARD + a * stride, GUARD + b * stride) for a, b in pairs):
            destination[to : to + size] = source[start : start + size]
        assert same(pair.near.contents(), near), size
        assert same(pair.far_contents(), far), size


@pytest.mark.parametrize("size", [4097, 40_001])
def test_a_launch_may_end_inside_a_block(mapped_pair, size):
    """The first launch of a long transfer is cut short, by bytes."""
    count, far = (40 << 20) // size, pattern(2)
    there = random.Random(0).choices(range(POOL_SIZE // size), k=count)
    memory = upload(bytes(count * size))
    ours = mapped_pair.agent.register(memory).blocks(size)
    mapped_pair.move("read", ours, mapped_pair.theirs.blocks(size)[there]).wait(PATIENCE)
    assert same(
        download(memory), b"".join(far[GUARD + i * size : GUARD + (i + 1) * size] for i in there)
    )


def test_a_notification_follows_its_data(pair):
    for seed in range(3, 6):
        pair.near.fill(seed)
        write = pair.move("write", pair.ours, pair.theirs, notify=b"landed")
        arrived, contents = pair.process.evaluate(
            "[note.message for note in far.agent.notifications(PATIENCE)], far.contents()"
        )
        assert arrived == [b"landed"]
        assert same(contents, with_pool_of(pattern(2), pattern(seed)))
        write.wait(PATIENCE)


@pytest.mark.parametrize("names_stream", [False, True])
def test_a_write_waits_for_the_stream_that_fills_its_source(pair, names_stream):
    if not pair.path.near_on_gpu:
        pytest.skip("no stream fills host memory here")
    pair.move("write", pair.ours, pair.theirs).wait(PATIENCE)
    stream = new_stream() if names_stream else None
    with late_fill(pair.near.memory, pattern(7), stream):
        write = pair.move("write", pair.ours, pair.theirs, **({"after": stream} if stream else {}))
        time.sleep(0.02)
        assert not write.poll()
    write.wait(PATIENCE)
    assert same(pair.far_contents(), with_pool_of(pattern(2), pattern(7)))


def test_nothing_writes_the_memory_of_a_cancelled_read(pair):
    pair.endless("read").cancel()
    pair.near.fill(8)
    pair.move("write", pair.ours, pair.theirs).wait(PATIENCE)
    assert same(pair.near.contents(), pattern(8))


@BOTH_WAYS
def test_deregistering_at_the_target_is_final(pair, direction):
    transfer = pair.endless(direction)
    pair.process.execute("far.pool.deregister(); far.fill(9)")
    with pytest.raises(towline.StaleError):
        transfer.wait(PATIENCE)
    with pytest.raises(towline.StaleError, match="region 'pool'"):
        pair.move(direction, pair.ours, pair.theirs).wait(PATIENCE)
    assert same(pair.far_contents(), pattern(9))


@BOTH_WAYS
def test_deregistering_at_the_initiator_is_final(pair, direction):
    transfer = pair.endless(direction)
    pair.ours.deregister()
    pair.near.fill(10)
    with pytest.raises(towline.StaleError):
        transfer.wait(PATIENCE)
    pair.peer.ping()
    assert same(pair.near.contents(), pattern(10))


def test_deregistering_is_busy_while_an_importer_is_frozen(mapped_pair):
    pair = mapped_pair
    pair.move("write", pair.ours, pair.theirs).wait(PATIENCE)
    pair.process.freeze()
    with pytest.raises(towline.BusyError, match="may be frozen"):
        pair.ours.deregister()
    pair.process.thaw()
    pair.ours.deregister()
    assert pair.agent.regions == []


def test_a_deadline_ends_a_transfer_to_a_frozen_peer(pair):
    pair.move("read", pair.ours, pair.theirs).wait(PATIENCE)
    pair.process.freeze()
    with pytest.raises(towline.DeadlineError):
        pair.move("write", pair.ours, pair.theirs, deadline=0.1).wait(PATIENCE)


@pytest.mark.parametrize(
    ("path", "direction"), [("ipc", "read"), ("ipc", "write"), ("vmm", "read")]
)
def test_a_killed_peer_fails_its_transfers_and_its_successor_works(path, direction, processes):
    allocator = "expandable" if path == "vmm" else "caching"
    with start_process(allocator) as doomed, Pair(path, doomed) as pair:
        transfer = pair.endless(direction)
        doomed.kill()
        with pytest.raises(towline.DisconnectedError):
            transfer.wait(PATIENCE)
        processes[allocator].execute("far = End('far', 'shm', True, 11)")
        successor = pair.agent.connect(processes[allocator].evaluate("far.agent.metadata()"))
        assert pair.move("read", pair.ours, successor["pool"]).wait(PATIENCE).bytes_mapped
        assert same(pair.near.contents(), with_pool_of(pattern(1), pattern(11)))
        pair.ours.deregister()
