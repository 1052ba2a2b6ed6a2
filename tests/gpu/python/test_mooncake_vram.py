"""Mooncake's TransferEngine, whose callers never say what kind of memory an address is."""

import ctypes
import random
import sys
from pathlib import Path

import pytest
from arrays import download, gpu_count, upload

SOURCE = Path(__file__).parents[3] / "compat/mooncake"
if not SOURCE.exists():
    pytest.skip("needs the checkout's compat/mooncake", allow_module_level=True)
sys.path.insert(0, str(SOURCE))

from mooncake.engine import TransferEngine  # noqa: E402

SIZE = 8192
PLACES = [0, 0, None, -1]  # GPU 0, the host and the last GPU


def allocate(data, place):
    if place is not None:
        return upload(data, gpu=place % gpu_count())
    return (ctypes.c_char * SIZE).from_buffer_copy(data)


def address(buffer):
    return buffer.data_ptr() if hasattr(buffer, "data_ptr") else ctypes.addressof(buffer)


def contents(buffer):
    return download(buffer) if hasattr(buffer, "data_ptr") else buffer.raw


@pytest.mark.parametrize("is_registered", [True, False])
@pytest.mark.parametrize("operation", ["read", "write"])
def test_one_batch_mixes_every_kind_of_memory(operation, is_registered):
    pairs = [(local, remote) for local in PLACES for remote in PLACES]
    data = [[random.Random(2 * n + side).randbytes(SIZE) for n in range(16)] for side in (0, 1)]
    ours, theirs = (
        [allocate(each, pair[side]) for each, pair in zip(data[side], pairs, strict=True)]
        for side in (0, 1)
    )
    local, remote, sizes = list(map(address, ours)), list(map(address, theirs)), [SIZE] * 16
    initiator, target = TransferEngine(), TransferEngine()
    for engine in initiator, target:
        assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
    assert target.batch_register_memory(remote, sizes) == 0
    if is_registered:
        assert initiator.batch_register_memory(local, sizes) == 0

    move = getattr(initiator, f"batch_transfer_sync_{operation}")
    assert move(f"127.0.0.1:{target.get_rpc_port()}", local, remote, sizes) == 0
    assert list(map(contents, ours)) == list(map(contents, theirs)) == data[operation == "read"]
    assert target.batch_unregister_memory(remote) == 0
    assert initiator.batch_unregister_memory(local) == (0 if is_registered else -3)
