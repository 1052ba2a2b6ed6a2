"""The C suite for stores, NIXL's object backends and the benchmark, on each object store."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from objects_azure import azure_mock
from objects_s3 import minio
from test_nixl_storage import PAGE, Client, check_two_names_under_one_id

import nixl

pytestmark = pytest.mark.objects

BUILD = Path(__file__).parents[2] / "build"


@pytest.fixture(scope="module", params=["s3", "azure"])
def server(request):
    with (minio if request.param == "s3" else azure_mock)() as options:
        yield request.param, options


@pytest.mark.parametrize("build", ["dev", "asan", "tsan"])
def test_the_contract(server, build, tmp_path, monkeypatch):
    program = BUILD / build / "tests/c/stores_contract"
    if not program.exists():
        pytest.skip(f"{program} has not been built; `make test-all` does that")
    kind, options = server
    settings = [f"{name}={value}" for name, value in options.items()]
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0")  # see c/CMakeLists.txt
    result = subprocess.run(
        [program, kind, *settings], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_benchmark(server):
    kind, options = server
    spec = ",".join([kind, *(f"{name}={value}" for name, value in options.items())])
    flags = ["--store", spec, "--sizes", "1m", "--pool", "16m", "--time", "0", "--json"]
    output = subprocess.check_output([Path(sys.executable).with_name("towline"), "bench", *flags])
    assert [row["path"] for row in json.loads(output)["results"]] == [kind, kind]


@pytest.fixture
def objects(server):
    kind, options = server
    if kind == "azure":
        return Client("AZURE_BLOB", "OBJ", options | {"container_name": options["container"]})
    scheme, _, address = options["endpoint"].partition("://")
    given = {"endpoint_override": address, "scheme": scheme, "num_threads": "4"}
    return Client("OBJ", "OBJ", options | given)


def test_nixl_writes_queries_and_reads_objects(objects):
    expected, rows = objects.pool.copy(), [(0, PAGE, number) for number in (5, 6)]
    objects.register(*((*row, f"key {row[2]}+") for row in rows), (0, PAGE, 7, "never written"))
    objects.move("WRITE", [0, 1], rows)
    assert objects.query("key 5+", "never written") == [{"size": str(PAGE)}, None]
    objects.move("READ", [3, 2], rows)
    assert np.array_equal(objects.pool[[3, 2]], expected[:2])
    with pytest.raises(nixl.nixlBackendError):
        objects.move("READ", [0], [(0, PAGE, 7)])


@pytest.mark.parametrize("server", ["s3"], indirect=True)
@pytest.mark.parametrize("key", ["/lead/ing", "twice//over"])
def test_nixl_drops_the_empty_segments_of_an_s3_key(objects, key):
    objects.register((0, PAGE, 1, key))
    objects.move("WRITE", [0], [(0, PAGE, 1)])
    tidy = "/".join(filter(None, key.split("/")))
    assert objects.query(key, tidy) == [{"size": str(PAGE)}] * 2


def test_nixl_with_two_keys_under_one_id(objects):
    check_two_names_under_one_id(objects, "dropped", "kept")
    assert objects.query("dropped", "kept") == [None, {"size": str(PAGE)}]
