"""AWS's credential chain, against a mock that botocore must also accept."""

import hashlib
import json
import os
import time
from pathlib import Path

import objects_http as http
import pytest
from nixl_support import until
from objects_aws import ROLE, TOKEN, Cloud, origin_of
from objects_s3 import signed_as
from objects_transfers import start_write, write
from processes import PATIENCE, pattern, run_script

import towline

pytestmark = pytest.mark.objects

DIRECTORY_BUCKET = "kv--use1-az4--x-s3"


def keys(name):
    return f"aws_access_key_id = {name}\naws_secret_access_key = hush-{name}\n"


def role(name, source):
    return f"role_arn = {ROLE}{name}\n{source}\n"


WEB = {"AWS_ROLE_ARN": f"{ROLE}web", "AWS_WEB_IDENTITY_TOKEN_FILE": "token"}
CONTAINER = {
    "AWS_CONTAINER_CREDENTIALS_FULL_URI": "{url}/container",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": "token",
}
# The only way in which a test turns the metadata service on: with the mock as its endpoint.
INSTANCE = {"AWS_EC2_METADATA_SERVICE_ENDPOINT": "{url}", "AWS_EC2_METADATA_DISABLED": "false"}
ENVIRONMENT = {"AWS_ACCESS_KEY_ID": "base", "AWS_SECRET_ACCESS_KEY": "hush-base"}
SSO_ROLE = "sso_account_id = 123456789012\nsso_role_name = sso\n"
SSO_PORTAL = "sso_start_url = https://portal.invalid\nsso_region = eu-west-1\n"
SSO = f"sso_session = work\n{SSO_ROLE}[sso-session work]\n{SSO_PORTAL}"
PROCESS = "credential_process = cat process.json\n"


@pytest.fixture
def server():
    http.require_isolation()
    pytest.importorskip("botocore")
    with http.Server(Cloud()) as running:
        yield running


@pytest.fixture
def cloud(server):
    return server.answer


@pytest.fixture
def set_up(server, cloud, tmp_path, monkeypatch):
    def write_settings(variables=(), config="", credentials=""):
        """`config` begins inside the default profile."""
        for name, value in dict(variables).items():
            monkeypatch.setenv(name, value.format(url=server.url))
        Path(".aws/config").write_text(f"[default]\nregion = us-east-1\n{config}", "utf-8")
        Path(".aws/credentials").write_text(credentials)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    monkeypatch.delenv("AWS_SHARED_CREDENTIALS_FILE")
    monkeypatch.delenv("AWS_CONFIG_FILE")
    Path("token").write_text(TOKEN)
    Path("process.json").write_text(json.dumps({"Version": 1, **cloud.issue("process")}))
    (cache := Path(".aws/sso/cache")).mkdir(parents=True)
    for name in b"work", b"https://portal.invalid":
        login = {"accessToken": TOKEN, "expiresAt": "2100-01-01T00:00:00Z"}
        (cache / f"{hashlib.sha1(name).hexdigest()}.json").write_text(json.dumps(login))
    return write_settings


@pytest.fixture
def open_store(agent):
    return lambda **options: agent.open_store("s3", **{"bucket": "bucket", **options})


def signer_of(store, cloud):
    assert store.query(["key"]) == [0]
    return cloud.signers[-1]


@pytest.fixture(scope="module")
def models():
    """Shared among sessions, since loading S3's model is most of a client's cost."""
    return pytest.importorskip("botocore.loaders").create_loader()


@pytest.fixture
def botocores_signer(cloud, models, monkeypatch):
    def sign(bucket="bucket"):
        import botocore.credentials
        import botocore.session
        import botocore.tokens

        cache = os.path.abspath(".aws/sso/cache")  # botocore finds the home when it is imported
        monkeypatch.setattr(botocore.credentials.SSOProvider, "_SSO_TOKEN_CACHE_DIR", cache)
        monkeypatch.setattr(botocore.tokens.SSOTokenProvider, "_SSO_TOKEN_CACHE_DIR", cache)
        session = botocore.session.Session()
        session.register_component("data_loader", models)
        session.create_client("s3").head_object(Bucket=bucket, Key="key")
        return cloud.signers[-1]

    return sign


OTHER = f"[default]\n{keys('other')}"
CHAINS = {
    "web identity over an old profile": ("web", WEB, "", OTHER),
    "web identity in a profile": ("web", {}, role("web", "web_identity_token_file = token")),
    "keys in the environment over a web identity": ("base", WEB | ENVIRONMENT),
    "a role on the profile's own keys": (
        "admin.base",
        {},
        role("admin", "source_profile = default"),
        f"[default]\n{keys('base')}",
    ),
    "a role over the environment's web identity": (
        "admin.base",
        WEB,
        role("admin", "source_profile = a") + f"[profile a]\n{keys('base')}",
    ),
    "two roles on a process": (
        "outer.inner.process",
        {},
        role("outer", "source_profile = a")
        + f"[profile a]\n{role('inner', 'source_profile = b')}[profile b]\n{PROCESS}",
    ),
    "a role on SSO": ("admin.sso", {}, role("admin", "source_profile = a") + f"[profile a]\n{SSO}"),
    "a role on a container": (
        "admin.container",
        CONTAINER,
        role("admin", "credential_source = EcsContainer"),
    ),
    "a role on an instance": (
        "admin.instance",
        INSTANCE,
        role("admin", "credential_source = Ec2InstanceMetadata"),
    ),
    "SSO with a session of the profile's name": (
        "sso",
        {"AWS_PROFILE": "work"},
        f"[profile work]\nregion = us-east-1\n{SSO}",
    ),
    "SSO without a session": ("sso", {}, SSO_ROLE + SSO_PORTAL),
    "a process over the config file's keys": ("process", {}, PROCESS + keys("other")),
    "the credentials file over a process": ("other", {}, PROCESS, OTHER),
    "AWS_DEFAULT_PROFILE": (
        "base",
        {"AWS_DEFAULT_PROFILE": "a", "AWS_PROFILE": "default", "AWS_DEFAULT_REGION": "us-east-1"},
        "",
        f"{OTHER}[a]\n{keys('base')}",
    ),
    "a source profile's SSO over its old keys": (
        "admin.sso",
        {},
        role("admin", "source_profile = a") + f"[profile a]\n{keys('base')}{SSO}",
    ),
    "the environment's role on the profile's token": (
        "web",
        {"AWS_ROLE_ARN": f"{ROLE}web"},
        role("unused", "web_identity_token_file = token"),
    ),
    "a web identity over a source profile": (
        "web",
        {},
        role("web", "web_identity_token_file = token\nsource_profile = default"),
        OTHER,
    ),
    "a quoted name with odd characters": (
        "admin.sso",
        {"AWS_PROFILE": "my (é) #1", "AWS_DEFAULT_REGION": "us-east-1"},
        f'[profile "my (é) #1"]\n{role("admin", "source_profile = a,b")}[profile a,b]\n{SSO}',
    ),
    "a command on two lines, with what looks like a comment": (
        "process",
        {},
        "credential_process = sh -c 'true ; cat $2' \"a #b&c\"\n  x=y process.json\n",
    ),
    "lines that end in CR": ("other", INSTANCE, "", OTHER.replace("\n", "\r")),
    "a container over an instance": ("container", INSTANCE | CONTAINER),
    "an instance": ("instance", INSTANCE),
}


@pytest.mark.parametrize("chain", CHAINS)
def test_the_identity_is_botocores(cloud, set_up, open_store, botocores_signer, chain):
    origin, *settings = CHAINS[chain]
    set_up(*settings)
    assert origin_of(signer_of(open_store(), cloud)) == origin
    assert origin_of(botocores_signer()) == origin


def test_a_role_has_the_profiles_terms(cloud, set_up, open_store, botocores_signer):
    terms = "role_session_name = me\nexternal_id = a+b\nduration_seconds = 7200\n"
    set_up(ENVIRONMENT, role("admin", "credential_source = Environment") + terms)
    assert origin_of(signer_of(open_store(profile="default"), cloud)) == "admin.base"
    set_up({}, role("admin", "source_profile = default") + terms + keys("base"))
    with pytest.MonkeyPatch.context() as environment:
        environment.delenv("AWS_ACCESS_KEY_ID")
        botocores_signer()
    assert cloud.forms[0] == cloud.forms[1]


def test_an_old_instance_needs_no_token(cloud, set_up, open_store, monkeypatch):
    cloud.has_imds_v2 = False
    set_up(INSTANCE)
    assert origin_of(signer_of(open_store(), cloud)) == "instance"
    monkeypatch.setenv("AWS_EC2_METADATA_V1_DISABLED", "true")
    with pytest.raises(towline.DeniedError, match=r"no credentials: give .*metadata.*HTTP 404"):
        open_store().query(["key"])
    with pytest.raises(towline.DeniedError, match="unsigned, because the instance's metadata"):
        open_store(anonymous="auto").query(["key"])


def test_a_process_may_leave_a_daemon_with_its_output(cloud, set_up, open_store):
    set_up(
        {}, "credential_process = cat process.json; (while [ ! -e done ]; do sleep 0.05; done) &\n"
    )
    try:
        assert origin_of(signer_of(open_store(), cloud)) == "process"
    finally:
        Path("done").touch()


def test_local_services_are_not_asked_through_a_proxy(server, cloud, set_up, open_store):
    set_up(CONTAINER)
    Path("token").write_text(f"{TOKEN}\n")
    with http.Server(lambda request: http.Reply()) as proxy:
        open_store(proxy=proxy.url).query(["key"])
    assert [request.path for request in server.requests] == ["/container"]
    assert signed_as(proxy.requests[0])[0].startswith("container")


def test_sts_is_verified_by_the_stores_authority(cloud, set_up, open_store, tmp_path):
    certificate = http.make_certificate(tmp_path)
    with http.Server(cloud, certificate) as sts:
        set_up(WEB | {"AWS_ENDPOINT_URL_STS": sts.url})
        assert origin_of(signer_of(open_store(ca_bundle=str(certificate)), cloud)) == "web"
        with pytest.raises(towline.DeniedError, match=r"from STS .*set the option ca_bundle"):
            open_store().query(["key"])


@pytest.mark.parametrize(
    "settings",
    [(WEB,), (CONTAINER,), (INSTANCE,), ({}, SSO), CHAINS["a role on SSO"][1:]],
    ids=["web", "container", "instance", "sso", "role"],
)
def test_a_refused_credential_is_replaced(agent, cloud, set_up, open_store, settings):
    set_up(*settings)
    store = open_store()
    first = signer_of(store, cloud)
    assert signer_of(store, cloud) == first
    cloud.revoke()
    write(agent, store, "key", pattern(10))
    second = cloud.signers[-1]
    cloud.revoke()
    assert len({first, second, signer_of(store, cloud)}) == 3


def test_a_process_is_run_again(cloud, set_up, open_store):
    set_up({}, PROCESS)
    store = open_store()
    first = signer_of(store, cloud)
    cloud.revoke()
    Path("process.json").write_text(json.dumps({"Version": 1, **cloud.issue("process")}))
    assert signer_of(store, cloud) != first


def test_renewal_holds_up_no_request_and_reads_the_new_token(server, cloud, set_up, open_store):
    set_up(WEB)
    cloud.life = 4
    store = open_store()
    first = signer_of(store, cloud)
    cloud.keys[first].expiry, cloud.life, cloud.token = float("inf"), 3600, "hush-rotated"
    Path("token").write_text(cloud.token)
    os.chdir("/")
    deadline = time.monotonic() + PATIENCE
    while signer_of(store, cloud) == first and time.monotonic() < deadline:
        time.sleep(0.1)
    assert cloud.signers[-1] != first
    assert len(server.seen("POST")) == 2
    assert not server.seen("GET")  # which would follow a refused HEAD


def test_a_rewritten_file_counts_at_once_and_half_of_one_does_not(cloud, set_up, open_store):
    set_up(credentials=f"[default]\n{keys('base')}")
    store = open_store()
    assert signer_of(store, cloud) == "base"
    set_up(credentials="[default]\naws_access_key_id = other\n")
    assert signer_of(store, cloud) == "base"
    set_up(credentials=OTHER)
    assert signer_of(store, cloud) == "other"


def test_many_requests_share_one_fetch_and_a_denial_starts_few(server, set_up, open_store):
    set_up(WEB)
    store = open_store()
    store.query([f"key{number}" for number in range(40)])
    assert len(server.seen("POST")) == 1
    server.inject(http.refuse(403, "AccessDenied"), "HEAD", times=99)
    server.inject(http.refuse(403, "AccessDenied"), "GET", times=99)
    for _ in range(5):
        with pytest.raises(towline.DeniedError, match="AccessDenied"):
            store.query(["key"])
    assert len(server.seen("POST")) == 2


def test_a_failed_fetch_is_retried_and_not_remembered(server, cloud, set_up, open_store):
    set_up(WEB, credentials=OTHER)
    store = open_store()
    server.inject(http.refuse(503, "Busy"), "POST", times=3)
    with pytest.raises(towline.UnreachableError, match=r"from STS at 127.0.0.1:\d+: HTTP 503 Busy"):
        store.query(["key"])
    server.inject(http.hang_up, "POST")
    assert origin_of(signer_of(store, cloud)) == "web"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ((WEB, "", OTHER), "STS .*HTTP 400 InvalidIdentityToken; check that the role .*role/web"),
        ((CONTAINER | INSTANCE,), "container's credential service .*HTTP 401"),
        (({}, SSO, OTHER), "HTTP 401; run `aws sso login --profile default`"),
        (
            ({}, role("admin", "source_profile = default") + keys("unknown")),
            "cannot assume the role .*role/admin: .*HTTP 403 InvalidAccessKeyId",
        ),
        (
            (INSTANCE, "credential_process = echo hush; false\n"),
            "credential_process of the profile 'default' exited with status 1",
        ),
    ],
)
def test_a_refusal_is_named_and_no_other_identity_signs(
    cloud, set_up, open_store, capfd, settings, message
):
    set_up(*settings)
    cloud.token = "another"
    with pytest.raises(towline.DeniedError, match=f"bucket/key: .*{message}") as caught:
        open_store(anonymous="auto").query(["key"])
    assert not cloud.signers
    assert "hush" not in str(caught.value) + capfd.readouterr().err


@pytest.mark.parametrize("body", [b"", b"<a", b"{}", b"x" * 20000, b"x" * 70000], ids=len)
def test_an_answer_without_credentials_is_an_error(server, set_up, open_store, body):
    set_up(WEB)
    server.inject(lambda request, answer: http.Reply(200, {}, body), "POST", times=3)
    with pytest.raises((towline.DeniedError, towline.UnreachableError), match="STS at"):
        open_store().query(["key"])


def test_an_expired_login_is_named(set_up, open_store):
    set_up({}, SSO)
    for path in Path(".aws/sso/cache").iterdir():
        path.write_text(path.read_text().replace("2100", "2000"))
    with pytest.raises(towline.DeniedError, match=r"expired.*aws sso login"):
        open_store().query(["key"])


@pytest.mark.parametrize(
    ("variables", "config", "message"),
    [
        ({"AWS_PROFILE": "absent"} | CONTAINER, "", "the profile 'absent' is in neither"),
        ({"AWS_WEB_IDENTITY_TOKEN_FILE": "token"}, "", "needs AWS_ROLE_ARN"),
        (WEB | {"AWS_WEB_IDENTITY_TOKEN_FILE": "absent"}, "", "token: cannot read 'absent'"),
        ({}, role("a", "") + keys("base"), "has role_arn, but no source_profile"),
        ({}, role("a", "source_profile = default"), "leads in a circle"),
        ({}, role("a", "source_profile = absent"), "source_profile 'absent' has none"),
        ({}, role("a", "credential_source = Ec2InstanceMetadata"), "is turned off"),
        ({}, role("a", "credential_source = Other"), "credential_source: 'Other'"),
        ({}, role("a", "source_profile = b\nmfa_serial = 1"), "mfa_serial.*export-credentials"),
        ({}, role("a", "source_profile = b\nduration_seconds = 1"), "duration_seconds: '1'"),
        ({}, f"sso_session = absent\n{SSO_ROLE}", r"no \[sso-session absent\]"),
        (CONTAINER, "login_session = me\n", "login_session"),
        (CONTAINER, "aws_secret_access_key = hush\n", "lacks aws_access_key_id"),
        ({}, "[profile unclosed\n", "config', line 3: its section lacks"),
        ({}, keys("base") + "#[profile b]\n" + keys("other"), "line 6: it repeats an earlier key"),
        ({}, "[profile default]\n", "line 3: it repeats an earlier section"),
        ({}, "\ufeff[profile b]\n", "line 3: it has a character outside ASCII"),
        ({}, "role_arn\N{NO-BREAK SPACE}= a\n", "line 3: it has a character outside ASCII"),
        ({}, "aws_access_key_id hush\n", "line 3: it is not a"),
        ({}, "[DEFAULT]\n", r"write \[default\]"),
        ({}, "credential_process = tool https://a?b=1&role=c\n", "put that argument in quotes"),
        ({}, role("a", "source_profile = b\ncredential_source = Environment"), "has both"),
        ({"AWS_SHARED_CREDENTIALS_FILE": "$HOME/keys"}, "", "write out the variable"),
    ],
)
def test_a_wrong_set_up_is_refused_at_once(server, set_up, open_store, variables, config, message):
    set_up(variables, config)
    with pytest.raises(towline.InvalidError, match=message):
        open_store(anonymous="auto")
    assert not server.requests


@pytest.mark.parametrize("ahead", [-7200, 7200])
@pytest.mark.parametrize("bucket", ["bucket", DIRECTORY_BUCKET])
def test_a_skewed_clock_is_corrected_once(server, cloud, set_up, open_store, ahead, bucket):
    cloud.ahead = ahead
    set_up({}, role("admin", "source_profile = default") + keys("base"))
    store = open_store(bucket=bucket)
    first = signer_of(store, cloud)
    server.requests.clear()
    assert signer_of(store, cloud) == first
    assert len(server.requests) == 1


def test_a_directory_bucket_has_sessions(
    agent, server, cloud, set_up, open_store, botocores_signer
):
    set_up(WEB)
    store = open_store(bucket=f"{DIRECTORY_BUCKET}/team")
    first = signer_of(store, cloud)
    assert origin_of(first) == origin_of(botocores_signer(DIRECTORY_BUCKET)) == "session.web"
    ours, theirs = server.seen("GET", "?session")
    assert ours.target == theirs.target
    cloud.revoke()  # the session, and the role that opened it
    write(agent, store, "key", pattern(10))
    assert origin_of(cloud.signers[-1]) == "session.web"
    assert server.requests[-1].target == f"/{DIRECTORY_BUCKET}/team/key"


def test_a_directory_bucket_can_do_without_sessions(server, cloud, set_up, open_store):
    set_up(ENVIRONMENT)
    server.inject(http.refuse(403, "AccessDenied"), "GET", "?session")
    store = open_store(bucket=DIRECTORY_BUCKET)
    with pytest.raises(towline.DeniedError, match="need s3express:CreateSession"):
        store.query(["key"])
    server.inject(http.refuse(501), "GET", "?session")
    assert signer_of(store, cloud) == "base"
    set_up({"AWS_S3_DISABLE_EXPRESS_SESSION_AUTH": "true"})
    assert signer_of(open_store(bucket=DIRECTORY_BUCKET), cloud) == "base"


def test_a_silent_source_holds_up_neither_cancel_nor_close(agent, server, set_up, open_store):
    set_up(WEB)
    hold = server.inject(http.Hold(), "POST")
    store = open_store()
    transfer = start_write(agent, store, "key", pattern(10))
    assert hold.reached.wait(PATIENCE)
    transfer.cancel()
    with pytest.raises(towline.TransferCancelledError):
        transfer.wait(0)
    store.close()
    assert not server.seen("PUT")


def test_a_process_that_hangs_is_named_and_ends_with_its_store(set_up):
    set_up({}, "credential_process = sh tool\n")
    Path("tool").write_text("cat /proc/self/status >status && echo $$ >pid && exec sleep 60")
    with towline.Agent("impatient", stall_timeout=0.3) as agent:
        store = agent.open_store("s3", bucket="bucket")
        with pytest.raises((towline.UnreachableError, towline.StalledError)) as caught:
            store.query(["key"])
        until(lambda: os.path.exists("pid") and Path("pid").read_text())
    assert caught.type is towline.StalledError or "credential_process" in str(caught.value)
    status = dict(line.split(":", 1) for line in Path("status").read_text().splitlines())
    assert int(status["SigBlk"], 16) == 0
    until(lambda: not os.path.exists(f"/proc/{int(Path('pid').read_text())}"))


def test_a_fetch_leaves_nothing_to_a_child_or_to_an_idle_store(server, set_up):
    script = """
import os, signal, sys, threading, time, towline
def descriptors():
    paths = [f"/proc/self/fd/{fd}" for fd in range(3, 99)]
    return [os.readlink(path) for path in paths if os.path.exists(path)]
def aws_threads():
    names = [open(f"/proc/self/task/{task}/comm").read() for task in os.listdir("/proc/self/task")]
    return [name for name in names if name.startswith("Aws")]
def handlers():
    return [line for line in open("/proc/self/status") if line.startswith(("SigCgt", "SigIgn"))]
threading.Thread().start()  # glibc installs its own handlers with the first thread
before, caught = descriptors(), handlers()
store = towline.Agent("a").open_store("s3", bucket="bucket")
query = threading.Thread(target=store.query, args=[["key"]])
query.start()
while not os.path.exists("held"):
    time.sleep(0.01)
if not os.fork():
    print(descriptors(), file=sys.stderr, flush=True)
    os._exit(descriptors() != before)
status, had_threads = os.wait()[1], aws_threads()
open("forked", "w").close()
query.join()
assert status == 0 and had_threads, (status, had_threads)
for _ in range(1000):
    try:
        if not aws_threads():
            break
    except OSError:
        pass
    time.sleep(0.01)
assert not aws_threads() and handlers() == caught
if not os.fork():
    signal.alarm(30)
    store.close()
    for name in "bcd":
        towline.Agent(name).open_store("s3", bucket="bucket").query(["key"])
    os._exit(0)
assert os.wait()[1] == 0
"""

    def hold(request, answer):
        Path("held").touch()
        deadline = time.monotonic() + PATIENCE
        while not Path("forked").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return answer(request)

    set_up(CONTAINER)
    server.inject(hold, "GET", "/container")
    run_script(script)
