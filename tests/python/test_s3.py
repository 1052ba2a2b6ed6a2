"""S3's multipart uploads, addresses and signatures, against MinIO and botocore."""

import contextlib
import hashlib
import socket
import uuid
from urllib.parse import unquote

import objects_http as http
import pytest
from objects_s3 import boto_client, botocore_agrees, minio, proxy_to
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


def test_a_wrong_region_names_the_right_one(agent, proxy, store):
    moved = http.Reply(301, {"x-amz-bucket-region": "eu-west-2"})
    proxy.inject(lambda request, answer: moved, "HEAD")
    with pytest.raises(towline.StorageError, match="set the option region to eu-west-2"):
        store.query(["key"])


def test_a_closed_port_is_unreachable(agent, options):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        store = agent.open_store("s3", **{**options, "endpoint": f"http://{address}"})
        with pytest.raises(towline.UnreachableError, match=f"bucket/key: .*{address}"):
            store.query(["key"])
