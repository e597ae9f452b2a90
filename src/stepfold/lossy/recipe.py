"""What a lossy plan does to one stage."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from stepfold.lossy.precision import Narrowing
from stepfold.lossy.sampler import Bounds
from stepfold.lossy.watch import Watch

# What a step does. Each letter but the first has a series, of which earlier values forecast the one that it needs.
FULL, SKIP, SHALLOW, HALF = "F", "s", "d", "g"
METHOD_OF = {SKIP: "steps", SHALLOW: "features", HALF: "guidance"}
# How many earlier values a forecast reads.
DEPTH = {SKIP: 4, SHALLOW: 2, HALF: 2}

# For each term of a sum, a weight for each band
Weights = Sequence[Sequence[float]]


@dataclass(frozen=True)
class Recipe:
    modes: str = ""  # a letter for each step
    coefficients: Sequence[Sequence[float]] = ()  # for each step, the weights of the earlier values, latest first
    cut: float | None = None  # see `passes.deep.find_cut`
    reach: Sequence[float] = ()  # how far the sample may move at each step, as a share of its size
    narrowing: Narrowing = field(default_factory=dict)
    bounds: Bounds = ()
    # From `steering`, if the results line up with the sample. Its forecasts then stand for skipped steps' coefficients.
    bands: Sequence[int] = ()
    forecasts: Sequence[Weights] = ()
    corrections: Sequence[Weights] = ()
    shares: Sequence[float] = ()  # the weight of each step's own sample in its forecast
    watch: Watch | None = None

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Recipe":
        return replace(cls(**data), watch=data["watch"] and Watch.from_json(data["watch"]))

    def skips(self, step: int) -> bool:
        return self.modes[step : step + 1] == SKIP

    @property
    def methods(self) -> Mapping[str, int]:
        """Count the steps or the layers that each method takes."""
        kinds = [kind for kind, _ in self.narrowing.values()]
        return dict(Counter([*(METHOD_OF[mode] for mode in self.modes if mode != FULL), *kinds]))
