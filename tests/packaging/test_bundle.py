"""The libraries inside an installed wheel. tests/packaging/check-wheels runs this."""

import ctypes
import json
import os
import re
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import objects_http as http
import pytest
from processes import run_script

import towline

PROGRAM = Path(sys.executable).with_name("towline")
PLUGINS = sorted(Path(towline.__file__).with_name("plugins").glob("*.so"))


def bundled_version(name):
    versions = distribution("towline").read_text("licenses/bundled/VERSIONS")
    return re.search(rf"^{name} ([\d.]+)", versions, re.MULTILINE)[1]


def tls_check(**environment):
    environment = os.environ | environment | {"TOWLINE_SECRET": "correct horse battery staple"}
    report = json.loads(subprocess.check_output([PROGRAM, "doctor", "--json"], env=environment))
    checks = {check["name"]: check for check in report["checks"]}
    assert checks["secret"]["state"] == "ok"
    return checks["tls plugin"]["detail"]


def test_every_plugin_loads():
    assert PLUGINS
    for path in PLUGINS:
        name = path.stem.removeprefix("towline-")
        assert ctypes.c_size_t.in_dll(ctypes.CDLL(path), f"tl_{name}_plugin").value > 0


def test_another_openssl_in_the_process_is_not_called():
    maps = run_script("import ssl; print(open('/proc/self/maps').read())")
    others = set(re.findall(r"/\S+/lib(?:ssl|crypto)\.so\S*", maps))
    if not others:
        pytest.skip("this Python has no shared OpenSSL to preload")
    assert f"OpenSSL {bundled_version('openssl')} " in tls_check(LD_PRELOAD=":".join(others))


def test_the_systems_openssl_configuration_is_not_read(tmp_path):
    configuration = tmp_path / "openssl.cnf"
    configuration.write_text(
        "config_diagnostics = 1\nopenssl_conf = main\n[main]\nalg_section = algorithms\n"
        "[algorithms]\ndefault_properties = fips=yes\n"
    )
    assert "OpenSSL" in tls_check(OPENSSL_CONF=str(configuration))


QUERY = """
import sys, towline
with towline.Agent("client") as agent:
    store = agent.open_store("s3", bucket="b", endpoint=sys.argv[1], access_key="a", secret_key="s")
    try:
        print(store.query(["key"]))
    except towline.DeniedError:
        print("denied")
"""


@pytest.mark.parametrize(
    ("place", "outcome"),
    [
        ("/etc/ssl/certs/ca-certificates.crt", "[0]"),
        ("/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", "[0]"),
        ("/etc/ssl/ca-bundle.pem", "[0]"),
        ("/etc/ssl/cert.pem", "[0]"),
        ("/etc/elsewhere.pem", "denied"),
    ],
)
def test_each_systems_authorities_are_trusted(tmp_path, place, outcome):
    http.require_isolation()
    private = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*private, "true"]).returncode:
        pytest.skip("needs a mount namespace, to stand in for another system's /etc")
    certificate = http.make_certificate(tmp_path)
    as_only_file = 'mount -t tmpfs none /etc && install -D "$1" "$2" && shift 2 && exec "$@"'
    with http.Server(lambda request: http.Reply(), certificate) as server:
        command = [*private, "sh", "-c", as_only_file, "-", certificate, place]
        printed = subprocess.check_output([*command, sys.executable, "-c", QUERY, server.url])
    assert printed.decode().strip() == outcome
