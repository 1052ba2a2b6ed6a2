"""CuPy's and JAX's own arrays, where those are installed. Each gets a process without torch."""

from importlib.util import find_spec

import pytest
from arrays import ON_STANDIN
from remote import Process

pytestmark = pytest.mark.skipif(ON_STANDIN, reason="needs a real GPU")

SIZE = 1 << 20
EXPECTED = bytes(range(256)) * (SIZE // 256)
SET_UP = f"""
import numpy, towline
agent, values, copy = towline.Agent('near'), numpy.arange({SIZE}).astype('u1'), bytearray({SIZE})
"""


def start(framework):
    if not find_spec(framework):
        pytest.skip(f"{framework} is not installed")
    return Process(f"import {framework}{SET_UP}", XLA_PYTHON_CLIENT_PREALLOCATE="false")


def test_cupy_arrays_move_after_cupys_current_stream():
    with start("cupy") as process:
        process.execute(
            "with cupy.cuda.Stream(non_blocking=True):\n"
            "    source, destination = cupy.asarray(values), cupy.empty(values.size, 'u1')\n"
            "    agent.copy(agent.register(source), agent.register(destination)).wait(PATIENCE)\n"
            "    copy = destination.get().tobytes()\n"
        )
        assert process.evaluate("copy == expected", expected=EXPECTED)


def test_jax_arrays_are_read_only_sources():
    with start("jax") as process:
        if process.evaluate("jax.default_backend()") != "gpu":
            pytest.skip("this JAX does not use the GPU")
        process.execute("region = agent.register(jax.device_put(values))")
        assert process.evaluate("region.gpu, region.read_only") == (0, True)
        process.execute("agent.copy(region, agent.register(copy)).wait(PATIENCE)")
        assert process.evaluate("copy == expected", expected=EXPECTED)
