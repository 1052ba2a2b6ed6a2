"""Syncing on one host, in the same layout and with resharding, beside gloo."""

import os
import tempfile
from contextlib import ExitStack

from harness.load import spinners
from harness.partner import on_all
from harness.rounds import MIB, medians, repeat
from harness.table import row, size_label

from weight_rows.models import Model, Split
from weight_rows.ranks import Job, Receiver, Trainer, processes
from weight_rows.report import Settings, at_least, milliseconds

SAME_COLUMNS = (
    *(
        "Same layout, bf16",
        "First call",
        "Repost",
        "One contiguous READ",
        "gloo",
        "gloo's best form",
    ),
    *("Repost's speed / contiguous (0.9)", "/ gloo (3)", "First call's / gloo"),
)
RESHARD_COLUMNS = (
    *("2 shards of fp32 into 3 of bf16", "First call", "Repost", "gloo", "gloo's best form"),
    *("Repost's speed / gloo (3)", "First call's / gloo"),
)
BUCKETS = [size * MIB for size in (0, 4, 16, 32, 64, 128)]  # 0 is a broadcast for each tensor
QUICK_BUCKET = 32 * MIB


def start_gloo(job: Job, settings: Settings) -> str:
    """Tries each size of bucket, leaves the fastest prepared, and names it."""
    everyone = job.trainers + job.receivers
    with tempfile.TemporaryDirectory() as folder:
        for rank, partner in enumerate(everyone):
            partner.begin("join_gloo", f"{folder}/store", rank, len(job.trainers), len(everyone))
        for partner in everyone:
            partner.finish()

    def trial(bucket_bytes: int) -> float:
        on_all(everyone, "prepare_gloo", bucket_bytes)
        return min(repeat(job.broadcast, 2, 0))

    best = QUICK_BUCKET if settings.is_quick else min(BUCKETS, key=trial)
    on_all(everyone, "prepare_gloo", best)
    return f"Buckets of {size_label(best)}" if best else "Each tensor"


def same_layout(model: Model, settings: Settings, is_busy: bool = False) -> None:
    with ExitStack() as stack:
        trainers = stack.enter_context(processes(Trainer, model, "torch.bfloat16"))
        job = Job(trainers, stack.enter_context(processes(Receiver, model, "torch.bfloat16")))
        job.add_flat_buffers()
        if is_busy:
            stack.enter_context(spinners(os.sched_getaffinity(0)))
        form = start_gloo(job, settings)

        def one_round() -> tuple[float, ...]:
            return job.pull("first_call"), job.pull("repost"), job.read_flat(), job.broadcast()

        times = first, repost, flat, gloo = medians(
            repeat(one_round, settings.rounds, settings.warm_ups)
        )
    title = model.title + ", every core busy (no target)" * is_busy
    ratios = (
        at_least(flat / repost, 0 if is_busy else 0.9),
        at_least(gloo / repost, 3 * (not is_busy)),
    )
    row(title, *map(milliseconds, times), form, *ratios, gloo / first)


def reshard(model: Model, settings: Settings) -> None:
    halves = [Split(rank, 2) for rank in range(2)]
    thirds = [Split(rank, 3, dimension=None) for rank in range(3)]
    with (
        processes(Trainer, model, "torch.float32", halves) as trainers,
        processes(Receiver, model, "torch.bfloat16", thirds) as receivers,
    ):
        job = Job(trainers, receivers)
        form = start_gloo(job, settings)

        def one_round() -> tuple[float, ...]:
            return job.pull("first_call"), job.pull("repost"), job.broadcast()

        times = first, repost, gloo = medians(repeat(one_round, settings.rounds, settings.warm_ups))
    row(model.title, *map(milliseconds, times), form, at_least(gloo / repost, 3), gloo / first)
