"""Try recipes on the search's seeds, and keep the best that hold."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from stepfold.lossy.judge import Judge, Trial
from stepfold.lossy.layout import Layout
from stepfold.lossy.precision import Narrowing
from stepfold.lossy.recipe import Recipe
from stepfold.lossy.shortcut import Agreement, Shortcut
from stepfold.lossy.variants import Variants
from stepfold.runtime.stage import Stage

# A method must take this much off its stage's time, or off the best schedule's so far.
LEAST_GAIN = 0.07

Recipes = Mapping[Stage, Recipe]


class Bench:
    def __init__(self, judge: Judge, layouts: Mapping[Stage, Layout], floor: float, say: Callable[[str], None]) -> None:
        self.judge, self.layouts, self.floor, self.say = judge, layouts, floor, say
        self._variants: dict[tuple[Stage, bool], Variants] = {}
        self.seeds: list[int] = []  # those that choices are made on, hardest first
        self.best: Recipes = {}
        self.narrow: dict[Stage, Narrowing] = {}  # of the best recipes
        self.trial = Trial()  # of the best recipes, on those seeds

    def install(self, recipes: Recipes) -> tuple[dict[Stage, Shortcut], Agreement]:
        agreement = Agreement()
        chosen = {stage: recipes.get(stage, Recipe()) for stage in self.layouts}
        return {
            stage: Shortcut(self.layouts[stage], recipe, self.variants_for(stage, recipe.narrowing), agreement)
            for stage, recipe in chosen.items()
        }, agreement

    def attempt(
        self, narrow: Mapping[Stage, Narrowing], reusing: Recipes, floor: float, worst: float | None = None
    ) -> Trial:
        """Make these the best recipes if they hold. The trial stops at a sample below `worst`, or else the floor."""
        recipes = {**reusing, **{key: replace(reusing.get(key, Recipe()), narrowing=x) for key, x in narrow.items()}}
        shortcuts, agreement = self.install(recipes)
        trial = self.judge.score(shortcuts, list(self.seeds), floor if worst is None else worst)
        self.seeds.sort(key=lambda seed: min(trial.scores.get(seed, [math.inf])) >= floor)
        lowest = min(trial.samples)
        if agreement.misses:
            trial.scores = {seed: [-math.inf] for seed in trial.scores}
        if good := trial.holds(floor):
            self.narrow, self.best, self.trial = dict(narrow), recipes, trial
        uses = "; ".join(f"{stage.tally.name} {recipe.methods}" for stage, recipe in recipes.items())
        self.say(f"{uses}: worst {lowest:.1f} dB, {'kept' if good else agreement.idle or 'dropped'}")
        return trial

    def variants_for(self, stage: Stage, narrowing: Narrowing) -> Variants:
        """Only the latest choice of narrow layers stays loaded. An exact request in between does not unload it."""
        if (key := (stage, bool(narrowing))) not in self._variants or self._variants[key].narrowing != narrowing:
            self._variants[key] = Variants(stage, narrowing)
        return self._variants[key]
