"""Each feature through `towline`, asyncio and `nixl`: small and large, on idle and busy cores.

The sizes are odd ones that nothing is tuned for, and every request is checked. After the times come
the gaps between interfaces, and between idle and busy cores, worst first. There are no targets.
"""

import argparse
import asyncio
import os
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

sys.path.append(str(Path(__file__).parents[1]))  # for the harness

from contestants import meet
from features import INTERFACES, Feature, Host, features
from harness import load
from harness.rounds import medians, repeat
from harness.table import heading, row, time_label

LINKS = {
    "shm": {"TOWLINE_TRANSPORTS": "shm", "TOWLINE_ENCRYPT": "off"},
    "tcp": {"TOWLINE_TRANSPORTS": "tcp", "TOWLINE_ENCRYPT": "off"},
    "tls": {"TOWLINE_TRANSPORTS": "tcp", "TOWLINE_ENCRYPT": "on"},
}
LEAST_ROUNDS = 3


class Key(NamedTuple):
    link: str
    case: str
    interface: str
    is_busy: bool


Times = dict[Key, float]


def measure(feature: Feature, runner: asyncio.Runner, budget: float) -> dict[str, float]:
    """The interfaces take turns, so that all see the same machine. The first round warms up."""
    names = feature.interfaces
    rounds = repeat(
        lambda: [feature.round(name, runner) for name in names], LEAST_ROUNDS, 1, budget
    )
    return dict(zip(names, medians(rounds), strict=True))


def measure_link(link: str, options: argparse.Namespace) -> Iterator[tuple[Key, float]]:
    os.environ.update(LINKS[link])
    os.environ.pop("TOWLINE_SECRET", None)
    if link == "tls":
        os.environ["TOWLINE_SECRET"] = secrets.token_hex(32)
    ours, target = meet(Host)
    with target, ours.engine, asyncio.Runner() as runner, ExitStack() as stack:
        chosen = [each for each in features(ours, target) if options.cases in each.name]
        for is_busy in (False, True):
            if is_busy:
                stack.enter_context(load.spinners(os.sched_getaffinity(0), options.spinners))
            for feature in chosen:
                for interface, seconds in measure(feature, runner, options.time).items():
                    yield Key(link, feature.name, interface, is_busy), seconds


def print_times(link: str, times: Times) -> None:
    columns = [(interface, is_busy) for is_busy in (False, True) for interface in INTERFACES]
    heading(link, *(interface + ", busy" * is_busy for interface, is_busy in columns))
    for case in dict.fromkeys(key.case for key in times):
        row(case, *(time_label(times.get(Key(link, case, *column))) for column in columns))


def print_gaps(title: str, times: Times, base: Callable[[Key], Key], count: int) -> None:
    gaps = [(times[key] / times[base(key)], key) for key in times if base(key) != key]
    heading(title, "Time", "Beside", "Gap")
    for gap, key in sorted(gaps, reverse=True)[:count]:
        name = f"{key.case}; {key.link}, {key.interface}{', busy' * key.is_busy}"
        row(name, time_label(times[key]), time_label(times[base(key)]), gap)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--links", nargs="+", choices=LINKS, default=list(LINKS))
    parser.add_argument("--cases", default="", help="only those whose name holds this text")
    parser.add_argument("--time", type=float, default=0.3, help="seconds for each case, at least")
    parser.add_argument("--spinners", type=int, default=1, help="on each core, when busy")
    parser.add_argument("--gaps", type=int, default=12, help="how many of each kind to print")
    options = parser.parse_args()
    os.environ["TOWLINE_INTERFACES"] = "lo"
    times: Times = {}
    for link in options.links:
        if not (measured := dict(measure_link(link, options))):
            parser.error(f"no case's name holds {options.cases!r}")
        print_times(link, measured)
        times |= measured
    idle = {key: seconds for key, seconds in times.items() if not key.is_busy}
    print_gaps("Over `towline`", idle, lambda key: key._replace(interface="towline"), options.gaps)
    print_gaps("Busy over idle", times, lambda key: key._replace(is_busy=False), options.gaps)


if __name__ == "__main__":
    main()
