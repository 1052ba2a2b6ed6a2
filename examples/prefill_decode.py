"""Disaggregated GPT-2: one process runs prefill, another pulls the KV cache and decodes.

Needs torch and transformers. Each side keeps its cache in a paged pool, as serving engines do, with
a request's blocks scattered through it. Exits with 1 unless the text equals a single process's.
"""

import argparse
import multiprocessing
import sys
from multiprocessing.connection import Connection
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import towline

PROMPT = (
    "A tugboat has no cargo of its own. It exists to move other ships, quickly and safely, from "
    "the open sea to the right berth, and the most important thing on board is"
)
TOKENS_PER_BLOCK = 16
POOL_BLOCKS = 128


class PagedCache:
    """A pool of [layer, key or value, block, token, head, dimension], and one request's blocks."""

    def __init__(self, model: Any, tokens: int, seed: int) -> None:
        config = model.config
        block = (TOKENS_PER_BLOCK, config.n_head, config.n_embd // config.n_head)
        self.pool = torch.zeros(config.n_layer, 2, POOL_BLOCKS, *block)
        self.block_bytes: int = self.pool[0, 0, 0].nbytes
        self.tokens = tokens
        free = torch.randperm(POOL_BLOCKS, generator=torch.Generator().manual_seed(seed))
        self.ids = free[: -(-tokens // TOKENS_PER_BLOCK)]
        position = torch.arange(tokens)
        self.slots = self.ids[position // TOKENS_PER_BLOCK], position % TOKENS_PER_BLOCK

    def block_numbers(self, ids: torch.Tensor) -> torch.Tensor:
        """The same blocks of every layer's keys and values."""
        return (torch.arange(2 * len(self.pool))[:, None] * POOL_BLOCKS + ids).flatten()

    def store(self, cache: DynamicCache) -> None:
        for (keys, values), layer in zip(self.pool, cache.layers, strict=True):
            keys[self.slots] = layer.keys[0].transpose(0, 1)
            values[self.slots] = layer.values[0].transpose(0, 1)

    def load(self) -> DynamicCache:
        cache = DynamicCache()
        for number, layer in enumerate(self.pool):
            keys, values = (half[self.slots].transpose(0, 1)[None] for half in layer)
            cache.update(keys, values, number)
        return cache


def step(model: Any, tokens: list[int], cache: DynamicCache) -> int:
    """Feeds the tokens, and picks the next greedily."""
    with torch.no_grad():
        return int(model(torch.tensor([tokens]), past_key_values=cache).logits[0, -1].argmax())


def decode(model: Any, first: int, cache: DynamicCache, count: int) -> list[int]:
    tokens = [first]
    while len(tokens) < count:
        tokens.append(step(model, tokens[-1:], cache))
    return tokens


def prefill(name: str, prompt: list[int], pipe: Connection) -> None:
    model = AutoModelForCausalLM.from_pretrained(name)
    paged, cache = PagedCache(model, len(prompt), seed=1), DynamicCache()
    with towline.Agent("prefill") as agent:
        agent.register(paged.pool, name="kv", read_only=True)
        first = step(model, prompt, cache)
        paged.store(cache)
        pipe.send((agent.metadata(), paged.ids.tolist(), first))
        agent.notifications(timeout=300)  # then the blocks are free for another request


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=24, help="how many to generate")
    parser.add_argument("--model", default="openai-community/gpt2", help="a GPT-2 name or folder")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model)
    prompt = tokenizer.encode(options.prompt)
    if not prompt or len(prompt) + options.tokens > model.config.n_positions:
        parser.error(f"the prompt and the new tokens must number 1 to {model.config.n_positions}")

    context = multiprocessing.get_context("spawn")
    pipe, their_end = context.Pipe()
    process = context.Process(target=prefill, args=(options.model, prompt, their_end), daemon=True)
    process.start()
    their_end.close()

    paged = PagedCache(model, len(prompt), seed=2)
    with towline.Agent("decode") as agent:
        ours = agent.register(paged.pool).blocks(paged.block_bytes)
        metadata, their_ids, first = pipe.recv()
        theirs = agent.connect(metadata)["kv"].blocks(paged.block_bytes)
        transfer = agent.read(
            theirs[paged.block_numbers(torch.tensor(their_ids))],
            into=ours[paged.block_numbers(paged.ids)],
            notify=b"request-1",
        ).wait(timeout=60)
        print(f"Pulled {transfer.nbytes} bytes of KV cache over {transfer.transport}.")
    process.join()
    text = tokenizer.decode(decode(model, first, paged.load(), options.tokens))
    print(options.prompt + text)

    cache = DynamicCache()
    alone = tokenizer.decode(decode(model, step(model, prompt, cache), cache, options.tokens))
    print("The same as one process." if text == alone else f"One process wrote instead: {alone!r}")
    return 0 if text == alone else 1


if __name__ == "__main__":
    sys.exit(main())
