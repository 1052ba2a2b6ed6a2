"""What NIXL's storage clients rely on silently."""

import os

import numpy as np
import pytest
from nixl_support import descs_of, until
from processes import pattern

import nixl

PAGE = 8192


class Client:
    def __init__(self, backend, mem_type, parameters=None):
        self.agent = nixl.nixl_agent("ObjAgent", nixl.nixl_agent_config(backends=[]))
        self.agent.create_backend(backend, parameters or {"use_uring": "true"})
        self.backend, self.mem_type = backend, mem_type
        self.pool = pattern(4 * PAGE).reshape(4, PAGE)
        self.agent.register_memory(descs_of(self.pool, ""), "DRAM", backends=[backend])

    def register(self, *rows):
        return self.agent.register_memory(list(rows), self.mem_type)

    def move(self, operation, pages, rows):
        ours = self.agent.get_xfer_descs([descs_of(self.pool[page])[0] for page in pages], "DRAM")
        theirs = self.agent.get_xfer_descs(rows, self.mem_type)
        handle = self.agent.initialize_xfer(operation, ours, theirs, "ObjAgent")
        assert self.agent.transfer(handle) == "PROC"
        until(lambda: self.agent.check_xfer_state(handle) == "DONE")
        assert self.agent.query_xfer_backend(handle) == self.backend
        assert self.agent.get_xfer_telemetry(handle).totalBytes == sum(row[1] for row in rows)

    def query(self, *names):
        rows = [(0, 1, 0, str(name)) for name in names]
        return self.agent.query_memory(rows, self.backend, mem_type=self.mem_type)


@pytest.fixture
def files():
    return Client("POSIX", "FILE")


def test_the_address_is_the_offset_and_the_device_a_descriptor(files, tmp_path):
    with open(tmp_path / "f", "w+b") as file:
        files.register((0, 3 * PAGE, file.fileno(), "any text: not a mode"))
        files.move("WRITE", [1, 0], [(2 * PAGE, PAGE, file.fileno()), (0, PAGE, file.fileno())])
        assert file.read() == files.pool[0].tobytes() + bytes(PAGE) + files.pool[1].tobytes()
        with pytest.raises(nixl.nixlNotFoundError):
            files.move("READ", [0], [(3 * PAGE, PAGE, file.fileno())])


def test_path_mode_with_prepared_and_strided_lists(files, tmp_path):
    agent, expected = files.agent, files.pool.copy()
    written = files.register(
        *((0, 2 * PAGE, n, f"rw,create,sync:{tmp_path}/a:{n}") for n in (7, 8))
    )
    assert [path.stat().st_size for path in tmp_path.iterdir()] == [0, 0]
    files.move("WRITE", range(4), [(at, PAGE, n) for n in (7, 8) for at in (0, PAGE)])
    agent.deregister_memory(written)

    files.register(*((0, 2 * PAGE, n - 7, f"ro,noatime:{tmp_path}/a:{n}") for n in (7, 8)))
    rows = np.array([[0, PAGE, n, PAGE, 2] for n in (0, 1)], np.uint64)
    theirs = agent.prep_xfer_dlist("ObjAgent", rows, "FILE")
    ours = agent.prep_xfer_dlist("", [descs_of(page)[0] for page in files.pool], "DRAM")
    agent.transfer(handle := agent.make_prepped_xfer("READ", ours, range(4), theirs, [3, 2, 1, 0]))
    until(lambda: agent.check_xfer_state(handle) == "DONE")
    assert np.array_equal(files.pool, expected[::-1])
    with pytest.raises(nixl.nixlNotAllowedError):
        files.move("WRITE", [0], [(0, PAGE, 0)])


def test_registering_a_missing_path_raises_and_does_no_harm(files, tmp_path):
    descriptors = len(os.listdir("/proc/self/fd"))
    with pytest.raises(nixl.nixlBackendError):
        files.register((0, 1, 1, f"rw,create:{tmp_path}/good"), (0, 1, 2, f"ro:{tmp_path}/missing"))
    assert len(os.listdir("/proc/self/fd")) == descriptors
    files.register((0, PAGE, 1, f"rw:{tmp_path}/good"))
    files.move("WRITE", [0], [(0, PAGE, 1)])
    good, missing = files.query(tmp_path / "good", tmp_path / "missing")
    assert (good["size"], missing) == (str(PAGE), None)


def test_nothing_is_cached_by_descriptor_past_deregistration(files, tmp_path):
    numbers = set()
    for page in range(2):
        with open(tmp_path / str(page), "w+b") as file:
            registration = files.register((0, PAGE, file.fileno(), ""))
            numbers.add(file.fileno())
            files.move("WRITE", [page], [(0, PAGE, file.fileno())])
            files.agent.deregister_memory(registration)
            assert file.read() == files.pool[page].tobytes()
    with pytest.raises(nixl.nixlNotFoundError):
        files.move("READ", [0], [(0, PAGE, numbers.pop())])


def test_a_short_read_raises(files, tmp_path):
    (tmp_path / "f").write_bytes(b"short")
    files.register((0, PAGE, 0, f"ro:{tmp_path}/f"))
    with pytest.raises(nixl.nixlBackendError) as caught:
        files.move("READ", [0], [(0, PAGE, 0)])
    assert f"{tmp_path}/f" in caught.value.__notes__[0]


def check_two_names_under_one_id(client, first, second):
    dropped = client.register((0, PAGE, 0, first))
    client.register((0, PAGE, 0, second))
    with pytest.raises(nixl.nixlInvalidParamError):
        client.move("WRITE", [0], [(0, PAGE, 0)])
    client.agent.deregister_memory(dropped)
    client.move("WRITE", [0], [(0, PAGE, 0)])
    client.move("READ", [1], [(0, PAGE, 0)])
    assert np.array_equal(client.pool[0], client.pool[1])


def test_two_paths_under_one_id(files, tmp_path):
    check_two_names_under_one_id(files, f"rw,create:{tmp_path}/a", f"rw,create:{tmp_path}/b")
    found = files.query(tmp_path / "a", tmp_path / "b")
    assert [each["size"] for each in found] == ["0", str(PAGE)]


def test_storage_needs_its_backend():
    with pytest.raises(nixl.nixlNotFoundError):
        nixl.nixl_agent("a").register_memory([(0, 1, 0, "key")], "OBJ")


def test_a_path_ends_at_a_zero_byte(files, tmp_path):
    with open(tmp_path / "other", "wb") as other:
        files.register((0, PAGE, other.fileno(), f"rw,create:{tmp_path}/wanted\0"))
        files.move("WRITE", [0], [(0, PAGE, other.fileno())])
    assert [(tmp_path / name).stat().st_size for name in ("wanted", "other")] == [PAGE, 0]


def test_a_descriptor_keeps_its_ranges_when_its_flags_change(files, tmp_path):
    with open(tmp_path / "file", "wb") as file:
        files.register((0, PAGE, file.fileno(), ""))
        os.set_blocking(file.fileno(), False)
        files.register((PAGE, PAGE, file.fileno(), ""))
        files.move("WRITE", [0], [(0, PAGE, file.fileno())])
    assert (tmp_path / "file").stat().st_size == PAGE


@pytest.mark.parametrize(("registered", "used"), [([], ["GDS_MT"]), (["GDS_MT"], [])])
def test_a_file_is_found_in_whichever_backend_has_it(tmp_path, registered, used):
    agent = nixl.nixl_agent("a", nixl.nixl_agent_config(backends=["POSIX", "GDS_MT"]))
    descs = agent.register_memory([(0, 8, 1, f"rw,create:{tmp_path}/file")], "FILE", registered)
    assert agent.prep_xfer_dlist("a", descs.trim(), backends=used)
    agent.deregister_memory(descs)
    with pytest.raises(nixl.nixlNotFoundError):
        agent.prep_xfer_dlist("a", descs.trim(), backends=used)
