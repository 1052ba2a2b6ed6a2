"""A C++ client, built as users build one, beside the `nixl` package."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from nixl_support import descs_of, until

import towline
from nixl._api import nixl_agent, nixl_agent_config

LIBRARIES = Path(towline.__file__).with_name("plugins") / "nixl"
SIZE = 1 << 16  # of the client's pool


@pytest.fixture
def client(tmp_path):
    if not (LIBRARIES / "libnixl.so").exists():
        pytest.skip("this build has no libnixl.so")
    for tool in ("c++", "pkg-config"):
        if not shutil.which(tool):
            pytest.skip(f"there is no {tool} to build the client with")
    search = os.environ | {"PKG_CONFIG_PATH": str(LIBRARIES / "pkgconfig")}
    flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "nixl"], env=search)
    source, program = Path(__file__).with_name("nixl_cxx_peer.cpp"), tmp_path / "client"
    command = ["c++", "-std=c++17", source, "-o", program, f"-Wl,-rpath,{LIBRARIES}"]
    subprocess.run(command + shlex.split(flags.decode()), check=True)
    return program


def test_cxx_and_python_load_each_others_metadata_and_move_data(client):
    agent = nixl_agent("python", nixl_agent_config())
    original = np.random.default_rng(0).integers(0, 256, SIZE, np.uint8)
    pool = original.copy()
    agent.register_memory(descs_of(pool, ""), "DRAM")

    command = [client, agent.get_agent_metadata().hex(), str(pool.ctypes.data)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as cxx:
        try:
            metadata, address = cxx.stdout.readline().split()
            assert until(agent.get_new_notifs) == {"cxx": [b"reversed"]}
            assert np.array_equal(pool, original[::-1])

            pool[:] = 0
            agent.add_remote_agent(bytes.fromhex(metadata))
            ours = agent.get_xfer_descs(descs_of(pool), "DRAM")
            theirs = agent.get_xfer_descs([(int(address), SIZE, 0)], "DRAM")
            request = agent.initialize_xfer("READ", ours, theirs, "cxx", b"read")
            agent.transfer(request)
            until(lambda: agent.check_xfer_state(request) == "DONE")
            assert np.array_equal(pool, original[::-1])
            assert cxx.stdout.readline() == "read\n"
            cxx.stdin.close()
            assert cxx.wait() == 0
        finally:
            cxx.kill()
