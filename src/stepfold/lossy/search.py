"""Find the fastest recipes that keep whole requests above the floor: narrow layers first, then reuse across steps."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from stepfold.backends.base import Engine
from stepfold.backends.cpu.replay import PLAIN_CALLS
from stepfold.base.accuracy import relative_error
from stepfold.base.timing import race
from stepfold.base.torch_private import without_autocast
from stepfold.errors import summarise
from stepfold.lossy.bench import LEAST_GAIN, Bench, Recipes
from stepfold.lossy.descent import Descent
from stepfold.lossy.judge import Judge, Trial
from stepfold.lossy.layout import Layout
from stepfold.lossy.precision import Narrowing, formats, half_kernels
from stepfold.lossy.quality import AMPLE
from stepfold.lossy.recipe import METHOD_OF, SKIP, Recipe
from stepfold.lossy.recording import Recorder
from stepfold.lossy.sampler import Bounds
from stepfold.lossy.sensitivity import narrowings
from stepfold.lossy.variants import narrow_backend, step_graph
from stepfold.lossy.watch import Watch
from stepfold.runtime.stage import Stage

# A stage with less of a request's time than this stays exact.
_LEAST_SHARE = 0.05
# Narrow layers leave reuse three quarters of the error that the floor allows, where a loop takes most of the time.
_SPARE_DB = 6
_RACE_SECONDS = 2.0


class _Unusable(Exception):
    """Says why a stage gains nothing from narrow layers."""


@contextlib.contextmanager
def _calibrating() -> Iterator[None]:
    """Run graphs outside a request, as a request would."""
    try:
        with torch.no_grad(), without_autocast():
            yield
    except Exception as error:  # Kernels and compilers raise what they like, and the exact engine is still there.
        raise _Unusable(summarise(error)) from error


class Search(Bench):
    def __init__(
        self,
        judge: Judge,
        recorders: Mapping[Stage, Recorder],
        layouts: Mapping[Stage, Layout],
        floor: float,
        methods: Collection[str],
        bounds: Bounds,
        say: Callable[[str], None],
    ) -> None:
        super().__init__(judge, layouts, floor, say)
        self._recorders, self._methods, self.descent = recorders, methods, Descent(self, methods, bounds)
        total = len(next(iter(recorders.values())).requests) * judge.request_seconds
        self._shares = {stage: recorder.seconds / total for stage, recorder in recorders.items()}
        by_time = sorted(layouts, key=self._shares.__getitem__, reverse=True)
        self._heavy = [stage for stage in by_time if self._shares[stage] >= _LEAST_SHARE and layouts[stage].forms]

    def run(self) -> None:
        """Improve `best` until nothing is left to try, or raise OutOfTime."""
        loops = [stage for stage in self._heavy if self.layouts[stage].ticks]
        loops = loops if set(METHOD_OF.values()).intersection(self._methods) else []
        if loops:
            alike = [stage for stage in loops if self._steps(stage) == self._steps(loops[0])]
            self.descent.observe(alike, self._recorders[loops[0]].examples[0][0])
        spare = _SPARE_DB if sum(map(self._shares.__getitem__, loops)) > 0.5 else 0
        for stage in self._heavy:
            try:
                self._narrow_stage(stage, self.floor + spare)
            except _Unusable as error:
                self.say(f"{stage.tally.name} keeps its layers' precision: {error}")
        self.descent.run()
        if any(self.best.get(stage, Recipe()).narrowing != narrowing for stage, narrowing in self.narrow.items()):
            self.attempt(self.narrow, {}, self.floor)

    def retreat(self, held: Trial, seed: int) -> bool:
        """Step back after a trial on new seeds, of which this was the worst. Return False if no plan is left."""
        self.seeds = [seed, *self.seeds]
        if climbed := self.descent.retreat(held, seed):
            return True
        if climbed is None and self.narrow:
            self.narrow.popitem()
        while self.narrow and not self.attempt(self.narrow, {}, self.floor).holds(self.floor):
            self.narrow.popitem()
        self.best = self.best if self.narrow else {}
        return bool(self.narrow)

    def watched(self, trials: Sequence[Trial]) -> Recipes:
        """Return the best recipes, each with a watch for requests unlike these under it."""
        recipes = dict(self.best)
        for stage, layout in self.layouts.items():
            if traces := [trace for trial in trials for trace in trial.traces_of(stage)]:
                recipe = recipes.get(stage, Recipe())
                bounds = self.descent.bounds if len(self.descent.bounds) == len(layout.ticks) else ()
                watch = Watch.learn(traces, len(layout.ticks), bounds, [mode == SKIP for mode in recipe.modes])
                recipes[stage] = replace(recipe, bounds=bounds, watch=watch)
        return recipes

    def _steps(self, stage: Stage) -> int:
        return len(self.layouts[stage].ticks)

    def _narrow_stage(self, stage: Stage, floor: float) -> None:
        examples = self._recorders[stage].examples
        (run, inputs), plan = examples[0], examples[0][0].route.plan
        # Narrow layers have one backend, which whoever named another runtime did not ask for.
        if plan.options.backend not in ("auto", narrow_backend(plan.device)):
            return
        self.judge.check_time()
        with _calibrating():
            halved = half_kernels(step_graph(run)) if "fp16" in self._methods else {}
            rival = self._halve_kernels(stage, halved, floor) if halved else run.engines[-1]
            kinds = [kind for kind in formats(plan.device) if kind in self._methods]
            choices = narrowings(examples, kinds) if kinds else []
        for narrowing in [{**self.narrow.get(stage, {}), **choice} for choice in choices]:
            self.judge.check_time()
            with _calibrating():
                wide, narrow = _race(rival, self.variants_for(stage, narrowing).engine(run), inputs)
            if narrow > (1 - LEAST_GAIN) * wide:
                raise _Unusable(f"narrow ones take {narrow * 1e3:.1f} ms, against {wide * 1e3:.1f} ms")
            if self.attempt({**self.narrow, stage: narrowing}, {}, floor).holds(floor):
                return

    def _halve_kernels(self, stage: Stage, narrowing: Narrowing, floor: float) -> Engine:
        """Take them if they are faster, and too near the exact ones to need a trial. Return the engine in use."""
        run, inputs = self._recorders[stage].examples[0]
        exact, halved = run.engines[-1], self.variants_for(stage, narrowing).engine(run)
        wide, narrow = _race(exact, halved, inputs)
        error = max(map(relative_error, halved(*inputs), exact(*inputs)))
        takes = narrow < wide and error < 10 ** (-(floor + AMPLE) / 20)
        self.narrow |= {stage: narrowing} if takes else {}
        times = f"{narrow * 1e3:.1f} ms against {wide * 1e3:.1f} ms"
        self.say(
            f"{stage.tally.name} with kernels in fp16: {times}, error {error:.0e}, {'kept' if takes else 'dropped'}"
        )
        return halved if takes else exact


def _race(wide: Engine, narrow: Engine, inputs: list[Tensor]) -> list[float]:
    for _ in range(PLAIN_CALLS + 2):  # By then it replays its launches, as the other does.
        narrow(*inputs)
    return race([partial(engine, *inputs) for engine in (wide, narrow)], inputs, _RACE_SECONDS)
