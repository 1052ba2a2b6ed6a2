"""A mock of Azure's block blobs, which verifies shared keys, signatures and bearer tokens."""

import base64
import contextlib
import hmac
import re
import threading
import time
import uuid
from email.utils import formatdate, parsedate_to_datetime
from urllib.parse import unquote
from xml.etree import ElementTree

from objects_http import Reply, Server, require_isolation

ACCOUNT, CONTAINER = "towlinetest", "container"
ACCOUNT_KEY = base64.b64encode(bytes(range(190, 254))).decode()

SIGNED_HEADERS = (
    "Content-Encoding,Content-Language,Content-Length,Content-MD5,Content-Type,Date,"
    "If-Modified-Since,If-Match,If-None-Match,If-Unmodified-Since,Range"
)
SIGNED_FOR_ACCOUNT = "account,sp,ss,srt,st,se,sip,spr,sv,ses,"
SIGNED_FOR_CONTAINER = "sp,st,se,resource,si,sip,spr,sv,sr,snapshot,ses,rscc,rscd,rsce,rscl,rsct"


def _sign(lines):
    digest = hmac.digest(base64.b64decode(ACCOUNT_KEY), "\n".join(lines).encode(), "sha256")
    return base64.b64encode(digest).decode()


def _error(status, code):
    body = f'<?xml version="1.0"?><Error><Code>{code}</Code><Message>No.</Message></Error>'
    headers = {"x-ms-error-code": code, "Content-Type": "application/xml"}
    return Reply(status, headers, body.encode())


def _check_shared_key(request, now):
    headers = {name.lower(): value for name, value in request.headers.items()}
    if headers.get("content-length") == "0":
        del headers["content-length"]
    lines = [request.method]
    lines += [headers.get(name, "") for name in SIGNED_HEADERS.lower().split(",")]
    lines += [f"{name}:{headers[name]}" for name in sorted(headers) if name.startswith("x-ms-")]
    lines += [f"/{ACCOUNT}{request.path}"]
    lines += [f"{name.lower()}:{value}" for name, value in sorted(request.query.items())]
    age = now - parsedate_to_datetime(headers["x-ms-date"]).timestamp()
    if headers["authorization"] != f"SharedKey {ACCOUNT}:{_sign(lines)}" or abs(age) > 900:
        return _error(403, "AuthenticationFailed")
    return None


def _check_sas(request, container):
    values = {**request.query, "account": ACCOUNT, "resource": f"/blob/{ACCOUNT}/{container}"}
    signed = SIGNED_FOR_ACCOUNT if "ss" in values else SIGNED_FOR_CONTAINER
    signature = _sign(values.get(name, "") for name in signed.split(","))
    if values.get("sig") != signature or values["se"] < time.strftime("%FT%TZ", time.gmtime()):
        return _error(403, "AuthenticationFailed")
    if ("w" if request.method == "PUT" else "r") not in values["sp"]:
        return _error(403, "AuthorizationPermissionMismatch")
    return None


class BlobService:
    def __init__(self):
        self.blobs, self.tags, self.committed, self.uncommitted = {}, {}, {}, {}
        self.lock = threading.Lock()
        self.tokens, self.ahead = {}, 0  # each bearer token's expiry; the seconds on its clock

    def _check_credential(self, request, container):
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme == "Bearer":
            is_valid = self.tokens.get(token, 0) > time.time()
            return None if is_valid else _error(401, "InvalidAuthenticationInfo")
        now = time.time() + self.ahead
        refusal = _check_shared_key(request, now) if scheme else _check_sas(request, container)
        if refusal:
            refusal.headers["Date"] = formatdate(now, usegmt=True)
        return refusal

    def __call__(self, request):
        _, account, container, name = unquote(request.path).split("/", 3)
        if refusal := self._check_credential(request, container):
            return refusal
        if "x-ms-version" not in request.headers:
            return _error(400, "MissingRequiredHeader")
        if (account, container) != (ACCOUNT, CONTAINER):
            return _error(404, "ContainerNotFound")
        with self.lock:
            if request.method != "PUT":
                return self._get(name, request)
            if "Content-Length" not in request.headers:
                return _error(411, "MissingContentLengthHeader")
            put = {None: self._put_blob, "block": self._put_block, "blocklist": self._put_list}
            return put[request.query.get("comp")](name, request)

    def _publish(self, name, data, blocks):
        self.blobs[name], self.tags[name] = data, f'"0x{uuid.uuid4().hex[:15].upper()}"'
        self.committed[name], self.uncommitted[name] = blocks, {}
        return Reply(201, {"ETag": self.tags[name]})

    def _put_blob(self, name, request):
        if request.headers["x-ms-blob-type"] != "BlockBlob":
            return _error(400, "MissingRequiredHeader")
        return self._publish(name, request.body, {})

    def _put_block(self, name, request):
        block, blocks = request.query["blockid"], self.uncommitted.setdefault(name, {})
        if len(base64.b64decode(block, validate=True)) > 64 or not request.body:
            return _error(400, "InvalidQueryParameterValue")
        if any(len(other) != len(block) for other in blocks):
            return _error(400, "InvalidBlobOrBlock")
        blocks[block] = request.body
        return Reply(201)

    def _put_list(self, name, request):
        old, new = self.committed.get(name, {}), self.uncommitted.get(name, {})
        lists = {"Committed": old, "Uncommitted": new, "Latest": old | new}
        entries = ElementTree.fromstring(request.body)
        if any(entry.text not in lists[entry.tag] for entry in entries):
            return _error(400, "InvalidBlockList")
        blocks = {entry.text: lists[entry.tag][entry.text] for entry in entries}
        return self._publish(name, b"".join(blocks[entry.text] for entry in entries), blocks)

    def _get(self, name, request):
        if name not in self.blobs:
            return _error(404, "BlobNotFound")
        data, tag = memoryview(self.blobs[name]), self.tags[name]
        if request.headers.get("If-Match", tag) != tag:
            return _error(412, "ConditionNotMet")
        headers = {
            "ETag": tag,
            "Last-Modified": formatdate(usegmt=True),
            "Content-Type": "application/octet-stream",
            "x-ms-blob-type": "BlockBlob",
        }
        wanted = request.headers["x-ms-range"] or request.headers["Range"]
        if not wanted:
            return Reply(200, headers, data)
        first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", wanted).groups())
        if first >= len(data):
            return _error(416, "InvalidRange")
        headers["Content-Range"] = f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"
        return Reply(206, headers, data[first : last + 1])


def azure_options(server):
    return {
        "account_url": f"{server.url}/{ACCOUNT}",
        "container": CONTAINER,
        "account_name": ACCOUNT,
        "account_key": ACCOUNT_KEY,
    }


@contextlib.contextmanager
def azure_mock():
    """Runs the mock, on threads of this process, with one container. Gives a store's options."""
    require_isolation()
    with Server(BlobService()) as server:
        yield azure_options(server)
