"""The file store when calls hang, descriptors and threads run out, and the process forks."""

import os
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from nixl_support import until
from remote import Process
from test_files import supports_direct

import towline

MIB = 1 << 20
BRIEF = 0.2  # for a transfer that must not end
SET_UP = """
import os, signal, threading, numpy as np, towline
from descriptors import child_differs_from, exhaust, listed, relieve

def start(folder, engine, **options):
    global before, agent, store, old, new, large
    os.chdir(folder)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    before = listed()
    agent = towline.Agent("a", **options)
    store = agent.open_store("file", engine=engine, threads=2)
    old, new, large = map(agent.register, [b"old!", b"new!", bytearray(b"x") * (9 << 20 | 5)])

def is_interrupted(statement):
    try:
        exec(statement, globals())
    except KeyboardInterrupt:
        return True

def publish(name, source):
    return agent.write(source, into=store.register(name, source.nbytes, atomic=True))
"""


@pytest.fixture(scope="module")
def held_calls(tmp_path_factory):
    library = tmp_path_factory.mktemp("preload") / "held_calls.so"
    source = Path(__file__).with_name("held_calls.c")
    subprocess.run(["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", source, "-o", library], check=True)
    return library


@pytest.fixture(params=["auto", "threads"])
def start(request, held_calls, tmp_path):
    with Process(SET_UP, LD_PRELOAD=str(held_calls)) as process:

        def start(**options):
            process.execute(
                "start(*given, **options)", given=(tmp_path, request.param), options=options
            )
            return process

        yield start


@pytest.fixture
def direct(tmp_path):
    if not supports_direct(tmp_path):
        pytest.skip("the temporary folder does not support O_DIRECT")


def assert_waits(process, transfer):
    with pytest.raises(towline.WaitTimeoutError):
        process.execute(f"{transfer}.wait({BRIEF})")


def cancel_in_the_rename(process, folder):
    (folder / "page").write_bytes(b"....")
    (folder / "hold-rename").touch()
    process.execute("in_place = store.register('page', write=True)")
    process.execute("page = store.register('page', 4, atomic=True)")
    process.execute("first = agent.write(old, into=page)")
    until((folder / "held-rename").exists)
    process.execute("first.cancel()")


@pytest.mark.parametrize(
    ("later", "contents"),
    [
        ("agent.write(new, into=page)", b"new!"),
        ("publish('link/page', new)", b"new!"),
        ("agent.write(new, agent.open_store('file').register('page', 4, atomic=True))", b"new!"),
        ("agent.write(new, into=store.register('link/page', write=True))", b"new!"),
        ("agent.write(new[:3], into=in_place[1:])", b"onew"),
        ("publish('page', new[:0])", b""),
        ("agent.write(new[:0], into=page[:0])", b"old!"),
        ("agent.write(new[:0], store.register('other', 4, create=True)[:0], notify=b'!')", b"old!"),
    ],
)
def test_a_cancelled_write_lands_before_a_later_one(start, tmp_path, later, contents):
    process = start()
    (tmp_path / "link").symlink_to(".")
    cancel_in_the_rename(process, tmp_path)
    process.execute(f"later = {later}; publish('unrelated', new).wait(PATIENCE)")
    assert_waits(process, "later")
    (tmp_path / "held-rename").unlink()
    process.execute("later.wait(PATIENCE)")
    assert (tmp_path / "page").read_bytes() == contents


def test_a_write_waits_for_a_cancelled_one_until_the_stall_timeout(start, tmp_path):
    process = start(stall_timeout=1)
    cancel_in_the_rename(process, tmp_path)
    with pytest.raises(towline.StalledError, match="an earlier write to 'page'"):
        process.execute("agent.write(new, into=page).wait(PATIENCE)")


def test_a_writable_file_follows_an_atomic_write_and_a_read_only_one_does_not(start, tmp_path):
    (tmp_path / "page").write_bytes(b"....")
    process = start()
    process.execute("""
reader, writer, back = store.register("page"), store.register("page", write=True), bytearray(4)
publish("page", old).wait(PATIENCE)
agent.write(new[:1], into=writer[:1]).wait(PATIENCE)
agent.read(reader, into=agent.register(back)).wait(PATIENCE)
""")
    assert ((tmp_path / "page").read_bytes(), process.evaluate("back")) == (b"nld!", b"....")


def test_a_hung_file_fails_only_its_own_transfers(start, tmp_path):
    (tmp_path / "hang").touch()
    process = start(stall_timeout=1)
    process.execute("""
hung = store.register("hung", large.nbytes, create=True)
stuck = [agent.write(large, into=hung) for _ in range(8)]
publish("healthy", large).wait(PATIENCE)
""")
    with pytest.raises(towline.StalledError, match="'hung'"):
        process.execute("stuck[-1].wait(PATIENCE)")
    process.execute("publish('healthy', new).wait(PATIENCE)")
    (tmp_path / "hang").unlink()
    process.execute("agent.write(large, into=hung).wait(PATIENCE)")


NO_STALLS = {"stall_timeout": 1e6}  # so that no worker is ever replaced


def hang(process, folder, name, statements, calls):
    (folder / name).touch()
    process.execute(statements)
    until(lambda: (folder / name).stat().st_size >= calls)


@pytest.mark.parametrize(
    "other",
    [
        "agent.read(plain[:4096], into=sink[:4096])",
        "agent.read(plain[: 1 << 19], into=sink[: 1 << 19])",
        "agent.read(plain, into=sink)",
        "agent.write(new, into=plain[:4])",
        "agent.write(large, into=plain)",
    ],
)
def test_syncs_hold_up_no_read_and_no_cached_write(start, tmp_path, other):
    process = start(**NO_STALLS)
    process.execute("""
plain = store.register("plain", large.nbytes, create=True)
sink = agent.register(bytearray(large.nbytes))
agent.write(large, into=plain).wait(PATIENCE)
""")
    hang(process, tmp_path, "hang-sync", "pages = [publish(str(i), new) for i in range(100)]", 2)
    process.execute(f"{other}.wait(PATIENCE)")
    assert process.evaluate("{page.state for page in pages}") == {"running"}
    (tmp_path / "hang-sync").unlink()
    process.execute("[page.wait(PATIENCE) for page in pages]")


def test_a_small_write_passes_large_ones_to_its_own_file(start, tmp_path):
    process = start(**NO_STALLS)
    process.execute("hung = store.register('hung', large.nbytes, create=True)")
    hang(process, tmp_path, "hang", "stuck = [agent.write(large, into=hung) for _ in range(8)]", 2)
    hang(process, tmp_path, "hang", "small = agent.write(new, into=hung[:4])", 3)


@pytest.fixture
def other_disk(tmp_path):
    if (
        not os.access("/dev/shm", os.W_OK)
        or Path("/dev/shm").stat().st_dev == tmp_path.stat().st_dev
    ):
        pytest.skip("needs /dev/shm as a second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield folder


def test_a_hung_disk_takes_no_place_of_another(start, tmp_path, other_disk):
    process = start(**NO_STALLS)
    process.execute(
        """
hung = [store.register(f"hung{i}", 4, create=True) for i in range(20)]
healthy, also_hung = (store.register(f"{disk}/{name}", 4, create=True) for name in ("ok", "hung"))
""",
        disk=other_disk,
    )
    hang(process, tmp_path, "hang", "stuck = [agent.write(new, into=item) for item in hung]", 2)
    process.execute("twice = new.blocks(4, stride=0, count=2)")
    across = "both = [agent.write(twice, store.ranges([healthy, item], 0, 4)) for item in hung]"
    hang(process, tmp_path, "hang", across, 4)
    process.execute("agent.write(new, into=healthy).wait(PATIENCE)")
    hang(process, tmp_path, "hang", "two = [agent.write(new, also_hung) for _ in range(2)]", 6)
    assert (tmp_path / "hang").stat().st_size == 6
    (tmp_path / "hang").unlink()
    process.execute("[transfer.wait(PATIENCE) for transfer in stuck + both + two]")


def test_the_queue_of_a_hung_disk_fails_while_another_disk_works(start, tmp_path, other_disk):
    (tmp_path / "hang").touch()
    process = start(stall_timeout=1)
    process.execute(
        """
stuck = [agent.write(new, store.register(f"hung{i}", 4, create=True)) for i in range(600)]
healthy = store.register(f"{disk}/ok", 4, create=True)
""",
        disk=other_disk,
    )
    until(
        lambda: process.evaluate(
            "agent.write(new, healthy).wait().state != stuck[-1].state != 'running'"
        )
    )
    with pytest.raises(towline.StalledError, match="no progress"):
        process.execute("stuck[-1].wait(0)")


def test_a_small_cached_read_needs_no_worker(start, tmp_path):
    (tmp_path / "page").write_bytes(b"abcdefgh")
    with (tmp_path / "page").open("rb") as file:
        try:
            os.preadv(file.fileno(), [bytearray(1)], 0, os.RWF_NOWAIT)
        except OSError:
            pytest.skip("the temporary folder does not support RWF_NOWAIT")
    process = start()
    (tmp_path / "no-threads").touch()
    process.execute("""
back = bytearray(4)
read = agent.read(store.register("page").blocks(2)[[3, 1]], into=agent.register(back))
""")
    assert process.evaluate("read.state, back") == ("done", b"ghcd")


def interrupt(process, statement, has_begun):
    process.begin("is_interrupted(statement)", statement=statement)
    until(has_begun)
    process.process.send_signal(signal.SIGINT)
    assert process.finish()


@pytest.mark.parametrize("closes", [False, True])
@pytest.mark.parametrize(
    ("call", "statement"),
    [
        ("open", "store.register('slow', 4, create=True)"),
        ("stat", "store.register('slow', 4, atomic=True)"),
        ("stat", "store.query(['absent', 'slow'])"),
        ("close", "store.register('slow', 4, create=True).deregister()"),
    ],
)
def test_ctrl_c_leaves_a_hung_call_behind(start, tmp_path, call, statement, closes):
    process = start()
    (tmp_path / f"hold-{call}").touch()
    interrupt(process, statement, (tmp_path / f"held-{call}").exists)
    process.execute("with store.register('page', 4, create=True) as p: agent.write(new, p).wait()")
    if closes:
        process.execute("agent.close()")
    (tmp_path / f"held-{call}").unlink()
    if call == "open":
        until((tmp_path / "slow").exists)
    until(lambda: not process.evaluate("any(os.getcwd() in name for _, name in listed())"))


@pytest.mark.parametrize("statement", ["hung.deregister()", "store.close()"])
def test_ctrl_c_ends_the_wait_for_a_hung_write(start, tmp_path, statement):
    process = start(**NO_STALLS)
    process.execute("hung = store.register('hung', 4, create=True)")
    hang(process, tmp_path, "hang", "stuck = agent.write(new, into=hung)", 1)
    interrupt(process, f"open('begun', 'w').close(); {statement}", (tmp_path / "begun").exists)
    (tmp_path / "hang").unlink()
    process.execute(statement)
    with pytest.raises((towline.StaleError, towline.ClosedError)):
        process.execute("stuck.wait(PATIENCE)")
    until(lambda: not process.evaluate("any(name.endswith('/hung') for _, name in listed())"))


@pytest.mark.objects
def test_ctrl_c_ends_the_wait_for_a_profile(start, tmp_path):
    process = start()
    process.execute("os.environ.update(AWS_SHARED_CREDENTIALS_FILE='slow', AWS_CONFIG_FILE='slow')")
    (tmp_path / "hold-open").touch()
    opening = "agent.open_store('s3', bucket='b', endpoint='http://127.0.0.1:9', profile='p')"
    interrupt(process, opening, (tmp_path / "held-open").exists)
    process.execute("agent.close()")


def test_a_hung_open_holds_up_no_other_descriptor_and_no_fork(start, tmp_path):
    (tmp_path / "hold-open").touch()
    process = start()
    process.execute(
        "threading.Thread(target=lambda: store.register('slow', 4, create=True)).start()"
    )
    until((tmp_path / "held-open").exists)
    process.execute("publish('page', new).wait(PATIENCE); towline.Agent('other').close()")
    assert process.evaluate("child_differs_from(before)") == []


def test_a_worker_that_is_slow_to_start_holds_up_no_call(start, tmp_path):
    process = start()
    (tmp_path / "hold-thread").touch()
    process.execute("transfer = publish('page', new)")
    until((tmp_path / "held-thread").exists)
    process.execute("agent.register(b'more').deregister()")
    (tmp_path / "held-thread").unlink()
    process.execute("transfer.wait(PATIENCE)")


def test_workers_that_cannot_start_are_done_without(start, tmp_path):
    process = start(stall_timeout=1)
    (tmp_path / "no-threads").touch()
    with pytest.raises(towline.StalledError, match="cannot start a thread"):
        process.execute("publish('page', new).wait(PATIENCE)")
    (tmp_path / "no-threads").unlink()
    process.execute("publish('page', new).wait(PATIENCE)")
    (tmp_path / "no-threads").touch()
    process.execute("publish('page', large).wait(PATIENCE)")


MANY_ITEMS = """
pages = [store.register(f"page{i}", large.nbytes, atomic=True, direct=True) for i in range(6)]
ours = store.register("ours", 9000, create=True, direct=True)
theirs = store.register(os.open("theirs", os.O_RDWR | os.O_CREAT | os.O_DIRECT), 9000)
"""


def test_without_descriptors_only_writes_that_need_one_wait(start, tmp_path, direct):
    process = start()
    process.execute(MANY_ITEMS)
    process.execute("""
exhaust()
waiting = [agent.write(large, into=page) for page in pages]
waiting.append(agent.write(large[:8000], into=theirs[7:8007]))
agent.write(large[:8000], into=ours[7:8007]).wait(PATIENCE)
""")
    assert_waits(process, "waiting[-1]")
    process.execute("waiting.pop(0).cancel(); relieve(); [t.wait(PATIENCE) for t in waiting]")
    for name in ("ours", "theirs"):
        assert (tmp_path / name).read_bytes() == bytes(7) + b"x" * 8000
    assert (tmp_path / "page5").stat().st_size == 9 * MIB + 5


def test_writes_take_turns_with_one_descriptor(start, direct):
    process = start()
    process.execute(MANY_ITEMS)
    process.execute("exhaust(but=1); writes = [agent.write(large, into=page) for page in pages]")
    process.execute("[write.wait(PATIENCE) for write in writes]")


def test_a_lasting_lack_of_descriptors_is_named(start, direct):
    process = start(stall_timeout=1)
    process.execute(MANY_ITEMS)
    process.execute("exhaust(); writes = [agent.write(large, into=page) for page in pages]")
    for index in range(6):
        with pytest.raises(towline.StalledError, match=r"out of file descriptors.*ulimit -n"):
            process.execute(f"writes[{index}].wait(PATIENCE)")
    process.execute("relieve(); agent.write(large, into=pages[0]).wait(PATIENCE)")


def test_a_forked_child_keeps_no_file_directory_draft_or_ring(start, tmp_path, direct):
    process = start()
    process.execute("""
hung = store.register("hung", 1 << 20, create=True, direct=True)
aligned = agent.register(towline.allocate(1 << 20)).blocks(4096)[::2]
agent.write(aligned, into=hung.blocks(4096)[::2]).wait(PATIENCE)
""")
    cancel_in_the_rename(process, tmp_path)
    (tmp_path / "hang").touch()
    process.execute("ragged = agent.write(new, into=hung[1:5])")
    until(lambda: process.evaluate("sum(name.endswith('/hung') for _, name in listed())") == 2)
    assert process.evaluate("child_differs_from(before)") == []


@pytest.mark.parametrize("keywords", [{}, {"direct": True}, {"atomic": True}])
@pytest.mark.parametrize("shift", [0, 1])
def test_a_truncated_mapping_fails_the_transfer(start, tmp_path, direct, keywords, shift):
    (tmp_path / "file").write_bytes(bytes(MIB))
    process = start()
    process.execute(f"""
mapped = agent.register(np.memmap("mapped", mode="w+", shape=2 << 20))[{shift} : {shift + MIB}]
os.truncate("mapped", 4096)
""")
    reading = {name: value for name, value in keywords.items() if name != "atomic"}
    for transfer in [
        f"agent.read(store.register('file', **{reading}), into=mapped)",
        f"agent.write(mapped, into=store.register('file', 1 << 20, write=True, **{keywords}))",
    ]:
        with pytest.raises(towline.StorageError, match="maps a file that was truncated"):
            process.execute(f"{transfer}.wait(PATIENCE)")
