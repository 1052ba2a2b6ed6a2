"""The warning for a TOWLINE_* variable that nothing reads."""

import re
from pathlib import Path

import pytest

import towline

ROOT = Path(__file__).parents[2]


def warnings_with(variables, monkeypatch, capfd):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    towline.Agent("near").close()
    return capfd.readouterr().err.splitlines()


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("TOWLINE_ENCRYPTION", "ENCRYPT"),
        ("towline_encrypt", "ENCRYPT"),
        ("TOWLINE_SERCET", "SECRET"),
        ("TOWLINE_PORT", "TCP_PORT"),
        ("TOWLINE_TCP_PORT_RANGE", "TCP_PORT"),
        ("TOWLINE_LOG_LEVEL", "LOG"),
        ("TOWLINE_THREADS", "PROGRESS_THREADS"),
        ("TOWLINE_METRICS_PORT", "METRICS"),
        ("TOWLINE_ETCD_ENDPOINT", "ETCD_ENDPOINTS"),
        ("TOWLINE_ADVERTIZE", "ADVERTISE"),
    ],
)
def test_the_nearest_variable_is_named(typed, meant, monkeypatch, capfd):
    (line,) = warnings_with({typed: "hunter2"}, monkeypatch, capfd)
    assert line.startswith(f"towline warning: near: {typed} is not a setting")
    assert line.endswith(f"TOWLINE_{meant}")
    assert "hunter2" not in line


def test_odd_names_are_survived(monkeypatch, capfd):
    odd = dict.fromkeys(["TOWLINE_", "TOWLINE_" + "X" * 5000, "TOWLINE_\x1b[2J\n"], "1")
    assert len(warnings_with(odd, monkeypatch, capfd)) == len(odd)


def test_what_is_no_mistake_gets_no_warning(monkeypatch, capfd):
    variables = {"TOWLINE_UNSET": " ", "TOWLINE_NIXL_VERSION": "1.5.1", "TOWLINES": "1"}
    for service in ("TOWLINE", "TOWLINE_METRICS"):  # as Kubernetes names a Service
        variables |= {
            f"{service}_SERVICE_HOST": "10.0.0.11",
            f"{service}_SERVICE_PORT": "7600",
            f"{service}_SERVICE_PORT_DATA": "7600",
            f"{service}_PORT": "tcp://10.0.0.11:7600",
            f"{service}_PORT_7600_TCP": "tcp://10.0.0.11:7600",
            f"{service}_PORT_7600_TCP_PROTO": "tcp",
            f"{service}_PORT_7600_TCP_PORT": "7600",
            f"{service}_PORT_53_UDP_ADDR": "10.0.0.11",
        }
    assert warnings_with(variables, monkeypatch, capfd) == []


def names_in(pattern, *globs):
    paths = [path for glob in globs for path in ROOT.glob(glob)]
    return {name for path in paths for name in re.findall(pattern, path.read_text())}


def test_the_list_has_just_what_the_sources_read():
    listed = names_in(r'(?<!PREFIX )"([A-Z][A-Z0-9_]+)"', "src/agent/variables.c")
    folders = ("src", "cli", "python", "compat")
    sources = [f"{folder}/**/*.{kind}" for folder in folders for kind in ("c", "h", "cpp", "py")]
    read = names_in(r'"TOWLINE_([A-Z0-9_]+)"', *sources)
    cache = r"(?:option|set)\(TOWLINE_(\w+) \"[^\n]*?(?:ON\)|OFF\)|CACHE (?!INTERNAL))"
    read |= names_in(cache, "CMakeLists.txt", "cmake/*.cmake", "tests/**/*.cmake")
    assert listed == read, "src/agent/variables.c must list each variable"
