"""Dynamo's Rust front end decodes images, and a Python worker reads them out of its memory."""

import base64
import contextlib
import io
import json
import os
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest
from checks import PATIENCE, assert_runs_on_towline, eventually, library_dir
from PIL import Image

PORT = 8000  # the namespace is ours
TEMPLATE = """
{%- for message in messages %}{% for part in message.content %}
{%- if part.type == 'text' %}{{ part.text }}{% else %}<image>{% endif %}
{%- endfor %}{% endfor %}
"""


def ask(path, body=None):
    data = body and json.dumps(body).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{PORT}/v1/{path}", data, headers)
    with urllib.request.urlopen(request, timeout=PATIENCE) as response:
        return json.load(response)


def has_model(processes):
    assert all(process.poll() is None for process in processes), "a server ended; see its log"
    with contextlib.suppress(OSError):
        return ask("models")["data"]


def show(pixels):
    png = io.BytesIO()
    Image.fromarray(pixels).save(png, "PNG")
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    parts = [{"type": "text", "text": "Look."}, {"type": "image_url", "image_url": {"url": url}}]
    body = {"model": "images", "messages": [{"role": "user", "content": parts}], "max_tokens": 2}
    return ask("chat/completions", body)["choices"][0]["finish_reason"]


@pytest.fixture(params=["shm", "tcp"])
def received(request, tmp_path):
    """Starts both servers, and gives the folder of the images that the worker has read."""
    (template := tmp_path / "chat.jinja").write_text(TEMPLATE)
    (folder := tmp_path / "images").mkdir()
    environment = {
        **os.environ,
        "DYN_DISCOVERY_BACKEND": "file",
        "DYN_FILE_KV": str(tmp_path / "discovery"),
        "DYN_EVENT_PLANE": "zmq",
        "HF_HUB_OFFLINE": "1",
        "LD_LIBRARY_PATH": str(library_dir()),
        "TOWLINE_TRANSPORTS": request.param,
    }
    worker = Path(__file__).with_name("dynamo_image_worker.py")
    commands = {
        "frontend": ["-m", "dynamo.frontend", "--http-host=127.0.0.1", f"--http-port={PORT}"],
        "worker": [worker, os.environ["INTEROP_MODEL"], template, folder],
    }
    with contextlib.ExitStack() as stack:
        processes = []
        for name, command in commands.items():
            log = stack.enter_context(open(tmp_path / f"{name}.log", "w"))
            process = subprocess.Popen(
                [sys.executable, *command], env=environment, stdout=log, stderr=log
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        eventually(lambda: has_model(processes))
        yield folder
        for process in processes:
            assert_runs_on_towline(process.pid)


def test_every_image_arrives_intact(received):
    random = numpy.random.default_rng(0)
    images = [random.integers(256, size=(32 + 8 * i, 200, 3), dtype=numpy.uint8) for i in range(48)]
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(show, images)) == {"stop"}
    copies = sorted(map(numpy.load, received.iterdir()), key=len)
    for copy, image in zip(copies, images, strict=True):
        assert numpy.array_equal(copy, image)
