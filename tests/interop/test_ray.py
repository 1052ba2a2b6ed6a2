"""Ray Direct Transport: CPU tensors between actors."""

import gc
import os
import shutil
import signal
import tempfile
import threading

import pytest
import torch
from checks import PATIENCE, assert_runs_on_towline, eventually

# Ray reads these when it is imported.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # stay on loopback
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a late call starts a second cluster, on defaults
os.environ.update(RAY_worker_niceness="0")  # by default, actors starve on a busy machine

import ray

pytestmark = pytest.mark.timeout(900)


def tensors(seed, shapes):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(100, shape, generator=generator).to(kind) for shape, kind in shapes]


@ray.remote(num_cpus=0, enable_tensor_transport=True, concurrency_groups={"beside": 1})
class Worker:
    def __init__(self):
        self._gate = threading.Semaphore(0)

    def hold(self):
        self._gate.acquire()

    @ray.method(concurrency_group="beside")
    def release(self):
        self._gate.release()

    @ray.method(tensor_transport="nixl")
    def make(self, seed, shapes):
        return tensors(seed, shapes)

    def matches(self, received, seed, shapes):
        pairs = zip(received, tensors(seed, shapes), strict=True)
        return all(got.dtype == wanted.dtype and got.equal(wanted) for got, wanted in pairs)

    def use_pool(self):
        ray.experimental.register_nixl_memory_pool(64 << 20, torch.device("cpu"))

    def pid(self):
        return os.getpid()

    @ray.method(concurrency_group="beside")  # answers while a read blocks the actor
    def stats(self):
        """Towline's counts for the agent that Ray made, which each release keeps elsewhere."""
        from nixl._api import nixl_agent

        (agent,) = (thing for thing in gc.get_objects() if type(thing) is nixl_agent)
        return agent.agent.engine.stats()


def get(references):
    return ray.get(references, timeout=PATIENCE)


def make(source, seeds, shapes):
    """Ray 2.54 may never start the read of an object that is ready before `remote` returns."""
    source.hold.remote()
    made = [source.make.remote(seed, shapes) for seed in seeds]
    source.release.remote()
    return made


def send_all(source, target, seeds, shapes):
    made = zip(make(source, seeds, shapes), seeds, strict=True)
    return [target.matches.remote(reference, seed, shapes) for reference, seed in made]


def send(source, target, seed, shapes):
    return send_all(source, target, [seed], shapes)[0]


@pytest.fixture(scope="module")
def cluster(home):
    # Without this file, Ray queries cloud metadata addresses even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    folder = tempfile.mkdtemp()  # pytest's folders are too long for Ray's socket paths
    ray.init(
        address="local",
        num_cpus=1,
        include_dashboard=False,
        object_store_memory=100 << 20,
        _temp_dir=folder,
    )
    yield
    ray.shutdown()
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(params=["shm", "tcp"])
def start(request, cluster):
    workers = []

    def start_worker():
        environment = {"env_vars": {"TOWLINE_TRANSPORTS": request.param}}
        workers.append(Worker.options(runtime_env=environment).remote())
        return workers[-1]

    yield start_worker
    for worker in workers:
        ray.kill(worker)


@pytest.fixture
def pair(start):
    """Two actors that have been seen to move a tensor with Towline."""
    source, target = start(), start()
    assert get(send(source, target, 0, [((1,), torch.uint8)]))
    for worker in source, target:
        assert_runs_on_towline(get(worker.pid.remote()))
    assert get(source.stats.remote())["notifications_waiting"] == 1, "each read sends one"
    return source, target


MIXED = [((3, 5), torch.bfloat16), ((), torch.int64), ((1001,), torch.uint8)]
LARGE = [((2048, 2048), torch.float32)]
EMPTY = ((0,), torch.float32)


def test_tensors_arrive(pair):
    source, target = pair
    for seed, shapes in enumerate([MIXED, LARGE, MIXED + LARGE]):
        assert get(send(source, target, seed, shapes))
        assert get(send(target, source, seed, shapes))


def test_empty_tensors_arrive(pair):
    for shapes in [], [EMPTY], [EMPTY, *MIXED], [*MIXED, ((4, 0), torch.int8)]:
        assert get(send(*pair, 1, shapes)), shapes


@pytest.mark.skipif(
    ray.__version__.startswith("2.54."),
    reason="Ray 2.54's own store raises KeyError for two tensors with one address in an object",
)
def test_two_empty_tensors_arrive_in_one_object(pair):
    assert get(send(*pair, 1, [EMPTY, EMPTY]))


@pytest.mark.skipif(
    not hasattr(ray.experimental, "register_nixl_memory_pool"), reason="this Ray has no pool"
)
def test_tensors_arrive_from_a_pool(pair):
    source, target = pair
    get(source.use_pool.remote())
    for seed, shapes in enumerate([MIXED, LARGE, MIXED + LARGE]):
        assert get(send(source, target, seed, shapes))


@pytest.mark.parametrize("start", ["tcp"], indirect=True)
def test_ten_thousand_objects_arrive_and_leave_nothing_behind(pair):
    for first in range(0, 10_000, 100):
        print(f"{first} objects have arrived")
        assert all(get(send_all(*pair, range(first, first + 100), [((256,), torch.int32)])))
    for worker in pair:
        eventually(lambda worker=worker: get(worker.stats.remote())["regions"] == 0)
        assert get(worker.stats.remote())["live_transfers"] == 0


def assert_fails_and_target_goes_on(result, target, start):
    with pytest.raises(ray.exceptions.RayTaskError, match="nixlRemoteDisconnectError"):
        get(result)
    assert get(send(start(), target, 2, MIXED))


def test_source_killed_before_a_read(pair, start):
    source, target = pair
    (made,) = make(source, [1], LARGE)
    assert get(target.matches.remote(made, 1, LARGE))
    pid = get(source.pid.remote())
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not os.path.exists(f"/proc/{pid}"))
    assert_fails_and_target_goes_on(target.matches.remote(made, 1, LARGE), target, start)


@pytest.mark.parametrize("start", ["tcp"], indirect=True)
def test_source_killed_during_a_read(pair, start):
    source, target = pair
    (made,) = make(source, [1], LARGE)
    assert get(target.matches.remote(made, 1, LARGE))
    pid = get(source.pid.remote())
    os.kill(pid, signal.SIGSTOP)  # holds the read open
    try:
        result = target.matches.remote(made, 1, LARGE)
        eventually(lambda: get(target.stats.remote())["live_transfers"] == 1)
    finally:
        os.kill(pid, signal.SIGKILL)
    assert_fails_and_target_goes_on(result, target, start)
