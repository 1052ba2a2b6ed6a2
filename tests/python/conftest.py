import os
import re
import shutil
import signal

import pytest
from hypothesis import settings
from nixl_support import Pair, start_target
from processes import Remote, need_plugin

import towline

for variable in [name for name in os.environ if name.startswith(("TOWLINE_", "NIXL_", "UCX_"))]:
    del os.environ[variable]
os.environ["TOWLINE_INTERFACES"] = "lo"
# Tests freeze a peer to keep a READ running, which must not depend on how busy the machine is.
os.environ["TOWLINE_CMA"] = "off"
# Or numpy starts a spinning thread for each core, in every process that a test starts.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
# A shell starts its background jobs with this signal ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    for marker, plugin in [("objects", "objects"), ("cluster", "etcd")]:
        if item.get_closest_marker(marker):
            need_plugin(plugin)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    """With apt, the build fetches what plugins need, so a skip for a missing one is a failure."""
    report = yield
    reason = str(call.excinfo.value) if report.skipped and call.excinfo else ""
    if re.search(r"has no \w+ plugin|cannot load the \w+ plugin", reason) and shutil.which(
        "apt-get"
    ):
        report.outcome, report.longrepr = "failed", f"{reason}; with apt, it should have been built"
    return report


@pytest.fixture(params=["shm", "tcp"])
def transport(request, monkeypatch):
    monkeypatch.setenv("TOWLINE_TRANSPORTS", request.param)
    return request.param


@pytest.fixture
def agent():
    with towline.Agent("near") as near:
        yield near


@pytest.fixture
def remote():
    """Another process with an agent "far", and a region "pool" of `pattern(POOL_SIZE)`."""
    with Remote() as process:
        yield process


@pytest.fixture
def peer(agent, remote):
    return agent.connect(remote.evaluate("agent.metadata()"))


@pytest.fixture
def pair():
    with start_target() as target:
        yield Pair(target, capture_telemetry=True)
