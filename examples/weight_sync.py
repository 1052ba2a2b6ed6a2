"""The weight sync of an RL job: two FSDP ranks train, and inference processes pull each step.

Needs torch and transformers. Each trainer rank publishes its own shards in fp32, and nothing is
gathered for the sync. The inference processes start with random weights, and pull whole tensors in
bf16. Exits with 1 unless their logits equal those of the model that torch gathers and casts.
"""

import argparse
import os
import sys
import tempfile
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

import towline
from towline import weights

TEXT = "A tugboat has no cargo of its own, and the most important thing on board is the towline."
TRAINERS, SERVERS = 2, 2


def untrained_model(name: str) -> Any:
    config = AutoConfig.from_pretrained(name)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def logits(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return model(tokens).logits


def serve(name: str, tokens: torch.Tensor, trainer: Connection) -> None:
    model = untrained_model(name)
    with towline.Agent(f"server-{os.getpid()}") as agent:
        peers = [agent.connect(metadata) for metadata in trainer.recv()]
        pull = None
        while trainer.recv() == "pull":
            if pull is None:
                pull = weights.pull(agent, "policy", peers, into=model.state_dict())
            else:
                pull.post()  # with the plan that it has
            pull.wait(timeout=60)
            trainer.send((pull.version, pull.duration, logits(model, tokens)))


def train(name: str, tokens: torch.Tensor, steps: int, servers: list[Connection]) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    mesh = dist.init_device_mesh("cpu", (TRAINERS,))
    for module in *model.model.layers, model:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    reference = untrained_model(name) if servers else None

    with towline.Agent(f"trainer-{dist.get_rank()}") as agent:
        policy = weights.publish(agent, "policy", model.state_dict())
        metadata: list[Any] = [None] * TRAINERS
        dist.all_gather_object(metadata, agent.metadata())
        tell(servers, metadata)

        for _ in range(steps):
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            with policy.update():
                optimizer.step()
            optimizer.zero_grad()

            gathered = {key: shard.full_tensor() for key, shard in model.state_dict().items()}
            if reference:
                print(f"A step with a loss of {loss.item():.3f} made version {policy.version}.")
                reference.load_state_dict(gathered)
                check(servers, logits(reference, tokens))
        tell(servers, "stop")
        dist.barrier()  # each rank serves its shards until the last pull has ended


def tell(servers: list[Connection], message: object) -> None:
    for server in servers:
        server.send(message)


def check(servers: list[Connection], expected: torch.Tensor) -> None:
    tell(servers, "pull")
    for number, server in enumerate(servers):
        version, seconds, answer = server.recv()
        pulled = f"Server {number} pulled version {version} in {seconds:.2f} s"
        if not torch.equal(answer, expected):
            sys.exit(f"{pulled}, but its logits are not the gathered model's.")
        print(f"  {pulled}, and gives the gathered model's logits.")


def run(rank: int, options: argparse.Namespace, pipes: list[Any], folder: str) -> None:
    """The first ranks train, and rank 0 also directs the others, which serve."""
    torch.set_num_threads(1)
    disable_progress_bar()
    tokens = AutoTokenizer.from_pretrained(options.model).encode(TEXT, return_tensors="pt")
    if rank >= TRAINERS:
        return serve(options.model, tokens, pipes[rank - TRAINERS][1])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=TRAINERS)
    train(options.model, tokens, options.steps, [ours for ours, _ in pipes if rank == 0])
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or folder")
    pipes = [torch.multiprocessing.Pipe() for _ in range(SERVERS)]
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (parser.parse_args(), pipes, folder), TRAINERS + SERVERS)


if __name__ == "__main__":
    main()
