"""Plot speed against PSNR for the lossy contenders of races that were saved with `--json`."""

import argparse
import json
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Each curve's title and colour, and the exact contender that it is built on.
CURVES = {
    "stepfold": ("stepfold", "#0b63ce", "stepfold"),
    "deepcache": ("DeepCache", "#c2570c", "eager"),
    "cachedit": ("cache-dit", "#7a3fb0", "eager"),
    "taylorseer": ("diffusers TaylorSeer", "#3d7d3a", "eager"),
}


def draw(axes: Axes, race: dict[str, Any], own: bool) -> None:
    """With `own`, each speed is over the contender's own exact run, which leaves out the gain from faster kernels."""
    rows = [row for row in race["contenders"] if not row["failure"]]
    for kind, (title, colour, exact) in CURVES.items():
        base = next(row["speed"] for row in rows if row["kind"] == exact and not row["lossy"]) if own else 1
        points = [
            (median(row["psnrs_db"]), row["speed"] / base) for row in rows if row["kind"] == kind and row["lossy"]
        ]
        # A setting that another beats on both counts is drawn, and left out of the line.
        front = sorted(a for a in points if not any(b[0] > a[0] and b[1] > a[1] for b in points))
        if points:
            axes.plot(*zip(*front, strict=True), color=colour, label=title, marker="o")
            axes.scatter(*zip(*points, strict=True), color=colour, alpha=0.35)
    axes.set(xlabel="median PSNR, dB", ylabel=f"speed over {'its own exact run' if own else race['baseline']}")
    axes.set(title=f"{race['workload']}, {race['steps']} steps", ylim=0)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.curves", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    races = [race for path in arguments.files for race in json.loads(path.read_text())["races"]]
    figure = Figure((4.6 * len(races), 6.4), layout="constrained")
    for own, row in enumerate(figure.subplots(2, len(races), squeeze=False)):
        for axes, race in zip(row, races, strict=True):
            draw(axes, race, bool(own))
    figure.savefig(arguments.out, dpi=100)


if __name__ == "__main__":
    main()
