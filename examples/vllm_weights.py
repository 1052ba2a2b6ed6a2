"""A weight transfer engine for vLLM, by which a running server pulls what a trainer publishes.

Start the server with this folder in PYTHONPATH. Naming the extension makes each worker import this
file, and VLLM_SERVER_DEV_MODE opens vLLM's routes for RL, which have no authentication:

    VLLM_SERVER_DEV_MODE=1 vllm serve MODEL --host 127.0.0.1 \\
        --worker-extension-cls vllm_weights.Extension \\
        --weight-transfer-config '{"backend": "towline"}'

Each trainer rank calls `weights.publish(agent, "policy", model.state_dict())` on the model of
`transformers`, and then `agent.listen(address)`. POST the first route once, and the others in turn
after each step:

    /init_weight_transfer_engine  {"init_info": {"name": "policy", "trainers": [ADDRESS, ...]}}
    /pause
    /start_weight_update
    /update_weights               {"update_info": {}}
    /finish_weight_update
    /resume

vLLM fuses, repacks and quantises weights as it loads them, so each worker pulls into one copy of
the model in host memory and hands that to vLLM's loader. A pull that fails thus changes no weight.
"""

import uuid
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from vllm.distributed.weight_transfer import WeightTransferEngine, WeightTransferEngineFactory
from vllm.model_executor.model_loader import reload

import towline
from towline import weights


@dataclass
class InitInfo:
    name: str
    trainers: list[str]


class TowlineEngine(WeightTransferEngine):  # type: ignore[misc]
    init_info_cls = InitInfo
    agent: towline.Agent | None = None

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        self.shutdown()
        self.agent = towline.Agent(f"vllm-{uuid.uuid4()}")
        self.name, self.peers = init_info.name, list(map(self.agent.fetch, init_info.trainers))
        with torch.device("meta"):
            skeleton = AutoModelForCausalLM.from_config(self.model_config.hf_config)
        self.staged = {
            name: torch.empty(parameter.shape, dtype=self.model_config.dtype, device="cpu")
            for name, parameter in skeleton.named_parameters()
        }
        self.pull: weights.Pull | None = None

    def receive_weights(self, update_info: object) -> None:
        if self.agent is None:
            raise RuntimeError("no trainers are known; POST /init_weight_transfer_engine first")
        if self.pull is None:
            self.pull = weights.pull(self.agent, self.name, self.peers, into=self.staged)
        else:
            self.pull.post()
        self.pull.wait()
        reload.initialize_layerwise_reload(self.model)
        self.model.load_weights(self.staged.items())
        reload.finalize_layerwise_reload(self.model, self.model_config)
        # On a CPU a tied output layer has a packed copy of the embedding, which the reload skips.
        if self.model_config.hf_config.tie_word_embeddings:
            head = self.model.lm_head
            head.quant_method.process_weights_after_loading(head)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """Replaces vLLM's, which waits for an accelerator and so raises on a CPU."""
        self.receive_weights(update_info)
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()

    def start_weight_update(self) -> None:
        """One pull is a whole update, so there is nothing to do before it or after."""

    finish_weight_update = start_weight_update

    def shutdown(self) -> None:
        if self.agent:
            self.agent.close()
        self.agent = None


class Extension:
    """Adds nothing to a worker."""


WeightTransferEngineFactory.register_engine("towline", TowlineEngine)
