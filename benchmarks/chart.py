"""Draws the suite's comparisons: `python -m benchmarks.chart RESULTS.json CHART.svg`."""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

COLOURS = {"opencl": "#2a78b5", "vulkan": "#d9622b", "cuda": "#5a9a1e"}
RIVALS = ("pyopencl", "wgpu-py", "CuPy", "PyTorch")


def advantages(rows: list[dict]) -> list[tuple[str, str, float]]:
    """How many times as quick as the quickest peer we are, for each kind of work."""
    bars: dict[tuple[str, str], tuple[str, str, float]] = {}
    for row in rows:
        if row["peer"].startswith(RIVALS) and not row["work"].startswith("worst stall"):
            ratio = row["ours"] / row["theirs"]
            label = f"{row['work'].removesuffix(', each')}  ·  {row['peer'].partition(',')[0]}"
            bar = (row["backend"], label, ratio if row["unit"].endswith("/s") else 1 / ratio)
            key = row["backend"], row["work"]
            bars[key] = min(bars.get(key, bar), bar, key=lambda each: each[2])
    return list(bars.values())


def draw(report: dict, path: Path) -> None:
    bars = advantages(report["rows"])
    figure = Figure(figsize=(9, 1.3 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for backend, colour in COLOURS.items():
        own = [(place, bar[2]) for place, bar in enumerate(bars) if bar[0] == backend]
        if own:
            drawn = axes.barh(*zip(*own, strict=True), color=colour, label=f"aiogpu on {backend}")
            axes.bar_label(drawn, fmt="%.2f", padding=3)
    axes.set_yticks(range(len(bars)), [label for _, label, _ in bars])
    axes.invert_yaxis()
    axes.axvline(1, color="#444", linewidth=1, linestyle=":")
    axes.set_xlabel("times as quick as the quickest peer")
    axes.margins(x=0.1, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(COLOURS), frameon=False)
    figure.suptitle(report["devices"][-1].partition(": ")[2])
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
