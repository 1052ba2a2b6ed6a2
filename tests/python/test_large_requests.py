"""A request that stands for more than there is memory for is refused before it is expanded."""

import pytest
from processes import Remote

import towline

SET_UP = """
import itertools, nixl, resource
def repeated(value, count, dtype=np.uint64):
    return np.broadcast_to(dtype(value), count)
blocks, many = region.blocks(1), region.blocks(1, stride=0, count=1 << 31)
scattered = blocks[np.zeros(1 << 20, np.uint8)]
lease = agent.lease(region, None)
other = nixl.nixl_agent("other")
other.register_memory([(region.address, 8, 0, "")], "DRAM")
sides = [other.prep_xfer_dlist(name, [(region.address, 8, 0)], "DRAM") for name in ("", "other")]
table, text = np.zeros((1 << 24, 3), np.uint64), "\\xe9" * (1 << 27)
pages = int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (100 << 20), -1))
"""


@pytest.fixture(scope="module")
def capped():
    with Remote() as process:
        process.execute(SET_UP)
        yield process


@pytest.mark.parametrize(
    "call",
    [
        "blocks[range(1 << 32)]",
        "blocks[range(1 << 70)]",
        "blocks[repeated(0, 1 << 32, np.int8)]",
        "blocks[itertools.repeat(0, 1 << 32)]",
        "agent.metadata(itertools.repeat(region))",
        "region.tensor()[range(1 << 32)]",
        "region.tensor()[repeated(0, 1 << 32)]",
        "region.tensor(range(1 << 32))",
        "region.ranges(range(1 << 32), 1)",
        "region.ranges(0, repeated(1, 1 << 40, np.int32))",
        "agent.blocks_at(range(1 << 30), 1, 0, 4)",
        "agent.blocks_at(range(1 << 30), 1, 0, repeated(4, 1 << 30))",
        "agent.blocks_at(region.address, 1, 0, [1 << 31] * 2)",
        "agent.redeem(lease.ticket).ranges(repeated(0, 1 << 32), 1)",
        "towline.concat(itertools.repeat(many))",
        "towline.concat([scattered] * 4096)",
        "agent.register_addresses(range(1 << 30), 1)",
        "agent.register_addresses(repeated(region.address, 1 << 30), 1)",
        "agent.register_addresses(itertools.repeat(region.address), 1)",
        "agent.copy([region.tensor()] * 4097, [region] * 4097)",
        "agent.view(itertools.repeat(None), gpu=0)",
        "agent.as_peer.notify(text)",
        "agent.copy(blocks[0], blocks[1], notify=text)",
        "other.register_memory(table, 'DRAM')",
        "nixl._bindings.nixlXferDList(nixl._bindings.DRAM_SEG, 1 << 32)",
        "other.make_prepped_xfer('READ', sides[0], range(1 << 32), sides[1], range(1 << 32))",
        "other.send_notif('other', text)",
    ],
)
def test_what_is_past_a_limit_is_not_expanded(capped, call):
    with pytest.raises(towline.LimitError):
        capped.evaluate(call)
