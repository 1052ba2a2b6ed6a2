"""The settings that every row takes, and the cells that they share."""

from dataclasses import dataclass
from pathlib import Path

from harness.table import judged


@dataclass(frozen=True)
class Settings:
    is_quick: bool
    rounds: int
    folder: Path

    @property
    def warm_ups(self) -> int:
        return 0 if self.is_quick else 1


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f} ms"


def at_least(ratio: float, target: float) -> str:
    return judged(f"{ratio:.2f}", ratio < target)


def at_most(ratio: float, target: float) -> str:
    return judged(f"{ratio:.2f}", ratio > target)
