"""S3's multipart uploads, addresses and signatures, against MinIO and botocore."""

import contextlib
import hashlib
import json
import socket
import uuid
from dataclasses import replace
from urllib.parse import unquote

import numpy as np
import objects_http as http
import pytest
from objects_s3 import boto_client, botocore_agrees, minio, openid_provider, proxy_to, signed_as
from objects_transfers import MIB, read, round_trips, start_write, write
from processes import PATIENCE, pattern

import towline

pytestmark = pytest.mark.objects

TWO_PARTS = pattern(5 * MIB + 1)


@pytest.fixture(scope="module")
def options():
    with minio() as running:
        yield {**running, "part_size": "5MiB"}


@pytest.fixture(scope="module")
def boto(options):
    with contextlib.closing(boto_client(options)) as client:
        yield client


@pytest.fixture
def proxy(options):
    with proxy_to(options["endpoint"]) as server:
        yield server


@pytest.fixture
def store(agent, options, proxy):
    with agent.open_store("s3", **{**options, "endpoint": proxy.url}) as opened:
        yield opened


@pytest.fixture
def key():
    return uuid.uuid4().hex


def uploads(boto, key):
    return boto.list_multipart_uploads(Bucket="bucket", Prefix=key).get("Uploads", [])


@pytest.mark.parametrize("name", ["plain", "a b+c%2F?d#é"])
def test_boto_reads_what_towline_wrote_and_back(agent, options, boto, name):
    store = agent.open_store("s3", **options)
    write(agent, store, name, TWO_PARTS)
    assert boto.get_object(Bucket="bucket", Key=name)["Body"].read() == TWO_PARTS.tobytes()
    boto.put_object(Bucket="bucket", Key=name, Body=b"from boto")
    assert read(agent, store, name, 9).tobytes() == b"from boto"


def test_an_empty_object_is_no_miss(agent, store, boto, key):
    boto.put_object(Bucket="bucket", Key=key, Body=b"")
    assert store.query([key]) == [0]
    with pytest.raises(towline.RangeError, match=key):
        read(agent, store, key, 1)


def test_minios_own_refusals_keep_their_cause(agent, options, key):
    store = agent.open_store("s3", **{**options, "secret_key": "not the secret"})
    with pytest.raises(towline.DeniedError, match="SignatureDoesNotMatch"):
        write(agent, store, key, pattern(5 * MIB))
    with pytest.raises(towline.StorageError, match="NoSuchBucket"):
        agent.open_store("s3", **{**options, "bucket": "absent"}).query([key])


def test_every_request_is_as_aws_wants_it(agent, proxy, store, key):
    proxy.inject(http.refuse(503), "PUT")
    proxy.inject(http.cut_body, "GET")
    assert round_trips(agent, store, f"{key} +é", TWO_PARTS)
    assert store.query(["absent"]) == [None]
    proxy.inject(http.refuse(400), "PUT")
    with pytest.raises(towline.StorageError):
        write(agent, store, key, TWO_PARTS)
    store.close()
    assert {r.method for r in proxy.requests} == {"GET", "HEAD", "PUT", "POST", "DELETE"}
    for request in proxy.requests:
        assert botocore_agrees(request)
        assert not botocore_agrees(request, "another secret")
        digest = hashlib.sha256(request.body).hexdigest()
        stated = request.headers["x-amz-content-sha256"]
        assert stated == ("UNSIGNED-PAYLOAD" if request.method == "PUT" else digest)
        assert "Transfer-Encoding" not in request.headers
        assert ("Content-Length" in request.headers) == (request.method in ["PUT", "POST"])


@pytest.mark.parametrize(
    "name", ["..", "a/../b", "./a", "a//b", "/a", "a/", "a\\b", "a\r\nb", " a"]
)
def test_keys_that_minio_refuses_go_out_unchanged(agent, proxy, store, name):
    proxy.inject(lambda request, answer: http.Reply(), "PUT")
    write(agent, store, name, pattern(1))
    [request] = proxy.requests
    assert unquote(request.target) == f"/bucket/{name}"
    assert botocore_agrees(request)


def test_virtual_addressing_puts_the_bucket_in_the_host(agent, options, proxy, key):
    host = f"s3.localhost:{proxy.server_port}"
    changes = {"endpoint": f"HTTP://{host.upper()}/", "addressing": " Virtual "}
    assert round_trips(agent, agent.open_store("s3", **options | changes), key, TWO_PARTS)
    assert {(r.headers["Host"], r.path) for r in proxy.requests} == {(f"bucket.{host}", f"/{key}")}


def _keep_alive_first(request, answer):
    reply = answer(request)
    return http.Reply(200, {}, b" " * 20000 + reply.body)


@pytest.mark.parametrize(
    "faults",
    [
        [http.refuse(200, "InternalError")],
        [lambda request, answer: http.Reply(200, {}, b"  \n")],
        [http.refuse(409, "OperationAborted")],
        [http.lose_answer],
        [http.refuse(503), http.lose_answer],
        [http.cut_body],
        [_keep_alive_first],
    ],
)
def test_an_upload_completes_despite_a_troubled_answer(agent, proxy, store, boto, key, faults):
    for fault in faults:
        proxy.inject(fault, "POST", "uploadId")
    assert round_trips(agent, store, key, TWO_PARTS)
    assert not proxy.faults
    assert not uploads(boto, key)


@pytest.mark.parametrize(
    ("method", "status", "code"),
    [("POST", 200, "InvalidPart"), ("POST", 404, "NoSuchUpload"), ("PUT", 400, "EntityTooLarge")],
)
def test_a_failed_upload_leaves_the_old_object(
    agent, proxy, store, boto, key, method, status, code
):
    write(agent, store, key, TWO_PARTS)
    proxy.inject(http.refuse(status, code), method, "uploadId")
    proxy.inject(http.refuse(503), "DELETE")
    with pytest.raises(towline.StorageError, match=f"{key}: .*{code}"):
        write(agent, store, key, pattern(len(TWO_PARTS), seed=1))
    store.close()
    assert not uploads(boto, key)
    assert boto.get_object(Bucket="bucket", Key=key)["Body"].read() == TWO_PARTS.tobytes()


@pytest.mark.parametrize(
    "element",
    [
        "<UploadId>a&amp;&#98;</UploadId>",
        '<UploadId xmlns="urn:x"><![CDATA[a&b]]></UploadId>',
        "<!-- <UploadId>old</UploadId> --><UploadId>a&amp;b</UploadId>",
        "<Key>&#x1;&#2;\x03</Key><UploadId>a&amp;b</UploadId>",
    ],
)
def test_an_upload_id_is_read_as_xml(agent, proxy, store, key, element):
    body = f'\ufeff<?xml version="1.0"?><Result>{element}</Result>'.encode()
    proxy.inject(lambda request, answer: http.Reply(200, {}, body), "POST", "uploads=")
    with pytest.raises(towline.StorageError):
        write(agent, store, key, TWO_PARTS)
    assert {request.query["uploadId"] for request in proxy.seen("PUT")} == {"a&b"}


@pytest.mark.parametrize("code", ["&code;", "NoSuchKey"])
def test_a_reply_with_a_document_type_is_not_read(agent, proxy, store, key, code):
    body = f'<!DOCTYPE Error [<!ENTITY code "NoSuchKey">]><Error><Code>{code}</Code></Error>'
    proxy.inject(lambda request, answer: http.Reply(400, {}, body.encode()), "GET")
    with pytest.raises(towline.StorageError, match=r"failed with HTTP 400$"):
        read(agent, store, key, 1)


@pytest.mark.parametrize(("method", "step"), [("POST", "uploads="), ("PUT", "partNumber=1")])
def test_a_cancelled_upload_leaves_no_parts(agent, options, proxy, store, boto, key, method, step):
    hold = proxy.inject(http.Hold("after"), method, step)
    transfer = start_write(agent, store, key, TWO_PARTS)
    assert hold.reached.wait(PATIENCE)
    assert uploads(boto, key)
    transfer.cancel()
    hold.released.set()
    with pytest.raises(towline.TransferCancelledError):
        transfer.wait(PATIENCE)
    store.close()
    assert not uploads(boto, key)
    assert agent.open_store("s3", **options).query([key]) == [None]


def test_the_buckets_region_is_followed_unless_one_is_set(agent, options, proxy, store):
    moved = http.Reply(301, {"x-amz-bucket-region": "eu-west-2"})
    proxy.inject(lambda request, answer: moved, "HEAD")
    assert store.query(["key"]) == [None]
    assert [signed_as(r)[1] for r in proxy.requests] == ["us-east-1", "eu-west-2", "eu-west-2"]
    proxy.inject(lambda request, answer: moved, "HEAD")
    wrong = agent.open_store("s3", **options | {"endpoint": proxy.url, "region": "us-west-1"})
    with pytest.raises(towline.StorageError, match="set the option region to eu-west-2"):
        wrong.query(["key"])


def _flip_a_bit(request, answer):
    return answer(replace(request, body=bytes([request.body[0] ^ 1]) + request.body[1:]))


@pytest.mark.parametrize("size", [1000, len(TWO_PARTS)])
def test_minio_refuses_bytes_that_changed_on_their_way(agent, proxy, store, boto, key, size):
    proxy.inject(_flip_a_bit, "PUT")
    assert round_trips(agent, store, key, TWO_PARTS[:size])
    assert not proxy.faults
    assert boto.head_object(Bucket="bucket", Key=key, ChecksumMode="ENABLED")["ChecksumCRC32C"]


def test_a_checksum_covers_scattered_blocks_of_a_mapped_file(agent, store, boto, key, tmp_path):
    pool = np.memmap(tmp_path / "pool", np.uint8, "w+", shape=(8, 50000))
    pool[:] = pattern(pool.size).reshape(pool.shape)
    for memory in pool, np.array(pool):
        blocks = agent.register(memory).blocks(50000)[[5, 0, 3]]
        agent.write(blocks, into=store.register(key, 150000, write=True)).wait(PATIENCE)
        assert boto.get_object(Bucket="bucket", Key=key)["Body"].read() == pool[[5, 0, 3]].tobytes()


def test_a_bucket_with_object_lock_takes_writes(agent, options, boto):
    boto.create_bucket(Bucket="locked", ObjectLockEnabledForBucket=True)
    rule = {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 1}}
    configuration = {"ObjectLockEnabled": "Enabled", "Rule": rule}
    boto.put_object_lock_configuration(Bucket="locked", ObjectLockConfiguration=configuration)
    store = agent.open_store("s3", **options | {"bucket": "locked"})
    assert round_trips(agent, store, "key", TWO_PARTS)


@pytest.mark.parametrize(
    ("algorithm", "checksum"),
    [("crc32", "y/Q5Jg=="), ("crc32c", "4waSgw=="), ("crc64nvme", "rosUhgp5mIg=")],
)
def test_a_whole_read_is_checked(agent, options, proxy, store, algorithm, checksum):
    def serve(body, total=9, suffix=""):
        headers = {
            "Content-Range": f"bytes 0-8/{total}",
            f"x-amz-checksum-{algorithm}": checksum + suffix,
        }
        proxy.inject(lambda request, answer: http.Reply(206, headers, body), "GET")

    serve(b"123456780")
    serve(b"123456789")
    assert read(agent, store, "key", 9).tobytes() == b"123456789"
    serve(b"one range", total=10)
    assert read(agent, store, "key", 9).tobytes() == b"one range"
    serve(b"two parts", suffix="-2")
    assert read(agent, store, "key", 9).tobytes() == b"two parts"
    serve(b"unchecked")
    trusting = agent.open_store("s3", **options | {"endpoint": proxy.url, "read_checksum": False})
    assert read(agent, trusting, "key", 9).tobytes() == b"unchecked"


@pytest.mark.parametrize("size", [1000, len(TWO_PARTS)])
def test_a_server_that_refuses_checksums_gets_no_more(agent, options, proxy, store, key, size):
    def has_checksum(request):
        return any(name.startswith("x-amz-checksum") for name in request.headers)

    forward, refuse = proxy.answer, http.refuse(501, "NotImplemented")
    proxy.answer = lambda r: refuse(r, None) if has_checksum(r) else forward(r)
    for _ in range(2):
        assert round_trips(agent, store, key, TWO_PARTS[:size])
    assert len(list(filter(has_checksum, proxy.requests))) == 2
    strict = agent.open_store("s3", **options | {"endpoint": proxy.url, "checksum": True})
    with pytest.raises(towline.StorageError, match="501 NotImplemented"):
        write(agent, strict, key, TWO_PARTS[:size])


def test_a_public_bucket_needs_no_credentials(agent, options, boto, key):
    rights = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
    policy = {"Version": "2012-10-17", "Statement": [rights | {"Resource": "arn:aws:s3:::open/*"}]}
    boto.create_bucket(Bucket="open")
    boto.put_bucket_policy(Bucket="open", Policy=json.dumps(policy))
    boto.put_object(Bucket="open", Key=f"team/{key}", Body=b"public")
    store = agent.open_store("s3", bucket="open/team", endpoint=options["endpoint"], anonymous=True)
    assert read(agent, store, key, 6).tobytes() == b"public"
    with pytest.raises(towline.DeniedError, match="the request was unsigned"):
        write(agent, store, key, pattern(1))


def test_minios_sts_gives_a_role_that_is_renewed(agent, options, proxy, key, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(
        "[default]\nrole_arn = arn:minio:iam:::role/kv\nsource_profile = default\n"
        f"aws_access_key_id = {options['access_key']}\n"
        f"aws_secret_access_key = {options['secret_key']}\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
    store = agent.open_store("s3", bucket="bucket")
    assert round_trips(agent, store, key, pattern(10))
    proxy.inject(http.refuse(400, "ExpiredToken"), "PUT")
    assert round_trips(agent, store, key, pattern(20))
    signers = {signed_as(request)[0] for request in proxy.seen("PUT")}
    assert len(signers - {options["access_key"]}) == 2


def test_minios_sts_takes_a_web_identity(agent, key, tmp_path, monkeypatch):
    with openid_provider() as (variables, role, token), minio(**variables) as options:
        (tmp_path / "token").write_text(token)
        monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
        monkeypatch.setenv("AWS_ROLE_ARN", role)
        monkeypatch.setenv("AWS_ENDPOINT_URL", options["endpoint"])
        assert round_trips(agent, agent.open_store("s3", bucket="bucket"), key, pattern(10))
        (tmp_path / "token").write_text(token[:-8] + "A" * 8)
        with pytest.raises(towline.DeniedError, match=r"from STS .*HTTP 40.*trusts the token"):
            agent.open_store("s3", bucket="bucket").query([key])


def test_a_closed_port_is_unreachable(agent, options):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        store = agent.open_store("s3", **{**options, "endpoint": f"http://{address}"})
        with pytest.raises(towline.UnreachableError, match=f"bucket/key: .*{address}"):
            store.query(["key"])
