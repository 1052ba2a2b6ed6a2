import asyncio
import gc
import os
import threading
import time

import numpy as np
import pytest
from processes import PATIENCE, POOL_SIZE, pattern

import towline

BLOCK = 32 << 10
IDS = [9, 2, 100, 3]


def grant(remote, arguments=""):
    remote.execute(f"lease = agent.lease(region.blocks({BLOCK})[{IDS}], 600, {arguments})")
    return remote.evaluate("lease.ticket")


@pytest.fixture
def pool(agent):
    array = np.zeros((len(IDS), BLOCK), np.uint8)
    return array, agent.register(array)


def test_a_ticket_is_all_that_a_reader_needs(transport, agent, remote, peer, pool):
    array, ours = pool
    ticket = grant(remote, "uses=2")
    leased = peer.redeem(ticket)
    assert (len(ticket), leased.nbytes, leased.read_only) == (64, array.nbytes, True)
    expected = pattern(POOL_SIZE).reshape(-1, BLOCK)[IDS]
    assert agent.read(leased, into=ours).wait(PATIENCE).transport == transport
    assert np.array_equal(array, expected)
    assert remote.evaluate("lease.state, lease.uses, lease.poll()") == ("live", 1, False)
    agent.read(leased.blocks(BLOCK)[[3, 0]], into=ours.ranges([0, BLOCK], BLOCK)).wait(PATIENCE)
    assert np.array_equal(array[:2], expected[[3, 0]])
    assert remote.evaluate("lease.wait(PATIENCE), lease.uses") == ("used", 2)
    with pytest.raises(towline.LeaseEndedError, match="'far' failed: its lease was used up"):
        agent.read(leased, into=ours).wait(PATIENCE)


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("lease.revoke()", "was revoked"),
        ("with lease: pass", "was revoked"),
        ("lease.renew(0.001); lease.wait(PATIENCE)", "has expired"),
        ("del lease", "was revoked"),
    ],
)
def test_a_late_write_changes_nothing(agent, remote, peer, pool, ending, words):
    array, ours = pool
    leased = peer.redeem(grant(remote, "'w'"))
    agent.write(ours, into=leased).wait(PATIENCE)
    remote.execute(ending)
    array[:] = 7
    with pytest.raises(towline.LeaseEndedError, match=words):
        agent.write(ours, into=leased, notify="late").wait(PATIENCE)
    expected = pattern(POOL_SIZE).reshape(-1, BLOCK)
    expected[IDS] = 0
    assert remote.evaluate("pool.tobytes(), agent.notifications()") == (expected.tobytes(), [])


def test_a_lease_only_region_is_in_no_metadata(agent, remote):
    remote.execute("region = agent.register(pool, name='private', lease_only=True)")
    peer = agent.connect(remote.evaluate("agent.metadata()"))
    assert [region.name for region in peer.regions] == ["pool"]
    with pytest.raises(towline.DeniedError, match="lease-only"):
        remote.evaluate("agent.metadata([region])")
    first = bytearray(8)
    agent.read(peer.redeem(grant(remote))[:8], into=agent.register(first)).wait(PATIENCE)
    assert first == pattern(POOL_SIZE)[IDS[0] * BLOCK :][:8].tobytes()


def test_renewing_waiting_and_closing(agent, pool):
    lease = agent.lease(pool[1], None)
    assert (lease.expires_at, lease.nbytes) == (None, pool[0].nbytes)
    before, ticket = time.monotonic(), lease.ticket
    lease.renew(500)
    assert before + 500 <= lease.expires_at <= time.monotonic() + 500
    assert lease.ticket == ticket
    with pytest.raises(towline.WaitTimeoutError, match="<Lease live: 131072 bytes, 0 uses> is"):
        lease.wait(0.001)
    closing = threading.Thread(target=agent.close)
    closing.start()
    assert lease.wait(PATIENCE) == "revoked"
    closing.join()
    with pytest.raises(towline.ClosedError):
        lease.renew(1)


def test_awaiting_a_lease_and_giving_that_up(agent, pool):
    copy = agent.register(bytearray(pool[0].nbytes))

    async def scenario():
        lease, brief = agent.lease(pool[1], 600, uses=1), agent.lease(pool[1], 0.01)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(lease, 0.01)
        assert lease.state == "live"
        reading = agent.read(agent.redeem(lease.ticket), into=copy)
        return await asyncio.gather(lease, brief, reading), reading

    endings, reading = asyncio.run(scenario())
    assert endings == ["used", "expired", reading]


def test_a_lease_keeps_its_agent_and_memory_alive():
    owner = towline.Agent("owner")
    lease, metadata = owner.lease(owner.register(bytearray(b"kept")), 600), owner.metadata()
    del owner
    gc.collect()
    with towline.Agent("holder") as holder:
        copy = bytearray(4)
        leased = holder.connect(metadata).redeem(lease.ticket)
        holder.read(leased, into=holder.register(copy)).wait(PATIENCE)
    assert copy == b"kept"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_cannot_end_a_lease(agent, pool):
    lease = agent.lease(pool[1], 600)
    if not (child := os.fork()):
        lease.revoke()
        os._exit(repr(lease) != "<Lease of the parent process>")
    assert os.waitpid(child, 0)[1] == 0
    assert lease.state == "live"


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        ("agent.lease(ours, 0)", towline.InvalidError, "positive time"),
        ("agent.lease(ours, -2.5)", towline.InvalidError, "positive time, not -2.5 s"),
        ("agent.lease(ours, 1).renew(-1)", towline.InvalidError, "positive time, not -1 s"),
        ("agent.lease(ours, float('nan'))", towline.InvalidError, "nan"),
        ("agent.lease(ours)", TypeError, "duration"),
        ("agent.lease(ours, 1, 'x')", towline.InvalidError, "'r', 'w' or 'rw'"),
        ("agent.lease(ours, 1, uses=0)", towline.InvalidError, "at least 1"),
        ("agent.lease(ours, 1, uses=1.5)", TypeError, "integer"),
        ("agent.lease(b'raw', 1)", TypeError, "register memory first"),
        ("agent.lease(peer['pool'], 1)", towline.InvalidError, "registered itself"),
        ("agent.lease(agent.register(b'fixed'), 1, 'rw')", towline.DeniedError, "read-only"),
        ("agent.lease(ours.ranges([0, 9], [1, 2]), 1)", towline.InvalidError, "one size"),
        ("towline.Agent('other').lease(ours, 1)", towline.InvalidError, "another agent"),
        ("peer.redeem(ticket[:-1])", towline.MetadataError, "not a lease's ticket"),
        ("peer.redeem(ticket[:-1] + bytes([ticket[-1] ^ 1]))", towline.MetadataError, "damaged"),
        ("peer.redeem(64)", TypeError, "bytes-like"),
        ("agent.redeem(ticket)", towline.StaleError, "not from 'near'"),
        ("peer.redeem(ticket)[: 1 << 20]", towline.RangeError, "outside the lease"),
        ("peer.redeem(ticket).deregister()", towline.InvalidError, "only its owner"),
        ("agent.write(ours, into=peer.redeem(ticket))", towline.DeniedError, "not for writing"),
    ],
)
def test_bad_input(agent, remote, peer, pool, call, error, words):
    scope = {"towline": towline, "agent": agent, "peer": peer, "ours": pool[1]}
    with pytest.raises(error, match=words):
        eval(call, scope | {"ticket": grant(remote)})
