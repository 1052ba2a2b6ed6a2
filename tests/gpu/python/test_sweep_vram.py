"""`towline bench` with nixlbench's VRAM."""

import os

import pytest
from sweeps import PROGRAM, complaint, measure

pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason=f"needs {PROGRAM}; `pip install .`")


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


@pytest.mark.skipif(not os.environ.get("GPU_STANDIN"), reason="needs exactly two GPUs")
@pytest.mark.parametrize("mode", ["SG", "MG"])
def test_each_device_is_a_gpu(mode):
    flags = f"--initiator_seg_type VRAM --target_seg_type VRAM --scheme onetomany --mode {mode}"
    assert measure(f"{flags} --num_target_dev 2")[0]["transfers"] == 16
    assert "GPU 2" in complaint(f"{flags} --num_target_dev 3")
