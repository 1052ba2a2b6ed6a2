"""Models for the tests of towline.weights, and ranks in other processes."""

import json
import time

import numpy as np
from remote import PATIENCE, Process

from towline import weights

MIB = 1 << 20
SAFETENSORS_NAMES = {"float32": "F32", "float16": "F16", "int64": "I64", "uint8": "U8"}


def values(shape, dtype=np.float32, seed=0):
    return (np.random.default_rng(seed).standard_normal(shape) * 50).astype(dtype)


def state(seed=0):
    shapes = {"embed": (700, 512), "layer.qkv": (96, 64), "layer.norm": (64,), "experts": (4, 9, 6)}
    tensors = {name: values(shape, seed=seed + i) for i, (name, shape) in enumerate(shapes.items())}
    return tensors | {"step": np.array(7 + seed), "nothing": np.zeros((0, 3), np.float32)}


def zeros_like(tensors, cast=None):
    return {
        name: np.zeros(tensor.shape, cast if cast and tensor.dtype.kind == "f" else tensor.dtype)
        for name, tensor in tensors.items()
    }


def assert_equal(got, expected):
    for name, tensor in got.items():
        if isinstance(tensor, weights.Shard):
            box = zip(tensor.offset, tensor.tensor.shape, strict=True)
            whole = expected[name][(*(slice(start, start + size) for start, size in box), ...)]
            tensor = tensor.tensor
        else:
            whole = expected[name]
        assert tensor.tobytes() == whole.astype(tensor.dtype).tobytes(), name


def split(tensors, rank, ranks, axis=0):
    """A rank's own copy of each tensor's part along the axis, or along the last if it has fewer."""
    shards = {}
    for name, tensor in tensors.items():
        if not tensor.ndim:
            shards[name] = tensor.copy()
            continue
        along = min(axis, tensor.ndim - 1)
        start, end = (tensor.shape[along] * each // ranks for each in (rank, rank + 1))
        offset = [start * (each == along) for each in range(tensor.ndim)]
        shards[name] = weights.Shard(tensor.take(range(start, end), along), tensor.shape, offset)
    return shards


def safetensors_bytes(tensors, change=lambda header: None):
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, tensor in tensors.items():
        header[name] = {
            "dtype": SAFETENSORS_NAMES[tensor.dtype.name],
            "shape": list(tensor.shape),
            "data_offsets": [len(data), len(data) + tensor.nbytes],
        }
        data += tensor.tobytes()
    change(header)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def sharded_files(tensors):
    """Two files and their index, by name."""
    names = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    where = {name: names[i % 2] for i, name in enumerate(tensors)}
    files = {
        file: safetensors_bytes({name: tensors[name] for name in tensors if where[name] == file})
        for file in names
    }
    return files | {"model.safetensors.index.json": json.dumps({"weight_map": where}).encode()}


def served(agent):
    """The bytes that peers have read from the agent."""
    return sum(row.nbytes for row in agent.metrics.traffic() if row.operation == "served_read")


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Receiver(Process):
    """A process that has begun to pull "w", each of whose elements should be the version."""

    def __init__(self, name, trainer, size, dtype="float32"):
        super().__init__(
            "import numpy as np, towline\nfrom towline import weights\n"
            f"agent = towline.Agent({name!r})\n"
            f"into = np.zeros({size}, np.{dtype})\n"
            f"peer = agent.connect({trainer.metadata()!r})\n"
            "pull = weights.pull(agent, 'policy', peer, into={'w': into})"
        )

    def is_right(self):
        return self.evaluate("pull.wait(PATIENCE).version == into.min() == into.max()")
