"""TOWLINE_TRACE. Perfetto needs a JSON array whose slices nest, or lie apart, on each row."""

import fcntl
import json
import os
import time

import pytest
from nixl_support import until
from processes import PATIENCE, Remote, run_script

import towline


def events_in(path):
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        return json.loads(file.read() or "[]")


def transfers_in(path):
    """By agent, after a check of the rows."""
    events = events_in(path)
    titles = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    found, latest = {}, {}
    for event in (event for event in events if event["ph"] == "X"):
        row = event["pid"], event["tid"]
        before = latest.get(row, {"ts": 0, "dur": 0})
        if event["name"] == "queued":
            assert (event["ts"], event["dur"] <= before["dur"]) == (before["ts"], True)
            before["queued"] = event["dur"]
        else:
            assert event["ts"] >= before["ts"] + before["dur"]
            latest[row] = event
            found.setdefault(titles[event["pid"]].rpartition(" (")[0], []).append(event)
    return found


def copy(agent, times=1):
    source, destination = (agent.register(bytearray(8)) for _ in range(2))
    transfer = agent.prepare(source, into=destination)
    for _ in range(times):
        transfer.post().wait(PATIENCE)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


def test_each_transfer_is_a_slice(path, remote):
    began = time.time()
    with towline.Agent("near", trace=path) as agent:
        theirs = agent.connect(remote.evaluate("agent.metadata()"))["pool"].blocks(100)
        ours = agent.register(bytearray(300)).blocks(100)
        remote.freeze()
        reads = [agent.read(theirs[i], into=ours[i]) for i in range(3)]
        time.sleep(0.01)
        remote.thaw()
        for read in reads:
            read.wait(PATIENCE)
        agent.write([ours[0], ours[1]], into=[theirs[0], theirs[1]], notify=b"!").wait(PATIENCE)
        remote.freeze()
        running = agent.read(theirs[0], into=ours[0])
    slices = transfers_in(path)["near"]
    names = ["read from far"] * 3 + ["write to far"] * 2 + ["notify far", "group"]
    assert [event["name"] for event in slices] == [*names, "read from far (failed)"]
    assert slices[0]["args"] == {"bytes": 100, "peer": "far", "transport": "shm", "status": "ok"}
    assert began - 1 < slices[0]["ts"] / 1e6 < time.time() + 1
    assert slices[0]["queued"] >= 9999
    assert slices[0]["dur"] == pytest.approx(reads[0].duration * 1e6, abs=2)
    assert len({event["tid"] for event in slices[:3]}) == 3
    assert (slices[-1]["args"]["status"], running.state) == ("closed", "failed")
    assert "closed" in slices[-1]["args"]["error"]


def test_ranks_share_a_file_that_is_whole_while_they_run(tmp_path, monkeypatch):
    monkeypatch.setenv("TOWLINE_TRACE", str(tmp_path))
    set_up = "import towline; from test_trace import copy; agent = towline.Agent('far')"
    path = tmp_path / "towline-trace.json"
    with Remote(set_up) as far, towline.Agent("a") as first, towline.Agent("b") as second:
        far.begin("copy(agent, 5000)")
        copy(first, 5000)
        copy(second)
        far.finish()
        expected = {"far": 5000, "a": 5000, "b": 1}
        until(
            lambda: path.exists() and {k: len(v) for k, v in transfers_in(path).items()} == expected
        )
        path.unlink()
        copy(second)
    assert list(transfers_in(path)) == ["b"]


def test_names_stay_text(path):
    name = 'a"},{"ph":"\\ é %s'
    with towline.Agent(name, trace=path) as agent:
        copy(agent)
        store = agent.open_store("file")
        (path.parent / os.fsdecode(b"\xff\n")).write_bytes(b"....")
        item = store.register(path.parent / os.fsdecode(b"\xff\n"))
        os.truncate(path.parent / os.fsdecode(b"\xff\n"), 0)
        with pytest.raises(towline.TowlineError):
            agent.read(item, into=agent.register(bytearray(4))).wait(PATIENCE)
    copied, failed = transfers_in(path)[name]
    assert copied["name"] == f"copy within {name}"
    assert "\ufffd" in failed["args"]["error"]


def test_a_line_whose_writer_was_killed_is_dropped(path):
    for name in ("first", "second"):
        with towline.Agent(name, trace=path) as agent:
            copy(agent)
        whole = transfers_in(path)
        path.write_text(path.read_text()[:-1] + ',{"ph":"X","na' + "m" * 2000)
    assert list(whole) == ["first", "second"]


def test_nothing_waits_for_a_file_that_hangs_and_losses_are_counted(path, capfd):
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        with towline.Agent("n" * 255, trace=path) as agent:
            copy(agent, 20_000)
            fcntl.flock(file, fcntl.LOCK_UN)
            until(lambda: time.sleep(0.01) or b"left out" in path.read_bytes())
    (loss,) = (event for event in events_in(path) if event["name"] == "left out")
    assert len(transfers_in(path)["n" * 255]) + loss["args"]["transfers"] == 20_000
    assert capfd.readouterr().err.count("leaves out transfers") == 1


def test_a_process_exits_although_its_trace_hangs(path):
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        run_script("import sys, towline; towline.Agent('a', trace=sys.argv[1]).close()", path)


def test_a_full_disk_leaves_a_whole_file(path):
    script = """
import resource, sys, towline
from test_trace import copy
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
copy(towline.Agent("a", trace=sys.argv[1], log="off"), 100)
"""
    run_script(script, path, cwd=os.path.dirname(__file__))
    assert events_in(path)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("no/trace", "No such file"), ("notes", "something else"), ("pipe", "not a regular file")],
)
def test_a_wrong_path_is_logged_once_and_harms_nothing(tmp_path, capfd, name, cause):
    (tmp_path / "notes").write_text("[1,\n2]")
    os.mkfifo(tmp_path / "pipe")
    with towline.Agent("near", trace=tmp_path / name) as agent:
        copy(agent)
    assert capfd.readouterr().err.count(cause) == 1
    assert (tmp_path / "notes").read_text() == "[1,\n2]"


def test_a_switch_is_not_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    towline.Agent("near", trace="off").close()
    with pytest.raises(towline.InvalidError, match="give a path"):
        towline.Agent("near", trace=1)
    assert not list(tmp_path.iterdir())
