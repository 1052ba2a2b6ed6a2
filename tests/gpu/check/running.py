"""Runs steps one after another, each with its own log and limit, and all under one deadline."""

import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from typing import NamedTuple

from steps import BUILD, ON_STANDIN, ROOT, environment

GRACE = 2  # seconds for a process to act on a signal
LINES_OF_A_FAILURE = 30
STANDIN_NOTICE = "On the stand-in driver: no GPU is used, and no figure says anything of one.\n"


class Outcome(NamedTuple):
    text: str
    is_good: bool = False
    seconds: float = 0


def end_group(process, signal_number):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal_number)
    with suppress(subprocess.TimeoutExpired):  # a hung GPU can hold a process in the kernel
        process.wait(GRACE)


def execute(command, log, seconds):
    """The command's exit status, or None if its time ran out. Its children end with it."""
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        cwd=ROOT,
        env=environment(),
        process_group=0,
    )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        end_group(process, signal.SIGABRT)  # each Python writes its threads' stacks to the log
        return None
    finally:
        end_group(process, signal.SIGKILL)


def judge(step, status, seconds_allowed, last_line):
    if status is None and seconds_allowed < step.limit:
        return Outcome("CUT SHORT by the deadline")
    if status is None:
        return Outcome(f"TIMED OUT at its limit of {step.limit:g} s")
    if re.fullmatch(r"\d+ missed", last_line):  # a benchmark's verdict
        if ON_STANDIN:
            return Outcome("ran; the stand-in has no targets", True)
        return Outcome(f"MISSED {last_line.split()[0]} of its targets")
    counts = re.fullmatch(r"=+ (.*) in [\d.]+s.*=+", last_line)  # pytest's verdict
    detail = f" ({counts[1]})" if counts else ""
    return Outcome(f"FAILED{detail}") if status else Outcome(f"passed{detail}", True)


def run_step(step, path, seconds_left):
    if step.program and not (BUILD / step.program).exists():
        return Outcome(f"FAILED to compile {step.program}.cu; see build.log")
    if step.skipped_because:
        return Outcome(f"skipped: {step.skipped_because}", True)
    if seconds_left <= 0:
        return Outcome("CUT by the deadline")
    start, seconds_allowed = time.monotonic(), min(step.limit, seconds_left)
    with path.open("w") as log:
        print(STANDIN_NOTICE * ON_STANDIN, end="", file=log, flush=True)
        status = execute(step.command, log, seconds_allowed)
    lines = path.read_text(errors="replace").splitlines()[ON_STANDIN:]
    outcome = judge(step, status, seconds_allowed, lines[-1] if lines else "")
    if step.is_shown or not outcome.is_good:
        print(*(lines if step.is_shown else lines[-LINES_OF_A_FAILURE:]), sep="\n")
    return outcome._replace(text=outcome.text + step.caveat, seconds=time.monotonic() - start)


def run_steps(build, steps, deadline, logs):
    """Each step's outcome, by name. Nothing runs after a build that has failed.

    The last step is the likeliest to find a fault, so the others leave it time, if the deadline is
    at least twice its limit.
    """
    start, outcomes = time.monotonic(), {}
    end = start + deadline - 2 * GRACE
    reserve = steps[-1].limit if len(steps) > 1 and deadline >= 2 * steps[-1].limit else 0
    logs.mkdir(parents=True, exist_ok=True)
    for step in (build, *steps):
        (logs / f"{step.name}.log").unlink(missing_ok=True)
    for step in (build, *steps):
        print(f"==== {step.name}, at {time.monotonic() - start:.0f} s", flush=True)
        seconds_left = end - time.monotonic() - (0 if step in (build, steps[-1]) else reserve)
        outcomes[step.name] = run_step(step, logs / f"{step.name}.log", seconds_left)
        print(outcomes[step.name].text, flush=True)
        if not outcomes[build.name].is_good:
            break
    return outcomes
