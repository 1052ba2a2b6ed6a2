"""`towline bench` with nixlbench's flags, between processes that it starts and on storage."""

import csv
import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from objects_azure import azure_mock
from objects_s3 import boto_client, minio
from remote import PATIENCE
from sweeps import LONG, PROGRAM, command, complaint, measure, run

TIMES = [f"{kind} {phase} (us)" for phase in ("Prep", "Post", "Tx") for kind in ("Avg", "P99")]
SECRET = "hunter2-hunter2"


def table(flags):
    lines = run(flags).stdout.splitlines()
    assert lines[-1] == "Every byte was verified."
    return re.split(r"  +", lines[2]), [list(map(float, line.split())) for line in lines[4:-2]]


def test_the_table_has_nixlbenchs_columns_and_steps():
    titles, rows = table("--start_block_size 3000 --start_batch_size 3 --max_batch_size 11")
    assert titles == ["Block Size (B)", "Batch Size", "B/W (GB/Sec)", "Avg Lat. (us)", *TIMES]
    assert [row[:2] for row in rows] == [[3000, 3], [3000, 6], [6000, 3], [6000, 6]]
    assert {len(row) for row in rows} == {len(titles)}


def test_several_pairs_get_nixlbenchs_two_more_columns():
    titles, rows = table("--num_initiator_dev 2 --num_target_dev 2")
    assert titles[3:5] == ["Aggregate B/W (GB/Sec)", "Network Util (%)"]
    assert {len(row) for row in rows} == {len(titles)}


@pytest.mark.parametrize(("mode", "operation"), [("SG", "READ"), ("SG", "WRITE"), ("MG", "WRITE")])
@pytest.mark.parametrize(
    ("scheme", "initiators", "targets"),
    [("pairwise", 2, 2), ("manytoone", 3, 1), ("onetomany", 1, 3), ("tp", 2, 4), ("tp", 4, 2)],
)
def test_schemes(scheme, initiators, targets, mode, operation):
    row, _ = measure(
        f"--scheme {scheme} --num_initiator_dev {initiators} --num_target_dev {targets} "
        f"--mode {mode} --op_type {operation} --num_threads 2 --pipeline_depth 2"
    )
    assert (row["operation"], row["transfers"]) == (operation, 8 * max(initiators, targets))
    assert row["gb_per_s"] == pytest.approx(row["transfers"] * 4096 / row["seconds"] / 1e9, 1e-3)


@pytest.mark.parametrize(
    "flags",
    [
        "--recreate_xfer",
        "--prepared_xfer --recreate_xfer --max_batch_size 4",
        "--total_buffer_size 24579 --num_threads 3 --warmup_iter 0",
        "--num_iter 1 --pipeline_depth 4 --progress_threads 2 --enable_pt",
        "--backend LIBFABRIC --device_list lo",
    ],
)
def test_ways_to_post(transport, flags):
    assert {row["transport"] for row in measure(flags)} == {transport}


def test_large_blocks_get_fewer_iterations():
    rows = measure("--start_block_size 1m --max_block_size 2m --large_blk_iter_ftr 4")
    assert [row["transfers"] for row in rows] == [8, 2]


def test_targets_run_through_the_peer_command(tmp_path):
    peer = f"echo >> {tmp_path}/started; {PROGRAM}"
    measure("--scheme onetomany --num_target_dev 2", "--peer", peer)
    assert (tmp_path / "started").read_text() == "\n\n"
    assert "has ended" in complaint("--peer false")


def test_a_partner_that_dies_ends_the_run():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command(LONG), **pipes) as bench:
        bench.stdout.readline()
        partner = Path(f"/proc/{bench.pid}/task/{bench.pid}/children").read_text()
        os.kill(int(partner), signal.SIGKILL)
        assert re.search("rank 1|target-0", bench.communicate(timeout=PATIENCE)[1])
    assert bench.returncode == 1


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ("-op_type=read", "op_type", "READ"),
        ("--max-block_size 16KiB", "max_block_size", 16384),
        ("-NUM_ITER 3", "num_iter", 3),
        ("--nocheck_consistency", "check_consistency", False),
        ("--no-check-consistency", "check_consistency", False),
        ("--check_consistency=false", "check_consistency", False),
        ("--check_consistency 0", "check_consistency", False),
        ("--recreate_xfer=True", "recreate_xfer", True),
        ("--runtime_type ETCD --use_localized -1 --enable_vmm=0 --etcd_endpoints=", "mode", "SG"),
    ],
)
def test_flags_are_spelled_as_for_gflags(flags, name, value):
    document = json.loads(run(flags, "--json").stdout)
    assert document["settings"][name] == value
    assert document["verified"] == document["settings"]["check_consistency"]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--backend GUSLI", "--backend: 'GUSLI' is not supported; choose from UCX"),
        ("--op_type QUERY", "--op_type: 'QUERY'"),
        ("--posix_api_type SPDK", "--posix_api_type: 'SPDK'"),
        ("--enable_vmm", "--enable_vmm is not supported"),
        ("--runtime_type ASIO", "--runtime_type other than ETCD is not supported"),
        ("--config_file a.toml", "--config_file is not supported"),
        ("--num_iter 0", "--num_iter: '0' is not a whole number"),
        ("--start_block_size 0", "--start_block_size: the least"),
        ("--start_block_size 16k", "above --max_block_size"),
        ("--total_buffer_size 8k --num_threads 2", "--total_buffer_size must be at least 16384"),
        ("--max_block_size 4000000000G", "beyond any memory"),
        ("--max_block_size 1g --max_batch_size 16", "--total_buffer_size must be at least"),
        ("--total_buffer_size 1000000G", "lower --total_buffer_size"),
        ("--num_target_dev 2", "pairwise needs"),
        ("--scheme manytoone --num_target_dev 2", "needs --num_target_dev 1"),
        ("--scheme onetomany --num_initiator_dev 2", "needs --num_initiator_dev 1"),
        ("--scheme tp --num_initiator_dev 2 --num_target_dev 3", "to divide the other"),
        ("--target_seg_type FILE", "needs a --backend for storage"),
        ("--backend OBJ", "needs --obj_bucket_name"),
        ("--backend POSIX --filenames a,b --num_files 3", "must name --num_files"),
        ("--check_consistency=maybe", "takes true or false"),
        ("--nonum_iter 3", "'--nonum_iter' is not an option"),
        ("--benchmark_group \udcff", "UTF-8"),
        ("--sizes 4k", "--sizes does not go with nixlbench's flags"),
        ("--json --csv", "choose one"),
        (f"--obj_secret_kye={SECRET}", "'--obj_secret_kye' is not an option"),
        (f"--obj_secret_key= {SECRET}", "a stray word follows --obj_secret_key"),
        (f"--backend --obj_secret_key={SECRET}", "--backend needs a value"),
    ],
)
def test_a_bad_flag_is_named(flags, named):
    message = complaint(flags, status=2)
    assert named in message
    assert SECRET not in message


def test_what_the_machine_lacks_is_named(monkeypatch):
    assert "--device_list nonesuch0" in complaint("--device_list nonesuch0")
    assert "'/nonesuch'" in complaint("--backend POSIX --filepath /nonesuch")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "")
    assert "rank 1: --target_seg_type VRAM" in complaint("--target_seg_type VRAM")


def test_each_process_takes_its_own_device():
    message = complaint("--scheme onetomany --num_target_dev 2 --device_list lo,nonesuch0")
    assert "rank" not in message  # the only initiator takes the whole list
    message = complaint("--num_initiator_dev 2 --num_target_dev 2 --device_list lo,nonesuch0")
    assert "rank 1: with --device_list" in message


@pytest.mark.parametrize(("group", "in_csv"), [('a,"é" \\', 'a,"é" \\'), ("=1+1", "'=1+1")])
def test_the_group_stays_text(group, in_csv):
    row, _ = measure("--benchmark_group", group)
    lines = list(csv.DictReader(run("--csv --benchmark_group", group).stdout.splitlines()))
    assert row["group"] == group
    assert [(line["group"], list(line)) for line in lines] == [(in_csv, list(row))] * 2


@pytest.mark.parametrize("operation", ["READ", "WRITE"])
@pytest.mark.parametrize(
    "flags",
    [
        "--backend POSIX --target_seg_type FILE --num_files 3 --num_threads 2 --max_batch_size 4",
        "--backend POSIX --storage_enable_direct --start_block_size 2048",
        "--backend GDS_MT --gds_mt_num_threads 2 --num_initiator_dev 2",
    ],
)
def test_files(tmp_path, flags, operation):
    if "direct" in flags and "for direct I/O" in run(flags, "--filepath", tmp_path).stderr:
        pytest.skip("the temporary folder does not support O_DIRECT")
    rows = measure(flags, "--op_type", operation, "--filepath", tmp_path)
    assert {row["transport"] for row in rows} == {"file"}
    assert not list(tmp_path.iterdir())


def test_a_read_never_changes_a_named_file(tmp_path):
    mine, data = tmp_path / "mine", os.urandom(8192)
    mine.write_bytes(data)
    read = "--backend POSIX --op_type READ --filenames"
    assert "would overwrite" in complaint(read, mine)
    assert "needs 16384 bytes" in complaint(read, mine, "--num_threads=2", "--nocheck_consistency")
    assert "all must exist" in complaint(read, f"{tmp_path}/new,{mine}")
    assert run(read, mine, "--nocheck_consistency").returncode == 0
    measure(read, tmp_path / "new")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == {mine: data}


def test_only_an_explicit_write_overwrites_a_named_file(tmp_path):
    mine = tmp_path / "mine"
    mine.write_bytes(b"precious")
    assert "give --op_type WRITE" in complaint("--backend POSIX --filenames", mine)
    assert mine.read_bytes() == b"precious"
    measure("--backend POSIX --op_type WRITE --filenames", mine)


def test_wrong_bytes_fail_the_run(tmp_path):
    twice = tmp_path / "twice"
    twice.touch()
    result = run("--backend POSIX --max_batch_size 2 --csv --filenames", f"{twice},{twice}")
    assert (result.returncode, len(result.stdout.splitlines())) == (1, 2)
    assert "2 blocks of 4096 bytes left WRONG BYTES" in result.stderr


@pytest.mark.objects
def test_s3():
    with minio() as server:
        flags = (
            f"--backend OBJ --obj_bucket_name {server['bucket']} --max_batch_size 2 "
            f"--obj_endpoint_override {server['endpoint'].removeprefix('http://')} "
            f"--obj_access_key {server['access_key']} --benchmark_group g --obj_secret_key"
        )
        for operation in ("READ", "WRITE"):
            rows = measure(flags, server["secret_key"], "--op_type", operation)
            assert [row["transport"] for row in rows] == ["s3"] * 4
        stored = boto_client(server).list_objects_v2(Bucket=server["bucket"])["Contents"]
        assert [item["Key"] for item in stored] == ["towline-bench/g/0", "towline-bench/g/1"]
        refused = run(flags, SECRET, "--obj_session_token", SECRET)
    assert refused.returncode == 1
    assert SECRET not in refused.stdout + refused.stderr


@pytest.mark.objects
def test_azure():
    with azure_mock() as server:
        account = f"AccountName={server['account_name']};AccountKey={server['account_key']}"
        rows = measure(
            f"--backend AZURE_BLOB --azure_blob_container_name {server['container']} "
            f"--azure_blob_account_url {server['account_url']} "
            f"--azure_blob_connection_string {account}"
        )
    assert [row["transport"] for row in rows] == ["azure"] * 2
