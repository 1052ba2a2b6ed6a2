"""Results as Markdown tables, and the count of missed targets."""

from harness.rounds import KIB, MIB

misses: list[str] = []


def heading(*titles: str) -> None:
    print(f"\n| {' | '.join(titles)} |\n|---" + "|--:" * (len(titles) - 1) + "|", flush=True)


def row(*cells: object) -> None:
    """A float gets two decimals, and None an empty cell."""
    texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell or "") for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def judged(text: str, is_missed: bool) -> str:
    """Marks and counts a missed target."""
    if is_missed:
        misses.append(text)
    return text + " MISSED" * is_missed


def conclude() -> int:
    """Prints the verdict, and returns the exit status."""
    print(f"\n{len(misses)} missed" if misses else "\nEvery target met.")
    return int(bool(misses))


def size_label(size: int) -> str:
    for unit, factor in (("MiB", MIB), ("KiB", KIB)):
        if size % factor == 0:
            return f"{size // factor} {unit}"
    return f"{size:,} B"


def time_label(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e3:.2f} ms" if seconds > 1e-3 else f"{seconds * 1e6:.1f} us"
