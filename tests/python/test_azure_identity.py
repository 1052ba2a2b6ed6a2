"""Azure's identities, against a mock that Microsoft's azure-identity must also accept."""

import json
import time
from pathlib import Path
from urllib.parse import parse_qsl

import objects_http as http
import pytest
from objects_azure import ACCOUNT, CONTAINER, BlobService, azure_options
from objects_transfers import round_trips, start_write
from processes import PATIENCE, pattern

import towline

pytestmark = pytest.mark.objects

RESOURCE = "https://storage.azure.com"
APPLICATION = {
    "AZURE_AUTHORITY_HOST": "{url}",
    "AZURE_TENANT_ID": "tenant",
    "AZURE_CLIENT_ID": "me",
}
WORKLOAD = APPLICATION | {"AZURE_FEDERATED_TOKEN_FILE": "token"}
INSTANCE = {"AZURE_POD_IDENTITY_AUTHORITY_HOST": "{url}"}
IDENTITIES = {
    "workload me": WORKLOAD,
    "secret me": WORKLOAD | {"AZURE_CLIENT_SECRET": "hush+secret"},
    "instance None": INSTANCE,
    "instance me": INSTANCE | {"AZURE_CLIENT_ID": "me"},
    "app me": {
        "IDENTITY_ENDPOINT": "{url}/app",
        "IDENTITY_HEADER": "hush",
        "AZURE_CLIENT_ID": "me",
    },
    "ml me": {"MSI_ENDPOINT": "{url}/ml", "MSI_SECRET": "hush", "AZURE_CLIENT_ID": "me"},
}
# By path: the kind of identity, its header, its version and its name for the client's id.
MANAGED = {
    "/metadata/identity/oauth2/token": ("instance", "Metadata", "true", "2018-02-01", "client_id"),
    "/app": ("app", "X-IDENTITY-HEADER", "hush", "2019-08-01", "client_id"),
    "/ml": ("ml", "secret", "hush", "2017-09-01", "clientid"),
}


def _json(document, status=200):
    return http.Reply(status, {"Content-Type": "application/json"}, json.dumps(document).encode())


class Entra:
    def __init__(self):
        self.blobs, self.issued, self.assertion, self.life = BlobService(), [], "hush-jwt", 3600

    def __call__(self, request):
        if request.path in MANAGED:
            kind, header, value, version, client = MANAGED[request.path]
            asked = request.headers[header], request.query["api-version"], request.query["resource"]
            if asked != (value, version, RESOURCE):
                return _json({"error": "invalid_request"}, 400)
            return self._issue(f"{kind} {request.query.get(client)}", is_managed=True)
        if request.path.endswith("/openid-configuration"):
            base = f"https://{request.headers['Host']}/tenant"
            names = {"token_endpoint": "token", "authorization_endpoint": "authorize"}
            endpoints = {name: f"{base}/oauth2/v2.0/{end}" for name, end in names.items()}
            return _json({"issuer": f"{base}/v2.0", **endpoints})
        if request.path == "/tenant/oauth2/v2.0/token":
            return self._sign_in(dict(parse_qsl(request.body.decode())))
        return self.blobs(request)

    def _sign_in(self, form):
        has_secret = form.get("client_secret") == "hush+secret"
        has_assertion = form.get("client_assertion") == self.assertion and form[
            "client_assertion_type"
        ].endswith(":jwt-bearer")
        asked = form["grant_type"], form["scope"]
        if asked != ("client_credentials", f"{RESOURCE}/.default") or not (
            has_secret or has_assertion
        ):
            return _json({"error": "invalid_client", "error_description": "AADSTS70021: hush"}, 401)
        return self._issue(f"{'secret' if has_secret else 'workload'} {form['client_id']}")

    def _issue(self, identity, is_managed=False):
        token, expiry = f"hush.{len(self.issued)}", int(time.time() + self.life)
        self.issued.append(identity)
        self.blobs.tokens[token] = float("inf")
        times = {"expires_in": self.life}
        if is_managed:
            times = {"expires_in": str(self.life), "expires_on": str(expiry)}
        return _json({"access_token": token, "token_type": "Bearer", "resource": RESOURCE, **times})


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return http.make_certificate(tmp_path_factory.mktemp("entra"))


@pytest.fixture
def server(certificate, tmp_path, monkeypatch):
    http.require_isolation()
    monkeypatch.chdir(tmp_path)
    Path("token").write_text("hush-jwt")
    with http.Server(Entra(), certificate) as running:
        yield running


@pytest.fixture
def open_store(agent, server, certificate, monkeypatch):
    """Every set of variables names the mock, so nothing looks for a real metadata service."""

    def open_as(variables, **options):
        for name, value in variables.items():
            monkeypatch.setenv(name, value.format(url=server.url))
        usual = {"account_url": f"{server.url}/{ACCOUNT}", "ca_bundle": str(certificate)}
        return agent.open_store("azure", container=CONTAINER, **usual | options)

    return open_as


@pytest.mark.parametrize("identity", IDENTITIES)
def test_the_identity_is_that_of_microsofts_client(
    agent, server, open_store, certificate, monkeypatch, identity
):
    sdk = pytest.importorskip("azure.identity")
    from azure.storage.blob import BlobClient

    store, data = open_store(IDENTITIES[identity]), pattern(10)
    assert round_trips(agent, store, "blob", data)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "prod")  # no developer's tools
    with sdk.DefaultAzureCredential(disable_instance_discovery=True) as credential:
        blob = BlobClient(f"{server.url}/{ACCOUNT}", CONTAINER, "blob", credential=credential)
        with blob:
            assert blob.download_blob().readall() == data.tobytes()
    assert server.answer.issued == [identity] * 2


@pytest.mark.parametrize(
    ("kind", "identity"),
    [("WorkloadIdentityCredential", "workload me"), (" managedidentitycredential", "instance me")],
)
def test_a_variable_chooses_among_identities(server, open_store, kind, identity):
    open_store(IDENTITIES["secret me"] | INSTANCE | {"AZURE_TOKEN_CREDENTIALS": kind}).query(["a"])
    assert server.answer.issued == [identity]


def test_a_misspelt_connection_string_does_not_sign_as_the_machine(open_store):
    with pytest.raises(towline.InvalidError, match="has neither AccountKey nor"):
        open_store(INSTANCE, connection_string="AccountName=a;AcountKey=aHVzaA==")


def test_a_refused_token_is_replaced(agent, server, open_store):
    store = open_store(WORKLOAD)
    assert store.query(["blob"]) == [None]
    server.answer.blobs.tokens.clear()
    server.answer.assertion = "hush-rotated"
    Path("token").write_text("hush-rotated\n")
    assert round_trips(agent, store, "blob", pattern(10))
    assert len(server.answer.issued) == 2


@pytest.mark.parametrize("variables", [WORKLOAD, INSTANCE], ids=["workload", "instance"])
def test_a_token_is_renewed_before_a_refusal(server, open_store, variables):
    server.answer.life = 2
    store, deadline = open_store(variables), time.monotonic() + PATIENCE
    while len(server.answer.issued) < 2 and time.monotonic() < deadline:
        assert store.query(["blob"]) == [None]
        time.sleep(0.1)
    assert len(server.answer.issued) >= 2


def test_a_refusal_keeps_its_code_and_no_secret(server, open_store):
    server.answer.assertion = "another"
    with pytest.raises(towline.DeniedError, match=r"Entra ID .*HTTP 401 AADSTS70021; ") as caught:
        open_store(WORKLOAD | INSTANCE).query(["blob"])
    assert "hush" not in str(caught.value)
    assert not server.answer.issued


def test_a_silent_service_holds_up_neither_cancel_nor_close(agent, server, open_store):
    hold = server.inject(http.Hold(), "GET", "/metadata")
    store = open_store(INSTANCE)
    transfer = start_write(agent, store, "blob", pattern(10))
    assert hold.reached.wait(PATIENCE)
    transfer.cancel()
    store.close()
    assert not server.seen("PUT")


def test_a_key_or_anonymous_beats_an_identity_and_a_skewed_clock_is_corrected(server, open_store):
    server.answer.blobs.ahead = 7200
    assert open_store(WORKLOAD, account_key=azure_options(server)["account_key"]).query(["b"]) == [
        None
    ]
    server.inject(lambda request, answer: http.Reply(), "HEAD")
    assert open_store(WORKLOAD, anonymous=True).query(["b"]) == [0]
    assert "Authorization" not in server.requests[-1].headers
    assert not server.answer.issued


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (WORKLOAD | {"AZURE_TENANT_ID": ""}, "needs AZURE_CLIENT_ID, and a tenant's id"),
        (WORKLOAD | {"AZURE_FEDERATED_TOKEN_FILE": "absent"}, "TOKEN_FILE: cannot read 'absent'"),
        (WORKLOAD | {"AZURE_CLIENT_CERTIFICATE_PATH": "a.pem"}, "cannot sign in with"),
        ({"IDENTITY_ENDPOINT": "{url}"}, "without IDENTITY_HEADER"),
    ],
)
def test_a_wrong_set_up_is_refused_at_once(server, open_store, variables, message):
    with pytest.raises((towline.InvalidError, towline.UnsupportedError), match=message):
        open_store(variables)
    assert not server.requests
