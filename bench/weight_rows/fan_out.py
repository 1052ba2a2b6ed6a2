"""One trainer and eight receivers, each in a network namespace on a link of 1 Gbit/s."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from cluster import in_own_network, shell
from harness.partner import Partner
from harness.rounds import medians, repeat
from harness.table import row

from weight_rows.models import Model
from weight_rows.ranks import Job, Receiver, Trainer
from weight_rows.report import Settings, at_most

COLUMNS = (
    *("Links of 1 Gbit/s", "One receiver", "Eight, first call", "Eight, repost"),
    *("Eight, direct READs", "Repost's time / one's (1.4)", "First call's / one's"),
    *("Direct / one's", "Copies that the trainer sent: first call", "repost", "direct"),
)
RECEIVERS = 8
SHAPING = "root tbf rate 1gbit burst 256k latency 20ms"
DTYPE = "numpy.int16"  # nine processes would take longer to import torch than to run


def plug_in(switch: Partner, host: Partner, number: int) -> None:
    """Both ends of the cable are shaped, since a queue limits only what it sends."""
    port = f"port{number}"
    switch.call(shell, f"ip link add {port} type veth peer name eth0 netns {host.process.pid}")
    switch.call(shell, f"ip link set {port} master hub up && tc qdisc add dev {port} {SHAPING}")
    host.call(shell, f"ip address add 198.51.100.{number + 1}/24 dev eth0")
    host.call(shell, f"ip link set eth0 up && tc qdisc add dev eth0 {SHAPING}")


def bytes_sent(host: Partner) -> int:
    """As the kernel counts them, with headers."""
    lines = Path(f"/proc/{host.process.pid}/net/dev").read_text().splitlines()
    return next(int(line.split(":")[1].split()[8]) for line in lines if "eth0:" in line)


def fan_out(model: Model, settings: Settings) -> None:
    size = 2 * model.elements()
    with ExitStack() as stack:
        switch = stack.enter_context(in_own_network())
        switch.call(shell, "ip link add hub type bridge && ip link set hub up")
        hosts = [stack.enter_context(in_own_network()) for _ in range(1 + RECEIVERS)]
        for number, host in enumerate(hosts):
            plug_in(switch, host, number)
            host.hold(partial(Receiver if number else Trainer, model, DTYPE))
        job = Job(hosts[:1], hosts[1:])

        def with_copies(one_round: Callable[[], float]) -> tuple[float, float]:
            before = bytes_sent(hosts[0])
            return one_round(), (bytes_sent(hosts[0]) - before) / size

        def pulls() -> tuple[float, ...]:
            first = with_copies(partial(job.pull, "first_call"))
            repost = with_copies(partial(job.pull, "repost"))
            return *first, *repost, job.pull("repost", 1)

        # The links set these times, so few rounds are enough.
        figures = medians(repeat(pulls, 1 if settings.is_quick else min(settings.rounds, 3), 0))
        job.add_flat_buffers()
        direct, direct_copies = with_copies(job.read_flat)
    first, first_copies, repost, repost_copies, one = figures
    row(
        f"{model.title}, {size / 1e6:.0f} MB",
        *(f"{duration:.2f} s" for duration in (one, first, repost, direct)),
        *(at_most(repost / one, 1.4), first / one, direct / one),
        *(first_copies, repost_copies, direct_copies),
    )
