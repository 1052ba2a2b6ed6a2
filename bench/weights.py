"""Syncing and loading models, beside gloo and `safetensors`. Exits with 1 if a target is missed.

A first call is `weights.pull(...).wait()` or `weights.load(...).wait()`, with its describing and
planning; a repost is `post().wait()`. Syncing is judged on the repost, since a trainer repeats it
at every step, and its peers also have their buffers and groups made beforehand. Loading and
planning are judged on the first call. A heading gives its target in brackets.

Contenders take turns in each round, and a figure is the median. The tensors are cleared before each
turn, and every value is checked after it. Run this in a namespace of its own, as
`make bench-weights` does.
"""

import argparse
import fnmatch
import itertools
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from harness.table import conclude, heading
from weight_rows import fan_out, loading, planning, sync
from weight_rows.models import moe, smollm2
from weight_rows.report import Settings

MODELS = {"smollm2": smollm2, "moe": moe}
QUICK_FAN_OUT = 6  # the divisor of the models' sizes, since slow links would take a minute


def rows(is_quick: bool) -> Iterator[tuple[str, tuple[str, ...], Callable[[Settings], None]]]:
    """Each row's name, its table's columns, and what measures it."""
    for name, model in MODELS.items():
        yield f"same-{name}", sync.SAME_COLUMNS, partial(sync.same_layout, model())
    for name, model in MODELS.items():
        yield f"busy-{name}", sync.SAME_COLUMNS, partial(sync.same_layout, model(), is_busy=True)
    for name, model in MODELS.items():
        yield f"reshard-{name}", sync.RESHARD_COLUMNS, partial(sync.reshard, model())
    for name, model in MODELS.items():
        measure = partial(fan_out.fan_out, model(QUICK_FAN_OUT if is_quick else 1))
        yield f"fanout-{name}", fan_out.COLUMNS, measure
    for name, cache, part in itertools.product(MODELS, ("warm", "cold"), loading.SPLITS):
        measure = partial(loading.load, MODELS[name](), part, cache == "cold")
        yield f"load-{name}-{cache}-{part}", loading.COLUMNS, measure
    for library in "torch", "numpy":
        yield f"plan-{library}", planning.COLUMNS, partial(planning.plan, library, False)
    yield "plan-shards", planning.COLUMNS, partial(planning.plan, "torch", True)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="rows:\n  " + "\n  ".join(name for name, *_ in rows(False)),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--only",
        metavar="NAME",
        action="append",
        help="rows whose names start so, such as same or load-*-cold; may be repeated",
    )
    parser.add_argument(
        "--quick",
        action="store_true",
        help="for tuning: few rounds, one form of gloo's, and smaller models for the fan-out",
    )
    parser.add_argument("--rounds", type=int, help="7 by default, or 3 with --quick")
    parser.add_argument("--dir", type=Path, default=Path(), help="for the files to load, on a disk")
    options = parser.parse_args()
    rounds = options.rounds or (3 if options.quick else 7)
    settings = Settings(options.quick, rounds, options.dir.absolute())

    every_row, wanted = list(rows(options.quick)), set()
    for start in options.only or [""]:
        if not (names := fnmatch.filter([name for name, *_ in every_row], f"{start}*")):
            parser.error(f"no row's name starts with {start}; --help lists them")
        wanted.update(names)
    chosen = [entry for entry in every_row if entry[0] in wanted]
    for columns, table in itertools.groupby(chosen, key=lambda entry: entry[1]):
        heading(*columns)
        for *_, measure in table:
            measure(settings)
    return conclude()


if __name__ == "__main__":
    sys.exit(main())
