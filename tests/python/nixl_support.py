"""A NIXL client's view: an agent here, one in another process, and the ways clients drive them."""

import time

import numpy as np
from processes import PATIENCE, POOL_SIZE, Remote, pattern

from nixl._api import nixl_agent, nixl_agent_config

BLOCK = 4096
BLOCKS = POOL_SIZE // BLOCK

TARGET_SET_UP = """
from nixl._api import nixl_agent, nixl_agent_config
from nixl_support import descs_of, until
agent = nixl_agent("far", nixl_agent_config({config}))
pool = pattern(POOL_SIZE)
registration = agent.register_memory([(pool.ctypes.data, POOL_SIZE, 0, "")], "DRAM")
"""


def start_target(config=""):
    return Remote(TARGET_SET_UP.format(config=config))


def until(condition):
    end = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.001)
    return result


def descs_of(array, *meta):
    return [(array.ctypes.data, array.nbytes, 0, *meta)]


class Pair:
    """Metadata goes one way: the target never adds the initiator."""

    def __init__(self, remote, **config):
        self.remote = remote
        self.agent = nixl_agent("near", nixl_agent_config(**config))
        self.pool = np.zeros(POOL_SIZE, np.uint8)
        self.expected = pattern(POOL_SIZE)
        self.agent.register_memory(descs_of(self.pool, ""), "DRAM")
        self.shake_hands()
        self.ours = self.prepare("", self.pool.ctypes.data)

    def shake_hands(self):
        self.name = self.agent.add_remote_agent(self.remote.evaluate("agent.get_agent_metadata()"))
        self.base = self.remote.evaluate("pool.ctypes.data")
        self.theirs = self.prepare(self.name, self.base)

    def prepare(self, name, base):
        row = np.array([[base, BLOCK, 0, BLOCK, BLOCKS]], np.uint64)
        return self.agent.prep_xfer_dlist(name, row, mem_type="DRAM")

    def request(self, operation, blocks=range(BLOCKS), message=b""):
        return self.agent.make_prepped_xfer(
            operation, self.ours, list(blocks), self.theirs, list(blocks), notif_msg=message
        )

    def post(self, *arguments, **keywords):
        handle = self.request(*arguments, **keywords)
        self.agent.transfer(handle)
        return handle

    def finish(self, handle):
        until(lambda: self.agent.check_xfer_state(handle) == "DONE")
        return handle

    def run(self, *arguments, **keywords):
        return self.finish(self.post(*arguments, **keywords))

    def read_address(self, address, size):
        local = self.agent.get_xfer_descs(descs_of(self.pool[:size]), "DRAM")
        remote = self.agent.get_xfer_descs([(address, size, 0)], "DRAM")
        handle = self.agent.initialize_xfer("READ", local, remote, self.name)
        self.agent.transfer(handle)
        self.finish(handle)
        return self.pool[:size].tobytes()

    def their_notifications(self, count):
        self.remote.evaluate(
            f"until(lambda: len(agent.update_notifs().get('near', ())) >= {count})"
        )
        return self.remote.evaluate("agent.notifs.pop('near')")
