"""Models as lists of shapes, and one rank's shards of them, with random values to check against."""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from harness.rounds import verify

from towline import weights

Shape = tuple[int, ...]
Shapes = dict[str, Shape]
Box = tuple[slice, ...]

STARTS = 1 << 20  # where in the random pool a tensor's values may start
START_STEP = 7919  # odd, so that no two tensors of a model start at one place


def feed_forward(prefix: str, hidden: int, inner: int) -> Shapes:
    return {
        f"{prefix}.gate_proj.weight": (inner, hidden),
        f"{prefix}.up_proj.weight": (inner, hidden),
        f"{prefix}.down_proj.weight": (hidden, inner),
    }


def experts(prefix: str, hidden: int, inner: int, count: int) -> Shapes:
    shapes: Shapes = {f"{prefix}.router.weight": (count, hidden)}
    for expert in range(count):
        shapes |= feed_forward(f"{prefix}.experts.{expert}", hidden, inner)
    return shapes


def decoder(layers: int, vocabulary: int, hidden: int, mlp: Callable[[str, int], Shapes]) -> Shapes:
    """Llama's tensors, with three query heads to a key, and the output tied to the embedding."""
    shapes: Shapes = {"model.embed_tokens.weight": (vocabulary, hidden)}
    for layer in (f"model.layers.{number}" for number in range(layers)):
        for name, rows in ("q", hidden), ("k", hidden // 3), ("v", hidden // 3), ("o", hidden):
            shapes[f"{layer}.self_attn.{name}_proj.weight"] = rows, hidden
        shapes |= mlp(f"{layer}.mlp", hidden)
        shapes[f"{layer}.input_layernorm.weight"] = (hidden,)
        shapes[f"{layer}.post_attention_layernorm.weight"] = (hidden,)
    return shapes | {"model.norm.weight": (hidden,)}


def tiny_experts(count: int) -> Shapes:
    """Tensors that take next to no time to move."""
    names = (f"model.layers.{n // 1000}.mlp.experts.{n % 1000}.weight" for n in range(count))
    return dict.fromkeys(names, (6, 6))


@dataclass(frozen=True)
class Model:
    title: str
    shapes: Callable[[], Shapes]

    def elements(self) -> int:
        return sum(map(math.prod, self.shapes().values()))


def smollm2(divisor: int = 1) -> Model:
    """SmolLM2-135M's 272 tensors; `divisor` cuts the layers and the vocabulary."""
    mlp = partial(feed_forward, inner=1536)
    return Model("SmolLM2-135M", partial(decoder, 30 // divisor, 49152 // divisor, 576, mlp))


def moe(divisor: int = 1) -> Model:
    """A made-up mixture of experts with 20,000 tensors, most of them of 27 KiB in 16 bits."""
    mlp = partial(experts, inner=144, count=368)
    return Model("MoE", partial(decoder, 18 // divisor, 6144 // divisor, 96, mlp))


@dataclass(frozen=True)
class Split:
    """One rank's part of each tensor. With no `dimension`, as Megatron splits each layer."""

    rank: int = 0
    ranks: int = 1
    dimension: int | None = 0

    def box(self, name: str, shape: Shape) -> Box:
        box = [slice(0, size) for size in shape]
        dimension = self.dimension
        if dimension is None and "norm" not in name and "router" not in name:
            dimension = int("o_proj" in name or "down_proj" in name)
        if dimension is not None and dimension < len(shape):
            start, stop = (shape[dimension] * n // self.ranks for n in (self.rank, self.rank + 1))
            box[dimension] = slice(start, stop)
        return tuple(box)


WHOLE = Split()


class StateDict:
    """Each tensor is allocated by itself, as a model's are. `dtype` is such as "torch.bfloat16".

    Every process makes the same pool of random values, of which each full tensor is a window. So a
    receiver knows what it must get, as cast by torch, without asking the sender.
    """

    def __init__(self, model: Model, dtype: str, split: Split = WHOLE) -> None:
        library_name, dtype_name = dtype.split(".")
        self.library = importlib.import_module(library_name)
        self.dtype = getattr(self.library, dtype_name)
        self.shapes, self.split = model.shapes(), split
        size = max(map(math.prod, self.shapes.values())) + STARTS
        values = np.random.default_rng(0).random(size, np.float32)
        values -= 0.5
        values *= 60_000  # to fill int16 as well
        pool = self.library.asarray(values, dtype=self.dtype)

        self.expected: dict[str, Any] = {}
        self.tensors: dict[str, Any] = {}
        self.shards: dict[str, Any] = {}  # as `towline.weights` takes them
        for number, (name, shape) in enumerate(self.shapes.items()):
            start, box = number * START_STEP % STARTS, split.box(name, shape)
            self.expected[name] = pool[start : start + math.prod(shape)].reshape(shape)[box]
            tensor = self.library.empty(self.expected[name].shape, dtype=self.dtype)
            self.tensors[name] = self.shards[name] = tensor
            if tensor.shape != shape:
                self.shards[name] = weights.Shard(tensor, shape, tuple(cut.start for cut in box))
        self.nbytes = sum(tensor.nbytes for tensor in self.tensors.values())

    def fill(self) -> None:
        for name, tensor in self.tensors.items():
            tensor[...] = self.expected[name]

    def clear(self) -> None:
        if self.library is np:
            for array in self.tensors.values():
                array.fill(0)
        else:
            self.library._foreach_zero_(list(self.tensors.values()))

    def check(self) -> None:
        is_equal = np.array_equal if self.library is np else self.library.equal
        for name, tensor in self.tensors.items():
            verify(is_equal(tensor, self.expected[name]), f"VALUES in {name}")
