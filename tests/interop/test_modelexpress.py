"""ModelExpress's transfer manager copies a model's weights from another process."""

import os

import pytest
import torch
from checks import PATIENCE, assert_runs_on_towline
from child import Child
from modelexpress.nixl_transfer import NixlTransferManager

PORT = 20000  # the namespace is ours


class HostAccelerator:
    """The manager takes any accelerator that has this interface; its own ones need a GPU."""

    name = torch_device_type = "cpu"
    nixl_mem_type = "DRAM"

    def set_device(self, device_id):
        pass

    def synchronize(self, device_id=None):
        pass


def weights(seed):
    generator = torch.Generator().manual_seed(seed)
    return {
        f"layers.{layer}.weight": torch.randn(1 + 7 * layer, 257, generator=generator).to(dtype)
        for layer, dtype in enumerate([torch.bfloat16, torch.float32] * 50)
    }


class Worker:
    def __init__(self, name, seed, port=None):
        self.weights = weights(seed)
        self.manager = NixlTransferManager(name, 0, port, HostAccelerator())
        self.manager.initialize()
        self.manager.register_tensors(self.weights)

    def manifest(self):
        return self.manager.nixl_metadata, self.manager.tensor_descriptors

    def has_weights_of(self, seed):
        return all(self.weights[name].equal(tensor) for name, tensor in weights(seed).items())


@pytest.fixture(params=["shm", "tcp"])
def workers(request, monkeypatch):
    monkeypatch.setenv("TOWLINE_TRANSPORTS", request.param)
    with Child(Worker, "source", 1, PORT) as source:
        target = Worker("target", 2, PORT + 1)
        yield source, target
        assert_runs_on_towline(os.getpid())
        target.manager.shutdown()


def test_weights_arrive_with_given_metadata(workers):
    source, target = workers
    target.manager.receive_from_source(*source.call("manifest"), PATIENCE)
    assert target.has_weights_of(1)


def test_weights_arrive_with_fetched_metadata(workers):
    source, target = workers
    _, tensors = source.call("manifest")
    target.manager.fetch_remote_and_wait("source", "127.0.0.1", PORT, PATIENCE)
    target.manager.receive_from_source(b"", tensors, PATIENCE, remote_agent_name="source")
    assert target.has_weights_of(1)
