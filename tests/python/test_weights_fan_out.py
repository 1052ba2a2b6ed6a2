"""Receivers that pass bytes on. A proxy before the trainer holds them all in mid-pull."""

import contextlib
import socket
import threading

import numpy as np
import pytest
from processes import PATIENCE
from weights_support import MIB, Receiver, assert_equal, served, until, values, zeros_like

import towline
from towline import weights

SIZE = 12 * MIB  # elements
SENT_AT_FIRST = 11 * MIB  # bytes, on each connection


class Gate:
    """A TCP proxy that stops sending on a connection after a while, until it is opened."""

    def __init__(self):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.is_open = threading.Event()

    def start(self, port):
        threading.Thread(target=self.accept, args=(port,), daemon=True).start()

    def accept(self, port):
        with contextlib.suppress(OSError):
            while True:
                ends = self.listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for pair in (ends, ends[::-1]):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self.forward, args=pair, daemon=True).start()

    def forward(self, source, into):
        sent = 0
        with source, contextlib.suppress(OSError):
            try:
                while data := source.recv(MIB):
                    if (sent := sent + len(data)) > SENT_AT_FIRST:
                        self.is_open.wait()
                    into.sendall(data)
            finally:
                into.shutdown(socket.SHUT_RDWR)


class Cluster:
    def __init__(self, stack):
        self.stack, self.gate = stack, Gate()
        stack.enter_context(self.gate.listener)
        stack.callback(self.gate.listener.shutdown, socket.SHUT_RDWR)
        stack.callback(self.gate.is_open.set)
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        advertise = f"127.0.0.1:{self.gate.listener.getsockname()[1]}"
        self.trainer = stack.enter_context(
            towline.Agent("trainer", transports="tcp", tcp_port=port, advertise=advertise)
        )
        self.gate.start(port)

    def publish(self, tensor):
        return weights.publish(self.trainer, "policy", {"w": tensor})

    def chain(self, count, dtype="float32"):
        """Each process joins once the one before it has some of the bytes."""
        ranks = []
        for number in range(count):
            ranks.append(Receiver(f"server-{number}", self.trainer, SIZE, dtype))
            self.stack.enter_context(ranks[-1])
            until(lambda: ranks[-1].evaluate("pull.bytes_done"))
        return ranks

    def pull(self, name, into):
        """A receiver in this process, once it has some of the bytes."""
        agent = self.stack.enter_context(towline.Agent(name))
        pull = weights.pull(agent, "policy", agent.connect(self.trainer.metadata()), into=into)
        until(lambda: pull.bytes_done)
        return pull


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setenv("TOWLINE_STREAMS", "1")
    with contextlib.ExitStack() as stack:
        yield Cluster(stack)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_the_trainer_sends_about_one_copy(cluster, dtype):
    tensors = {"w": values((3072, 4096))}
    cluster.publish(tensors["w"])
    # Strides may differ along a chain.
    targets = [{"w": np.zeros((3072, 4096), dtype, order)} for order in "CFC"]
    pulls = [cluster.pull(f"server-{i}", into) for i, into in enumerate(targets)]
    cluster.gate.is_open.set()
    for pull, into in zip(pulls, targets, strict=True):
        pull.wait(PATIENCE)
        assert_equal(into, tensors)
    assert [pull.bytes_relayed > 0 for pull in pulls] == [False, True, True]
    direct = sum(pull.nbytes - pull.bytes_relayed for pull in pulls)
    assert direct <= served(cluster.trainer) < 2 * pulls[0].nbytes


def test_receivers_of_other_bytes_form_no_chain(cluster):
    tensors = {"w": values(SIZE)}
    cluster.publish(tensors["w"])
    halves = [weights.Shard(np.zeros(SIZE // 2, np.float32), [SIZE], [at]) for at in (0, SIZE // 2)]
    pulls = [cluster.pull(f"server-{i}", {"w": half}) for i, half in enumerate(halves)]
    cluster.gate.is_open.set()
    for pull, half in zip(pulls, halves, strict=True):
        assert pull.wait(PATIENCE).bytes_relayed == 0
        assert_equal({"w": half}, tensors)


@pytest.mark.parametrize(("start", "relays"), [(2048, True), (2047, False)])
def test_a_receiver_whose_tensors_overlap_passes_nothing_on(cluster, start, relays):
    tensors = {"a": values((2048, 2048)), "b": values((2048, 2048), seed=1)}
    weights.publish(cluster.trainer, "policy", tensors)
    fused, into = np.zeros((2048, 4096), np.float32), zeros_like(tensors)
    first = cluster.pull("server-0", {"a": fused[:, :2048], "b": fused[:, start : start + 2048]})
    second = cluster.pull("server-1", into)
    cluster.gate.is_open.set()
    first.wait(PATIENCE)
    assert (second.wait(PATIENCE).bytes_relayed > 0) == relays
    assert_equal(into, tensors)


def reads_from(rank, name):
    return rank.evaluate(f"any(row.peer == {name!r} for row in agent.metrics.traffic())")


@pytest.mark.parametrize("fault", ["kill", "freeze", "cancel"])
def test_the_chain_closes_around_a_receiver_that_fails(cluster, fault):
    cluster.publish(np.ones(SIZE, np.float32))
    first, second, third = cluster.chain(3)
    if fault == "cancel":
        second.execute("pull.cancel(); into[:] = -1")
    else:
        getattr(second, fault)()
    until(lambda: reads_from(third, "server-0"))
    cluster.gate.is_open.set()
    assert first.is_right()
    assert third.is_right()
    if fault == "freeze":
        second.thaw()
        assert second.is_right()


def test_a_chain_goes_on_without_its_head(cluster):
    cluster.publish(np.ones(SIZE, np.float32))
    first, second = cluster.chain(2)
    first.freeze()
    cluster.gate.is_open.set()
    assert second.is_right()


def test_an_update_fails_the_whole_chain(cluster):
    tensor = np.ones(SIZE, np.float32)
    model = cluster.publish(tensor)
    pulls = [cluster.pull(f"server-{i}", {"w": np.zeros_like(tensor)}) for i in range(2)]
    with model.update(timeout=0):
        tensor += 1
    for pull in pulls:
        with pytest.raises(towline.StaleError):
            pull.wait(PATIENCE)


def test_frozen_readers_do_not_keep_the_slots_for_casts(cluster):
    cluster.publish(np.ones(8 * SIZE, np.float32))
    parts = [np.zeros(SIZE, np.float16) for _ in range(5)]
    shards = [weights.Shard(part, [8 * SIZE], [i * SIZE]) for i, part in enumerate(parts)]
    pulls = [cluster.pull(f"server-{i}", {"w": shard}) for i, shard in enumerate(shards)]
    for part in parts:
        assert part[0] == 1
    cluster.gate.is_open.set()
    for pull, part in zip(pulls, parts, strict=True):
        pull.wait(PATIENCE)
        assert (part.view(np.uint16) == np.float16(1).view(np.uint16)).all()
