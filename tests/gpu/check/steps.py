"""The check's steps, in the order in which they run, and the environment that they run in."""

import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[3]
KIT = ROOT / "build/gpu-check-kit"
ON_STANDIN = bool(os.environ.get("GPU_STANDIN"))
BUILD = ROOT / ("build/gpu-check-standin" if ON_STANDIN else "build/gpu-check")


class Step(NamedTuple):
    name: str
    limit: float  # in seconds
    summary: str
    command: list
    is_shown: bool = False  # its whole log is printed, and not only the end
    skipped_because: str = ""
    caveat: str = ""  # follows the outcome
    program: str = ""  # the .cu file of tests/gpu that it runs


def environment():
    folders = [BUILD / "site", KIT / "python"]
    folders += [ROOT / folder for folder in ("tests/python", "tests/gpu/python", "bench")]
    variables = {
        "TOWLINE_INTERFACES": "lo",
        "GPU_CHECK_PROGRAM": str(BUILD / "towline"),
        "EP_DEVICE": "cpu" if ON_STANDIN else "cuda",
        "CUDA_MODULE_LOADING": "LAZY",  # the default, which can deadlock a kernel that waits
        "OPENBLAS_NUM_THREADS": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONFAULTHANDLER": "1",
        "PYTHONUNBUFFERED": "1",
    }
    paths = {"PYTHONPATH": folders}
    if ON_STANDIN:
        paths["LD_LIBRARY_PATH"] = [BUILD / "standin/drivers" / it for it in ("", "cuda", "cufile")]
    for name, ours in paths.items():
        variables[name] = ":".join(map(str, filter(None, [*ours, os.environ.get(name)])))
    return os.environ | variables


def pytest(*arguments):
    flags = "-v -rfEs --tb=short --durations=5 -p no:cacheprovider -c /dev/null --rootdir ."
    return [sys.executable, "-m", "pytest", *flags.split(), *arguments]


def gpu_tests(*names):
    return pytest(*(f"tests/gpu/python/test_{name}.py" for name in names))


def expert_tests(choice):
    return pytest("--noconftest", "-W", "ignore", "tests/python/test_nixl_ep.py", "-k", choice)


def benchmark(script, flags_on_standin=""):
    return [sys.executable, f"bench/{script}.py", *(flags_on_standin.split() if ON_STANDIN else ())]


def build_step(steps):
    programs = sorted({step.program for step in steps} - {""})
    command = ["tests/gpu/check/build", sys.executable, KIT, BUILD, *programs]
    return Step("build", 600 if ON_STANDIN else 240, "The library, program and packages", command)


NO_KERNELS = "the stand-in cannot run an application's kernels" * ON_STANDIN
NO_SANITIZER = NO_KERNELS or "no compute-sanitizer on PATH" * (
    not shutil.which("compute-sanitizer")
)
ON_THE_HOST = ", on host tensors, since torch cannot use the stand-in" * ON_STANDIN
NO_TORCH = "this Python has no torch" * (ON_STANDIN and not find_spec("torch"))
SANITIZE = ["compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no"]
RIVALS = os.environ.get("NIXL_PYTHON") or sys.executable

STEPS = [
    Step(
        "transfers",
        120,
        "The contract, the API and each kind of GPU memory, in two processes",
        gpu_tests("contract", "api", "paths", "vmm"),
    ),
    Step(
        "benchmark",
        90,
        "Transfers beside their ceilings: between GPUs, to pinned memory and over TCP",
        benchmark("gpu", "--request 32"),
        is_shown=True,
    ),
    Step(
        "matmul",
        45,
        "How much transfers slow down a matmul",
        benchmark("gpu_matmul", "--request 16"),
        is_shown=True,
    ),
    Step(
        "kv",
        80,
        "KV blocks through the nixl API, beside NVIDIA's NIXL if that can be imported",
        [
            *benchmark("compare/vram", "--pool 128 --sizes 512 262144"),
            "--runs=1",
            "--rivals",
            RIVALS,
        ],
        is_shown=True,
    ),
    Step("doctor", 20, "towline doctor", [BUILD / "towline", "doctor"]),
    Step("nixlbench", 75, "nixlbench's flags on GPU memory", gpu_tests("sweep_vram")),
    Step(
        "frameworks",
        45,
        "CuPy's and JAX's arrays, where those are installed",
        gpu_tests("frameworks"),
        skipped_because="CuPy and JAX need the real driver" * ON_STANDIN,
    ),
    Step(
        "primitives",
        30,
        "The device primitives",
        [BUILD / "primitives"],
        skipped_because=NO_KERNELS,
        program="primitives",
    ),
    Step(
        "views",
        30,
        "A kernel that puts through memory views, mapped and proxied",
        [BUILD / "views"],
        skipped_because=NO_KERNELS,
        program="views",
    ),
    Step(
        "experts",
        90,
        "Dispatch and combine between mapped peers, and in graphs",
        expert_tests("not unmapped"),
        caveat=ON_THE_HOST,
        skipped_because=NO_TORCH,
    ),
    Step(
        "experts-benchmark",
        60,
        "Dispatch and combine beside the floor that memory sets, and across GPUs",
        benchmark("ep_gpu"),
        is_shown=True,
        skipped_because="torch's graphs need the real driver" * ON_STANDIN,
    ),
    Step(
        "sanitize-primitives",
        30,
        "The primitives' copies under compute-sanitizer",
        [*SANITIZE, BUILD / "primitives", "cop"],
        skipped_because=NO_SANITIZER,
        program="primitives",
    ),
    Step(
        "sanitize-gather",
        60,
        "The gather kernel under compute-sanitizer",
        # Without the cache, each tensor is an allocation, whose bounds the sanitizer knows.
        [
            "env",
            "PYTORCH_NO_CUDA_MEMORY_CACHING=1",
            *SANITIZE,
            *gpu_tests("api"),
            "-k",
            "the_kernel",
        ],
        skipped_because=NO_SANITIZER,
    ),
    Step(
        "scaling",
        60,
        "Host memory's speed by cores, peers and streams",
        [*benchmark("scaling", "--pool 64m --time 50ms"), "--program", BUILD / "towline"],
        is_shown=True,
    ),
    Step(
        "experts-unmapped",
        60,
        "Dispatch and combine between unmapped peers, before torch has loaded its kernels",
        expert_tests("unmapped"),
        caveat=ON_THE_HOST,
        skipped_because=NO_TORCH,
    ),
]
