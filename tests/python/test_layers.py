"""tools/check-layers, on small trees that are compiled as CMake would."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TOOL = Path(__file__).parents[2] / "tools/check-layers"
LAYERS = "low  # a comment\n\nleft right\nhigh/inner\nhigh\n"

pytestmark = pytest.mark.skipif(
    not (TOOL.exists() and shutil.which("cc")), reason="needs the checkout and a C compiler"
)


def defines(name, *callees):
    declarations = "".join(f"void {callee}(void);" for callee in callees)
    return f"{declarations} void {name}(void) {{ {''.join(f'{callee}();' for callee in callees)} }}"


def ring(size):
    return {f"low/f{i}.c": defines(f"f{i}", f"f{(i + 1) % size}") for i in range(size)}


@pytest.fixture
def check(tmp_path):
    """Returns the tool's complaints. The files in `plugin` make a target of their own."""

    def run(files, layers=LAYERS, plugin=(), unbuilt=()):
        sources, commands = tmp_path / "src", []
        for folder in ("low/below", "left", "right", "high/inner", "unlisted"):
            (sources / folder).mkdir(parents=True)
        for name, text in {"layers.txt": layers, "top.c": defines("top"), **files}.items():
            (sources / name).write_text(text + "\n")
        for source in sources.rglob("*.c"):
            name = str(source.relative_to(sources))
            output = tmp_path / f"{'plugin' if name in plugin else 'library'}.dir/{name}.o"
            output.parent.mkdir(parents=True, exist_ok=True)
            command = f"cc -Isrc -o {output.relative_to(tmp_path)} -c {source}"
            commands.append({"directory": str(tmp_path), "file": str(source), "command": command})
            if name not in unbuilt:
                subprocess.check_call(command.split(), cwd=tmp_path)
        (tmp_path / "compile_commands.json").write_text(json.dumps(commands))
        result = subprocess.run(
            [sys.executable, TOOL, "src", "."], cwd=tmp_path, capture_output=True, text=True
        )
        complaints = result.stdout + result.stderr
        assert result.returncode == bool(complaints)
        return complaints

    return run


def test_downward_uses_and_upward_calls_through_pointers_pass(check):
    files = {
        "low/a.h": "#include <stddef.h>",
        "low/a.c": "void (*hook)(void); void a(void) { hook(); }",
        "low/below/b.c": '#include "../a.h"\n' + defines("b", "a"),
        "left/c.c": '#include "low/a.h"\n' + defines("c", "b"),
        "high/d.c": "extern void (*hook)(void); void d(void) { hook = d; }",
        "main.c": defines("start", "c", "d", "top"),
    }
    assert not check(files)


@pytest.mark.parametrize(
    ("user", "used", "reason"),
    [
        ("low/a.c", "left/b.c", "left/ is above low/"),
        ("left/a.c", "right/b.c", "right/ is in the same layer as left/"),
        ("high/inner/a.c", "high/b.c", "high/ is above high/inner/"),
        ("high/a.c", "b.c", "that file is above high/"),
    ],
)
def test_a_call_names_both_files_and_the_symbol(check, user, used, reason):
    complaints = check({user: defines("a", "b"), used: defines("b")})
    assert f"src/{user}: uses b from {used}, but {reason}\n" in complaints


def test_a_variable_is_a_use(check):
    files = {"low/a.c": "extern int b; int *a = &b;", "left/b.c": "int b = 1;"}
    assert "src/low/a.c: uses b from left/b.c" in check(files)


@pytest.mark.parametrize("name", ['"left/b.h"', '"../left/b.h"', "<left/b.h>"])
def test_an_include_is_a_use(check, name):
    complaints = check({"low/a.h": f"#include {name}", "left/b.h": ""})
    assert "src/low/a.h: includes left/b.h, but left/ is above low/" in complaints


def test_a_cycle_of_twelve_files_passes(check):
    assert not check(ring(12))


def test_a_cycle_of_thirteen_files_is_listed(check):
    complaints = check(ring(13))
    assert "has 13 files" in complaints
    assert "low/f12.c -> low/f0.c: f0" in complaints


def test_a_cycle_may_not_enter_a_subfolder(check):
    complaints = check({"low/a.c": defines("a", "b"), "low/below/b.c": defines("b", "a")})
    assert "crosses folders" in complaints
    assert "low/below/b.c -> low/a.c: a" in complaints


def test_a_plugin_has_names_of_its_own(check):
    files = {"left/a.c": defines("a", "b"), "left/b.c": defines("b"), "right/b.c": defines("b")}
    files["right/a.c"] = files["left/a.c"]
    assert not check(files, plugin=["right/a.c", "right/b.c"])


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"files": {"unlisted/a.h": ""}}, "unlisted/a.h: is in no layer; add unlisted to"),
        ({"layers": "low\ngone"}, "layers.txt:2: there is no folder gone"),
        ({"layers": "low\nlow"}, "layers.txt:2: low is listed twice"),
        ({"unbuilt": ["top.c"]}, "top.c has no object"),
    ],
)
def test_nothing_goes_unchecked(check, change, complaint):
    assert complaint in check(**{"files": {}} | change)
