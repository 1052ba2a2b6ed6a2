"""The first call of a pull of many tiny tensors, which is nearly all describing and planning."""

from contextlib import ExitStack
from functools import partial

from harness.partner import Partner
from harness.rounds import medians, repeat
from harness.table import judged, row

from weight_rows.models import WHOLE, Model, Split, tiny_experts
from weight_rows.ranks import Job, Receiver, Trainer
from weight_rows.report import Settings, at_most, milliseconds

COLUMNS = (
    *("Planning", "`publish`", "First call (500 ms)", "Of it: until `pull` returns"),
    *("Of it: C gets shapes and plans", "Repost", "Time for a tensor / that at 25,000 (1.5)"),
)
COUNTS = 25_000, 50_000, 100_000


def plan(library: str, is_sharded: bool, settings: Settings) -> None:
    held = [Split(rank, 2) for rank in range(2)] if is_sharded else [WHOLE]
    wanted = Split(1, 3) if is_sharded else WHOLE
    dtype, per_tensor = f"{library}.float32", []
    with ExitStack() as stack:
        *trainers, receiver = (stack.enter_context(Partner()) for _ in range(len(held) + 1))
        for count in COUNTS:
            model = Model("", partial(tiny_experts, count))
            for trainer, split in zip(trainers, held, strict=True):
                trainer.hold(partial(Trainer, model, dtype, split))
            job = Job(trainers, [receiver.hold(partial(Receiver, model, dtype, wanted))])
            rounds = repeat(partial(one_round, job), 1 if settings.is_quick else settings.rounds, 0)
            first, *others = medians(rounds)
            per_tensor.append(first / count)
            row(
                f"{count:,} tensors of {library}'s" + ", each from 2 shards" * is_sharded,
                milliseconds(job.publish_seconds),
                judged(milliseconds(first), first > 0.5),
                *map(milliseconds, others),
                at_most(per_tensor[-1] / per_tensor[0], 1.5),
            )


def one_round(job: Job) -> tuple[float, ...]:
    return job.pull("first_call"), *job.receivers[0].call("planning"), job.pull("repost")
