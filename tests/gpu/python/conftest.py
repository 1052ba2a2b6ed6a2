import os

import pytest
from pair import ALLOCATORS, PATHS, Pair, start_process

for variable in [name for name in os.environ if name.startswith(("TOWLINE_", "NIXL_", "UCX_"))]:
    del os.environ[variable]
os.environ["TOWLINE_INTERFACES"] = "lo"


@pytest.fixture(scope="session")
def processes():
    """One for each allocator, because starting torch is slow."""
    started = {allocator: start_process(allocator) for allocator in ALLOCATORS}
    yield started
    for process in started.values():
        process.__exit__()


@pytest.fixture(params=PATHS)
def pair(request, processes):
    with Pair(request.param, processes[PATHS[request.param].allocator]) as opened:
        yield opened


@pytest.fixture
def mapped_pair(processes):
    with Pair("ipc", processes["caching"]) as opened:
        yield opened
