"""Draws the README's chart from the first table of docs/performance.md. It times nothing."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"
ROW = re.compile(r"^\| \[(.+?)\]\(#.+?\) \| (.+?) \| ([\d.]+)x \|", re.MULTILINE)


def main() -> None:
    rows = ROW.findall((DOCS / "performance.md").read_text())
    labels = [f"{what}\nover {peer}".replace("`", "") for what, peer, _ in rows]
    figure = Figure(figsize=(8, 0.8 + 0.48 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(labels, [float(speedup) - 1 for *_, speedup in rows], left=1)
    axes.bar_label(bars, [f"{speedup}x" for *_, speedup in rows], padding=3)
    axes.set_xscale("log")
    axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50], [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Speed-up on one thread (geometric mean)")
    figure.savefig(DOCS / "images" / "headline.png", dpi=100)


if __name__ == "__main__":
    main()
