"""A running vLLM server pulls a trainer's weights, through examples/vllm_weights.py."""

import json
import os
import urllib.error
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm_server import Server

import towline
from towline import weights

pytestmark = pytest.mark.timeout(900)

PROMPT = "The most important thing on board a tugboat is"
LESSONS = " the towline, said Juniper.", " a mule whose name is Otto."
TOKENS = 6


class Trainer:
    def __init__(self, agent):
        folder = os.environ["INTEROP_MODEL"]
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=2e-4)
        self.policy = weights.publish(agent, "policy", self.model.state_dict())
        self.address = f"127.0.0.1:{agent.listen('127.0.0.1:0')}"

    def text(self):
        prompt = self.tokenizer.encode(PROMPT, return_tensors="pt")
        tokens = self.model.generate(prompt, max_new_tokens=TOKENS, do_sample=False)
        return self.tokenizer.decode(tokens[0, prompt.shape[1] :])

    def learn(self, lesson):
        tokens = self.tokenizer.encode(PROMPT + lesson, return_tensors="pt")
        for _ in range(20):
            self.model(tokens, labels=tokens).loss.backward()
            with self.policy.update():
                self.optimizer.step()
            self.optimizer.zero_grad()
            if lesson.startswith(self.text()):
                return
        pytest.fail(f"the trainer did not learn {lesson!r}")


@pytest.fixture
def server(tmp_path):
    server = Server(
        tmp_path / "server.log",
        "--worker-extension-cls=vllm_weights.Extension",
        f"--weight-transfer-config={json.dumps({'backend': 'towline'})}",
        VLLM_SERVER_DEV_MODE="1",
        PYTHONPATH=str(Path(__file__).parents[2] / "examples"),
    )
    yield server
    server.kill()


def text(server):
    return server.complete(PROMPT, TOKENS)["choices"][0]["text"]


def log_probabilities(server):
    return server.complete(PROMPT, 1, logprobs=5)["choices"][0]["logprobs"]["top_logprobs"][0]


def assert_same_log_probabilities(server, trainer):
    """Text alone would not notice a few tensors that had been left as they were."""
    with torch.no_grad():
        logits = trainer.model(trainer.tokenizer.encode(PROMPT, return_tensors="pt")).logits
    expected = logits[0, -1].log_softmax(0).topk(5).values.tolist()
    served = sorted(log_probabilities(server).values(), reverse=True)
    assert served == pytest.approx(expected, abs=1e-3)


def update(server):
    server.post("pause")
    try:
        server.post("start_weight_update")
        server.post("update_weights", update_info={})
        server.post("finish_weight_update")
    finally:
        server.post("resume")


def test_the_text_follows_the_trainer_and_survives_a_failed_pull(server):
    with towline.Agent("trainer") as agent:
        trainer = Trainer(agent)
        server.wait_until_ready()
        init_info = {"name": "policy", "trainers": [trainer.address]}
        server.post("init_weight_transfer_engine", init_info=init_info)
        assert text(server) == trainer.text()

        for lesson in LESSONS:
            before = text(server)
            trainer.learn(lesson)
            assert text(server) == before != trainer.text()
            update(server)
            print(f"version {trainer.policy.version}: {before!r} became {text(server)!r}")
            assert text(server) == trainer.text()
            assert_same_log_probabilities(server, trainer)
        assert server.towline_metric("weight_pulls_total") == len(LESSONS)

    with pytest.raises(urllib.error.HTTPError):
        update(server)
    assert_same_log_probabilities(server, trainer)
