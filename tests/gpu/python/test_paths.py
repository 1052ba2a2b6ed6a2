"""The ways in which a GPU copies: between any two GPUs, by copy engines, and to pinned memory."""

import itertools
import random

import pytest
from arrays import download, gpu_count, has_peer_access, pinned_copy, upload
from pair import GUARD, POOL_SIZE, pattern
from remote import PATIENCE

import towline

KIB = 1 << 10
SIZE = 1 << 20
COPY_ENGINES_FROM = 256 * KIB


def data(seed):
    return random.Random(seed).randbytes(SIZE)


def test_blocks_move_between_every_two_gpus(processes):
    process, gpus = processes["caching"], range(gpu_count())
    process.execute(
        "agent = towline.Agent('far')\n"
        "pools = [upload(bytes(size), gpu=gpu) for gpu in gpus]\n"
        "regions = [agent.register(pool, str(gpu)) for gpu, pool in enumerate(pools)]",
        size=SIZE,
        gpus=gpus,
    )
    with towline.Agent("near") as agent:
        peer = agent.connect(process.evaluate("agent.metadata()"))
        pools = [upload(bytes(SIZE), gpu=gpu) for gpu in gpus]
        regions = [agent.register(pool) for pool in pools]
        for seed, (here, there) in enumerate(itertools.product(gpus, gpus)):
            ours, theirs = (region.blocks(4 * KIB) for region in (regions[here], peer[str(there)]))
            upload(data(seed), pools[here])
            write = agent.write(ours, into=theirs[::-1]).wait(PATIENCE)
            upload(bytes(SIZE), pools[here])
            read = agent.read(theirs[::-1], into=ours).wait(PATIENCE)
            is_right = download(pools[here]) == data(seed)
            assert is_right, (here, there)
            if has_peer_access(here, there):
                assert write.bytes_mapped == read.bytes_mapped == SIZE, peer.explanation
    process.execute("agent.close()")


@pytest.mark.parametrize("direction", ["read", "write"])
def test_one_transfer_mixes_pieces_for_the_kernel_and_the_copy_engines(mapped_pair, direction):
    """Runs of neighbouring blocks merge into pieces on both sides of the engines' threshold."""
    pair, block, slot = mapped_pair, 1001, 1 << 10
    least = -(-COPY_ENGINES_FROM // block)
    lengths = [1, least - 1, least, least + 1, 3, 3 * least] * 4
    chance, slots = random.Random(0), range(POOL_SIZE // block // slot)
    here, there = (
        [
            first * slot + step
            for first, length in zip(chance.sample(slots, len(lengths)), lengths, strict=True)
            for step in range(length)
        ]
        for _ in range(2)
    )
    sides = pair.ours.blocks(block)[here], pair.theirs.blocks(block)[there]
    assert pair.move(direction, *sides).wait(PATIENCE).bytes_mapped == block * len(here)
    near, far = pattern(1), pattern(2)
    for numbers in zip(here, there, strict=True):
        ours, theirs = (slice(GUARD + n * block, GUARD + (n + 1) * block) for n in numbers)
        near[ours] = far[theirs] = far[theirs] if direction == "read" else near[ours]
    is_right = (pair.near.contents(), pair.far_contents()) == (near, far)
    assert is_right


@pytest.mark.parametrize("block", [4 * KIB, COPY_ENGINES_FROM])
@pytest.mark.parametrize("source", ["gpu", "host"])
def test_memory_that_the_caller_has_pinned_is_copied_directly(source, block):
    on_host = pinned_copy(upload(data(0)))
    on_gpu = upload(data(1), gpu=gpu_count() - 1)
    tensors = (on_gpu, on_host) if source == "gpu" else (on_host, on_gpu)
    blocks = [download(tensors[0])[at : at + block] for at in range(0, SIZE, block)]
    with towline.Agent("near") as agent:
        out_of, into = (agent.register(tensor).blocks(block) for tensor in tensors)
        copy = agent.copy(out_of[::-1], into).wait(PATIENCE)
        is_right = download(tensors[1]) == b"".join(reversed(blocks))
        assert is_right
        assert copy.bytes_mapped == SIZE
