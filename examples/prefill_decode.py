"""Disaggregated GPT-2: one process runs prefill, another pulls the KV cache and decodes.

Needs torch and transformers. Each side keeps its cache in paged pools, as serving engines do, with
a request's blocks scattered through them. They disagree on everything else, and the transfer
reshards: prefill has all heads in one pool, in blocks of 16 tokens and NHD order; decode splits the
heads between two pools, as two tensor-parallel ranks would, in blocks of 32 tokens and HND order.

Prefill's pool is reachable only through a lease on the request's blocks. Once that has ended, the
blocks are reused, and a late read fails. Exits with 1 unless the text equals a single process's.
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
POOL_BLOCKS = 128
PREFILL_BLOCK, DECODE_BLOCK = 16, 32  # tokens
DECODE_RANKS = 2


def scattered_ids(count: int, seed: int) -> torch.Tensor:
    return torch.randperm(POOL_BLOCKS, generator=torch.Generator().manual_seed(seed))[:count]


def slots(ids: torch.Tensor, block: int, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's block, and its place in that."""
    position = torch.arange(tokens)
    return ids[position // block], position % block


def step(model: Any, tokens: list[int], cache: DynamicCache) -> int:
    """Feeds the tokens, and picks the next greedily."""
    with torch.no_grad():
        return int(model(torch.tensor([tokens]), past_key_values=cache).logits[0, -1].argmax())


def generate(model: Any, first: int, cache: DynamicCache, count: int) -> list[int]:
    tokens = [first]
    while len(tokens) < count:
        tokens.append(step(model, tokens[-1:], cache))
    return tokens


def prefill(name: str, prompt: list[int], pipe: Connection) -> None:
    model, cache = AutoModelForCausalLM.from_pretrained(name), DynamicCache()
    layers, heads, width = model.config.n_layer, model.config.n_head, model.config.n_embd
    # [layer, key or value, block, token, head, dimension]
    pool = torch.zeros(layers, 2, POOL_BLOCKS, PREFILL_BLOCK, heads, width // heads)
    ids = scattered_ids(-(-len(prompt) // DECODE_BLOCK) * DECODE_BLOCK // PREFILL_BLOCK, seed=1)
    with towline.Agent("prefill") as agent:
        kv = agent.register(pool, read_only=True, lease_only=True).tensor()
        first = step(model, prompt, cache)
        where = slots(ids, PREFILL_BLOCK, len(prompt))
        for (keys, values), layer in zip(pool, cache.layers, strict=True):
            keys[where] = layer.keys[0].transpose(0, 1)
            values[where] = layer.values[0].transpose(0, 1)

        lease = agent.lease(kv[:, :, ids], duration=300, uses=DECODE_RANKS)
        pipe.send((agent.metadata(), lease.ticket, first))
        ending = lease.wait()
        pool[:, :, ids] = float("nan")  # another request may have the blocks now
        pipe.send(ending)
        pipe.recv()


def pull(model: Any, tokens: int, pipe: Connection) -> tuple[int, DynamicCache]:
    layers, heads, width = model.config.n_layer, model.config.n_head, model.config.n_embd
    # [rank, layer, key or value, block, head, token, dimension]
    share, dimension = heads // DECODE_RANKS, width // heads
    pools = torch.zeros(DECODE_RANKS, layers, 2, POOL_BLOCKS, share, DECODE_BLOCK, dimension)
    ids = scattered_ids(-(-tokens // DECODE_BLOCK), seed=2)
    with towline.Agent("decode") as agent:
        ours = [agent.register(pool).tensor()[:, :, ids].swapaxes(3, 4) for pool in pools]
        metadata, ticket, first = pipe.recv()
        # A lease is its blocks end to end, so two of prefill's make one of ours.
        leased = agent.connect(metadata).redeem(ticket)
        kv = leased.tensor(
            (layers, 2, -1, DECODE_BLOCK, DECODE_RANKS, share, dimension), pools.dtype
        )
        theirs = [kv[..., rank, :, :] for rank in range(DECODE_RANKS)]
        transfer = agent.read(theirs, into=ours).wait(timeout=60)
        print(f"Pulled {transfer.nbytes} bytes of KV cache over {transfer.transport}.")

        cache, (blocks, places) = DynamicCache(), slots(ids, DECODE_BLOCK, tokens)
        for layer in range(layers):
            shares = [pool[layer].swapaxes(2, 3)[:, blocks, places] for pool in pools]
            keys, values = torch.cat(shares, dim=2).swapaxes(1, 2)[:, None]
            cache.update(keys, values, layer)

        print(f"The lease ended as {pipe.recv()!r}, and its blocks were reused.")
        try:
            transfer.post().wait(timeout=60)
        except towline.LeaseEndedError as error:
            print(f"A late read is refused: {error}")
        pipe.send(None)
    return first, cache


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
    if model.config.n_head % DECODE_RANKS:
        parser.error(f"{model.config.n_head} heads cannot be split among {DECODE_RANKS} ranks")

    context = multiprocessing.get_context("spawn")
    pipe, their_end = context.Pipe()
    process = context.Process(target=prefill, args=(options.model, prompt, their_end), daemon=True)
    process.start()
    their_end.close()
    first, cache = pull(model, len(prompt), pipe)
    process.join()
    text = tokenizer.decode(generate(model, first, cache, options.tokens))
    print(options.prompt + text)

    cache = DynamicCache()
    alone = tokenizer.decode(generate(model, step(model, prompt, cache), cache, options.tokens))
    print("The same as one process." if text == alone else f"One process wrote instead: {alone!r}")
    return 0 if text == alone else 1


if __name__ == "__main__":
    sys.exit(main())
