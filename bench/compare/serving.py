"""The serving cases of compare.py: their flags, their harder settings and their targets."""

import argparse
import os
import signal
import sys
from contextlib import ExitStack
from functools import partial

from harness import load
from harness.table import heading, judged, row, time_label
from measure_serving import MATMUL_CASE, serving_cases
from turns import NIXL_TUNING, Entry, take_turns

# The least speed-up over NIXL: for most cases, and for those that differ.
USUAL_TARGET = {"host": 2, "tcp": 1.5}
TARGETS = {
    "host": {
        "1 x 32 KiB": 1.5,
        "32 KiB behind 128 MiB": 100,
        "busy cores, 16 x 32 KiB": 1,
        "still busy, 16 x 32 KiB": 1,
    },
    "tcp": {"1 x 32 KiB": 1.1, "32 KiB behind 128 MiB": 50, "a stream of notifications": 4},
}
HARDER_TARGET = 1


def positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise ValueError(text)
    return float(text)


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags = parser.add_argument_group(
        "serving cases", "Any of these runs the serving cases alone, as --only serving does."
    )
    flags.add_argument("--scale", type=positive, default=1, help="multiplies each block size")
    flags.add_argument("--one-core", action="store_true", help="run everything on one core")
    flags.add_argument(
        "--quota", type=positive, metavar="CORES", help="run everything under a cgroup's CPU quota"
    )
    busy = flags.add_mutually_exclusive_group()
    busy.add_argument(
        "--spinners", type=int, choices=range(1, 17), default=1, metavar="N", help="on each core"
    )
    busy.add_argument(
        "--matmul", metavar="PYTHON", help="run only the busy cases, beside that Python's torch"
    )


def harder_settings(options: argparse.Namespace) -> list[str]:
    settings = {
        "one core": options.one_core,
        f"a quota of {options.quota} cores": options.quota,
        f"{options.spinners} spinners a core": options.spinners > 1,
        "beside a matmul": options.matmul,
    }
    return [name for name, is_chosen in settings.items() if is_chosen]


def is_customised(options: argparse.Namespace) -> bool:
    return options.scale != 1 or bool(harder_settings(options))


def compare(link: str, options: argparse.Namespace) -> None:
    entries = [
        Entry("Towline", partial(serving_cases, options, False)),
        Entry("NIXL", partial(serving_cases, options, False), options.rivals),
        Entry("NIXL", partial(serving_cases, options, True), options.rivals, NIXL_TUNING),
    ]
    with ExitStack() as stack:
        if options.one_core:
            stack.callback(os.sched_setaffinity, 0, cores := os.sched_getaffinity(0))
            os.sched_setaffinity(0, [min(cores)])
        if options.quota:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the cgroup is removed
            stack.enter_context(load.cpu_quota(options.quota))
        columns = take_turns(entries, options.runs, link)
    harder = harder_settings(options)
    scale = [f"block sizes x {options.scale:g}"] if options.scale != 1 else []
    heading(", ".join([link, "serving", *scale, *harder]), *columns, "Over NIXL", "Target")
    for case, ours in columns["Towline"].items():
        nixl = columns["NIXL"][case]
        if case == MATMUL_CASE:
            row(case, f"{ours:.2f} x", f"{nixl:.2f} x", nixl / ours, "")
            continue
        target = HARDER_TARGET if harder else TARGETS[link].get(case, USUAL_TARGET[link])
        verdict = judged(f"{target:g}", nixl / ours < target)
        row(case, time_label(ours), time_label(nixl), nixl / ours, verdict)
