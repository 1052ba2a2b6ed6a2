import csv
import json
import os
import pty
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from objects_s3 import boto_client, minio
from processes import need_plugin

import towline

PROGRAM = Path(sys.executable).with_name("towline")
PLUGIN_FOLDER = Path(towline.__file__).with_name("plugins")
# Each plugin's check in `towline doctor`, and a package that building it needs.
PLUGINS = {
    "tls": ("tls plugin", "libssl-dev"),
    "objects": ("S3 and Azure", "libcurl4-openssl-dev"),
    "etcd": ("etcd plugin", "libjansson-dev"),
    "safetensors": ("safetensors plugin", "libjansson-dev"),
    "http": ("http plugin", "libevent-dev"),
    "uring": ("uring plugin", "liburing-dev"),
    "ucx": ("ucx plugin", "libucx-dev"),
    "libfabric": ("libfabric plugin", "libfabric-dev"),
}
QUICK = ["bench", "--pool", "16MiB", "--time", "0"]


def run(*arguments, **environment):
    return subprocess.run(
        [PROGRAM, *arguments], capture_output=True, text=True, env=os.environ | environment
    )


def test_version():
    assert run("--version").stdout == f"towline {towline.__version__}\n"


def test_bench_prints_a_verified_table():
    result = run(*QUICK)
    rows = [line.split() for line in result.stdout.splitlines()]
    assert (result.returncode, result.stderr) == (0, "")
    assert ["Path", "Block", "Op", "GB/s", "p50", "p99", "Ceiling", "Ratio"] in rows
    for path in ("shm", "shm-alloc", "tcp"):
        assert [path, "256", "KiB", "WRITE"] in [row[:4] for row in rows]
    assert result.stdout.endswith("Every byte was verified.\n")


def test_bench_json_with_odd_sizes_a_preset_and_a_peer_command():
    options = ["--sizes", "1001, 64 KiB,1.5k", "--preset", "GPT2", "--peer", f"env {PROGRAM}"]
    document = json.loads(run(*QUICK, *options, "--json").stdout)
    reads = [row for row in document["results"] if row["operation"] == "READ"]
    assert document["verified"]
    assert [row["block_bytes"] for row in reads] == [8, 1001, 65536, 1536, 192 * 1024]
    assert (reads[-1]["preset"], reads[-1]["blocks"] % 24) == ("gpt2", 0)
    assert {(row["path"], row["ceiling"]["name"]) for row in reads[1:]} == {("tcp", "plain TCP")}
    assert all(0 < row["p50_us"] <= row["p99_us"] for row in reads)


def test_bench_csv():
    output = run(*QUICK, "--paths", "shm", "--sizes", "4k", "--csv").stdout
    rows = list(csv.DictReader(output.splitlines()))
    assert [row["ceiling"] for row in rows] == ["", "", "memcpy", "memcpy"]
    assert (rows[-1]["block_bytes"], float(rows[-1]["ceiling_gb_per_s"]) > 0) == ("4096", True)


def test_bench_scales_by_peers_and_by_streams():
    document = json.loads(run(*QUICK, "--scaling", "only", "--json").stdout)
    assert (document["verified"], document["results"]) == (True, [])
    for path in ("shm", "shm-alloc", "tcp"):
        rows = [row for row in document["scaling"] if row["path"] == path]
        by_peers = [row for row in rows if row["streams"] is None]
        by_streams = rows[len(by_peers) :]
        assert [row["peers"] for row in by_peers[:3]] == [1, 2, 4]
        assert [(row["peers"], row["streams"]) for row in by_streams[:3]] == [
            (1, 1),
            (1, 2),
            (1, 4),
        ]
        for first, second, *_ in (by_peers, by_streams):
            gain = second["write_gb_per_s"] / first["write_gb_per_s"]
            assert (first["read_gain"], second["write_gain"]) == (1, pytest.approx(gain, 1e-3))


def test_bench_prints_scaling_after_its_cases_or_alone():
    options = ["--pool", "1100000", "--sizes", "4k", "--peer", f"env {PROGRAM}"]
    cases, scaling = run(*QUICK, *options, "--scaling", "on").stdout.split("\n\nScaling")
    assert "plain TCP" in cases
    assert ["tcp", "4", "default"] in [line.split()[:3] for line in scaling.splitlines()]
    assert scaling.endswith("Every byte was verified.\n")
    lines = run(*QUICK, *options, "--scaling", "only", "--csv").stdout.splitlines()
    assert [row["peers"] for row in csv.DictReader(lines)][:3] == ["1", "2", "4"]


@pytest.mark.parametrize("count", [1, 2, 3])
def test_bench_scales_unasked_on_more_than_two_cores(count):
    if len(cores := sorted(os.sched_getaffinity(0))[:count]) < count:
        pytest.skip(f"there are not {count} cores")
    pinned = ["taskset", "--cpu-list", ",".join(map(str, cores)), PROGRAM]
    output = subprocess.check_output([*pinned, *QUICK, "--paths", "shm", "--sizes", "4k"])
    assert (b"Scaling" in output) == (count > 2)


@pytest.mark.parametrize("case", ["paths", "scaling", "files", "sweep"])
def test_bench_runs_each_case_on_busy_cores(case, tmp_path):
    arguments = {
        "paths": [*QUICK, "--paths", "shm", "--sizes", "4k", "--scaling", "off"],
        "scaling": [*QUICK, "--pool", "1m", "--paths", "tcp", "--scaling", "only"],
        "files": [*QUICK, "--pool", "1m", "--dir", tmp_path, "--sizes", "64k"],
        "sweep": ["bench", "--max_block_size=4k", "--num_iter=8", "--warmup_iter=0"],
    }[case]
    result = run(*arguments, "--busy", "1", "--csv")
    assert {row["spinners_per_core"] for row in csv.DictReader(result.stdout.splitlines())} == {"1"}


def test_spinners_cover_each_core_and_end_with_a_killed_bench():
    cores = os.sched_getaffinity(0)
    command = [PROGRAM, *QUICK, "--time", "60s", "--paths", "shm", "--busy", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as bench:
        try:
            assert bench.stdout.readline() == "Busy cores: 2 spinning on each.\n"
            children = [
                int(status.parent.name)
                for status in Path("/proc").glob("[0-9]*/status")
                if f"\nPPid:\t{bench.pid}\n" in read_if_there(status)
            ]
            masks = sorted(sorted(os.sched_getaffinity(child)) for child in children)
        finally:
            bench.kill()
        bench.stdout.read()  # the spinners hold the pipe open for as long as they live
    assert masks == sorted([[core] for core in cores] * 2 + [sorted(cores)])  # and the partner


def read_if_there(path):
    try:
        return path.read_text()
    except OSError:
        return ""


def test_bench_on_files_leaves_nothing_behind(tmp_path):
    result = run(*QUICK, "--dir", tmp_path, "--sizes", "5000,64k", "--json")
    if "for file-direct" in result.stderr:
        pytest.skip("the temporary folder does not support O_DIRECT")
    rows = json.loads(result.stdout)["results"]
    writes = [(row["path"], bool(row["ceiling"])) for row in rows if row["operation"] == "WRITE"]
    assert writes == [("file", True)] * 2 + [("file-direct", False), ("file-direct", True)]
    assert not list(tmp_path.iterdir())


@pytest.mark.objects
def test_bench_on_an_object_store():
    with minio() as server:
        names = ("bucket", "endpoint", "access_key", "secret_key")
        store = ",".join(["s3", *(f"{name}={server[name]}" for name in names)])
        result = run(*QUICK, "--pool", "1m", "--store", store, "--sizes", "64k,128k", "--json")
        stored = boto_client(server).list_objects_v2(Bucket=server["bucket"])["Contents"]
    rows = json.loads(result.stdout)["results"]
    assert [(row["path"], row["blocks"]) for row in rows[::2]] == [("s3", 4), ("s3", 2)]
    assert [item["Key"] for item in stored] == [f"towline-bench/{n}" for n in range(4)]


def test_bench_shows_progress_on_a_terminal():
    screen, terminal = pty.openpty()
    command = [PROGRAM, *QUICK, "--paths", "shm", "--sizes", "4k"]
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=terminal, check=True)
    assert b"filling the pools" in os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)


@pytest.mark.parametrize(
    ("arguments", "status", "named"),
    [
        (["--sizes", "64KB"], 2, "1000s or in 1024s"),
        (["--sizes", "4,096"], 2, "not thousands"),
        (["--sizes", "0"], 2, "at least one byte"),
        (["--sizes", "1g"], 2, "raise --pool"),
        (["--preset", "llama9"], 2, "no preset 'llama9'"),
        (["--paths", "rdma"], 2, "'rdma' is not"),
        (["--time", "soon"], 2, "not a duration"),
        (["--busy", "17"], 2, "--busy: "),
        (["--scaling", "lots"], 2, "choose from off, on, only"),
        (["--scaling", "on", "--csv"], 2, "CSV holds one table"),
        (["--scaling", "on", "--dir", "."], 2, "does not go with --dir"),
        (["--scaling", "only", "--peer", "false"], 1, "the second process has ended"),
        (["--nonsense"], 2, "'--nonsense' is not an option"),
        (["--pool"], 2, "--pool needs a value"),
        (["--peer", "false"], 1, "the second process has ended"),
        (["--peer", f"echo Welcome; {PROGRAM}"], 1, "something that is not Towline's"),
        (["--store", "file"], 2, "for files, give --dir"),
        (["--wait", "1s"], 2, "goes with --etcd_endpoints"),
    ],
)
def test_bench_names_what_is_wrong(arguments, status, named):
    result = run(*QUICK, *arguments)
    assert result.returncode == status
    assert named in result.stderr


def checks(result):
    return {check["name"]: check for check in json.loads(result.stdout)["checks"]}


def test_doctor_tests_each_path():
    result = run("doctor", "--json")
    assert result.returncode == 0
    for path in ("shm", "shm-alloc", "tcp"):
        assert checks(result)[f"self-test {path}"]["state"] == "ok"
    assert "self-test tcp" in run("doctor").stdout


def test_doctor_says_why_not():
    shm = checks(run("doctor", "--json", TOWLINE_TRANSPORTS="tcp"))["shm"]
    assert (shm["state"], "TOWLINE_TRANSPORTS" in shm["detail"]) == ("off", True)
    broken = run("doctor", "--json", TOWLINE_INTERFACES='eth"9')
    assert broken.returncode == 1
    assert "'eth\"9' is not up" in checks(broken)["agent"]["detail"]


def test_doctor_says_what_rdma_lacks(tmp_path):
    settings = {"TOWLINE_RDMA_DEVICES": "tcp", "TOWLINE_RDMA_LIBRARY_DIR": str(tmp_path)}
    result = run("doctor", "--json", **settings)
    assert result.returncode == 0
    for name in ("ucx", "libfabric"):
        check = checks(result)[name]
        assert check["state"] == "off"
        assert str(tmp_path) in check["detail"] or f"the {name} plugin" in check["detail"]


@pytest.fixture(scope="module")
def diagnosis():
    return checks(run("doctor", "--json"))


@pytest.mark.parametrize("plugin", PLUGINS)
def test_each_plugin_loads(diagnosis, plugin):
    need_plugin(plugin)
    check = diagnosis[PLUGINS[plugin][0]]
    assert check["state"] == "ok", check["detail"]


def test_a_plugin_that_was_not_built_names_its_package(agent, monkeypatch, tmp_path):
    monkeypatch.setenv("TOWLINE_PLUGIN_DIR", str(tmp_path))
    found = checks(run("doctor", "--json"))
    for name, package in PLUGINS.values():
        assert found[name]["state"] == "off"
        assert package in found[name]["detail"]
        assert "\n" not in found[name]["detail"]
    with pytest.raises(towline.UnsupportedError) as raised:
        agent.metrics.serve()
    assert str(raised.value).endswith(found["http plugin"]["detail"])


@pytest.mark.parametrize(
    ("plugin", "library", "package"),
    [
        ("tls", b"libssl.so", "libssl3"),
        ("objects", b"libcurl.so", "libcurl4"),
        ("etcd", b"libjansson.so", "libjansson4"),
        ("http", b"libevent-2.1.so", "libevent-2.1-7"),
        ("uring", b"liburing.so", "liburing2"),
    ],
)
def test_a_plugin_whose_library_has_gone_names_its_package(tmp_path, plugin, library, package):
    need_plugin(plugin)
    name = f"towline-{plugin}.so"
    original = (PLUGIN_FOLDER / name).read_bytes()
    if library not in original:
        pytest.skip("this build has that library linked in")
    absent = library.replace(b"lib", b"not", 1)
    (tmp_path / name).write_bytes(original.replace(library, absent))
    (tmp_path / "lib").symlink_to(PLUGIN_FOLDER / "lib")
    check = checks(run("doctor", "--json", TOWLINE_PLUGIN_DIR=str(tmp_path)))[PLUGINS[plugin][0]]
    remedy, _, reason = check["detail"].partition("; ")
    assert (check["state"], package in remedy, absent.decode() in reason) == ("off", True, True)


def test_a_damaged_plugin_blames_no_package(tmp_path):
    (tmp_path / "towline-http.so").write_bytes(b"damaged")
    check = checks(run("doctor", "--json", TOWLINE_PLUGIN_DIR=str(tmp_path)))["http plugin"]
    assert "install Towline again" in check["detail"]


def test_doctor_tests_the_secret(tmp_path):
    plain = checks(run("doctor", "--json"))
    assert plain["secret"]["state"] == "off"
    secret = "correct horse battery staple"
    hidden = run("doctor", "--json", TOWLINE_SECRET=secret, TOWLINE_PLUGIN_DIR=str(tmp_path))
    assert (hidden.returncode, checks(hidden)["tls plugin"]["state"]) == (1, "failed")
    assert str(tmp_path) in checks(hidden)["tls plugin"]["detail"]
    need_plugin("tls")
    result = run("doctor", "--json", TOWLINE_SECRET=secret)
    assert [checks(result)[name]["state"] for name in ("tls plugin", "secret")] == ["ok", "ok"]
    assert secret not in result.stdout + hidden.stdout


@pytest.mark.parametrize(
    ("installed", "state"),
    [
        ([], None),
        (["nixl-1.5.1+towline"], "ok"),
        (["nixl-1.5.1", "nixl_cu12-1.5.1"], "warning"),
        (["nixl-1.5.1+towline", "nixl_cu13-1.5.1"], "failed"),
    ],
)
def test_doctor_notices_nvidias_nixl(tmp_path, installed, state):
    prefix = tmp_path / "odd [name] {1,2}"
    (prefix / "bin").mkdir(parents=True)
    for name in installed:
        (prefix / "lib/python3.12/site-packages" / f"{name}.dist-info").mkdir(parents=True)
    program = shutil.copy(PROGRAM, prefix / "bin")
    result = subprocess.run([program, "doctor", "--json"], capture_output=True, text=True)
    check = checks(result).get("nixl", {})
    assert (check.get("state"), result.returncode) == (state, state == "failed")
    if state in ("warning", "failed"):
        assert installed[-1] in check["detail"]
        assert "pip uninstall -y nixl nixl-cu12 nixl-cu13" in check["detail"]


def test_doctor_says_which_native_nixl_a_program_gets(tmp_path):
    command = [sys.executable, "-m", "nixl", "--library-dir"]
    ours = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    maps = Path("/proc/self/maps").read_text()
    shutil.copy(re.search(r"/\S*/libm[.-]\S*", maps)[0], tmp_path / "libnixl_capi.so")
    for first, state in ((ours, "ok"), (tmp_path, "warning")):
        result = run("doctor", "--json", LD_LIBRARY_PATH=f"{first}:{ours}")
        check = checks(result)["libnixl_capi.so"]
        assert (check["state"], f"{first}/libnixl_capi.so" in check["detail"]) == (state, True)
