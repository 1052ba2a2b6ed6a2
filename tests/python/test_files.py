import contextlib
import json
import os
import platform
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from processes import PATIENCE, pattern, run_script

import towline

MIB = 1 << 20


@pytest.fixture(params=["uring", "threads"])
def store(request, agent):
    try:
        return agent.open_store("file", engine=request.param)
    except towline.UnsupportedError as error:
        pytest.skip(str(error))


def supports_direct(folder):
    try:
        os.close(os.open(folder / "probe", os.O_CREAT | os.O_DIRECT))
    except OSError:
        return False
    return True


@pytest.mark.parametrize("direct", [False, True])
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(st.data())
def test_writes_change_their_bytes_and_no_others(agent, store, tmp_path, direct, data):
    if direct and not supports_direct(tmp_path):
        pytest.skip("the temporary folder does not support O_DIRECT")
    places = st.one_of(st.integers(0, 40_000), st.integers(0, 9).map(lambda pages: 4096 * pages))
    edges = np.array(sorted(data.draw(st.sets(places, min_size=2, max_size=12))))
    picked = data.draw(st.lists(st.integers(0, len(edges) - 2), min_size=1, unique=True))
    starts, sizes = edges[picked], np.diff(edges)[picked]
    shift, model = data.draw(st.sampled_from([0, 1, 512])), bytearray(pattern(data.draw(places)))
    (path := tmp_path / "file").write_bytes(model)

    memory = np.frombuffer(towline.allocate(50_000), np.uint8)  # page-aligned
    memory[:] = source = pattern(len(memory), seed=1)
    for start, size in zip(starts, sizes, strict=True):
        model.extend(bytes(max(start + size - len(model), 0)))
        model[start : start + size] = source[start + shift :][:size].tobytes()
    with (
        agent.register(memory) as region,
        store.register(path, 40_000, write=True, direct=direct) as file,
    ):
        ours, theirs = region.ranges(starts + shift, sizes), file.ranges(starts, sizes)
        agent.write(ours, into=theirs).wait(PATIENCE)
        assert path.read_bytes() == model
        memory[:] = expected = np.zeros_like(source)
        for start, size in zip(starts + shift, sizes, strict=True):
            expected[start : start + size] = source[start : start + size]
        agent.read(theirs, into=ours).wait(PATIENCE)
        assert np.array_equal(memory, expected)


@pytest.mark.parametrize("state", ["cached", "being written", "partly cached", "descriptor"])
@pytest.mark.parametrize(
    ("rows", "width", "start", "stop"),
    [(64, 4099, 5, 3001), (70_001, 9, 2, 5), (1500, 30_011, 20_000, 30_011), (300, 1000, 0, 999)],
)
def test_a_shard_along_the_second_axis(agent, store, tmp_path, state, rows, width, start, stop):
    weight = pattern(rows * width).reshape(rows, width)
    (path := tmp_path / "weight").write_bytes(weight)
    with path.open("r+b" if state == "being written" else "rb") as file:
        item = store.register(file.fileno() if state == "descriptor" else path)
        theirs = item.tensor(weight.shape, np.uint8)[:, start:stop]
        whole = np.zeros((rows, stop - start), np.uint8)
        halves = np.zeros((2, rows // 2, stop - start + 3), np.uint8)
        scattered = agent.register(halves).tensor()[:, :, 3:]
        for source, target in [
            (theirs, agent.register(whole).tensor()),
            (theirs[: rows // 2 * 2].reshape(2, rows // 2, -1), scattered),
        ]:
            if state == "partly cached":
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), weight.size // 3, 0, os.POSIX_FADV_DONTNEED)
            agent.read(source, into=target).wait(PATIENCE)
    assert np.array_equal(whole, weight[:, start:stop])
    assert np.array_equal(halves[:, :, 3:].reshape(-1, stop - start), whole[: rows // 2 * 2])
    assert not halves[:, :, :3].any()


def test_unaligned_direct_reads_of_many_sizes(agent, store, tmp_path):
    if not supports_direct(tmp_path):
        pytest.skip("the temporary folder does not support O_DIRECT")
    (tmp_path / "file").write_bytes(data := pattern(8 * MIB + 77))
    random = np.random.default_rng(0)
    sizes = random.choice([1, 4096, 5400, 300_001, MIB + 1], 500, p=[0.3, 0.3, 0.36, 0.03, 0.01])
    starts = random.integers(0, len(data) - sizes)
    starts[-1] = len(data) - sizes[-1]
    item = store.register(tmp_path / "file", len(data) + 1, direct=True)
    ours = agent.register(back := np.zeros(sizes.sum(), np.uint8))
    agent.read(item.ranges(starts, sizes), into=ours).wait(PATIENCE)
    expected = [data[start : start + size] for start, size in zip(starts, sizes, strict=True)]
    assert np.array_equal(back, np.concatenate(expected))
    starts[-1] += 1
    with pytest.raises(towline.RangeError, match="past its end"):
        agent.read(item.ranges(starts, sizes), into=ours).wait(PATIENCE)


def test_rows_that_end_just_past_the_file(agent, store, tmp_path):
    (tmp_path / "weight").write_bytes(pattern(2000 * 1000 - 1))
    rows = store.register(tmp_path / "weight", 2000 * 1000).blocks(300, stride=1000, offset=700)
    with pytest.raises(towline.RangeError, match="past its end"):
        agent.read(rows, into=agent.register(bytearray(rows.nbytes))).wait(PATIENCE)


def test_rows_of_a_file_that_is_truncated_meanwhile(agent, store, tmp_path):
    path, weight = tmp_path / "weight", pattern(16 * MIB).reshape(-1, 4096)
    path.write_bytes(weight)
    rows, shard = store.register(path).blocks(2048, stride=4096), np.zeros_like(weight[:, :2048])
    ours = agent.register(shard)
    for _ in range(50):
        read = agent.read(rows, into=ours)
        store.register(path, write=True).deregister()
        read.wait(PATIENCE)
        assert np.array_equal(shard, weight[:, :2048])
        reads = [agent.read(rows, into=ours) for _ in range(4)]
        reads[0].wait(PATIENCE)
        os.truncate(path, 4096)
        for read in reads:
            with contextlib.suppress(towline.RangeError):
                read.wait(PATIENCE)
        path.write_bytes(weight)


def test_more_requests_than_any_queue_holds(agent, store, tmp_path):
    data, order = pattern(8 * MIB), np.random.default_rng(0).permutation(8 * MIB // 256)
    (tmp_path / "file").write_bytes(data)
    memory = np.zeros_like(data)
    ours, theirs = agent.register(memory).blocks(256), store.register(tmp_path / "file").blocks(256)
    for transfer in [agent.read(theirs[order[n::500]], into=ours[n::500]) for n in range(500)]:
        transfer.wait(PATIENCE)
    assert np.array_equal(memory.reshape(-1, 256), data.reshape(-1, 256)[order])


@pytest.mark.parametrize("cached", ["none", "every other page"])
def test_reads_that_miss_the_page_cache(agent, store, tmp_path, cached):
    data, order = pattern(4 * MIB), np.random.default_rng(0).permutation(4 * MIB // 6000)
    memory = np.zeros((len(order), 6000), np.uint8)
    with open(tmp_path / "file", "w+b", buffering=0) as file:
        file.write(data)
        os.fsync(file.fileno())
        for advice in (os.POSIX_FADV_DONTNEED, os.POSIX_FADV_RANDOM):
            os.posix_fadvise(file.fileno(), 0, 0, advice)
        for offset in range(0, 0 if cached == "none" else len(data), 8192):
            os.pread(file.fileno(), 1, offset)
        theirs = store.register(file.fileno()).blocks(6000)[order]
        agent.read(theirs, into=agent.register(memory).blocks(6000)).wait(PATIENCE)
    assert np.array_equal(memory, data[: memory.size].reshape(-1, 6000)[order])


@pytest.mark.parametrize("size", [100, 5000, MIB + 1])
def test_a_large_cached_write_from_scattered_memory(agent, store, tmp_path, size):
    data, order = pattern(9 * MIB), np.random.default_rng(0).permutation(9 * MIB // size)
    theirs = store.register(tmp_path / "file", len(data), create=True).blocks(size)
    agent.write(agent.register(data).blocks(size)[order], into=theirs).wait(PATIENCE)
    expected = data[: len(order) * size].reshape(-1, size)[order]
    assert np.array_equal(np.fromfile(tmp_path / "file", np.uint8), expected.ravel())


def write_calls():
    with open("/proc/self/io") as counters:
        return int(dict(line.split(": ") for line in counters)["syscw"])


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="the kernel does not count calls")
def test_neighbours_in_a_file_share_a_system_call(agent, store, tmp_path):
    ours = agent.register(pattern(8 * MIB)).blocks(4096)[::2]
    before = write_calls()
    agent.write(ours, into=store.register(tmp_path / "f", 4 * MIB, create=True).blocks(4096)).wait()
    assert write_calls() - before <= len(ours) // 64


@pytest.mark.parametrize("direct", [False, True])
def test_reading_past_the_end_names_the_file(agent, store, tmp_path, direct):
    if direct and not supports_direct(tmp_path):
        pytest.skip("the temporary folder does not support O_DIRECT")
    (path := tmp_path / "short").write_bytes(bytes(5000))
    ours, theirs = agent.register(towline.allocate(8192)), store.register(path, 8192, direct=direct)
    with pytest.raises(
        towline.RangeError, match=f"at offset 5000 of '{path}': that is past its end"
    ):
        agent.read(theirs.blocks(4096)[[1, 0]], into=ours.blocks(4096)).wait(PATIENCE)
    agent.read(theirs[:5000], into=ours[:5000]).wait(PATIENCE)


def test_a_closed_or_reused_descriptor_fails_and_harms_no_other_file(agent, store, tmp_path):
    ours = agent.register(b"data")
    fd = os.open(tmp_path / "first", os.O_RDWR | os.O_CREAT)
    item = store.register(fd, 4)
    agent.write(ours, into=item).wait(PATIENCE)
    with open(tmp_path / "other", "wb") as other:
        os.dup2(other.fileno(), fd)
        for then in (lambda: os.close(fd), lambda: None):
            with pytest.raises(towline.StorageError, match=r"first' was closed"):
                agent.write(ours, into=item).wait(PATIENCE)
            then()
    assert [path.read_bytes() for path in sorted(tmp_path.iterdir())] == [b"data", b""]
    with pytest.raises(towline.StorageError, match=f"descriptor {fd} is not open"):
        store.register(fd)


@pytest.mark.parametrize("change", ["replace", "append"])
def test_a_descriptor_reopened_under_the_same_name_fails(agent, store, tmp_path, change):
    (path := tmp_path / "file").write_bytes(b"kept")
    fd = os.open(path, os.O_RDWR)
    item = store.register(fd)
    os.close(fd)
    if change == "replace":  # ext4 and XFS give the new file the old one's inode number
        if b"overlay" in subprocess.check_output(["stat", "-f", "-c", "%T", path]):
            pytest.skip("overlayfs does not tell a file's generation")
        path.unlink()
        path.write_bytes(b"kept")
    with open(path, "ab" if change == "append" else "r+b") as again:
        assert again.fileno() == fd
        with pytest.raises(towline.StorageError, match="was closed"):
            agent.write(agent.register(b"data"), into=item).wait(PATIENCE)
    assert path.read_bytes() == b"kept"


@pytest.mark.parametrize("mode", [0o600, 0o666])
def test_a_replaced_file_keeps_its_permissions(agent, store, tmp_path, mode):
    (path := tmp_path / "file").write_bytes(b"old")
    path.chmod(mode)
    agent.write(agent.register(b"new"), into=store.register(path, 3, atomic=True)).wait(PATIENCE)
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", mode)


def test_what_cannot_be_registered(agent, tmp_path):
    store = agent.open_store("File", engine=" Threads\r\n")
    os.mkfifo(tmp_path / "fifo")
    for name, keywords, error, named in [
        ("missing", {}, towline.NotFoundError, "missing': No such file"),
        ("no/folder", {"atomic": True, "size": 1}, towline.NotFoundError, "the directory of"),
        ("new", {"atomic": True}, towline.InvalidError, "give the size"),
        ("fifo", {}, towline.InvalidError, "not a file or a block device"),
        ("fifo", {"atomic": True, "size": 1}, towline.InvalidError, "not a regular file"),
        ("..", {"atomic": True, "size": 1}, towline.InvalidError, "not a regular file"),
        ("x" * 256, {"atomic": True, "size": 1}, towline.StorageError, "name too long"),
        (".", {}, towline.InvalidError, "not a file or a block device"),
        ("nul\0", {}, ValueError, "null"),
    ]:
        with pytest.raises(error, match=named):
            store.register(tmp_path / name, **keywords)
    with open(tmp_path / "log", "ab") as log, pytest.raises(ValueError, match="appending"):
        store.register(log.fileno())
    with pytest.raises(ValueError, match="depth: a file store's options are"):
        agent.open_store("file", depth=3)
    with pytest.raises(ValueError, match="there is no store 'tape'"):
        agent.open_store("tape")
    store.close()
    with pytest.raises(towline.ClosedError, match="store 'files' is closed"):
        store.query(["x"])


def test_odd_names_and_queries(agent, store, tmp_path):
    names = [tmp_path / name for name in ["a b", "ü%+", os.fsdecode(b"\xff"), "x" * 255]]
    items = [store.register(name, size, atomic=True) for size, name in enumerate(names)]
    sizes = list(range(len(names)))
    agent.write(agent.register(b"abc").ranges([0] * 4, sizes), store.ranges(items, 0, sizes)).wait()
    assert (
        store.query([*names, tmp_path / "none", names[1] / "below", tmp_path]) == sizes + [None] * 3
    )
    assert sorted(tmp_path.iterdir()) == sorted(names)


FULL_DISK = """
import os, sys, towline
os.chdir(sys.argv[1])
agent = towline.Agent("a")
store, data = agent.open_store("file"), agent.register(bytes(2 << 20))
for keywords in ({"atomic": True}, {"create": True}):
    try:
        with store.register("big", data.nbytes, **keywords) as item:
            agent.write(data, into=item).wait()
    except towline.StorageError as error:
        print(os.listdir(), str(error).partition(" of ")[2])
os.remove("big")
print(agent.write(data[:9], into=store.register("small", 9, create=True)).wait().state)
"""


def test_a_full_disk_fails_that_transfer_alone(tmp_path):
    mount = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m none "$0" && exec "$@"',
        tmp_path,
    ]
    if subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("this machine does not allow a mount namespace")
    output = subprocess.check_output([*mount, sys.executable, "-c", FULL_DISK, tmp_path], text=True)
    cause = "'big': No space left on device"
    assert output.splitlines() == [f"[] {cause}", f"['big'] {cause}", "done"]


def test_a_crash_leaves_the_old_file_or_the_whole_new_one(tmp_path):
    script = """
import itertools, sys, towline
agent, data = towline.Agent("a"), bytearray(9 << 20)
ours = agent.register(data)
file = agent.open_store("file").register(sys.argv[1], len(data), atomic=True)
for value in itertools.cycle(range(1, 256)):
    data[:] = bytes([value]) * len(data)
    transfer = agent.write(ours, into=file)
    print(flush=True)
    transfer.wait()
"""
    for rounds in range(2, 8):
        with subprocess.Popen([sys.executable, "-c", script, tmp_path / "f"], stdout=-1) as writer:
            for _ in range(rounds):
                writer.stdout.readline()
            writer.send_signal(signal.SIGKILL)
        contents = np.fromfile(tmp_path / "f", np.uint8)
        assert (len(contents), contents.min()) == (9 << 20, contents.max())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the filter is written for x86-64")
def test_a_sandbox_that_denies_io_uring_gets_threads_and_the_reason(tmp_path):
    script = """
import ctypes, struct, sys, towline
# Load the call's number; io_uring_setup gets EPERM; all else is allowed.
rules = [(0x20, 0, 0, 0), (0x15, 0, 1, 425), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
libc = ctypes.CDLL(None)
assert libc.prctl(38, 1, 0, 0, 0) == 0
assert libc.prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(code)), 0, 0) == 0
agent = towline.Agent("a")
store = agent.open_store("file")
agent.write(agent.register(b"abcd"), into=store.register(sys.argv[1], 4, create=True)).wait()
print(store.explanation)
"""
    assert run_script(script, tmp_path / "f").startswith("a thread pool, because ")
    assert (tmp_path / "f").read_bytes() == b"abcd"


@pytest.fixture
def block_device(tmp_path):
    (tmp_path / "disk").write_bytes(pattern(MIB))
    command = ["losetup", "--find", "--show", "--sector-size", "4096", tmp_path / "disk"]
    try:
        device = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("making a loop device needs root and losetup")
    yield device
    subprocess.run(["losetup", "--detach", device], check=True)


@pytest.mark.parametrize("direct", [False, True])
def test_a_block_device(agent, store, block_device, direct):
    expected, memory = pattern(MIB), np.zeros(MIB, np.uint8)
    with store.register(block_device, write=True, direct=direct) as disk:
        assert [disk.nbytes] == store.query([block_device]) == [MIB]
        expected[777:20_777] = data = pattern(20_000, seed=3)
        agent.write(agent.register(data), into=disk[777:20_777]).wait(PATIENCE)
        agent.read(disk, into=agent.register(memory)).wait(PATIENCE)
        assert np.array_equal(memory, expected)
    with (
        store.register(block_device, 2 * MIB, write=True, direct=direct) as disk,
        pytest.raises(towline.StorageError, match=f"{block_device}': No space left"),
    ):
        agent.write(agent.register(data), into=disk[MIB : MIB + 20_000]).wait(PATIENCE)


def test_buffering_does_not_grow_with_the_transfer(tmp_path):
    if not supports_direct(tmp_path):
        pytest.skip("the temporary folder does not support O_DIRECT")
    script = """
import resource, sys, towline
agent, data = towline.Agent("a"), bytearray(b"x") * (200 << 20)
ours = agent.register(data)[1:]
store = agent.open_store("file", engine="threads")
file = store.register(sys.argv[1], ours.nbytes, create=True, direct=True)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
agent.write(ours, into=file).wait()
agent.read(file, into=ours).wait()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""
    assert int(run_script(script, tmp_path / "f")) * 1024 < 64 * MIB


@pytest.mark.parametrize(("dtype", "atomic"), [("uint16", False), ("complex128", True)])
def test_buffering_does_not_grow_with_the_pieces(tmp_path, dtype, atomic):
    script = f"""
import resource, sys, numpy, towline
agent, data = towline.Agent("a"), numpy.random.default_rng(1).bytes(32 << 20)
data = numpy.frombuffer(data, "{dtype}").reshape(1024, -1)
store = agent.open_store("file", engine="threads")
file = store.register(sys.argv[1], data.nbytes, create=True, atomic={atomic})
ours = agent.register(data).tensor().swapaxes(0, 1)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
agent.write(ours, into=file).wait()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
assert open(sys.argv[1], "rb").read() == data.T.tobytes()
"""
    assert int(run_script(script, tmp_path / "f")) * 1024 < 64 * MIB


def test_an_atomic_file_from_too_many_pieces_is_refused(tmp_path):
    with towline.Agent("a") as agent:
        ours = agent.register(np.zeros((1024, 1024), np.uint8)).tensor().swapaxes(0, 1)
        file = agent.open_store("file").register(tmp_path / "f", MIB, create=True, atomic=True)
        with pytest.raises(towline.LimitError, match="more than 524288 pieces"):
            agent.write(ours, into=file).wait(PATIENCE)
    assert not list(tmp_path.iterdir())


def test_the_benchmark_takes_any_pool_and_points_files_to_dir(tmp_path):
    if not supports_direct(tmp_path):
        pytest.skip("the temporary folder does not support O_DIRECT")
    flags = ["--pool", "4200001", "--sizes", "5000", "--time", "0", "--json"]
    bench = [Path(sys.executable).with_name("towline"), "bench", *flags]
    rows = json.loads(subprocess.check_output([*bench, "--dir", tmp_path]))["results"]
    assert [row["path"] for row in rows] == ["file"] * 2 + ["file-direct"] * 2
    refused = subprocess.run([*bench, "--store", "file"], capture_output=True, text=True)
    assert (refused.returncode, refused.stderr.endswith("give --dir\n")) == (2, True)


def test_a_file_size_limit_is_an_error_and_not_a_signal(tmp_path):
    script = """
import signal, sys, towline
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
agent = towline.Agent("a")
file = agent.open_store("file").register(sys.argv[1], 99, create=True)
try:
    agent.write(agent.register(bytes(99)), into=file).wait()
except towline.StorageError as error:
    print(str(error).rpartition(": ")[2])
"""

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))

    assert run_script(script, tmp_path / "f", preexec_fn=limit) == "File too large\n"


def test_settings_may_have_spaces_or_be_empty(agent):
    store = agent.open_store(" File ", **{" Engine": " threads ", "threads": ""})
    assert store.explanation == "a thread pool"


def test_a_long_path_leaves_room_for_the_cause(agent):
    with pytest.raises(towline.NotFoundError, match=r"^cannot open 'y+.*\.\.\..*No such file"):
        agent.open_store("file").register("/".join(["y" * 200] * 8))
