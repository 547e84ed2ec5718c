"""Draws docs/wan.svg from the output of `tensorduct-bench wan`.

Usage: python plot_wan.py RESULTS.md ../docs/wan.svg
"""

import re
import sys
from pathlib import Path

from matplotlib import pyplot, rcParams

LINKS = ["region", "ocean", "lossy", "shallow", "shuffled", "capped"]
CONTENDERS = ["tensorduct", "rustls", "tonic", "tensorduct 16 lanes"]


def speeds(report: str, link: str) -> dict[str, int]:
    table = report.split(f"### {link}:")[1].split("###")[0]
    return {
        name: int(rate) for name, rate in re.findall(r"^\| (\w.*?) +\| (\d+) ", table, re.MULTILINE)
    }


def main() -> None:
    report = Path(sys.argv[1]).read_text(encoding="utf-8")
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "wan"})
    figure, axes = pyplot.subplots(figsize=(8, 3.4), layout="constrained")
    for slot, name in enumerate(CONTENDERS):
        rates = {at: speeds(report, link).get(name) for at, link in enumerate(LINKS)}
        known = {at + (slot - 1) * 0.21: rate for at, rate in rates.items() if rate is not None}
        axes.bar_label(axes.bar(list(known), list(known.values()), 0.2, label=name), fontsize=7)
    axes.set_xticks(range(len(LINKS)), LINKS)
    axes.set_ylabel("MB/s, 40 MB echo")
    figure.legend(loc="outside upper center", ncols=len(CONTENDERS), frameon=False)
    figure.savefig(sys.argv[2], metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
