"""`make gpu-check`: everything that needs an NVIDIA GPU, with no network; see docs/gpu-check.md.

It needs nvcc, CMake, a C compiler, torch and numpy in this Python, and the folder that
`make gpu-check-prepare` fills. It goes on after a step fails, and lists the outcomes at the end.
"""

import os
import resource
import signal
import sys

from running import STANDIN_NOTICE, run_steps
from steps import BUILD, KIT, ON_STANDIN, ROOT, STEPS, build_step

DEADLINE = 480  # seconds


def chosen_steps(choice):
    names = choice.replace(",", " ").split()
    known = [step.name for step in STEPS]
    if unknown := [name for name in names if name not in known]:
        sys.exit(f"STEPS: there is no step {', '.join(unknown)}. The steps: {', '.join(known)}.")
    return [step for step in STEPS if step.name in (names or known)]


def main():
    if os.environ.get("STEPS") == "list":
        for step in STEPS:
            print(f"{step.name:20}{step.limit:4} s  {step.summary}")
        return 0
    steps = chosen_steps(os.environ.get("STEPS", ""))
    deadline = os.environ.get("DEADLINE") or str(DEADLINE)
    if not deadline.isdecimal():
        sys.exit(f"DEADLINE is '{deadline}'; give a whole number of seconds.")
    if not (KIT / "python/pytest").is_dir():
        sys.exit(
            f"{KIT.relative_to(ROOT)} is missing or incomplete. Run `make gpu-check-prepare` on "
            "Debian or Ubuntu with a network, and copy that folder to the same place here."
        )
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a step that runs out of time is aborted
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # unwinding ends the step
        signal.signal(number, lambda number, frame: sys.exit(128 + number))

    print(STANDIN_NOTICE * ON_STANDIN, end="")
    outcomes = run_steps(build_step(steps), steps, int(deadline), BUILD / "logs")
    print(f"\nLogs: {BUILD / 'logs'}\n{STANDIN_NOTICE * ON_STANDIN}", end="")
    for name, outcome in outcomes.items():
        print(f"{name:20}{outcome.seconds:4.0f} s  {outcome.text}")
    bad = [
        step.name for step in steps if not (step.name in outcomes and outcomes[step.name].is_good)
    ]
    if bad:
        print(f"To run what did not pass: make gpu-check STEPS={','.join(bad)}")
    return int(bool(bad))


if __name__ == "__main__":
    sys.exit(main())
