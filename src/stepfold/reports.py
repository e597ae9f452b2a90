"""What stepfold did to each stage, as plain records."""

import math
import re
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

# A printed report joins the rows of a model's layers until it has no more than this many.
_MAX_ROWS = 16


@dataclass
class StageReport:
    name: str
    backend: str = "eager"  # of the part that runs at every step, on the latest call
    provider: str | None = None  # what really ran it, where a backend has a choice
    engine_calls: int = 0  # calls answered by an engine
    eager_calls: int = 0  # calls answered by the original code
    reused_calls: int = 0  # engine calls whose inputs had all been seen, so that nothing ran
    lossy_calls: int = 0  # engine calls that followed a lossy plan
    checks: int = 0  # comparisons of an engine with the original
    spot_checks: int = 0  # those of the checks that compared only samples, at a new size
    builds: int = 0  # exports and compiles in this process
    loads: int = 0  # times that its engines were made ready: after a build, from the store, or on new weights
    error: float | None = None  # the worst relative L2 error that a passed check has seen
    eager_ms: float | None = None
    engine_ms: float | None = None  # a moving average over the calls that ran
    build_seconds: float = 0.0
    work_saved: float = 0.0  # the share of the engines' work that reuse avoided
    extra_bytes: int = 0  # rearranged weights and kept values
    parts: dict[str, str] = field(default_factory=dict)  # the backend of each part
    passes: dict[str, int] = field(default_factory=dict)  # how many places each rewrite changed
    trials: dict[str, str] = field(default_factory=dict)  # how each backend that `auto` tried fared
    retreats: list[str] = field(default_factory=list)  # what was given up to get a working engine, and why
    dry_calls: int = 0  # engine calls for which the model's Python ran too, without its arithmetic
    dry_reason: str | None = None  # why it has to at every call
    reason: str | None = None  # why the original code is running


@dataclass
class LossyReport:
    """What a search with a quality floor chose."""

    min_psnr: float
    methods: dict[str, dict[str, int]] = field(default_factory=dict)  # by stage, the steps or layers that each takes
    schedules: dict[str, str] = field(default_factory=dict)  # by stage, a letter for each step
    median_psnr: float | None = None
    worst_psnr: float | None = None
    samples: int = 0  # that those two come from
    held_back: int = 0  # those of them that had no part in the choice
    speedup: float = 1.0  # over the exact plan
    seconds: float = 0.0  # that the search took
    from_store: bool = False
    reason: str | None = None  # why the exact plan is running
    advice: str | None = None  # how fewer steps would do better

    def __str__(self) -> str:
        advice = [f"Take fewer steps instead: {self.advice}"] if self.advice else []
        if not self.methods:
            return "\n".join([f"The exact plan stays, with a floor of {self.min_psnr:g} dB: {self.reason}", *advice])
        lines = [
            f"Lossy plan for a floor of {self.min_psnr:g} dB: {self.speedup:.2f}x the exact plan; median "
            f"{self.median_psnr:.1f} dB and worst {self.worst_psnr:.1f} dB in {self.samples} samples, "
            f"{self.held_back} of them held back"
        ]
        for name, methods in self.methods.items():
            uses = ", ".join(f"{method} on {count} {_unit(method)}" for method, count in methods.items())
            lines.append(f"  {name}: {uses} {self.schedules.get(name, '')}".rstrip())
        return "\n".join([*lines, *([f"It is not in use: {self.reason}"] if self.reason else []), *advice])


def _unit(method: str) -> str:
    return "layers" if method[-1].isdigit() else "steps"


@dataclass
class Report:
    stages: list[StageReport]
    # Filled in by `warmup`, from one whole request.
    error: float | None = None
    psnr: float | None = None
    note: str | None = None
    lossy: LossyReport | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return JSON data. JSON has no infinity, so a PSNR is held within 999 dB and an error below 1e99."""
        data = asdict(self)
        if self.psnr is not None and self.error is not None:
            data |= {"psnr": max(-999.0, min(self.psnr, 999.0)), "error": min(self.error, 1e99)}
        return data

    def __str__(self) -> str:
        if not self.stages:
            return "No accelerated stage has been called."
        rows = [("stage", "backend", "engine", "eager", "builds", "error", "eager ms", "engine ms", "saved")]
        stages = _condensed(self.stages)
        for stage in stages:
            counts = map(str, (stage.engine_calls, stage.eager_calls, stage.builds))
            measured = ((stage.error, ".1e"), (stage.eager_ms, ".1f"), (stage.engine_ms, ".1f"))
            figures = ("-" if value is None else format(value, form) for value, form in measured)
            provider = (
                f" ({stage.provider.removesuffix('ExecutionProvider')})" if stage.provider and not stage.reason else ""
            )
            rows.append((stage.name, stage.backend + provider, *counts, *figures, f"{stage.work_saved:.0%}"))  # type: ignore[arg-type]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(cell.ljust(widths[i]) if i < 2 else cell.rjust(widths[i]) for i, cell in enumerate(row))
            for row in rows
        ]
        lines += [f"{stage.name} runs the original code: {stage.reason}" for stage in stages if stage.reason]
        lines += [f"{stage.name} {retreat}" for stage in stages for retreat in stage.retreats]
        if self.psnr is not None and not (self.lossy and self.lossy.methods):
            quality = "identical" if self.psnr == math.inf else f"{self.psnr:.1f} dB, error {self.error:.1e}"
            lines.append(f"Whole request against eager: {quality}")
        return "\n".join([*lines, *(str(item) for item in (self.lossy, self.note) if item)])


def _condensed(stages: list[StageReport]) -> list[StageReport]:
    """Join the stages that differ only in a number, such as a model's blocks; if need be, all that share a parent."""
    rows = stages
    for depth in (None, 3, 2, 1):
        if len(rows) <= _MAX_ROWS:
            break
        groups = defaultdict[tuple[str, bool], list[StageReport]](list)
        for stage in stages:
            path = re.sub(r"(?<![^.])\d+(?![^.])", "*", stage.name).split(".")
            groups[".".join(path[:depth]) + ".*" * (path[:depth] != path), stage.backend == "eager"].append(stage)
        rows = [_joined(name, group) if group[1:] else group[0] for (name, _), group in groups.items()]
    return rows


def _joined(name: str, stages: list[StageReport]) -> StageReport:
    row = StageReport(f"{name} ({len(stages)})", "/".join(dict.fromkeys(stage.backend for stage in stages)))
    for total in ("engine_calls", "eager_calls", "builds", "eager_ms", "engine_ms"):
        if values := [value for stage in stages if (value := getattr(stage, total)) is not None]:
            setattr(row, total, sum(values))
    row.error = max((stage.error for stage in stages if stage.error is not None), default=None)
    row.work_saved = sum(stage.work_saved for stage in stages) / len(stages)
    row.reason = next((stage.reason for stage in stages if stage.reason), None)
    row.retreats = [retreat for stage in stages for retreat in stage.retreats][:1]
    return row
