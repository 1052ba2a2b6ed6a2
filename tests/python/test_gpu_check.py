"""How `make gpu-check` chooses, limits and reports its steps. None of this needs a GPU."""

import importlib
import os
import select
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from remote import PATIENCE

CHECK = Path(__file__).parents[1] / "gpu/check"


@pytest.fixture
def check(tmp_path):
    """Runs the check in a tree that has nothing else, so that it could not build."""
    copy = shutil.copytree(CHECK, tmp_path / "tests/gpu/check")
    return lambda **variables: subprocess.run(
        [sys.executable, copy], env=os.environ | variables, capture_output=True, text=True
    )


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Takes each step's limit and shell command by its name, and gives each outcome's text."""
    monkeypatch.syspath_prepend(CHECK)
    steps, running = map(importlib.import_module, ("steps", "running"))
    monkeypatch.setattr(running, "GRACE", 0.01)

    def run_steps(deadline, build=(PATIENCE, "true"), **others):
        first, *rest = (
            steps.Step(name, limit, "", ["sh", "-c", command])
            for name, (limit, command) in {"build": build, **others}.items()
        )
        outcomes = running.run_steps(first, rest, deadline, tmp_path)
        return {name: outcome.text for name, outcome in outcomes.items()}

    return run_steps


def test_the_list_needs_no_kit_and_has_transfers_first_and_unmapped_experts_last(check):
    names = [line.split()[0] for line in check(STEPS="list").stdout.splitlines()]
    assert [*names[:2], names[-1]] == ["transfers", "benchmark", "experts-unmapped"]


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"STEPS": "transfers,nonsense"}, "there is no step nonsense. The steps: transfers,"),
        ({"DEADLINE": "8m"}, "whole number of seconds"),
        ({}, "Run `make gpu-check-prepare`"),
    ],
)
def test_mistakes_are_named(check, variables, words):
    result = check(**variables)
    assert result.returncode == 1
    assert words in result.stderr


def test_steps_go_on_after_a_failure_a_miss_and_a_hang(run, tmp_path):
    assert run(
        10 * PATIENCE,
        fails=(PATIENCE, "echo the cause; false"),
        misses=(PATIENCE, "echo 2 missed; false"),
        hangs=(0.05, "ulimit -c 0; sleep 600"),
        passes=(PATIENCE, "echo === 3 passed, 1 skipped in 0.10s ==="),
    ) == {
        "build": "passed",
        "fails": "FAILED",
        "misses": "MISSED 2 of its targets",
        "hangs": "TIMED OUT at its limit of 0.05 s",
        "passes": "passed (3 passed, 1 skipped)",
    }
    assert (tmp_path / "fails.log").read_text() == "the cause\n"


def test_nothing_runs_after_a_failed_build(run):
    assert run(PATIENCE, build=(PATIENCE, "false"), later=(1, "true")) == {"build": "FAILED"}


def test_the_deadline_cuts_steps_but_leaves_the_last_its_time(run, monkeypatch):
    spent = []  # every step but the build hangs, on a clock that only those advance
    monkeypatch.setattr("running.time", SimpleNamespace(monotonic=lambda: sum(spent)))
    monkeypatch.setattr("running.GRACE", 2)
    monkeypatch.setattr(
        "running.execute",
        lambda command, log, seconds: 0 if "true" in command else spent.append(seconds),
    )
    assert run(480, first=(300, ""), second=(300, ""), third=(1, ""), last=(60, "")) == {
        "build": "passed",
        "first": "TIMED OUT at its limit of 300 s",
        "second": "CUT SHORT by the deadline",
        "third": "CUT by the deadline",
        "last": "TIMED OUT at its limit of 60 s",
    }
    assert sum(spent) < 480


def test_a_step_leaves_no_process_behind(run, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    reader = os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)
    run(PATIENCE, leaves=(PATIENCE, f"exec 3>{fifo}; sleep 600 &"))
    assert select.select([reader], [], [], PATIENCE)[0], "the child still holds the pipe"
    os.close(reader)
