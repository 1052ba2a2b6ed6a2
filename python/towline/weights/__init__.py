"""Move a whole model in one call: between trainers and servers, or from safetensors.

model = weights.publish(agent, "policy", state_dict)  # each trainer rank, with its own shards
with model.update():
    optimizer.step()

version = weights.pull(agent, "policy", peers, into=state_dict).wait().version
weights.load(agent, path, into=state_dict).wait()
"""

from towline.weights._model import Model, publish
from towline.weights._pull import Pull, load, pull
from towline.weights._shards import Shard

__all__ = ["Model", "Pull", "Shard", "load", "publish", "pull"]
