"""What makes a machine hard to be fast on: spinners, a CPU quota, and a running matmul."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from harness.partner import Partner

CGROUPS = Path("/sys/fs/cgroup")
QUOTA_PERIOD = 100_000  # microseconds, as Docker and Kubernetes set it


class Spinner:
    def idle(self) -> None:
        sum(range(100_000))


@contextmanager
def spinners(cores: Iterable[int], per_core: int = 1) -> Iterator[None]:
    with ExitStack() as stack:
        for core in list(cores) * per_core:
            stack.enter_context(Partner()).hold(Spinner).call(os.sched_setaffinity, 0, [core])
        yield


class Matmul:
    def __init__(self) -> None:
        import torch

        torch.set_num_threads(len(os.sched_getaffinity(0)))
        left, right, product = torch.rand(3, 768, 768)
        self.multiply = partial(torch.matmul, left, right, out=product)
        self.ends: list[float] = []

    def idle(self) -> None:
        self.multiply()
        self.ends.append(time.monotonic())

    def products(self, start: float, stop: float) -> int:
        return sum(start < end <= stop for end in self.ends)


@contextmanager
def matmul(python: str) -> Iterator[Callable[[Callable[[], object]], float]]:
    """Runs torch on every core. Gives a function: the seconds for a product, during an action."""

    def seconds_during(action: Callable[[], object]) -> float:
        start = time.monotonic()
        action()
        stop = time.monotonic()
        return (stop - start) / max(int(partner.call("products", start, stop)), 1)

    environment = {name: text for name, text in os.environ.items() if "_NUM_THREADS" not in name}
    with Partner([python], environment) as partner:
        partner.hold(Matmul).call("idle")
        yield seconds_during


def own_cpu_cgroup() -> Path:
    """In version 1's cpu hierarchy if there is one, and else in version 2's."""
    rows = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    for _, controllers, path in rows:
        if "cpu" in controllers.split(","):
            return CGROUPS / "cpu" / path[1:]
    return CGROUPS / rows[-1][2][1:]


def remove_cgroup(group: Path) -> None:
    """A process that is still exiting cannot be moved out, and keeps the group busy."""
    for _ in range(100):
        with suppress(OSError):
            for process in (group / "cgroup.procs").read_text().split():
                (group.parent / "cgroup.procs").write_text(process)
            return group.rmdir()
        time.sleep(0.05)
    group.rmdir()


@contextmanager
def cpu_quota(cores: float) -> Iterator[None]:
    """Holds this process and its children to that many cores' time, in a cgroup of their own."""
    group, quota = own_cpu_cgroup() / f"towline-bench-{os.getpid()}", round(cores * QUOTA_PERIOD)
    with ExitStack() as stack:
        try:
            group.mkdir()
            stack.callback(remove_cgroup, group)
            if (group / "cpu.cfs_quota_us").exists():
                (group / "cpu.cfs_period_us").write_text(str(QUOTA_PERIOD))
                (group / "cpu.cfs_quota_us").write_text(str(quota))
            else:
                (group / "cpu.max").write_text(f"{quota} {QUOTA_PERIOD}")
            (group / "cgroup.procs").write_text(str(os.getpid()))
        except OSError as error:
            sys.exit(
                f"cannot set a CPU quota in {group}: {error.strerror}. Leave out --quota, and run "
                f"this under `systemd-run --scope -p CPUQuota={cores:.0%}`"
            )
        yield
