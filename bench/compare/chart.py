"""The chart that the README shows."""

from pathlib import Path

from harness.table import size_label

TITLES = {"host": "Between processes on one host", "tcp": "Over TCP (loopback)"}
COLOURS = {
    "Towline": "#0b6bcb",
    "NIXL": "#e08a1e",
    "Mooncake": "#8a63b8",
    "Plain socket": "#b4b9c0",
}


def draw(speeds: dict[str, dict[str, dict[int, float]]], path: Path) -> None:
    """`speeds` is in GB/s, by link, contestant and block size."""
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "towline", "font.size": 9})
    figure = Figure(figsize=(9, 2.9 * len(speeds)), layout="constrained", facecolor="white")
    for row, (link, contestants) in enumerate(speeds.items()):
        axes, width = figure.add_subplot(len(speeds), 1, row + 1), 0.84 / len(contestants)
        sizes = list(contestants["Towline"])
        for slot, (name, by_size) in enumerate(contestants.items()):
            places = [i + (slot - (len(contestants) - 1) / 2) * width for i in range(len(sizes))]
            bars = axes.bar(places, list(by_size.values()), width, label=name, color=COLOURS[name])
            labels = [f"{speed:.{1 if speed >= 0.1 else 2}f}" for speed in by_size.values()]
            axes.bar_label(bars, labels, fontsize=7, padding=1)
        axes.set_xticks(range(len(sizes)), [size_label(size) for size in sizes])
        axes.set_title(f"{TITLES[link]}: reading scattered blocks", loc="left", fontweight="bold")
        axes.set_ylabel("GB/s")
        axes.margins(x=0.01, y=0.25)
        axes.legend(loc="upper left", ncols=len(contestants), frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})
