"""The same calls as under NVIDIA's package, whose outcomes under 1.5.2 are in nixl_calls.json."""

import json
from pathlib import Path

import nixl_calls
import pytest

import nixl

THEIRS = json.loads(Path(nixl_calls.__file__).with_suffix(".json").read_text())
GUIDE = Path(__file__).parents[2] / "docs/switching-from-nixl.md"

# For each row of the guide's differences: what tells its calls, and their outcome here.
DIFFERENCES = {
    "Malformed descriptors": {
        "xfer([[1, 2, 3]])": ["nixlXferDList", "DRAM_SEG", ["list", ["tuple", "1", "2", "3"]]],
        "xfer([(-1, ": "raises ValueError",
        "xfer([(1.0, ": "raises ValueError",
        'a.register_memory([(here, 8, 0, "")])': "raises ValueError",
    },
    "An index past the end of a list": {"len(xfer(rows(0, 3))[3])": "raises IndexError"},
    "Empty lists, indices and requests": {
        "get_xfer_descs([], ": ["nixlXferDList", "DRAM_SEG", ["list"]],
        "request([], [])": "nixl_xfer_handle",
    },
    "Indices that are not integers": {'request(["0"]': "raises nixlInvalidParamError"},
    "`deserialize_descs`": {"(np.arange(": "raises ValueError", "(os.getpid)": "raises ValueError"},
    "The memory type": {
        'xfer(rows(there), "VRAM"))': "True",
        '"b", rows(there), "VRAM")': "nixl_prepped_dlist_handle",
    },
    "Registering a closed descriptor": {"(0, 8, 999, ": "raises nixlBackendError"},
    "An agent with only storage backends": {
        '"FILE"), "f", b"x")': "nixl_xfer_handle",
        "f.send_notif(": "None",
        "f.get_new_notifs()": {},
        "f.get_agent_metadata()": "bytes",
    },
}
OURS = {part: outcome for row in DIFFERENCES.values() for part, outcome in row.items()}


@pytest.mark.parametrize("line", nixl_calls.lines())
def test_a_call_ends_as_under_nixl(line):
    outcome = nixl_calls.outcome_of(line)
    if (part := next((part for part in OURS if part in line), None)) is None:
        assert outcome == THEIRS[line]
    else:
        assert outcome == OURS[part] != THEIRS[line]


@pytest.mark.parametrize("seed", range(nixl_calls.SEEDS))
def test_random_calls_end_as_under_nixl(seed):
    lines = nixl_calls.random_lines(seed)
    ours, theirs = nixl_calls.outcomes_of_seed(seed), THEIRS[f"seed {seed}"]
    assert list(zip(lines, ours, strict=True)) == list(zip(lines, theirs, strict=True))


@pytest.mark.skipif(not GUIDE.exists(), reason="the docs are not beside the tests")
def test_the_guide_lists_each_difference():
    assert [row for row in DIFFERENCES if f"| {row}" not in GUIDE.read_text()] == []


@pytest.mark.parametrize("start", ["", "\ufeff"])
def test_the_toml_file_applies_unless_a_variable_is_set(monkeypatch, tmp_path, start):
    line = "make_a(); telemetry(request())[0]"
    (tmp_path / ".nixl.cfg").write_text(f"{start}NIXL_TELEMETRY_ENABLE = true\r\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert nixl_calls.outcome_of(line) == "256"
    monkeypatch.setenv("NIXL_TELEMETRY_ENABLE", "off")
    assert nixl_calls.outcome_of(line) == "raises nixlNoTelemetryError"
    monkeypatch.delenv("NIXL_TELEMETRY_ENABLE")
    monkeypatch.setenv("NIXL_CONFIG_FILE", str(tmp_path / "missing.cfg"))
    with pytest.raises(RuntimeError, match="missing"):
        nixl.nixl_agent("a")


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        ("# a comment\n\nA = [1, 'two', # more\n]\n'NIXL_TELEMETRY_ENABLE'=' Y ' # on\n", "256"),
        ('A = """\nNIXL_TELEMETRY_ENABLE = true\n"""\n', "raises nixlNoTelemetryError"),
        ('A = "\\" # "\n[table]\nNIXL_TELEMETRY_ENABLE = true', "raises nixlNoTelemetryError"),
        ("NIXL_TELEMETRY_ENABLE = true false", "raises RuntimeError"),
        ("NIXL_TELEMETRY_ENABLE = 'yes", "raises RuntimeError"),
        ("NIXL_TELEMETRY_ENABLE: yes", "raises RuntimeError"),
        ('A = "\\', "raises RuntimeError"),
        (f"NIXL_TELEMETRY_ENABLE = 'yes{' ' * 5000}'", "raises RuntimeError"),
        (f"A = '{'x' * 5000}'\nb . 'c' = {{d = [[1], [2]]}}\nNIXL_TELEMETRY_ENABLE = 0x1", "256"),
        ('A = """\\u00e9\\\n""""\nB = 1979-05-27 07:32:00Z\nNIXL_TELEMETRY_ENABLE = "y\\r"', "256"),
    ],
    ids=range(10),
)
def test_forms_of_the_toml_file(monkeypatch, tmp_path, text, outcome):
    (tmp_path / "nixl.cfg").write_text(text)
    monkeypatch.setenv("NIXL_CONFIG_FILE", str(tmp_path / "nixl.cfg"))
    assert nixl_calls.outcome_of("make_a(); telemetry(request())[0]") == outcome
