"""Loading a safetensors file into tensors that exist, beside the `safetensors` package."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import safetensors
from harness.rounds import MIB, medians, repeat, timed
from harness.table import row

import towline
from towline import weights
from weight_rows.models import WHOLE, Model, Split, StateDict
from weight_rows.report import Settings, at_least, milliseconds

COLUMNS = (
    *("Loading bf16", "First call", "Repost", "`safetensors`, mmap", "`safetensors`, pread"),
    *("First call's speed / the faster (2)", "Repost's / the faster"),
)
SPLITS = {"whole": WHOLE, "rows": Split(1, 2, dimension=0), "columns": Split(1, 2, dimension=1)}
TITLES = {"whole": "whole", "rows": "half of dimension 0", "columns": "half of dimension 1"}


def save(model: Model, path: Path) -> None:
    from safetensors.torch import save_file

    state = StateDict(model, "torch.bfloat16")
    state.fill()
    save_file(state.tensors, path)


def bytes_from_disk() -> int:
    fields = Path("/proc/self/io").read_text().split()
    return int(fields[fields.index("read_bytes:") + 1])


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_through(path: Path) -> None:
    buffer = bytearray(MIB)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


class Loader:
    def __init__(self, agent: towline.Agent, path: Path, state: StateDict, is_cold: bool) -> None:
        self.agent, self.path, self.state, self.is_cold = agent, path, state, is_cold
        self.boxes = {name: state.split.box(name, shape) for name, shape in state.shapes.items()}

    def first_call(self) -> None:
        self.load = weights.load(self.agent, self.path, into=self.state.shards).wait()

    def repost(self) -> None:
        self.load.post().wait()

    def safe_open(self, backend: str) -> None:
        with safetensors.safe_open(self.path, "pt", backend=backend) as file:
            for name, tensor in self.state.tensors.items():
                if tensor is self.state.shards[name]:
                    tensor.copy_(file.get_tensor(name))
                else:
                    tensor.copy_(file.get_slice(name)[self.boxes[name]])

    def seconds(self, action: Callable[[], None]) -> float:
        self.state.clear()
        if self.is_cold:
            evict(self.path)
        before = bytes_from_disk()
        duration = timed(action)
        if self.is_cold and bytes_from_disk() - before < self.state.nbytes:
            raise RuntimeError(f"{self.path} stayed in memory; give a --dir that is on a disk")
        self.state.check()
        return duration

    def one_round(self) -> tuple[float, ...]:
        ours = self.seconds(self.first_call), self.seconds(self.repost)
        self.load.close()
        theirs = (self.seconds(partial(self.safe_open, backend)) for backend in ("mmap", "pread"))
        return *ours, *theirs


def load(model: Model, part: str, is_cold: bool, settings: Settings) -> None:
    with tempfile.TemporaryDirectory(dir=settings.folder) as folder, towline.Agent("load") as agent:
        path = Path(folder, "model.safetensors")
        save(model, path)
        evict(path)
        if not is_cold:
            read_through(path)  # which caches the file as neither contender would choose
        loader = Loader(agent, path, StateDict(model, "torch.bfloat16", SPLITS[part]), is_cold)
        times = medians(repeat(loader.one_round, settings.rounds, settings.warm_ups))
    first, repost, *theirs = times
    title = f"{model.title}, {'cold' if is_cold else 'warm'}, {TITLES[part]}"
    row(title, *map(milliseconds, times), at_least(min(theirs) / first, 2), min(theirs) / repost)
