"""The passive side of Dynamo's operations, in a process of its own."""

import asyncio

import torch
from checks import PATIENCE
from dynamo import nixl_connect

_state = {}


def pattern(size, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, 256, (size,), dtype=torch.uint8, generator=generator)


def described(buffers):
    """Dynamo wants a lone descriptor bare."""
    descriptors = [nixl_connect.Descriptor(buffer) for buffer in buffers]
    return descriptors if len(descriptors) > 1 else descriptors[0]


def completed(operation):
    with operation:
        asyncio.run(asyncio.wait_for(operation.wait_for_completion(), PATIENCE))
        return operation.status == nixl_connect.OperationStatus.COMPLETE


def set_up():
    _state.update(connector=nixl_connect.Connector(), offers={})


def _offer(create, buffers):
    operation = asyncio.run(create(described(buffers)))
    metadata = operation.metadata()
    _state["offers"][metadata.notification_key] = operation, buffers
    return metadata


def offer_readable(sizes, seed):
    return _offer(_state["connector"].create_readable, [pattern(size, seed) for size in sizes])


def offer_bytes(data):
    return _offer(_state["connector"].create_readable, [data])


def offer_writable(sizes):
    buffers = [torch.zeros(size, dtype=torch.uint8) for size in sizes]
    return _offer(_state["connector"].create_writable, buffers)


def finish(metadata, seed=None):
    """Whether the other side's notification came, and the buffers then hold that pattern."""
    operation, buffers = _state["offers"].pop(metadata.notification_key)
    return completed(operation) and (
        seed is None or all(buffer.equal(pattern(len(buffer), seed)) for buffer in buffers)
    )
