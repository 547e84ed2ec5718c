"""Draws docs/groups.svg from the output of `tensorduct-bench groups`.

Usage: python plot_groups.py RESULTS.md ../docs/groups.svg
"""

import re
import sys
from pathlib import Path

from matplotlib import pyplot, rcParams

CONTENDERS = ["tensorduct, fixed", "tensorduct, elastic", "gloo"]

# A case's name, and then the seconds of each contender.
ROW = re.compile(r"^\| (\w.*?) +\| ([\d.]+) +\| ([\d.]+) +\| ([\d.]+) +\|", re.MULTILINE)


def main() -> None:
    rows = ROW.findall(Path(sys.argv[1]).read_text(encoding="utf-8"))
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "groups"})
    figure, axes = pyplot.subplots(figsize=(8, 4.2), layout="constrained")
    for slot, name in enumerate(CONTENDERS):
        places = [at + (slot - 1) * 0.28 for at in range(len(rows))]
        bars = axes.barh(places, [float(row[slot + 1]) for row in rows], 0.26, label=name)
        axes.bar_label(bars, fmt="%.2f", fontsize=7, padding=2)
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.invert_yaxis()
    axes.set_xlabel("Seconds among four sites, for 40 MB unless stated")
    figure.legend(loc="outside upper center", ncols=len(CONTENDERS), frameon=False)
    figure.savefig(sys.argv[2], metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
