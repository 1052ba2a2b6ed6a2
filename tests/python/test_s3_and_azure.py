"""What both services must do alike, through a server that misbehaves on demand."""

import contextlib
import json
import os
import signal
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import objects_http as http
import pytest
from objects_azure import BlobService, azure_options
from objects_s3 import minio, proxy_to
from objects_transfers import MIB, read, round_trips, start_read, start_write, write
from processes import PATIENCE, pattern, run_script
from remote import Process

import towline

pytestmark = pytest.mark.objects

PART = 5 * MIB
BRIEF = 0.2  # for a transfer that must not end


@dataclass
class Service:
    kind: str
    server: http.Server
    options: dict

    def open(self, agent, **changes):
        return agent.open_store(self.kind, **{"part_size": PART, **self.options, **changes})


@pytest.fixture(scope="module")
def minio_options():
    with minio() as options:
        yield options


@pytest.fixture(params=["s3", "azure"])
def serve(request):
    http.require_isolation()
    with contextlib.ExitStack() as servers:

        def start(certificate=None):
            if request.param == "azure":
                server = servers.enter_context(http.Server(BlobService(), certificate))
                return Service("azure", server, azure_options(server))
            options = request.getfixturevalue("minio_options")
            server = servers.enter_context(proxy_to(options["endpoint"], certificate))
            return Service("s3", server, {**options, "endpoint": server.url})

        yield start


@pytest.fixture
def service(serve):
    return serve()


@pytest.fixture
def store(agent, service):
    with service.open(agent) as opened:
        yield opened


@pytest.fixture
def key():
    return uuid.uuid4().hex


@pytest.mark.parametrize("size", [1, PART - 1, PART, PART + 1, 2 * PART + 3])
def test_sizes_around_a_part_survive_refusals_and_cuts(agent, service, store, key, size):
    for fault in [http.refuse(503, "SlowDown"), http.hang_up, http.lose_answer]:
        service.server.inject(fault, "PUT")
    for fault in [http.refuse(429), http.cut_body, http.refuse(500), http.cut_body]:
        service.server.inject(fault, "GET")
    service.server.inject(http.refuse(503), "HEAD")
    assert round_trips(agent, store, key, pattern(size))
    assert store.query([key, "absent"]) == [size, None]
    assert not service.server.faults


def test_an_empty_write_replaces_the_object(agent, store, key):
    write(agent, store, key, pattern(10))
    write(agent, store, key, pattern(0))
    assert store.query([key]) == [0]


def test_scattered_blocks_go_out_and_come_back_after_retries(agent, service, store, key):
    size, count = 4099, 1500
    pool, back = pattern(size * count), np.zeros(size * count, np.uint8)
    order = np.random.default_rng(1).permutation(count)
    item = store.register(key, len(pool), write=True)
    service.server.inject(http.refuse(503), "PUT", times=2)
    agent.write(agent.register(pool).blocks(size)[order], into=item.blocks(size)).wait(PATIENCE)
    service.server.inject(http.cut_body, "GET", times=3)
    agent.read(item.blocks(size), into=agent.register(back).blocks(size)[order]).wait(PATIENCE)
    assert np.array_equal(back, pool)

    chosen, few = [1499, 3, 700], np.zeros((3, size), np.uint8)
    agent.read(item.blocks(size)[chosen], into=agent.register(few).blocks(size)).wait(PATIENCE)
    assert np.array_equal(few, pool.reshape(count, size)[order[chosen]])


@pytest.mark.parametrize(
    "name", ["a b", "a+b", "100%", "%41", "a?b=c&d", "a#b", "ключ/鍵", "~*'(:"]
)
def test_a_key_stays_one_key(agent, store, key, name):
    assert round_trips(agent, store, f"{key}/{name}", pattern(100))
    others = [f"{key}/{other}" for other in ["a b", "a+b", "A", "a"] if other != name]
    assert store.query(others) == [None] * len(others)


@pytest.mark.parametrize("name", ["", "k" * 1025])
def test_impossible_keys_send_nothing(service, store, name):
    with pytest.raises(towline.InvalidError):
        store.register(name, 1, write=True)
    with pytest.raises(towline.InvalidError):
        store.query([name])
    assert not service.server.requests


def test_a_missing_object_fails_only_its_transfer(agent, store, key):
    with pytest.raises(towline.NotFoundError, match=f"{key}: there is no such object"):
        read(agent, store, key, 10)
    with pytest.raises(towline.NotFoundError, match=key):
        store.register(key)
    assert round_trips(agent, store, key, pattern(10))


@pytest.mark.parametrize("block", [1, 2])
def test_a_read_past_the_end_stores_nothing(agent, store, key, block):
    write(agent, store, key, pattern(150))
    into = np.zeros(100, np.uint8)
    blocks = store.register(key, 300).blocks(100)[[block]]
    with pytest.raises(towline.RangeError, match=f"{key}: .* offset {100 * block}, past its end"):
        agent.read(blocks, into=agent.register(into)).wait(PATIENCE)
    assert not into.any()
    assert np.array_equal(read(agent, store, key, 150), pattern(150))


def test_wrong_credentials_are_named_as_the_cause_but_not_shown(agent, service, key, capfd):
    secret = "V3JvbmdTZWNyZXQ="
    name = "secret_key" if service.kind == "s3" else "account_key"
    with towline.Agent("loud", log="debug") as loud, service.open(loud, **{name: secret}) as wrong:
        for act in [
            lambda: wrong.query([key]),
            lambda: read(loud, wrong, key, 10),
            lambda: write(loud, wrong, key, pattern(10)),
            lambda: write(loud, wrong, key, pattern(PART + 1)),
        ]:
            cause = "(SignatureDoesNotMatch|AuthenticationFailed)"
            with pytest.raises(towline.DeniedError, match=f"{key}: .*403 {cause}") as caught:
                act()
            assert secret not in f"{caught.value} {wrong!r} {capfd.readouterr()}"
    assert round_trips(agent, service.open(agent), key, pattern(10))


def test_a_missing_bucket_is_no_miss(agent, service):
    store = service.open(agent, **{"bucket" if service.kind == "s3" else "container": "absent"})
    with pytest.raises(towline.StorageError, match=r"absent/key: .* does not exist"):
        store.query(["key"])
    with pytest.raises(towline.StorageError, match="does not exist"):
        read(agent, store, "key", 1)


def test_retries_are_bounded(agent, service, store, key):
    service.server.inject(http.refuse(503, "SlowDown"), "PUT", times=9)
    with pytest.raises(towline.StorageError, match=f"{key}: .*503 SlowDown after 8 attempts"):
        write(agent, store, key, pattern(10))
    assert len(service.server.seen("PUT")) == 8
    assert round_trips(agent, store, key, pattern(10))


@pytest.mark.parametrize("when", ["before", "midway"])
def test_a_silent_connection_is_replaced(service, key, when):
    with towline.Agent("impatient", stall_timeout=3) as agent:
        hold = service.server.inject(http.Hold(when), "GET")
        assert round_trips(agent, service.open(agent), key, pattern(MIB))
        assert hold.reached.is_set()


def test_a_cut_read_goes_on_only_with_the_same_version(agent, service, store, key):
    write(agent, store, key, pattern(MIB))

    def replace_then_cut(request, answer):
        reply = http.cut_body(request, answer)
        write(agent, store, key, pattern(MIB, seed=1))
        return reply

    service.server.inject(replace_then_cut, "GET")
    with pytest.raises(towline.StorageError, match="replaced while it was being read"):
        read(agent, store, key, MIB)
    assert service.server.seen("GET")[-1].headers["Range"] == f"bytes={MIB // 2}-{MIB - 1}"


def test_a_read_never_mixes_two_versions(agent, service, store, key):
    write(agent, store, key, pattern(PART + 1))
    early = service.server.inject(http.Hold("after"), "GET")
    late = service.server.inject(http.Hold("before"), "GET")
    into = np.zeros(PART + 1, np.uint8)
    transfer = start_read(agent, store, key, into)
    assert early.reached.wait(PATIENCE)
    write(agent, store, key, pattern(PART + 1, seed=1))
    early.released.set()
    late.released.set()
    with pytest.raises(towline.StorageError, match="replaced while it was being read"):
        transfer.wait(PATIENCE)
    transfer.post()
    transfer.wait(PATIENCE)
    assert np.array_equal(into, pattern(PART + 1, seed=1))


@pytest.mark.parametrize(
    "reply",
    [
        http.Reply(200, {}, b"x" * 200),
        http.Reply(200, {}, b"x" * 100),
        http.Reply(206, {}, b"x" * 100),
        http.Reply(206, {"Content-Range": "bytes 0-99/200"}, b"x" * 100),
        http.Reply(206, {"Content-Range": "bytes 100-199/200"}, b"x" * 101),
        http.Reply(206, {"Content-Range": "bytes 100-199/200"}, b"x" * 99),
        http.Reply(204),
        http.Reply(307, {"Location": "/elsewhere"}),
    ],
)
def test_other_bytes_than_those_asked_for_are_never_stored(agent, service, store, key, reply):
    service.server.inject(lambda request, answer: reply, "GET")
    into = np.zeros(100, np.uint8)
    blocks = store.register(key, 200).blocks(100)[[1]]
    with pytest.raises((towline.StorageError, towline.RangeError), match=key):
        agent.read(blocks, into=agent.register(into)).wait(PATIENCE)
    assert not into.any()
    assert len(service.server.requests) == 1


def test_without_a_tag_a_cut_read_starts_again(agent, service, store, key):
    def cut_without_tag(request, answer):
        reply = http.cut_body(request, answer)
        return replace(reply, headers={"Content-Range": reply.headers["Content-Range"]})

    service.server.inject(cut_without_tag, "GET")
    assert round_trips(agent, store, key, pattern(1000))
    assert [r.headers["Range"] for r in service.server.seen("GET")] == ["bytes=0-999"] * 2


@pytest.mark.parametrize("how", ["cancel", "deregister", "close"])
def test_nothing_lands_after_a_read_is_stopped(agent, service, key, how):
    store = service.open(agent)
    write(agent, store, key, pattern(MIB))
    hold = service.server.inject(http.Hold("midway"), "GET")
    into, item = np.zeros(MIB, np.uint8), store.register(key)
    transfer = agent.read(item, into=agent.register(into))
    assert hold.reached.wait(PATIENCE)
    {"cancel": transfer.cancel, "deregister": item.deregister, "close": store.close}[how]()
    with pytest.raises(towline.TowlineError) as caught:
        transfer.wait(PATIENCE)
    assert not isinstance(caught.value, towline.WaitTimeoutError)
    into[:] = 0
    hold.released.set()
    assert np.array_equal(read(agent, service.open(agent), key, MIB), pattern(MIB))
    assert not into.any()


def test_dropping_one_key_leaves_a_transfer_of_another_alone(agent, service, store, key):
    write(agent, store, key, pattern(MIB))
    other = store.register(f"{key}-other", MIB, write=True)
    hold = service.server.inject(http.Hold("midway"), "GET")
    into = np.zeros(MIB, np.uint8)
    transfer = start_read(agent, store, key, into)
    assert hold.reached.wait(PATIENCE)
    other.deregister()
    hold.released.set()
    transfer.wait(PATIENCE)
    assert np.array_equal(into, pattern(MIB))


def test_ranges_are_read_in_parallel(agent, service, store, key):
    write(agent, store, key, pattern(2 * PART + 1))
    holds = [service.server.inject(http.Hold(), "GET") for _ in range(3)]
    transfer = start_read(agent, store, key, np.zeros(2 * PART + 1, np.uint8))
    assert all(hold.reached.wait(PATIENCE) for hold in holds)
    for hold in holds:
        hold.released.set()
    transfer.wait(PATIENCE)
    assert len(service.server.seen("GET")) == 3


def test_connections_are_kept_and_replaced_when_they_die(agent, service, key):
    store = service.open(agent, connections=2)
    for i in range(10):
        assert round_trips(agent, store, key, pattern(1000, i))
        assert store.query([key, "absent"]) == [1000, None]
    assert service.server.connections <= 2
    service.server.drop_connections()
    assert round_trips(agent, store, key, pattern(MIB))


def test_certificates_are_verified(agent, serve, key, tmp_path):
    certificate = http.make_certificate(tmp_path)
    service = serve(certificate)
    with pytest.raises(towline.DeniedError, match=r"certificate.*ca_bundle"):
        service.open(agent).query([key])
    assert not service.server.requests
    assert round_trips(agent, service.open(agent, ca_bundle=certificate), key, pattern(PART + 1))


def test_a_certificate_for_another_host_is_refused(agent, serve, tmp_path):
    certificate = http.make_certificate(tmp_path, "DNS:other.localhost")
    with pytest.raises(towline.DeniedError, match="certificate"):
        serve(certificate).open(agent, ca_bundle=certificate).query(["key"])


MEASURE_GROWTH = """
import json, re, sys, numpy as np, towline
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
agent, pool = towline.Agent("large"), np.ones(160 << 20, np.uint8)
region, before = agent.register(pool), peak()
store = agent.open_store(sys.argv[1], **json.loads(sys.argv[2]))
item = store.register("large", pool.size, write=True)
agent.write(region, into=item).wait()
pool[:] = 0
agent.read(item, into=region).wait()
print(pool.min(), peak() - before)
"""


def test_buffering_does_not_follow_the_size(service):
    printed = run_script(MEASURE_GROWTH, service.kind, json.dumps(service.options))
    least, growth = map(int, printed.split())
    assert least == 1
    assert growth < 64 * MIB


APART = """
import os, numpy as np, towline
from descriptors import child_differs_from, exhaust, listed, relieve
from objects_transfers import read, start_write, write
before = listed()
"""


@contextlib.contextmanager
def apart(service, stall_timeout=30, **changes):
    """A process with an agent and a store, and none of the server's descriptors."""
    with Process(APART) as process:
        process.execute(f"agent = towline.Agent('a', stall_timeout={stall_timeout})")
        process.execute(
            "store = agent.open_store(kind, **options)",
            kind=service.kind,
            options={"part_size": PART, **service.options, **changes},
        )
        yield process


def test_a_forked_child_keeps_no_descriptor(service, key):
    with apart(service) as process:
        process.execute("write(agent, store, key, data)", key=key, data=pattern(3 * PART))
        assert process.evaluate("child_differs_from(before)") == []
        assert np.array_equal(process.evaluate("read(agent, store, key, 9)"), pattern(3 * PART)[:9])


MANY_WRITES = "writes = [start_write(agent, store, f'{key}-{i}', bytes(9)) for i in range(40)]"


@pytest.mark.parametrize(("is_secure", "left"), [(False, 1), (False, 2), (False, 5), (True, 3)])
def test_requests_take_turns_with_few_descriptors(serve, key, tmp_path, is_secure, left):
    certificate = http.make_certificate(tmp_path) if is_secure else None
    with apart(serve(certificate), ca_bundle=certificate or "") as process:
        process.execute(f"exhaust(but={left}); {MANY_WRITES}", key=key)
        process.execute("[each.wait(PATIENCE) for each in writes]")


def test_without_descriptors_requests_wait_until_the_stall_timeout(service, key):
    with apart(service, stall_timeout=2) as process:
        process.execute(f"exhaust(); {MANY_WRITES}", key=key)
        for index in (0, -1):
            with pytest.raises(towline.StalledError, match="out of file descriptors"):
                process.execute(f"writes[{index}].wait(PATIENCE)")
        process.execute(MANY_WRITES)
        with pytest.raises(towline.WaitTimeoutError):
            process.execute("writes[0].wait(BRIEF)", BRIEF=BRIEF)
        process.execute("relieve(); [each.wait(PATIENCE) for each in writes]")


def test_a_truncated_mapping_fails_the_transfer(service, key, tmp_path):
    with apart(service) as process:
        process.execute("write(agent, store, key, data)", key=key, data=pattern(MIB))
        process.execute(
            "mapped = agent.register(np.memmap(path, mode='w+', shape=1 << 20))",
            path=tmp_path / "mapped",
        )
        process.execute("os.truncate(path, 9); item = store.register(key, write=True)")
        for transfer in ("agent.read(item, into=mapped)", "agent.write(mapped, into=item)"):
            with pytest.raises(towline.StorageError, match="maps a file that was truncated"):
                process.execute(f"{transfer}.wait(PATIENCE)")
        assert np.array_equal(process.evaluate("read(agent, store, key, 1 << 20)"), pattern(MIB))


def assert_waits(transfer):
    with pytest.raises(towline.WaitTimeoutError):
        transfer.wait(BRIEF)


@pytest.mark.parametrize("how", ["cancel", "deregister", "close"])
@pytest.mark.parametrize("size", [0, 10])
def test_a_stopped_write_lands_before_a_later_one(agent, service, store, key, how, size):
    hold, first = service.server.inject(http.Hold(), "PUT"), service.open(agent)
    item = first.register(key, size, write=True)
    transfer = agent.write(agent.register(pattern(size)), into=item)
    assert hold.reached.wait(PATIENCE)
    {"cancel": transfer.cancel, "deregister": item.deregister, "close": first.close}[how]()
    later = start_write(agent, store, key, pattern(20))
    nothing = store.register(f"{key}-other", 1, write=True)[:0]
    notice = agent.write(agent.register(b""), into=nothing, notify=b"!")
    assert round_trips(agent, store, f"{key}-other", pattern(10))
    assert_waits(later)
    assert notice.state == "running"
    hold.released.set()
    later.wait(PATIENCE)
    notice.wait(PATIENCE)
    assert store.query([key]) == [20]


def test_a_cancelled_commit_never_lands_after_a_later_write(agent, service, store, key):
    last_step = ("POST", "uploadId") if service.kind == "s3" else ("PUT", "blocklist")
    hold = service.server.inject(http.Hold(), *last_step)
    transfer = start_write(agent, store, key, pattern(PART + 1))
    assert hold.reached.wait(PATIENCE)
    transfer.cancel()
    later = start_write(agent, store, key, pattern(20))
    # S3 can abort the upload, after which there is nothing to wait for.
    later.wait(PATIENCE) if service.kind == "s3" else assert_waits(later)
    hold.released.set()
    later.wait(PATIENCE)
    assert store.query([key]) == [20]


def test_a_silent_attempt_that_was_repeated_holds_back_later_writes(service, key):
    with towline.Agent("impatient", stall_timeout=2) as agent:
        store, hold = service.open(agent), service.server.inject(http.Hold(), "PUT")
        write(agent, store, key, pattern(10))
        with pytest.raises(towline.StalledError, match=f"an earlier write to '{key}'"):
            write(agent, store, key, pattern(20))
        hold.released.set()
        write(agent, store, key, pattern(20))
        assert store.query([key]) == [20]


def test_closing_the_agent_waits_for_no_answer(service, key):
    with towline.Agent("leaving") as agent:
        hold = service.server.inject(http.Hold(), "PUT")
        start_write(agent, service.open(agent), key, pattern(10))
        assert hold.reached.wait(PATIENCE)
    assert service.server.sockets  # and its request is still held


@pytest.fixture
def patient():
    """An agent that never replaces a silent worker."""
    with towline.Agent("patient", stall_timeout=1e6) as agent:
        yield agent


def test_a_query_holds_up_no_transfer(patient, service, key):
    store = service.open(patient, connections=1)
    hold = service.server.inject(http.Hold(), "HEAD", "slow")
    with ThreadPoolExecutor() as threads:
        query = threads.submit(store.query, ["slow"] * 50)
        assert hold.reached.wait(PATIENCE)
        assert round_trips(patient, store, key, pattern(10))
        assert len(service.server.seen("HEAD", "slow")) == 1
        hold.released.set()
        assert query.result() == [None] * 50


def test_queries_take_turns(patient, service, key):
    store = service.open(patient, connections=1)
    hold = service.server.inject(http.Hold(), "HEAD", "long")
    with ThreadPoolExecutor() as threads:
        threads.submit(store.query, ["long"] * 1000)
        assert hold.reached.wait(PATIENCE)
        hold.released.set()
        assert store.query([key]) == [None]
        assert len(service.server.seen("HEAD", "long")) < 1000
        store.close()


@pytest.mark.parametrize("method", ["GET", "PUT"])
def test_a_large_transfer_holds_up_no_small_one_and_no_query(patient, service, key, method):
    store, data = service.open(patient, connections=1), pattern(3 * PART)
    write(patient, store, f"large{key}", data)
    hold = service.server.inject(http.Hold(), method, "large")
    before = len(service.server.seen(method, "large"))
    large = (start_read if method == "GET" else start_write)(patient, store, f"large{key}", data)
    assert hold.reached.wait(PATIENCE)
    assert round_trips(patient, store, key, pattern(10))
    assert store.query([key]) == [10]
    assert large.state == "running"
    assert len(service.server.seen(method, "large")) == before + 1
    hold.released.set()
    large.wait(PATIENCE)


@pytest.mark.parametrize("call", [lambda s: s.query(["slow"]), lambda s: s.register("slow")])
def test_ctrl_c_ends_the_wait_for_a_server(patient, service, key, call):
    store, hold = service.open(patient), service.server.inject(http.Hold(), "HEAD", "slow")

    def interrupt():
        hold.reached.wait(PATIENCE)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        call(store)
    assert store.query([key]) == [None]
    store.close()
    assert len(service.server.seen("HEAD", "slow")) == 1


def test_a_silent_object_fails_only_its_own_transfers(service, key):
    with towline.Agent("impatient", stall_timeout=2) as agent:
        store = service.open(agent, connections=1)
        service.server.inject(http.Hold(), "GET", "silent", times=8)
        stuck = start_read(agent, store, "silent", np.zeros(2 * PART, np.uint8))
        assert round_trips(agent, store, key, pattern(10))
        with pytest.raises(towline.StalledError, match="at 'silent'"):
            stuck.wait(PATIENCE)
