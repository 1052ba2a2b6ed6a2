"""Pools of GPU memory, from tests/gpu/python/arrays.py. Blocks are multiples of 8 bytes."""

from typing import Any

from arrays import ON_STANDIN, as_words, synchronize
from harness import table


def blocks_of(memory: Any, size: int) -> Any:
    return as_words(memory)[: len(memory) // size * size // 8].reshape(-1, size // 8)


def digest(memory: Any, size: int, indices: Any) -> int:
    """Fletcher's sum of the blocks, which depends on their order, and is made where they are."""
    return int(blocks_of(memory, size)[indices.tolist()].reshape(-1).cumsum(0).sum())


def stamp(memory: Any, size: int, indices: Any, word: int) -> None:
    blocks_of(memory, size)[indices.tolist(), -1] = word
    synchronize(memory)


def heading(title: str, *columns: str) -> None:
    table.heading(f"STAND-IN, NO GPU: {title}" if ON_STANDIN else title, *columns)
