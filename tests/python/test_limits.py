"""docs/limits.md, in a process whose address space may grow by only a little."""

import pytest
from processes import PATIENCE, Remote

import towline

CAP = """
import mmap, resource
untouched, zeros = mmap.mmap(-1, 1 << 30), np.zeros((1 << 20) + 1, np.uint64)
addresses = zeros + np.uint64(region.address)
peer = agent.connect(metadata)
peer.ping().wait()
pages = int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * mmap.PAGESIZE + (160 << 20), -1))
"""


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("region.blocks(1, stride=0, count=1 << 32)", "4294967295"),
        ("towline.concat([region.blocks(1, stride=0, count=1 << 31)] * 2)", "4294967295"),
        ("agent.register_addresses(addresses, 1)", "at most 1048576 regions"),
        ("agent.connect(untouched)", "at most 296 MiB"),
        ("peer.notify(untouched)", "notification"),
    ],
)
def test_what_is_past_a_limit_is_refused(agent, remote, peer, call, words):
    remote.execute(CAP, metadata=agent.metadata())
    with pytest.raises(towline.LimitError, match=words):
        remote.evaluate(call)
    assert remote.evaluate("agent.stats()['regions']") == 1
    peer.ping().wait(PATIENCE)


def test_notifications_for_a_frozen_peer_are_bounded(remote):
    with Remote("import towline; agent = towline.Agent('frozen')") as frozen:
        remote.execute(CAP, metadata=frozen.evaluate("agent.metadata()"))
        frozen.freeze()
        with pytest.raises(towline.LimitError, match="frozen"):
            remote.evaluate("[peer.notify(bytes(1 << 20)) for _ in range(1000)]")


def test_running_out_of_descriptors_is_survived(transport, agent, remote, peer):
    ours = agent.register(bytearray(4096))
    peer.ping().wait(PATIENCE)
    exhaust = """
import os, resource
resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
spent = []
try:
    while True:
        spent.append(os.dup(0))
except OSError:
    pass
"""
    remote.execute(exhaust, metadata=agent.metadata())
    agent.read(peer["pool"][:4096], into=ours).wait(PATIENCE)
    with pytest.raises(towline.TowlineError, match="Too many open files"):
        remote.evaluate("agent.connect(metadata).ping().wait(PATIENCE)")
    with towline.Agent("late") as late:
        waiting = late.connect(remote.evaluate("agent.metadata()")).ping()
        assert not waiting.poll()
        remote.evaluate("list(map(os.close, spent))")
        waiting.wait(PATIENCE)
    remote.evaluate("agent.connect(metadata).ping().wait(PATIENCE) and None")
