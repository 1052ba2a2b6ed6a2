"""Loading safetensors from files and from S3."""

import itertools
import json
import os

import numpy as np
import pytest
from objects_s3 import minio, proxy_to
from objects_transfers import write as put
from processes import PATIENCE, need_plugin
from weights_support import (
    MIB,
    assert_equal,
    safetensors_bytes,
    sharded_files,
    split,
    state,
    values,
    zeros_like,
)

import towline
from towline import weights

INDEX = "model.safetensors.index.json"


@pytest.fixture(autouse=True)
def plugin():
    need_plugin("safetensors")


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def loaded(agent, path, into, **keywords):
    return weights.load(agent, path, into=into, **keywords).wait(PATIENCE)


@pytest.mark.parametrize("form", ["file", "folder", "index", "indexed folder", "relative"])
def test_each_form_of_a_checkpoint(agent, tmp_path, monkeypatch, form):
    tensors = state()
    files = sharded_files(tensors)
    if form == "file":
        files = {"é weights.bin": safetensors_bytes(tensors)}
    elif form == "folder":
        del files[INDEX]
        files |= {"._model.safetensors": b"macOS", "config.json": b"{}"}
    else:
        files["consolidated.safetensors"] = safetensors_bytes(state(seed=9))
        text = json.dumps(json.loads(files[INDEX]), indent=2).replace("\n", "\r\n")
        files[INDEX] = text.encode("utf-8-sig")
    monkeypatch.chdir(write(tmp_path, files))
    path = {"file": tmp_path / "é weights.bin", "index": INDEX, "relative": "./"}.get(
        form, tmp_path
    )
    into = zeros_like(tensors)
    assert loaded(agent, path, into).version is None
    assert_equal(into, tensors)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("held", "wanted"), [("f4", "f4"), ("f4", "f2"), ("f2", "f4")])
def test_shards_and_casts(agent, tmp_path, axis, held, wanted):
    tensors = state() | {"large": values((3001, 1500), held)}
    write(tmp_path, sharded_files(tensors))
    into = split(zeros_like(tensors, np.dtype(wanted)), 1, 3, axis)
    loaded(agent, tmp_path, into)
    assert_equal(into, tensors)


def test_only_the_files_that_are_needed_are_opened_and_none_stays_open(agent, tmp_path):
    tensors = state()
    write(tmp_path, sharded_files(tensors))
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    load = loaded(agent, tmp_path, {"embed": np.zeros_like(tensors["embed"])})
    links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    assert not [link for link in links if link.startswith(str(tmp_path))]
    assert load.state == "done"
    with pytest.raises(towline.NotFoundError, match=r"00002-of.*index puts 'layer.qkv'"):
        loaded(agent, tmp_path, zeros_like({"layer.qkv": tensors["layer.qkv"]}))


def test_posting_again_reads_the_file_that_is_there_now(agent, tmp_path):
    into = zeros_like(state())
    write(tmp_path, {"model.safetensors": safetensors_bytes(state())})
    load = loaded(agent, tmp_path, into)
    write(tmp_path, {"new": safetensors_bytes({"first": values(5)} | state(seed=3))})
    (tmp_path / "new").rename(tmp_path / "model.safetensors")
    load.post().wait(PATIENCE)
    assert_equal(into, state(seed=3))


def test_a_file_that_is_written_to_during_a_load_fails_it(agent, tmp_path):
    tensors = {"w": values(4 * MIB)}
    path = write(tmp_path, {"model.safetensors": safetensors_bytes(tensors)}) / "model.safetensors"
    load, stamps = loaded(agent, path, zeros_like(tensors, np.float16)), itertools.count()

    def load_while_writing():
        for _ in range(1000):
            load.post()
            while not load.poll():
                os.utime(path, (0, next(stamps)))

    with pytest.raises(towline.StaleError, match="was written to meanwhile"):
        load_while_writing()


def changed(**fields):
    return safetensors_bytes(SOUND, lambda header: header["w"].update(fields))


SOUND = {"first": values(MIB // 4), "w": values((4, 6))}
WHOLE = safetensors_bytes(SOUND)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (WHOLE[:-1], "1 bytes too short for 'w'"),
        (WHOLE + b"\0", "1 bytes after 'w' belong to no tensor"),
        (WHOLE[:40], "gives .* as the size of its header"),
        (b"", "only 0 bytes"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is not safetensors"),
        (WHOLE[:8] + b"[" + WHOLE[9:], "its JSON is wrong at byte"),
        (WHOLE.replace(b'"first"', b'"w"    '), "duplicate object key near '\"w\"'"),
        (changed(shape=[4, 7]), "'w' has 96 bytes, and its dtype and shape need 112"),
        (changed(shape=[-4, -6]), "'w' lacks a valid"),
        (changed(shape=[1 << 62, 1 << 62]), "'w' lacks a valid"),
        (changed(dtype=4), "'w' lacks a valid"),
        (changed(data_offsets=[MIB - 4, MIB + 92]), "'w' overlaps 'first'"),
        (changed(data_offsets=[MIB + 96, MIB]), "'w' lacks a valid"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused_before_any_byte_moves(agent, tmp_path, content, message):
    into = zeros_like(SOUND)
    with pytest.raises(towline.MetadataError, match=f"model.safetensors' is damaged.*{message}"):
        loaded(agent, write(tmp_path, {"model.safetensors": content}), into)
    assert not into["first"].any()


@pytest.mark.parametrize(
    ("files", "error", "message"),
    [
        ({}, towline.NotFoundError, r"has no \*.safetensors"),
        (
            {"a.safetensors": WHOLE, "b.safetensors": WHOLE},
            towline.InvalidError,
            "'first' is in both",
        ),
        (
            {"a.safetensors": changed(dtype="F6_E2M3")},
            towline.UnsupportedError,
            "'w' in .* F6_E2M3",
        ),
        ({"a.safetensors": changed(shape=[6, 4])}, towline.InvalidError, "'w' has the shape"),
        ({"a.safetensors": changed(dtype="I32")}, towline.InvalidError, "'w' is float32 here"),
        ({"a.safetensors": WHOLE.replace(b'"w"', b'"x"')}, towline.NotFoundError, "named 'w'"),
        ({INDEX: b"{}"}, towline.MetadataError, "has no weight_map"),
        ({INDEX: b""}, towline.MetadataError, "its JSON is wrong"),
        ({INDEX: b'{"weight_map": {"w": "../a"}}'}, towline.MetadataError, "for 'w' it names no"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(agent, tmp_path, files, error, message):
    into = zeros_like(SOUND)
    with pytest.raises(error, match=message):
        loaded(agent, write(tmp_path, files), into)
    assert not into["first"].any()


def test_a_missing_path_is_named(agent, tmp_path):
    with pytest.raises(towline.NotFoundError, match=r"the load of '.*absent' .*No such file"):
        loaded(agent, tmp_path / "absent", {})


@pytest.mark.objects
def test_loading_from_s3(agent, monkeypatch):
    tensors = state() | {"large": values((3001, 1500))}
    files = {f"runs/7/{name}": content for name, content in sharded_files(tensors).items()}
    files["one/model.safetensors"] = safetensors_bytes(tensors)
    with minio() as options, agent.open_store("s3", **options) as store:
        for key, content in files.items():
            with store.register(key, len(content), write=True) as item:
                agent.write(agent.register(content), into=item).wait(PATIENCE)
        for path, axis, cast in [("runs/7", 0, None), ("runs/7/", 1, None), ("one", 1, np.float16)]:
            into = split(zeros_like(tensors, cast), 2, 3, axis)
            loaded(agent, path, into, store=store)
            assert_equal(into, tensors)
        with pytest.raises(towline.NotFoundError, match="under that prefix"):
            loaded(agent, "runs", into, store=store)

        monkeypatch.setenv("AWS_ENDPOINT_URL", options["endpoint"])
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", options["access_key"])
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", options["secret_key"])
        into = zeros_like(tensors)
        loaded(agent, f"s3://{options['bucket']}/one/model.safetensors", into)
        assert_equal(into, tensors)


@pytest.mark.objects
def test_an_object_that_is_replaced_after_its_header_was_read_fails_the_load(agent):
    old, new = (np.frombuffer(safetensors_bytes(state(seed=seed)), np.uint8) for seed in (0, 1))
    with (
        minio() as options,
        proxy_to(options["endpoint"]) as proxy,
        agent.open_store("s3", **options | {"endpoint": proxy.url}) as store,
    ):

        def answer_then_replace(request, answer):
            reply = answer(request)
            if request.headers["Range"].startswith("bytes=8-"):
                put(agent, store, "model", new)
            return reply

        put(agent, store, "model", old)
        proxy.inject(answer_then_replace, "GET", "model", times=8)
        with pytest.raises(towline.StorageError, match="replaced while it was being read"):
            loaded(agent, "model", zeros_like(state()), store=store)
