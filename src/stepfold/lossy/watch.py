"""Notice a request that a plan was not made for: by its settings, by its sampler, or by surprising results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepfold.lossy.sampler import Bounds, Sampler, is_regular, products_of, solve
from stepfold.lossy.traces import MEMORY, Trace

SETTINGS = "a setting such as the guidance scale differs"
DRIFT = "a full step strayed from its forecast, so the rest were full too"
# A full step may be this many times as surprising as any that the search saw there.
_SURPRISE = 1.5
# Another sampler or guidance scale shows in these. After them, only full steps are worth the time that a look takes.
_FIRST_STEPS = MEMORY + 1


@dataclass(frozen=True)
class Watch:
    settings: Sequence[Sequence[float]]  # the least and the most of each
    surprises: Sequence[float]  # the most for each step, or 0 where there is no limit
    sampler: Sampler | None
    looks: Sequence[bool]  # at which steps it judges how the sampler has reached them

    @classmethod
    def learn(cls, traces: Sequence[Trace], steps: int, bounds: Bounds, skipped: Sequence[bool]) -> "Watch":
        """`skipped` tells which steps are skipped, if any results are forecast."""
        columns = zip(*(trace.settings for trace in traces), strict=False)
        surprises = [bool(skipped) * _SURPRISE * max(_surprise(trace, i) for trace in traces) for i in range(steps)]
        looks = [step <= _FIRST_STEPS or not (skipped and skipped[step]) for step in range(steps)]
        sampler = Sampler.learn(traces, looks, bounds) if is_regular(traces, steps) else None
        return cls([(min(column), max(column)) for column in columns], surprises, sampler, looks)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Watch":
        return cls(data["settings"], data["surprises"], data["sampler"] and Sampler(**data["sampler"]), data["looks"])

    def needs(self, step: int) -> bool:
        """Tell whether it will read this step's sample and results."""
        return any(self.looks[step : step + MEMORY + 1])

    def judge_settings(self, trace: Trace) -> str | None:
        pairs = zip(trace.settings, self.settings, strict=False)
        return None if all(low <= value <= high for value, (low, high) in pairs) else SETTINGS

    def judge_step(self, trace: Trace, bounds: Bounds) -> str | None:
        """Take a request that has just reached another step."""
        if self.sampler and self.looks[trace.step] and (reason := self.sampler.judge(trace, bounds)):
            return reason
        limit = self.surprises[trace.step - 1]
        return DRIFT if limit and not _surprise(trace, trace.step - 1) <= limit else None


def _surprise(trace: Trace, step: int) -> float:
    """Return how far a step's results lie from any sum of its sample and the latest results."""
    earlier = sorted(known for known in trace.computed if known < step)[-MEMORY:]
    if step not in trace.computed or not earlier:
        return 0.0
    rows = [np.concatenate(trace.computed[known]) for known in (step, *earlier)]
    if step in trace.samples:
        rows.append(np.tile(trace.samples[step], len(trace.computed[step])))
    if len(set(map(len, rows))) > 1:  # A guidance branch has stopped.
        return 0.0
    products = products_of(np.array(rows, float)) / len(rows[0])
    return float(np.sqrt(abs(products[0, 0] - solve(products[1:, 1:], products[0, 1:]) @ products[0, 1:])))
