"""`towline bench` with nixlbench's VRAM."""

import os
from pathlib import Path

import pytest
import sweeps
from arrays import gpu_count
from sweeps import complaint, measure

# `make gpu-check` installs nothing, so its program is not beside Python.
PROGRAM = Path(os.environ.get("GPU_CHECK_PROGRAM", sweeps.PROGRAM))

pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason=f"needs {PROGRAM}; `pip install .`")


@pytest.fixture(autouse=True)
def _program(monkeypatch):
    monkeypatch.setattr(sweeps, "PROGRAM", PROGRAM)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("operation", ["READ", "WRITE"])
@pytest.mark.parametrize("memories", ["VRAM VRAM", "VRAM DRAM", "DRAM VRAM"])
def test_between_processes(memories, operation, transport, monkeypatch):
    monkeypatch.setenv("TOWLINE_TRANSPORTS", transport)
    flags = "--initiator_seg_type {} --target_seg_type {}".format(*memories.split())
    assert len(measure(f"{flags} --op_type {operation} --max_batch_size 2 --num_threads 2")) == 4


@pytest.mark.parametrize("operation", ["READ", "WRITE"])
@pytest.mark.parametrize("backend", ["POSIX", "GDS"])
def test_with_files(backend, operation, tmp_path):
    flags = f"--backend {backend} --initiator_seg_type VRAM --op_type {operation} --filepath"
    assert len(measure(flags, tmp_path)) == 2


@pytest.mark.parametrize("mode", ["SG", "MG"])
def test_each_device_is_a_gpu(mode):
    flags = f"--initiator_seg_type VRAM --target_seg_type VRAM --scheme onetomany --mode {mode}"
    count = gpu_count()
    assert measure(f"{flags} --num_target_dev {count}")[0]["transfers"] == 8 * count
    assert f"GPU {count}" in complaint(f"{flags} --num_target_dev {count + 1}")
