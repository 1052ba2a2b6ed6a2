"""Usage: nvidia_bindings.py UNPACKED_WHEEL

Moves data both ways between an agent of NVIDIA's Python package, which runs on our libnixl.so, and
an agent of our own package. It has a process to itself because both packages are `nixl_cu12`.
"""

import pickle
import sys

import numpy
from checks import eventually

SIZE, BLOCKS = 1 << 20, 16
BLOCK = SIZE // BLOCKS


class Side:
    def __init__(self, api, name):
        self.name, self.pool = name, numpy.zeros((BLOCKS, BLOCK), numpy.uint8)
        self.agent = api.nixl_agent(name, api.nixl_agent_config(capture_telemetry=True))
        self.registered = self.agent.register_memory([(self.pool.ctypes.data, SIZE, 0, "")], "DRAM")
        self.rows = [(block.ctypes.data, BLOCK, 0) for block in self.pool]


def complete(initiator, target, request, message):
    assert initiator.agent.transfer(request) == "PROC"
    eventually(lambda: initiator.agent.check_xfer_state(request) == "DONE")
    eventually(lambda: target.agent.check_remote_xfer_done(initiator.name, message))
    assert initiator.agent.get_xfer_telemetry(request).totalBytes == SIZE
    initiator.agent.release_xfer_handle(request)


def trade(initiator, target, random):
    agent = initiator.agent
    agent.add_remote_agent(target.agent.get_agent_metadata())
    local, remote = (agent.get_xfer_descs(side.rows, "DRAM") for side in (initiator, target))
    remote = pickle.loads(pickle.dumps(remote))

    target.pool[:] = expected = random.integers(256, size=(BLOCKS, BLOCK), dtype=numpy.uint8)
    request = agent.initialize_xfer("READ", local, remote, target.name, b"read")
    complete(initiator, target, request, b"read")
    assert numpy.array_equal(initiator.pool, expected)

    order = random.permutation(BLOCKS).tolist()
    source = agent.prep_xfer_dlist("NIXL_INIT_AGENT", local)
    destination = agent.prep_xfer_dlist(target.name, remote)
    request = agent.make_prepped_xfer(
        "WRITE", source, order, destination, list(range(BLOCKS)), b"wrote"
    )
    complete(initiator, target, request, b"wrote")
    assert numpy.array_equal(target.pool, expected[order])
    agent.release_dlist_handle(source)
    agent.release_dlist_handle(destination)


def main():
    sys.path.insert(0, sys.argv[1])
    import nixl_cu12._api as their_api

    assert their_api.__file__.startswith(sys.argv[1])
    import nixl._api as our_api

    assert our_api is not their_api
    theirs, ours = Side(their_api, "theirs"), Side(our_api, "ours")
    random = numpy.random.default_rng(0)
    trade(theirs, ours, random)
    trade(ours, theirs, random)
    for side in theirs, ours:
        side.agent.deregister_memory(side.registered)
    print("all data matched")


if __name__ == "__main__":
    main()
