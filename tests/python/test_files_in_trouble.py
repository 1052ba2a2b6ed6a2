"""The file store when calls hang, descriptors and threads run out, and the process forks."""

import subprocess
from pathlib import Path

import pytest
from nixl_support import until
from remote import Process
from test_files import supports_direct

import towline

MIB = 1 << 20
BRIEF = 0.2  # for a transfer that must not end
SET_UP = """
import os, threading, numpy as np, towline
from descriptors import child_differs_from, exhaust, listed, relieve

def start(folder, engine, **options):
    global before, agent, store, old, new, large
    os.chdir(folder)
    before = listed()
    agent = towline.Agent("a", **options)
    store = agent.open_store("file", engine=engine, threads=2)
    old, new, large = map(agent.register, [b"old!", b"new!", bytearray(b"x") * (9 << 20 | 5)])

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
