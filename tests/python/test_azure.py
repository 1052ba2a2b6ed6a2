"""Azure's credentials and blocks, against a mock that Microsoft's client must also accept."""

import time
from datetime import UTC, datetime, timedelta

import objects_http as http
import pytest
from objects_azure import ACCOUNT, ACCOUNT_KEY, CONTAINER, BlobService, azure_mock, azure_options
from objects_transfers import MIB, read, round_trips, start_read, start_write, write
from processes import PATIENCE, pattern

import towline

pytestmark = pytest.mark.objects

THREE_BLOCKS = pattern(2 * MIB + 1)


@pytest.fixture
def server():
    http.require_isolation()
    with http.Server(BlobService()) as running:
        yield running


@pytest.fixture
def sdk(server):
    return pytest.importorskip("azure.storage.blob")


@pytest.fixture
def url(server):
    return azure_options(server)["account_url"]


@pytest.fixture
def open_store(agent):
    return lambda **options: agent.open_store(
        "azure", **{"container": CONTAINER, "part_size": "1MiB", **options}
    )


def make_sas(sdk, scope="container", permission="rw", hours=1):
    terms = {"permission": permission, "expiry": datetime.now(UTC) + timedelta(hours=hours)}
    if scope == "account":
        return sdk.generate_account_sas(ACCOUNT, ACCOUNT_KEY, "o", **terms)
    return sdk.generate_container_sas(ACCOUNT, CONTAINER, ACCOUNT_KEY, **terms)


def shared_key(key=ACCOUNT_KEY):
    return {"account_name": ACCOUNT, "account_key": key}


@pytest.mark.parametrize("scope", ["key", "container", "account"])
@pytest.mark.parametrize("size", [1000, len(THREE_BLOCKS)])
def test_microsofts_client_and_towline_share_blobs(agent, sdk, url, open_store, scope, size):
    name, theirs, ours = "folder/a b+%é?", pattern(size), pattern(size, seed=1)
    credential = shared_key() if scope == "key" else make_sas(sdk, scope)
    store = open_store(
        account_url=url, **credential if scope == "key" else {"sas_token": credential}
    )
    limits = ["max_single_put_size", "max_block_size", "max_single_get_size", "max_chunk_get_size"]
    blob = sdk.BlobClient(url, CONTAINER, name, credential=credential, **dict.fromkeys(limits, MIB))
    with blob:
        assert not blob.exists()
        blob.upload_blob(theirs.tobytes(), overwrite=True)
        assert read(agent, store, name, size).tobytes() == theirs.tobytes()
        write(agent, store, name, ours)
        assert blob.get_blob_properties().size == size
        assert blob.download_blob().readall() == ours.tobytes()


def test_the_mock_refuses_microsofts_client_with_wrong_credentials(sdk, url):
    from azure.core.exceptions import HttpResponseError

    for credential in [
        shared_key("d3Jvbmc="),
        make_sas(sdk, permission="r").replace("=r&", "=rw&"),
    ]:
        blob = sdk.BlobClient(url, CONTAINER, "blob", credential=credential)
        with blob, pytest.raises(HttpResponseError, match="AuthenticationFailed"):
            blob.upload_blob(b"data")


@pytest.mark.parametrize(
    ("terms", "code"),
    [({"permission": "r"}, "PermissionMismatch"), ({"hours": -1}, "Authentication")],
)
def test_a_weak_signature_is_denied_and_not_shown(agent, sdk, url, open_store, terms, code):
    token = make_sas(sdk, **terms)
    with pytest.raises(towline.DeniedError, match=f"container/blob: .*{code}") as caught:
        write(agent, open_store(account_url=url, sas_token=token), "blob", pattern(1))
    assert token.partition("sig=")[2][:8] not in str(caught.value)


def test_every_way_to_name_an_account_works(agent, sdk, url, open_store, monkeypatch):
    token = make_sas(sdk)
    with_key = f"accountname = {ACCOUNT}; AccountKey={ACCOUNT_KEY};BlobEndpoint={url}/;\r\n"
    for options, variables in [
        ({"account_url": url, "account_key": ACCOUNT_KEY}, {}),
        ({"account_url": f"{url}/?{token}"}, {}),
        ({"account_url": url, "sas_token": f" ?{token}\n"}, {"KEY": "d3Jvbmc="}),
        ({"connection_string": with_key}, {"CONNECTION_STRING": "broken"}),
        ({"connection_string": f"BlobEndpoint={url};SharedAccessSignature={token}"}, {}),
        ({}, {"CONNECTION_STRING": with_key}),
        ({}, {"SERVICE_ENDPOINT": url, "ACCOUNT": ACCOUNT.upper(), "KEY": ACCOUNT_KEY}),
        ({"account_url": url}, {"SAS_TOKEN": token}),
    ]:
        with monkeypatch.context() as environment:
            for name, value in variables.items():
                environment.setenv(f"AZURE_STORAGE_{name}", value)
            assert round_trips(agent, open_store(**options), "blob", pattern(10))


def test_an_address_is_made_from_the_account_and_the_suffix(server, open_store):
    suffix = f"localhost:{server.server_port}"
    parts = f"DefaultEndpointsProtocol=http;AccountName={ACCOUNT};EndpointSuffix={suffix}"
    server.answer = lambda request: http.Reply()
    open_store(connection_string=f"{parts};AccountKey={ACCOUNT_KEY}").query(["blob"])
    [request] = server.requests
    assert (request.headers["Host"], request.target) == (
        f"{ACCOUNT}.blob.{suffix}",
        "/container/blob",
    )


def test_a_containers_own_url_names_the_same_blobs(server, open_store):
    account = f"http://{ACCOUNT}.blob.core.localhost:{server.server_port}"
    server.answer = lambda request: http.Reply()
    open_store(account_url=f"{account}/{CONTAINER}?sv=1&sig=2").query(["blob"])
    open_store(account_url=f"{account}/{CONTAINER}/", account_key=ACCOUNT_KEY).query(["blob"])
    assert [request.path for request in server.requests] == [f"/{CONTAINER}/blob"] * 2
    assert server.requests[1].headers["Authorization"].startswith(f"SharedKey {ACCOUNT}:")
    with pytest.raises(towline.InvalidError, match="account_url names another container"):
        open_store(account_url=f"{account}/other?sv=1&sig=2")


def test_a_commit_whose_answer_was_lost_is_repeated(agent, server, open_store):
    server.inject(http.lose_answer, "PUT", "blocklist")
    assert round_trips(agent, open_store(**azure_options(server)), "blob", THREE_BLOCKS)
    assert len(server.seen("PUT", "blocklist")) == 2


def test_two_writers_never_mix_their_blocks(agent, server, open_store):
    store, winner = open_store(**azure_options(server)), pattern(len(THREE_BLOCKS), seed=1)
    hold = server.inject(http.Hold(), "PUT", "blocklist")
    loser = start_write(agent, store, "blob", THREE_BLOCKS)
    assert hold.reached.wait(PATIENCE)
    write(agent, open_store(**azure_options(server)), "blob", winner)
    hold.released.set()
    with pytest.raises(towline.StorageError, match="InvalidBlockList; another writer"):
        loser.wait(PATIENCE)
    assert server.answer.blobs["blob"] == winner.tobytes()


def test_a_silent_request_ends_while_others_keep_the_store_busy(server):
    for _ in range(5):
        server.inject(http.Hold(), "GET")
    with towline.Agent("impatient", stall_timeout=1) as agent:
        store = agent.open_store("azure", **azure_options(server))
        transfer = start_read(agent, store, "blob", bytearray(1))
        for _ in range(20 * PATIENCE):
            store.query(["other"])
            if transfer.state == "failed":
                break
            time.sleep(0.05)
        with pytest.raises(towline.UnreachableError, match=r"after 4 attempts: .* went silent"):
            transfer.wait(0)


def test_a_cancelled_write_publishes_nothing(agent, server, open_store):
    store = open_store(**azure_options(server))
    hold = server.inject(http.Hold("after"), "PUT", "blockid")
    transfer = start_write(agent, store, "blob", THREE_BLOCKS)
    assert hold.reached.wait(PATIENCE)
    transfer.cancel()
    store.close()
    assert not server.answer.blobs


@pytest.mark.parametrize("name", ["..", "a/../b", "a.", "a//b", "/a", "a/", "a\\b"])
def test_names_that_azure_would_change_are_refused(open_store, name):
    with azure_mock() as options, pytest.raises(towline.InvalidError, match="for another"):
        open_store(**options).register(name, 1, write=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"container": ""}, "needs the option container"),
        ({"container": "a/b"}, "container must be a bare name"),
        ({"account_key": "hush!"}, "account_key is not base64"),
        ({"account_key": ""}, "no credentials"),
        ({"account_key": "", "sas_token": "sv=1&amp;sig=hush"}, "sas_token has no sig="),
        ({"account_url": "", "account_name": ""}, "give account_url"),
        ({"account_url": "http://127.0.0.1", "account_name": ""}, "needs account_name"),
        ({"account_url": "ftp://127.0.0.1/?sig=hush"}, "account_url is not a URL"),
        ({"connection_string": "hush"}, "connection_string is not of the form"),
        ({"connection_string": "AccountKey=hush"}, "neither AccountName nor BlobEndpoint"),
        ({"bucket": "bucket"}, "no option 'bucket'"),
    ],
)
def test_bad_options_are_refused_by_name(server, open_store, changes, message):
    with pytest.raises(towline.InvalidError, match=message) as caught:
        open_store(**azure_options(server) | changes)
    assert "hush" not in str(caught.value)
