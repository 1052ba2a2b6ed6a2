"""Regions in memory that an application maps by itself, as vLLM's sleep mode does."""

import random
from contextlib import contextmanager
from pathlib import Path

import pytest
from arrays import ON_STANDIN, download, peer_gpu, upload
from remote import PATIENCE
from vmm import CHUNK_SIZE, HANDLE_TYPES, DriverError

import towline

pytestmark = pytest.mark.skipif(ON_STANDIN, reason="calls the real driver's cuMemCreate")

SIZE = 3 * CHUNK_SIZE
IMEX_CHANNELS = Path("/dev/nvidia-caps-imex-channels")
OLD, NEW, OURS = (random.Random(seed).randbytes(SIZE) for seed in range(3))
OWNER = """
import vmm
chunks, owner = vmm.Chunks(gpu, handle_type, data), towline.Agent("owner")
region = owner.register_address(chunks.address, chunks.size, "pool", gpu=gpu)
theirs = owner.connect(metadata)["pool"]
"""


@contextmanager
def connected(process, handle_type):
    """Gives an agent here, its tensor and region, and a peer whose `chunks` hold OLD."""
    if handle_type == "fabric" and not any(IMEX_CHANNELS.glob("channel*")):
        pytest.skip(f"fabric handles need an IMEX channel, and {IMEX_CHANNELS} has none")
    with towline.Agent("near") as agent:
        memory = upload(OURS)
        region = agent.register(memory, "pool")
        try:
            process.execute(
                OWNER, gpu=peer_gpu(), handle_type=handle_type, data=OLD, metadata=agent.metadata()
            )
        except DriverError as error:
            if handle_type == "fabric" and "cuMemCreate gave CUDA_ERROR_NOT_" in str(error):
                pytest.skip(f"this GPU or this user cannot have fabric handles: {error}")
            raise
        try:
            yield agent, memory, region, agent.connect(process.evaluate("owner.metadata()"))
        finally:
            process.execute("owner.close()")


@pytest.mark.parametrize("handle_type", HANDLE_TYPES)
def test_chunks_with_a_handle_to_export_are_mapped(processes, handle_type):
    with connected(processes["caching"], handle_type) as (agent, memory, region, peer):
        read = agent.read(peer["pool"], into=region).wait(PATIENCE)
        is_right = download(memory) == OLD
        assert is_right
        assert read.bytes_mapped == SIZE * (handle_type != "none"), peer.explanation


@pytest.mark.parametrize("handle_type", HANDLE_TYPES)
@pytest.mark.parametrize("swapped", [range(3), range(1, 2)], ids=["every chunk", "one chunk"])
@pytest.mark.parametrize("way", ["peer reads", "owner writes", "peer writes"])
def test_the_first_transfer_after_a_swap_uses_the_new_pages(processes, handle_type, swapped, way):
    process = processes["caching"]
    with connected(process, handle_type) as (agent, memory, region, peer):

        def move():
            if way == "peer reads":
                agent.read(peer["pool"], into=region).wait(PATIENCE)
            elif way == "owner writes":
                process.execute("owner.write(region, into=theirs).wait(PATIENCE)")
            else:
                agent.write(region, into=peer["pool"]).wait(PATIENCE)

        move()  # makes whatever mapping the swap will leave behind
        process.execute("chunks.swap(swapped, data)", swapped=swapped, data=NEW)
        move()
        if way == "peer writes":
            is_right = process.evaluate("chunks.download()") == OURS
        else:
            start, stop = swapped.start * CHUNK_SIZE, swapped.stop * CHUNK_SIZE
            is_right = download(memory) == OLD[:start] + NEW[start:stop] + OLD[stop:]
        assert is_right, peer.explanation
