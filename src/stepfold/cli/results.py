"""What `bench` measured, as a table, as JSON data and as a plot."""

import io
import math
import warnings
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from stepfold.cli.comparison import describe_psnr
from stepfold.cli.output import table
from stepfold.reports import Report


@dataclass
class Row:
    backend: str
    seconds: list[float] = field(default_factory=list)  # of each request; none if the backend did not run
    original_seconds: list[float] = field(default_factory=list)  # of the same requests without stepfold
    warmup_seconds: float | None = None
    psnr: float = math.inf  # of the worst request
    report: Report | None = None
    note: str = ""

    @property
    def speedup(self) -> float:
        return median(theirs / ours for theirs, ours in zip(self.original_seconds, self.seconds, strict=True))

    def to_dict(self) -> dict[str, Any]:
        data = {"backend": self.backend, "ran": bool(self.seconds), "note": self.note or None}
        if not self.seconds or not self.report:
            return data
        return data | {
            "median_seconds": median(self.seconds),
            "speedup": self.speedup,
            "seconds": self.seconds,
            "original_seconds": self.original_seconds,
            "warmup_seconds": self.warmup_seconds,
            "psnr": max(-999.0, min(self.psnr, 999.0)),  # JSON has no infinity.
            **{name: self.report.to_dict()[name] for name in ("stages", "lossy")},
        }


def to_table(rows: list[Row]) -> str:
    cells = [("backend", "seconds", "original", "speed", "warm-up s", "pictures")]
    for row in rows:
        if row.seconds:
            ours, theirs = (f"{median(times):.3f}" for times in (row.seconds, row.original_seconds))
            warmup = f"{row.warmup_seconds:.1f}"
            cells.append((row.backend, ours, theirs, f"{row.speedup:.2f}x", warmup, describe_psnr(row.psnr)))
        else:
            cells.append((row.backend, "-", "-", "-", "-", "did not run"))
    return "\n".join([table(cells, "<>>>><"), *(f"{row.backend}: {row.note}" for row in rows if row.note)])


def to_plot(rows: list[Row], title: str) -> bytes:
    """Return a PNG with a bar for each median, and a dot for each request."""
    from matplotlib.figure import Figure

    ran = [row for row in rows if row.seconds]
    names = ["original", *(row.backend + " (fell back)" * bool(row.note) for row in ran)]
    samples = [[seconds for row in ran for seconds in row.original_seconds], *(row.seconds for row in ran)]
    figure = Figure((7, 1.4 + 0.4 * len(names)), dpi=150, layout="constrained")
    axes = figure.subplots()
    axes.barh(names, list(map(median, samples)), 0.6, color=["#aaaaaa"] + ["#3b7dd8"] * len(ran))
    for place, (times, speedup) in enumerate(zip(samples, [1.0, *(row.speedup for row in ran)], strict=True)):
        axes.plot(times, [place] * len(times), "k.", markersize=3)
        label = f"{median(times):.3g} s" + f", {speedup:.2f}x" * bool(place)
        axes.annotate(label, (max(times), place), (6, 0), textcoords="offset points", va="center")
    axes.set(xlabel="seconds a request (lower is better)", xlim=(0, 1.3 * max(map(max, samples))))
    axes.set_title(title, parse_math=False, fontsize=10)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    encoded = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # one for each letter of the title that the font lacks
        figure.savefig(encoded, format="png")
    return encoded.getvalue()
