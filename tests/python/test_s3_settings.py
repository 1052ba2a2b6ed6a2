"""Where an s3 store finds its address and its credentials, as seen on the wire."""

import os
from urllib.parse import urlsplit

import objects_http as http
import pytest
from objects_s3 import botocore_agrees, signed_as
from processes import run_script
from test_nixl_storage import PAGE, Client

import towline

pytestmark = pytest.mark.objects

KEYS = {"access_key": "option", "secret_key": "option-secret"}

SAVED_ON_WINDOWS = (
    "\ufeff[default]\r\n"
    "# aws_access_key_id = retired\r\n"
    "aws_access_key_id=usual\r\n"
    "aws_secret_access_key=usual-secret\r\n"
    "\r\n"
    " [ work ] ; for the cluster\r\n"
    "\tAWS_ACCESS_KEY_ID  =  work   # since May\r\n"
    "aws_secret_access_key = work#;=secret \r\n"
    "aws_session_token = " + "t" * 5000 + "=="
)


@pytest.fixture(autouse=True)
def server(monkeypatch):
    http.require_isolation()
    pytest.importorskip("botocore")
    with http.Server(lambda request: http.Reply()) as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", running.url)
        yield running


@pytest.fixture
def ask(agent, server):
    def send_one_request(**options):
        with agent.open_store("s3", **{"bucket": "bucket", **options}) as store:
            store.query(["key"])
        return server.requests[-1]

    return send_one_request


@pytest.fixture
def aws_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("AWS_SHARED_CREDENTIALS_FILE")
    monkeypatch.delenv("AWS_CONFIG_FILE")
    (folder := tmp_path / ".aws").mkdir()
    (folder / "credentials").write_bytes(SAVED_ON_WINDOWS.encode())
    (folder / "config").write_text("[profile work]\nregion = eu-north-1\n")
    return folder


def test_each_source_of_credentials_gives_way_whole(ask, aws_folder, monkeypatch):
    def check(request, name, region, secret, token):
        assert signed_as(request) == (name, region)
        assert botocore_agrees(request, secret)
        assert request.headers["x-amz-security-token"] == token

    work = "work", "eu-north-1", "work#;=secret", "t" * 5000 + "=="
    check(ask(), "usual", "us-east-1", "usual-secret", None)
    monkeypatch.setenv("AWS_PROFILE", "work")
    check(ask(), *work)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "variable")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", " variable-secret\r\n")
    check(ask(), "variable", "eu-north-1", "variable-secret", None)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "variable-token")
    check(ask(profile="work"), *work)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-west-1")
    check(ask(), "variable", "us-west-1", "variable-secret", "variable-token")
    monkeypatch.setenv("AWS_REGION", "us-west-2")
    check(ask(**KEYS), "option", "us-west-2", "option-secret", None)
    check(
        ask(**KEYS, session_token="own", REGION=" auto "), "option", "auto", "option-secret", "own"
    )


def test_a_file_in_utf16_is_named(ask, aws_folder):
    (aws_folder / "credentials").write_bytes(SAVED_ON_WINDOWS.encode("utf-16-le"))
    with pytest.raises(towline.InvalidError, match="credentials' is in UTF-16"):
        ask()


def test_an_unreadable_file_matters_only_without_credentials(ask, aws_folder):
    (aws_folder / "credentials").unlink()
    (aws_folder / "credentials").mkdir()
    assert signed_as(ask(**KEYS)) == ("option", "us-east-1")
    with pytest.raises(towline.DeniedError, match="credentials': Is a directory"):
        ask()


def test_quotes_are_dropped_and_a_pasted_space_is_named(ask, aws_folder):
    text = "[default]\naws_access_key_id = \"quoted\"\naws_secret_access_key ={}'hush'\n"
    (aws_folder / "credentials").write_text(text.format(" "))
    request = ask()
    assert signed_as(request)[0] == "quoted"
    assert botocore_agrees(request, "hush")
    (aws_folder / "credentials").write_text(text.format("\N{NO-BREAK SPACE}"), "utf-8")
    with pytest.raises(towline.InvalidError, match=r"aws_secret_access_key in .* outside ASCII"):
        ask()


def test_an_endpoint_may_have_a_path_and_the_one_for_s3_wins(ask, server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f" {server.url}/gateway/ ")
    request = ask(**KEYS)
    assert request.target == "/gateway/bucket/key"
    assert botocore_agrees(request, "option-secret")


@pytest.mark.parametrize(
    "config",
    [
        "[profile work]\nendpoint_url = {url}/right\n[default]\nendpoint_url = {url}\n",
        "[profile work]\nsqs =\n  endpoint_url = {url}\nendpoint_url = {url}/right\n",
        "[profile work]\r\nS3 =\r\n\r\n\tendpoint_url = {url}/right\r\nendpoint_url = {url}\r\n",
        "[profile work]\nendpoint_url = {url}/right\ns3 =\n  a = 1\nsqs =\n  endpoint_url = {url}",
        "[services own]\ns3 =\n  endpoint_url = {url}/right\nsqs =\n  endpoint_url = {url}\n"
        "[profile work]\nservices = own\nendpoint_url = {url}\n",
    ],
)
def test_a_profile_may_name_the_endpoint(ask, server, aws_folder, monkeypatch, config):
    (aws_folder / "config").write_bytes(config.format(url=server.url).encode())
    assert ask(profile="work").target == "/bucket/key"
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert ask(profile="work").target == "/right/bucket/key"
    assert ask(profile="work", region="auto", **KEYS).target == "/right/bucket/key"


@pytest.mark.parametrize(
    ("options", "host", "target"),
    [
        ({"bucket": "/kv//"}, "s3.localhost", "/kv/key"),
        ({"bucket": "kv/a b//c/"}, "s3.localhost", "/kv/a%20b/c/key"),
        ({"bucket": "tenant:kv"}, "s3.localhost", "/tenant%3Akv/key"),
        ({"bucket": "pool/team", "addressing": "virtual"}, "pool.s3.localhost", "/team/key"),
        ({"bucket": "Old_Name", "addressing": "virtual"}, "s3.localhost", "/Old_Name/key"),
        ({"addressing": "virtual"}, "127.0.0.1", "/bucket/key"),
        ({"region": "Rack_1"}, "s3.localhost", "/bucket/key"),
    ],
)
def test_each_spelling_of_a_bucket_is_signed(ask, server, options, host, target):
    endpoint = f"{host.removeprefix('pool.')}:{server.server_port}"
    request = ask(**KEYS, endpoint=endpoint, scheme="http", **options)
    assert (request.headers["Host"], request.target) == (f"{host}:{server.server_port}", target)
    assert signed_as(request)[1] == options.get("region", "us-east-1")
    assert botocore_agrees(request, "option-secret")


@pytest.mark.parametrize(
    ("bucket", "config"),
    [
        ("bucket", "region = eu-west-1"),
        ("dotted.bucket", "region = eu-west-1"),
        ("bucket", "region = cn-north-1"),
        ("bucket", "region = us-iso-east-1"),
        ("bucket", "region = aws-global"),
        ("bucket", "region = us-west-2\nuse_fips_endpoint = true\nuse_dualstack_endpoint = true"),
        ("bucket", "region = us-west-2\ns3 =\n  addressing_style = path"),
        ("bucket", "region = us-west-2\ns3 =\n  use_accelerate_endpoint = true"),
        ("kv--use1-az4--x-s3", "region = us-east-1"),
        ("arn:aws:s3:eu-west-1:123456789012:accesspoint/kv", "region = us-west-2"),
    ],
)
def test_a_bucket_at_aws_has_the_host_that_botocore_gives_it(
    agent, aws_folder, monkeypatch, bucket, config
):
    """Neither client sends a request."""
    import boto3
    from botocore.config import Config

    class Resolved(Exception):
        pass

    def stop(request, **_):
        raise Resolved(urlsplit(request.url).netloc)

    monkeypatch.setenv("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "true")
    (aws_folder / "credentials").unlink()
    (aws_folder / "config").write_text(f"[default]\n{config}\n")
    client = boto3.Session("a", "s").client("s3", config=Config(signature_version="s3v4"))
    client.meta.events.register("before-sign.s3", stop)
    with pytest.raises(Resolved) as resolved:
        client.head_object(Bucket=bucket, Key="key")
    store = agent.open_store("s3", bucket=bucket, **KEYS)
    assert f"https://{resolved.value}," in store.explanation


def test_an_endpoints_path_is_escaped_once(ask, server):
    assert ask(**KEYS, endpoint=f"{server.url}/a%20b/{{c}}").target == "/a%20b/%7Bc%7D/bucket/key"


@pytest.mark.parametrize("host", ["[::1]:9000", "minio_1.localhost:9000"])
@pytest.mark.parametrize("addressing", ["path", "virtual"])
def test_unusual_hosts_are_taken(agent, host, addressing):
    store = agent.open_store("s3", bucket="bucket", endpoint=host, addressing=addressing, **KEYS)
    label = "bucket." if addressing == "virtual" and "[" not in host else ""
    assert f"https://{label}{host}," in store.explanation


def test_the_proxy_is_the_environments_unless_an_option_says_otherwise(ask, server, monkeypatch):
    assert ask(**KEYS, proxy=server.url).target == f"{server.url}/bucket/key"
    monkeypatch.setenv("http_proxy", server.url)
    assert ask(**KEYS).target == f"{server.url}/bucket/key"
    assert ask(**KEYS, proxy="off").target == "/bucket/key"


def test_nixl_has_the_defaults_of_aws_cpp_sdk(server, monkeypatch):
    def write_one(**parameters):
        client = Client("OBJ", "OBJ", {"bucket": "kv/team", **parameters})
        client.register((0, PAGE, 1, "page"))
        client.move("WRITE", [0], [(0, PAGE, 1)])
        return server.requests[-1]

    monkeypatch.setenv("http_proxy", server.url)
    request = write_one(use_virtual_addressing="true")
    assert request.target == "/kv/team/page"
    assert "Authorization" not in request.headers
    assert "x-amz-checksum-crc32c" in request.headers
    request = write_one(**KEYS, req_checksum="required", proxy="auto")
    assert request.target == f"{server.url}/kv/team/page"
    assert "x-amz-checksum-crc32c" not in request.headers


def test_anonymous_requests_are_unsigned(ask, server):
    assert "Authorization" not in ask(**KEYS, anonymous=True).headers
    assert "Authorization" in ask(**KEYS, anonymous="auto").headers
    server.answer = lambda request: http.Reply(403)
    with pytest.raises(towline.DeniedError, match="unsigned, so give credentials"):
        ask(anonymous="auto")


def test_a_profiles_missing_services_are_named(ask, aws_folder):
    (aws_folder / "config").write_text("[default]\nservices = own\n")
    with pytest.raises(towline.InvalidError, match=r"no \[services own\]"):
        ask()


def test_a_proxys_password_does_not_reach_a_message(ask, monkeypatch):
    monkeypatch.setenv("http_proxy", "htp://me:hush@127.0.0.1:1")
    with pytest.raises(towline.UnreachableError, match="proxy") as caught:
        ask(**KEYS)
    assert "hush" not in str(caught.value)


def test_a_server_without_tls_is_named_as_such(ask, server):
    with pytest.raises(towline.UnreachableError, match="begin its address with http://"):
        ask(**KEYS, endpoint=f"127.0.0.1:{server.server_port}")


def test_a_key_is_utf8_in_any_locale(server):
    script = """
import towline
store = towline.Agent("a").open_store("s3", bucket="b", access_key="a", secret_key="s")
store.query(["\\u00e9"])
store.register("\\u00e9")
"""
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    run_script(script, env=os.environ | ascii_only)
    assert [request.target for request in server.requests] == ["/b/%C3%A9"] * 2


def test_the_authority_is_found_again_after_its_link_moves(agent, tmp_path, monkeypatch):
    (old := tmp_path / "old").mkdir()
    with http.Server(lambda request: http.Reply(), http.make_certificate(old)) as secure:
        monkeypatch.chdir(tmp_path)
        os.symlink("old", "current")
        options = {"bucket": "bucket", "endpoint": secure.url, "ca_bundle": "current/server.pem"}
        store = agent.open_store("s3", **options, **KEYS)
        os.rename("old", "new")
        os.remove("current")
        os.symlink("new", "current")
        os.chdir("/")
        assert store.query(["key"]) == [0]


def test_the_authority_may_come_from_the_environment(agent, tmp_path, monkeypatch):
    certificate = http.make_certificate(tmp_path)
    monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
    with http.Server(lambda request: http.Reply(), certificate) as secure:
        without_scheme = f"127.0.0.1:{secure.server_port}"
        store = agent.open_store("s3", bucket="bucket", endpoint=without_scheme, **KEYS)
        assert store.query(["key"]) == [0]


def test_a_servers_words_do_not_reach_a_message(ask, server):
    body = b"<Error><Code>InvalidToken</Code><Message>Bad token hush</Message></Error>"
    server.answer = lambda request: http.Reply(400, {}, body)
    with pytest.raises(towline.DeniedError, match="InvalidToken") as caught:
        ask(**KEYS, session_token="hush")
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no credentials"),
        ({"profile": "absent"}, "profile 'absent'"),
        ({"secret_key": "hush"}, "both access_key and secret_key"),
        ({"session_token": "hush"}, "session_token"),
        ({**KEYS, "secret": "hush"}, "no option 'secret'"),
        ({**KEYS, "session_token": "hush\r\nX: y"}, "session_token holds a line break"),
        ({**KEYS, "bucket": " "}, "needs the option bucket"),
        ({**KEYS, "bucket": "s3://bucket"}, "bucket must be a bare name"),
        ({**KEYS, "bucket": ".."}, "bucket must be a bare name"),
        ({**KEYS, "region": "us east"}, "region"),
        ({**KEYS, "endpoint": "ftp://127.0.0.1"}, "endpoint is not a URL"),
        ({**KEYS, "endpoint": "http://127.0.0.1:port"}, "endpoint is not a URL"),
        ({**KEYS, "endpoint": "http://me:hush@127.0.0.1"}, "endpoint may hold no user"),
        ({**KEYS, "endpoint": "http://127.0.0.1/?hush"}, "endpoint may hold no"),
        ({**KEYS, "addressing": "dns"}, "addressing: 'dns'"),
        ({**KEYS, "bucket": "kv/../other"}, "bucket must be a bare name"),
        ({**KEYS, "bucket": "arn:aws:s3:::bucket"}, "give no address: .*ARN"),
        ({**KEYS, "scheme": "ftp"}, "scheme: 'ftp'"),
        ({**KEYS, "checksum": "md5"}, "checksum: 'md5' is not on, off or auto"),
        ({**KEYS, "proxy": "on"}, "proxy must be off, auto or a URL"),
        ({**KEYS, "connections": 0}, "connections: '0'"),
        ({**KEYS, "part_size": "4MiB"}, "part_size: '4MiB' is not from 5 MiB"),
        ({**KEYS, "part_size": "8MB"}, "part_size: '8MB' may count"),
        ({**KEYS, "ca_bundle": "/absent.pem"}, "ca_bundle: cannot read"),
    ],
)
def test_bad_options_are_refused_by_name(ask, server, options, message):
    with pytest.raises(towline.InvalidError, match=message) as caught:
        ask(**options)
    assert "hush" not in str(caught.value)
    assert not server.requests
