"""towline.weights beside torch and safetensors themselves."""

import socket

import pytest
from processes import PATIENCE
from remote import Process

import towline
from towline import weights

pytestmark = pytest.mark.torch

FLOATS = ["float32", "bfloat16", "float16"]


@pytest.fixture
def torch():
    return pytest.importorskip(
        "torch", reason="torch is not installed; run `make test LABEL=torch`"
    )


def bits(tensor):
    import torch

    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def pull_from_self(agent, tensors, into):
    with weights.publish(agent, "policy", tensors):
        weights.pull(agent, "policy", agent.as_peer, into=into).wait(PATIENCE)


@pytest.mark.parametrize(("held", "wanted"), [(a, b) for a in FLOATS for b in FLOATS if a != b])
def test_casts_give_torchs_bits(torch, agent, held, wanted):
    generator = torch.Generator().manual_seed(0)
    if held == "float32":
        codes = torch.randint(-(2**31), 2**31, (1 << 22,), dtype=torch.int32, generator=generator)
        codes = torch.cat([codes, codes & ~0xFFF, codes & ~0x7FFF])  # with many ties
    else:
        codes = torch.arange(-(2**15), 2**15).to(torch.int16)
    theirs = codes.view(getattr(torch, held))
    expected = theirs.to(getattr(torch, wanted))
    ours = torch.zeros_like(expected)
    pull_from_self(agent, {"w": theirs}, {"w": ours})
    assert torch.equal(ours.isnan(), expected.isnan())
    assert bits(ours[~ours.isnan()]) == bits(expected[~ours.isnan()])
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):  # its NaNs differ elsewhere
        assert bits(ours) == bits(expected)


def test_every_dtype_goes_through_a_pull_and_through_safetensors(torch, agent, tmp_path):
    from safetensors.torch import save_file

    names = [name for name in towline._native.weights_dtypes() if name != "complex128"]
    random = torch.randint(0, 2, (3, 16), dtype=torch.uint8)
    tensors = {name: random.clone().view(getattr(torch, name)) for name in names}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 4)}
    save_file(tensors, tmp_path / "model.safetensors")
    pulled, loaded = ({n: torch.empty_like(t) for n, t in tensors.items()} for _ in range(2))
    pull_from_self(agent, tensors, pulled)
    weights.load(agent, tmp_path, into=loaded).wait(PATIENCE)
    for name, tensor in tensors.items():
        assert bits(pulled[name]) == bits(loaded[name]) == bits(tensor), name


def test_a_tensor_that_is_given_other_memory_is_an_error(torch, agent):
    layer = torch.nn.Linear(4, 4)
    model, bias = weights.publish(agent, "policy", dict(layer.named_parameters())), layer.bias.data
    into = torch.nn.Linear(4, 4)
    pull = weights.pull(agent, "policy", agent.as_peer, into=dict(into.named_parameters()))
    assert torch.equal(pull.wait(PATIENCE) and into.weight, layer.weight)
    with pytest.raises(BufferError, match="registered with Towline"):
        layer.weight.untyped_storage().resize_(0)
    with pytest.raises(towline.InvalidError, match="'bias' has been given other"), model.update():
        layer.bias.data = torch.ones(4)
    with pytest.raises(towline.StaleError):
        pull.post().wait(PATIENCE)
    with pytest.raises(towline.InvalidError, match="has been given other"), model.update():
        layer.bias.data, layer.weight.data = bias, layer.weight.data.t()
    into.half()
    with pytest.raises(towline.InvalidError, match="'weight' has been given other"):
        pull.post()


def test_tensors_without_plain_memory_are_refused(torch, agent):
    strange = [
        torch.zeros(2, device="meta"),
        torch.eye(2).to_sparse(),
        torch.ones(2, dtype=torch.complex64).conj(),
    ]
    for tensor in strange:
        with pytest.raises(towline.UnsupportedError, match="for 'w', it is"):
            weights.publish(agent, "policy", {"w": tensor})


RANK = """
import torch, torch.distributed as dist, towline
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from towline import weights

dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=4)
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

def make(seed):
    torch.manual_seed(seed)
    net = torch.nn.Sequential(torch.nn.Linear(6, 12), torch.nn.Linear(12, 5))
    parallelize_module(net, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    tensors = dict(fully_shard(net, mesh=mesh["dp"]).state_dict())
    for name, shape, placements in [
        ("uneven", (5, 7), [Shard(0), Shard(1)]),
        ("twice", (3, 2), [Shard(0), Shard(0)]),
        ("replicas", (4, 9), [Replicate(), Shard(1)]),
        ("scalar", (), [Replicate(), Replicate()]),
    ]:
        tensors[name] = distribute_tensor(torch.randn(shape), mesh, placements)
    return tensors

def gather(tensors):
    return {name: tensor.full_tensor().tolist() for name, tensor in tensors.items()}

agent, tensors, others = towline.Agent(f"rank-{rank}"), make(0), make(1)
model, whole = weights.publish(agent, "policy", tensors), gather(tensors)
"""


def test_dtensors_of_fsdp_and_tensor_parallelism(torch, agent):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    with (
        Process("", GLOO_SOCKET_IFNAME="lo") as a,
        Process("", GLOO_SOCKET_IFNAME="lo") as b,
        Process("", GLOO_SOCKET_IFNAME="lo") as c,
        Process("", GLOO_SOCKET_IFNAME="lo") as d,
    ):

        def everywhere(code, mode="exec", **values):
            for rank, process in enumerate((a, b, c, d)):
                process.begin(code, mode, rank=rank, **values)
            return [process.finish() for process in (a, b, c, d)]

        everywhere(RANK, port=port)
        whole, metadata = a.evaluate("whole"), everywhere("agent.metadata()", "eval")
        into = {name: torch.zeros_like(torch.tensor(value)) for name, value in whole.items()}
        weights.pull(agent, "policy", map(agent.connect, metadata), into=into).wait(PATIENCE)
        assert {name: tensor.tolist() for name, tensor in into.items()} == whole

        weights.publish(agent, "policy", into)
        everywhere(
            "weights.pull(agent, 'policy', agent.connect(source), into=others).wait(PATIENCE)",
            source=agent.metadata(),
        )
        assert everywhere("gather(others)", "eval") == [whole] * 4
        with pytest.raises(towline.UnsupportedError, match=r"for 'sum', .* Partial"):
            a.execute(
                "partial = DTensor.from_local(torch.ones(2), mesh, [Partial(), Replicate()])\n"
                "weights.publish(agent, 'other', {'sum': partial})"
            )
