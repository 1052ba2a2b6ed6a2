"""The UCX inside an installed wheel, and the choice between that and the host's.

check-wheels runs this on UCX's TCP provider, and check-wheel-on-verbs on Soft-RoCE.
"""

import ctypes.util
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import towline

PROGRAM = Path(sys.executable).with_name("towline")
CARRIED = Path(towline.__file__).resolve().with_name("plugins") / "ucx/lib"
CONDA = Path(__file__).resolve().parents[2] / "build/rdma"
DEVICE = os.environ.get("SOFT_ROCE_DEV", "tcp")
PATIENCE = 300  # enough for an emulated processor

pytestmark = [
    pytest.mark.skipif(platform.machine() == "riscv64", reason="this wheel carries no UCX"),
    pytest.mark.skipif(bool(ctypes.util.find_library("ucp")), reason="the system has a UCX"),
    pytest.mark.timeout(2 * PATIENCE),
]
needs_conda = pytest.mark.skipif(
    platform.machine() != "x86_64" or not CONDA.exists(), reason="needs tools/fetch-rdma's UCX"
)
needs_verbs = pytest.mark.skipif(DEVICE == "tcp", reason="every UCX can drive TCP")


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.delenv("CONDA_PREFIX", raising=False)
    monkeypatch.delenv("TOWLINE_RDMA_LIBRARY_DIR", raising=False)
    monkeypatch.setenv("TOWLINE_TRANSPORTS", "ucx")
    monkeypatch.setenv("TOWLINE_RDMA_DEVICES", DEVICE)


MOVE = """
import ctypes, os, sys, towline
for path in sys.argv[1:]:
    ctypes.CDLL(path, os.RTLD_GLOBAL)
with towline.Agent("near") as near, towline.Agent("far") as far:
    source, destination = bytearray(os.urandom(1 << 20)), bytearray(1 << 20)
    far.register(source, "pool")
    near.register(destination, "pool")
    peer = near.connect(far.metadata())
    read = near.read(peer["pool"].blocks(1 << 18), near["pool"].blocks(1 << 18)).wait(200)
    assert (read.transport, destination) == ("ucx", source)
"""


def folder_used(*preloaded, is_quiet=True, **variables):
    """Moves data through UCX in a new process, and returns the folder that UCX says it is in."""
    variables = {name: str(value) for name, value in variables.items()}
    variables = os.environ | variables | {"UCX_LOG_LEVEL": "info"}
    command = [sys.executable, "-c", MOVE, *preloaded]
    result = subprocess.run(
        command, env=variables, capture_output=True, text=True, timeout=PATIENCE
    )
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    assert not (is_quiet and re.search(r"UCX +(WARN|ERROR)", result.stdout))
    (path,) = set(re.findall(r"\(loaded from (.*)\)", result.stdout))
    return Path(path).parent


def make_library(path, source, *flags):
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", path, *flags]
    subprocess.run(command, input=source, text=True, check=True)


@pytest.fixture
def without_modules(tmp_path):
    """The variables of a conda environment whose UCX has neither verbs nor CUDA, as PyPI's."""
    (tmp_path / "lib").mkdir()
    for path in CONDA.glob("lib/libuc?.so.0"):
        shutil.copy(path, tmp_path / "lib")
    return {"CONDA_PREFIX": tmp_path, "UCX_MODULE_DIR": tmp_path}


def test_the_package_uses_it():
    assert folder_used() == CARRIED


def test_the_program_uses_and_names_it():
    report = json.loads(subprocess.check_output([PROGRAM, "doctor", "--json"], timeout=PATIENCE))
    checks = {check["name"]: check for check in report["checks"]}
    assert checks["ucx"]["detail"].endswith(f"from {CARRIED}/libucp.towline.so")
    assert checks["self-test ucx"]["state"] == "ok"


@needs_conda
def test_a_copy_that_can_drive_the_nics_comes_first():
    assert folder_used(CONDA_PREFIX=CONDA) == CONDA / "lib"


@needs_conda
def test_a_loaded_copy_comes_first():
    assert folder_used(CONDA / "lib/libucp.so.0") == CONDA / "lib"


def test_a_copy_that_lacks_calls_gives_way(tmp_path):
    (tmp_path / "lib").mkdir()
    shutil.copy(CARRIED.parents[1] / "towline-uring.so", tmp_path / "lib/libucp.so.0")
    assert folder_used(CONDA_PREFIX=tmp_path) == CARRIED


@needs_conda
@needs_verbs
@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_copy_without_verbs_gives_way(tmp_path, without_modules, is_loaded):
    preloaded = [tmp_path / "lib/libucp.so.0"] if is_loaded else []
    assert folder_used(*preloaded, **without_modules) == CARRIED


@needs_conda
def test_an_old_copy_gives_way_only_on_nics(tmp_path):
    source = "void ucp_get_version(int *a, int *b, int *c) { *a = 1, *b = 18, *c = 1; }"
    (tmp_path / "lib").mkdir()
    real = ["-Wl,--no-as-needed", f"-L{CONDA}/lib", "-lucp", f"-Wl,-rpath,{CONDA}/lib"]
    make_library(tmp_path / "lib/libucp.so.0", source, *real)
    assert folder_used(CONDA_PREFIX=tmp_path) == (CONDA / "lib" if DEVICE == "tcp" else CARRIED)


def make_driver(folder):
    """A double of NVIDIA's driver, which counts one GPU and refuses all else."""
    module = (CARRIED / "ucx/libuct_cuda.towline.so").read_bytes()
    calls = {name.decode() for name in re.findall(rb"(?<=\0)(?:cu|nvml)[A-Z]\w+(?=\0)", module)}
    bodies = dict.fromkeys(calls, "return 801;")  # CUDA_ERROR_NOT_SUPPORTED
    bodies |= {"cuInit": "return 0;", "cuDeviceGetCount": "*count = 1; return 0;"}
    source = "".join(f"int {name}(int *count) {{ {body} }}\n" for name, body in bodies.items())
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        make_library(folder / name, source)


@needs_conda
def test_a_copy_without_cuda_gives_way_only_beside_a_gpu(tmp_path, without_modules):
    if DEVICE != "tcp":
        pytest.skip("the copy lacks verbs too")
    assert folder_used(**without_modules) == tmp_path / "lib"
    make_driver(tmp_path)
    beside_gpu = without_modules | {"LD_LIBRARY_PATH": tmp_path, "is_quiet": False}
    assert folder_used(**beside_gpu) == CARRIED
    assert folder_used(tmp_path / "lib/libucp.so.0", **beside_gpu) == tmp_path / "lib"


@needs_conda
def test_it_never_meets_other_copies_of_its_libraries(tmp_path):
    others = [CONDA / "lib" / name for name in ("libmlx5.so.1", "ucx/libuct_ib.so.0")]
    tracing = {"LD_DEBUG": "bindings", "LD_DEBUG_OUTPUT": tmp_path / "trace"}
    assert folder_used(*others, UCX_MODULE_DIR=CONDA / "lib/ucx", **tracing) == CARRIED
    trace = "".join(path.read_text() for path in tmp_path.glob("trace.*"))
    bindings = set(re.findall(r"binding file (\S+) \[0\] to (\S+) \[0\]", trace))
    ours = [pair for pair in bindings if any(name.endswith(".towline.so") for name in pair)]
    assert any("libuct_ib_mlx5" in user and "libmlx5" in used for user, used in ours)
    assert not [pair for pair in ours if any(name.startswith(str(CONDA)) for name in pair)]
