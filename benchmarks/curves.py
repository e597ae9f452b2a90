"""Plot speed against PSNR for the lossy contenders of races that were saved with `--json`."""

import argparse
import json
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.contenders import CACHES

TITLES = {
    "deepcache": "DeepCache",
    "cachedit": "cache-dit",
    "taylorseer": "diffusers TaylorSeer",
    "openvino": "OpenVINO",
    "onnxruntime": "ONNX Runtime",
    "unipc": "UniPC",
    "dpm++": "DPM++",
}
COLOURS = {
    "stepfold": "#0b63ce",
    "deepcache": "#c2570c",
    "cachedit": "#7a3fb0",
    "taylorseer": "#3d7d3a",
    "openvino": "#b3264f",
    "onnxruntime": "#8a6d00",
    "ncnn": "#0a8a8a",
    "inductor": "#8c564b",
    "eager": "#555555",
}
STYLES = {None: "o-", "unipc": "s--", "dpm++": "^:"}
Row = dict[str, Any]


def _title(row: Row) -> str:
    """Name the curve that a lossy contender lies on: one for each runtime, precision and solver."""
    title = TITLES.get(row["kind"], row["kind"]) + (f" in {row['precision']}" if row.get("narrower") else "")
    if not (row.get("sampler") or row.get("steps")):
        return str(title)
    solver = TITLES.get(row["sampler"], "fewer steps")
    return f"{title} with {solver}" if row["min_psnr"] or row["kind"] in CACHES else f"{solver} on {title}"


def _exact_speed(row: Row, rows: list[Row]) -> float | None:
    """Return the speed of the exact contender that a lossy one is built on, if that raced."""
    kind = "eager" if row["kind"] in CACHES else row["kind"]
    same = (item for item in rows if item["kind"] == kind and item.get("narrower") == row.get("narrower"))
    return next((item["speed"] for item in same if not item["lossy"]), None)


def draw(axes: Axes, race: dict[str, Any], own: bool) -> None:
    """With `own`, each speed is over the contender's own exact run, which leaves out the gain from faster kernels."""
    rows = [row for row in race["contenders"] if not row["failure"]]
    curves: dict[tuple[str, str, str], list[tuple[float, float]]] = {}
    for row in rows:
        if row["lossy"] and (base := _exact_speed(row, rows) if own else 1):
            curve = _title(row), COLOURS.get(row["kind"], "black"), STYLES[row.get("sampler")]
            curves.setdefault(curve, []).append((median(row["psnrs_db"]), row["speed"] / base))
    for (title, colour, style), points in curves.items():
        # A setting that another beats on both counts is drawn, and left out of the line.
        front = sorted(a for a in points if not any(b[0] > a[0] and b[1] > a[1] for b in points))
        axes.plot(*zip(*front, strict=True), style, color=colour, label=title)
        axes.scatter(*zip(*points, strict=True), color=colour, marker=style[0], alpha=0.35)
    axes.set(xlabel="median PSNR, dB", ylabel=f"speed over {'its own exact run' if own else race['baseline']}")
    axes.set(title=f"{race['workload']}, {race['steps']} steps", ylim=0)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, fontsize="small")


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
