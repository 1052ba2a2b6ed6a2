"""MinIO on loopback, a proxy for it, and botocore's opinion of a signature."""

import base64
import contextlib
import hashlib
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from objects_http import Reply, Server, require_isolation
from processes import PATIENCE

ACCESS_KEY, SECRET_KEY = "towline-test", "s3cr3t/for+tests#only"


def _is_ready(address):
    connection = http.client.HTTPConnection(address, timeout=PATIENCE)
    with contextlib.closing(connection), contextlib.suppress(OSError):
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200
    return False


def boto_client(options):
    return pytest.importorskip("boto3").client(
        "s3",
        endpoint_url=options["endpoint"],
        aws_access_key_id=options["access_key"],
        aws_secret_access_key=options["secret_key"],
        region_name="us-east-1",
    )


@contextlib.contextmanager
def minio(folder=None, **variables):
    """Runs MinIO with one empty bucket, its data below `folder`. Gives an s3 store's options."""
    require_isolation()
    fetched = Path(__file__).parents[2] / "build/minio/bin"
    program = shutil.which("minio", path=fetched) or shutil.which("minio")
    if not program:
        pytest.skip("needs minio on PATH, or from `tools/fetch-minio build/minio`")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    options = {
        "bucket": "bucket",
        "endpoint": f"http://{address}",
        "access_key": ACCESS_KEY,
        "secret_key": SECRET_KEY,
    }
    with tempfile.TemporaryDirectory(dir=folder) as home:
        environment = {
            "PATH": os.defpath,
            "HOME": home,
            "MINIO_ROOT_USER": ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": SECRET_KEY,
            "MINIO_DOMAIN": "s3.localhost",
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_BROWSER": "off",
            **variables,
        }
        command = [program, "server", "--quiet", "--address", address, f"{home}/data"]
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
            try:
                deadline = time.monotonic() + PATIENCE
                while not _is_ready(address):
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise RuntimeError("MinIO did not start")
                    time.sleep(0.05)
                with contextlib.closing(boto_client(options)) as client:
                    client.create_bucket(Bucket=options["bucket"])
                yield options
            finally:
                process.kill()


@contextlib.contextmanager
def openid_provider():
    """Stands for a cluster's API server. Gives MinIO's variables, their role and a signed token."""
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import padding, rsa

    def encode(data):
        return base64.urlsafe_b64encode(data).decode().rstrip("=")

    def answer(request):
        keys = [{"kty": "RSA", "kid": "only", "e": "AQAB", "n": encode(modulus.to_bytes(256))}]
        document = {"issuer": server.url, "jwks_uri": f"{server.url}/keys", "keys": keys}
        return Reply(200, {"Content-Type": "application/json"}, json.dumps(document).encode())

    require_isolation()
    key = rsa.generate_private_key(65537, 2048)
    modulus = key.public_key().public_numbers().n
    with Server(answer) as server:
        claims = {"iss": server.url, "sub": "pod", "aud": "kv", "exp": int(time.time()) + 3600}
        parts = [{"alg": "RS256", "kid": "only", "typ": "JWT"}, claims]
        text = ".".join(encode(json.dumps(part).encode()) for part in parts)
        signature = key.sign(text.encode(), padding.PKCS1v15(), hashes.SHA256())
        variables = {
            "MINIO_IDENTITY_OPENID_CONFIG_URL": server.url,
            "MINIO_IDENTITY_OPENID_CLIENT_ID": "kv",
            "MINIO_IDENTITY_OPENID_ROLE_POLICY": "readwrite",
        }
        role = f"arn:minio:iam:::role/{encode(hashlib.sha1(b'kv').digest())}"
        yield variables, role, f"{text}.{encode(signature)}"


def proxy_to(endpoint, certificate=None):
    """A Server that passes requests on, and answers with no more than AWS would."""

    def forward(request):
        connection = http.client.HTTPConnection(urlsplit(endpoint).netloc, timeout=PATIENCE)
        with contextlib.closing(connection):
            headers = {name: value for name, value in request.headers.items() if name != "Expect"}
            connection.request(request.method, request.target, request.body or None, headers)
            response = connection.getresponse()
            kept = {
                name: value
                for name, value in response.getheaders()
                if not name.lower().startswith(("x-minio-", "transfer-encoding", "connection"))
            }
            return Reply(response.status, kept, response.read())

    return Server(forward, certificate)


def signed_as(request):
    """The access key and the region in a request's signature."""
    return re.search(r"Credential=(.*?)/\d{8}/(.*?)/", request.headers["Authorization"]).groups()


def botocore_agrees(request, secret_key=SECRET_KEY, service="s3"):
    """Signs the request again, from its decoded path, with every header that AWS wants signed."""
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials
    from botocore.utils import percent_encode

    chosen = re.search(r"SignedHeaders=([^,]*)", request.headers["Authorization"])[1].split(";")
    headers = {
        name: value
        for name, value in request.headers.items()
        if name.lower().startswith(("x-amz-", "host")) or name.lower() in chosen
    }
    path = percent_encode(unquote(request.path), safe="/~")
    again = AWSRequest(
        request.method, f"http://unused{path}", headers, request.body, params=request.query
    )
    again.context["timestamp"] = request.headers["x-amz-date"]
    access_key, region = signed_as(request)
    signer = S3SigV4Auth(Credentials(access_key, secret_key), service, region)
    text = signer.string_to_sign(again, signer.canonical_request(again))
    return request.headers["Authorization"].endswith(f"={signer.signature(text, again)}")
