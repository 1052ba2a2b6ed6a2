"""One rank's shards along dimension 1 of a cached safetensors file: each case, and its GB/s.

Each round opens the file, reads the shard of every tensor and closes it. `safe_open` gives numpy
new arrays, and torch a view to be copied into resident memory; Towline does each of the two.
"""

import json
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from harness.rounds import median_of, verify
from measure_bulk import Figures
from measure_storage import settle_cache
from numpy.typing import NDArray

TENSORS, ROUNDS, RANK = 4, 7, 1
# The rows and columns of a float16 weight, and the ranks that share it.
SHAPES = [(4096, 4096, 2), (4096, 4096, 8), (4096, 14336, 8), (7168, 2048, 16), (30011, 1000, 5)]
Array = NDArray[np.float16]
# Takes the file, the columns, and the arrays to fill or None; gives the shards.
Loader = Callable[[Path, slice, list[Array] | None], list[Array]]


def save(path: Path, weights: Array) -> None:
    size = weights[0].nbytes
    entry = {"dtype": "F16", "shape": weights.shape[1:]}
    entries = {
        f"w{n}": entry | {"data_offsets": [n * size, (n + 1) * size]} for n in range(TENSORS)
    }
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.writelines([len(header).to_bytes(8, "little"), header, weights.data])


def with_towline() -> Loader:
    import towline

    agent = towline.Agent("loader")
    store = agent.open_store("file")

    def load(path: Path, columns: slice, into: list[Array] | None) -> list[Array]:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            entries = list(json.loads(file.read(length)).values())
        (rows, width), taken = entries[0]["shape"], columns.stop - columns.start
        shards = into or [np.empty((rows, taken), np.float16) for _ in entries]
        starts = (8 + length + entry["data_offsets"][0] + 2 * columns.start for entry in entries)
        ours = [agent.register(shard) for shard in shards]
        with store.register(path) as item:
            theirs = [
                item.blocks(2 * taken, stride=2 * width, offset=at, count=rows) for at in starts
            ]
            agent.read(theirs, into=ours).wait()
        for region in ours:
            region.deregister()
        return shards

    return load


def with_safe_open(path: Path, columns: slice, into: list[Array] | None) -> list[Array]:
    with import_module("safetensors").safe_open(path, "pt" if into else "np") as file:
        shards: list[Any] = [file.get_slice(f"w{n}")[:, columns] for n in range(TENSORS)]
        for array, view in zip(into or [], shards, strict=False):
            import_module("torch").from_numpy(array).copy_(view)
    return into or shards


def one_round(load: Callable[[list[Array] | None], list[Array]], into: Any, expected: Any) -> float:
    for array in into or []:
        array.fill(0)
    start = time.perf_counter()
    shards = load(into)
    seconds = time.perf_counter() - start
    verify(np.array_equal(np.stack(shards).view(np.uint16), expected), "BYTES in a shard")
    return seconds


def shard_cases(folder: Path, is_towline: bool) -> Figures:
    load = with_towline() if is_towline else with_safe_open
    fills = is_towline or bool(find_spec("torch"))
    path, random = folder / "model.safetensors", np.random.default_rng(0)
    for rows, width, ranks in SHAPES:
        weights = random.integers(0, 1 << 16, (TENSORS, rows, width), np.uint16).view(np.float16)
        save(path, weights)
        settle_cache(path, "buffered")
        columns = slice(RANK * width // ranks, (RANK + 1) * width // ranks)
        expected = weights[:, :, columns].view(np.uint16)
        for memory in ["new", "resident"][: 1 + fills]:
            into = list(np.empty(expected.shape, np.float16)) if memory == "resident" else None
            loading = partial(one_round, partial(load, path, columns), into, expected)
            case = f"1/{ranks} of {rows} x {width}, {memory} memory"
            yield case, expected.nbytes / median_of(loading, ROUNDS) / 1e9
    path.unlink()
