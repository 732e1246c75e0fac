"""``python -m bench.chart``: draw the ratios in the manual's tables, so that the chart cannot differ from them."""

from __future__ import annotations

import re
from pathlib import Path

from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs" / "speed.md"
# The name, work and ratio of each workload that has a peer, but for the single posteriors.
_ROW = re.compile(r"^\| ([A-OVZ]\d*r?|P) \| ([^|]+) \|[^|]*\|[^|]*\| ([\d.,]+)× \|", re.MULTILINE)


def draw(text: str) -> Figure:
    rows = _ROW.findall(text)
    figure = Figure(figsize=(9, 0.8 + 0.24 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, (_, _, printed) in enumerate(rows):
        ratio = float(printed.replace(",", ""))
        axes.barh(place, ratio - 1, left=1, color="C0")
        axes.text(1.12 * max(1, ratio), place, f"{printed}×", va="center", fontsize=8)
    axes.axvline(1, color="k", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [f"{work}  {name}" for name, work, _ in rows], fontsize=8)
    axes.set(xscale="log", xmargin=0.15, ylim=(len(rows), -1), xlabel="Times the peer's speed")
    axes.use_sticky_edges = False
    return figure


if __name__ == "__main__":
    draw(PAGE.read_text(encoding="utf-8")).savefig(PAGE.with_suffix(".png"), dpi=100)
