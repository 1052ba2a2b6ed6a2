"""A mock of AWS: the services that issue credentials, and an S3 that checks what they issued."""

import calendar
import json
import re
import time
from dataclasses import dataclass
from email.utils import formatdate
from urllib.parse import parse_qsl

from objects_http import Reply
from objects_s3 import botocore_agrees, signed_as

TOKEN = "hush-token"  # of the web identity, the container and the SSO session alike
ROLE = "arn:aws:iam::123456789012:role/"


@dataclass
class Key:
    secret: str
    token: str | None = None
    expiry: float = float("inf")


def _refuse(status, code):
    return Reply(status, {}, f"<Error><Code>{code}</Code></Error>".encode())


def _xml(root, text):
    return Reply(200, {}, f"<{root}>{text}</{root}>".encode())


def _json(document):
    return Reply(200, {}, json.dumps(document).encode())


class Cloud:
    """Each key that it issues is named after its origin, as "web-0" or "admin.web-1"."""

    def __init__(self):
        self.keys = {name: Key(f"hush-{name}") for name in ("base", "other")}
        self.life, self.ahead, self.issued = 3600, 0, 0
        self.token, self.has_imds_v2 = TOKEN, True
        self.signers, self.forms = [], []

    def __call__(self, request):
        if request.method == "POST" and request.path == "/":
            reply = self._sts(request)
        elif request.path == "/federation/credentials":
            reply = self._sso(request)
        elif request.path == "/container":
            reply = self._container(request)
        elif request.path.startswith("/latest/"):
            reply = self._instance(request)
        else:
            reply = self._s3(request)
        reply.headers["Date"] = formatdate(self.now(), usegmt=True)
        return reply

    def now(self):
        return time.time() + self.ahead

    def revoke(self):
        for key in self.keys.values():
            if key.token:
                key.expiry = 0

    def issue(self, origin, token_name="SessionToken"):
        name, expiry = f"{origin}-{self.issued}", int(self.now() + self.life)
        self.issued += 1
        key = self.keys[name] = Key(f"hush-{name}", f"hush/+{name}=", expiry)
        return {
            "AccessKeyId": name,
            "SecretAccessKey": key.secret,
            token_name: key.token,
            "Expiration": time.strftime("%FT%TZ", time.gmtime(expiry)),
        }

    def _issue_xml(self, origin):
        fields = "".join(f"<{name}>{value}</{name}>" for name, value in self.issue(origin).items())
        return f"<Credentials>{fields}</Credentials>"

    def _check(self, request, service):
        if "Authorization" not in request.headers:
            return _refuse(403, "AccessDenied")
        name = signed_as(request)[0]
        key = self.keys.get(name)
        kind = "s3session" if name.startswith("session") else "security"
        if not key or request.headers[f"x-amz-{kind}-token"] != key.token:
            return _refuse(403, "InvalidAccessKeyId")
        if not botocore_agrees(request, key.secret, service):
            return _refuse(403, "SignatureDoesNotMatch")
        signed = calendar.timegm(time.strptime(request.headers["x-amz-date"], "%Y%m%dT%H%M%SZ"))
        if abs(signed - self.now()) > 900:
            return _refuse(403, "RequestTimeTooSkewed")
        return _refuse(400, "ExpiredToken") if key.expiry < self.now() else None

    def _s3(self, request):
        is_express = "--x-s3" in request.path + request.headers["Host"]
        if refusal := self._check(request, "s3express" if is_express else "s3"):
            return refusal
        if "session" in request.query:
            return _xml("CreateSessionResult", self._issue_xml(f"session.{_origin(request)}"))
        self.signers.append(signed_as(request)[0])
        return Reply()

    def _sts(self, request):
        self.forms.append(form := dict(parse_qsl(request.body.decode())))
        action, role = form["Action"], form["RoleArn"].removeprefix(ROLE)
        if action == "AssumeRoleWithWebIdentity":
            refusal = form["WebIdentityToken"] != self.token and _refuse(
                400, "InvalidIdentityToken"
            )
        else:
            refusal, role = self._check(request, "sts"), f"{role}.{_origin(request)}"
        user = "<AssumedRoleUser><Arn>arn:aws:sts::123456789012:assumed-role/r/s</Arn>"
        user += "</AssumedRoleUser>"
        return refusal or _xml(
            f"{action}Response", f"<{action}Result>{self._issue_xml(role)}{user}</{action}Result>"
        )

    def _sso(self, request):
        if request.headers["x-amz-sso_bearer_token"] != self.token:
            return Reply(401)
        fields = self.issue(request.query["role_name"])
        fields["Expiration"] = self.keys[fields["AccessKeyId"]].expiry * 1000
        return _json({"roleCredentials": {k[0].lower() + k[1:]: v for k, v in fields.items()}})

    def _container(self, request):
        if request.headers["Authorization"] != self.token:
            return Reply(401)
        return _json(self.issue("container", "Token"))

    def _instance(self, request):
        if request.method == "PUT":
            return Reply(200, {}, b"imds-token") if self.has_imds_v2 else Reply(404)
        if self.has_imds_v2 and request.headers["x-aws-ec2-metadata-token"] != "imds-token":
            return Reply(401)
        if request.path.endswith("/security-credentials/"):
            return Reply(200, {}, b"node")
        return _json({"Code": "Success", **self.issue("instance", "Token")})


def origin_of(key_name):
    return re.sub(r"-\d+$", "", key_name)


def _origin(request):
    return origin_of(signed_as(request)[0])
