"""Programs and bindings from NVIDIA's wheels, unmodified, on our libnixl.so."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from checks import PATIENCE, library_dir

HERE = Path(__file__).parent
WHEELS = sorted(Path(os.environ["INTEROP_DOWNLOADS"], "index").glob("nixl_cu12-*.whl"))
assert WHEELS, "INTEROP_DOWNLOADS has none of NVIDIA's wheels"
THEIR_LIBRARIES = ".nixl_cu12.mesonpy.libs"
REPLACED = {"libnixl.so", "libnixl_build.so", "libnixl_common.so", "libserdes.so"}


@pytest.fixture(scope="module", params=WHEELS, ids=lambda wheel: wheel.name.split("-")[1])
def release(request, tmp_path_factory):
    """The wheel, unpacked without the libraries that ours replace, so that none can be loaded."""
    folder = tmp_path_factory.mktemp("release")
    with zipfile.ZipFile(request.param) as wheel:
        wheel.extractall(
            folder, [name for name in wheel.namelist() if Path(name).name not in REPLACED]
        )
    return folder


def output_of(release, *command, **variables):
    path = f"{library_dir()}:{release / THEIR_LIBRARIES}"
    environment = {**os.environ, "LD_LIBRARY_PATH": path, **variables}
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_nixl_example(release, transport):
    program = release / "nixl_cu12.scripts/nixl_example"
    program.chmod(0o755)
    assert "Test done" in output_of(release, program, TOWLINE_TRANSPORTS=transport)


def test_their_python_bindings_trade_with_our_package(release):
    assert "all data matched" in output_of(
        release, sys.executable, HERE / "nvidia_bindings.py", release
    )


def test_their_c_library_resolves_and_makes_an_agent(release):
    script = """
import ctypes, os, sys
library, agent = ctypes.CDLL(sys.argv[1], os.RTLD_NOW), ctypes.c_void_p()
print(library.nixl_capi_create_agent(b"c", ctypes.byref(agent)))
print(library.nixl_capi_destroy_agent(agent))
"""
    library = release / THEIR_LIBRARIES / "libnixl_capi.so"
    assert output_of(release, sys.executable, "-c", script, library) == "0\n0\n"
