"""Answer a stage's calls by a recipe, for as long as the weights, the sizes and the schedule are the plan's."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from weakref import ref

import torch
from torch import Tensor

from stepfold.base.torch_private import without_autocast
from stepfold.lossy.layout import FORM, SCHEDULE, WEIGHTS, Layout, weights_of
from stepfold.lossy.recipe import DEPTH, FULL, HALF, SHALLOW, SKIP, Recipe
from stepfold.lossy.sums import Sums, combine
from stepfold.lossy.traces import Trace
from stepfold.lossy.tracks import Track, Tracks
from stepfold.lossy.variants import Variants
from stepfold.lossy.watch import DRIFT
from stepfold.runtime.run import Route, Run


class _Mismatches(threading.local):
    def __init__(self) -> None:
        self.by_stage: dict[Shortcut, str | None] = {}


@dataclass
class Agreement:
    """The stages of one plan, in the order of a request. If one no longer matches, those that can tell stop too."""

    shortcuts: list["Shortcut"] = field(default_factory=list)
    idle: str | None = None  # the latest reason, in any thread
    misses: int = 0
    _mismatches: _Mismatches = field(default_factory=_Mismatches)

    def admits(self, shortcut: "Shortcut", mismatch: str | None, starts: bool = False) -> bool:
        """Take a stage's verdict on its call, which `starts` a loop or not, and tell whether it may be lossy."""
        known = self._mismatches.by_stage
        known[shortcut] = mismatch and f"{shortcut.name}: {mismatch}"
        self.idle = next(filter(None, known.values()), None)
        self.misses += mismatch is not None
        # Later stages may have seen only the request before. So only a loop's word counts, and not as another starts.
        place = self.shortcuts.index(shortcut) + 1
        later = [] if starts else [item for item in self.shortcuts[place:] if item.layout.ticks]
        return not any(map(known.get, [*self.shortcuts[:place], *later]))


class Shortcut:
    is_whole = False

    def __init__(self, layout: Layout, recipe: Recipe, variants: Variants, agreement: Agreement) -> None:
        self.layout, self.recipe, self.agreement, self.name = layout, recipe, agreement, variants.stage.tally.name
        self._variants, self._is_lossy = variants, bool(recipe.methods)
        self._cuts: tuple[float, ...] = () if recipe.cut is None else (recipe.cut,)
        self._kept = set(recipe.modes)
        self._observer: Callable[[Track], None] | None = None
        self._tracks = Tracks(layout, recipe.reach)
        self.traces: list[Trace] | None = None  # of the requests that end while a search listens
        self._sums = Sums(recipe)
        self._fitted: tuple[object, bool] = None, False
        agreement.shortcuts.append(self)

    def observe(self, observer: Callable[[Track], None], cuts: tuple[float, ...]) -> None:
        """Show it each track after each step, with every series kept, and the features of these cuts."""
        self._observer, self._cuts, self._kept, self._sums.remembers = observer, cuts, set(DEPTH), True

    def may_skip(self) -> bool:
        return any(map(self.recipe.skips, self._tracks.coming()))

    def skips(self, run: Run) -> bool:
        if weights_of(run.route) != self.layout.weights or not self._fits(run):
            return False
        track = self._tracks.follow(run.call, self._new_trace)
        if not track or not self.recipe.skips(track.step) or self._judge(track):
            return False
        return not track.trace.stopped and self.agreement.admits(self, None)

    def outputs(self, run: Run) -> Sequence[Tensor]:
        mismatch, track = self._other_weights(run.route), None
        if not mismatch and (self._is_lossy or self.layout.ticks):
            if not self._fits(run):
                mismatch = FORM
            elif self.layout.ticks:
                track = self._tracks.follow(run.call, self._new_trace)
                mismatch = self._judge(track) if track else SCHEDULE
        admitted = self.agreement.admits(self, mismatch, starts=bool(track and not track.step))
        if track is None:
            self._variants.stage.tally.lossy_calls += self._is_lossy and admitted
            return self._variants.outputs(run) if admitted else run.confirmed()
        track.trace.stopped |= not admitted
        with torch.no_grad(), without_autocast():
            outputs = self._stopped_step(run, track) if track.trace.stopped else self._planned_step(run, track)
        if track.step == len(self.layout.ticks) - 1:
            track.past.clear()
            track.spectra = ()
            if self.traces is not None and track.trace not in self.traces:
                self.traces.append(track.trace)
        return outputs

    def bypassed(self) -> None:
        route = (router := self._variants.stage.router) and router.latest
        changed = (
            self._other_weights(route if route and route.weights.unchanged() else None) if self.layout.weights else None
        )
        self.agreement.admits(self, changed or ("it ran the original code" if self._is_lossy else None))

    def _new_trace(self, steps: int, copies: int) -> Trace:
        return Trace(steps, copies, self.traces is not None)

    def _fits(self, run: Run) -> bool:
        """A route is for one size, so most calls only repeat the last one's question."""
        question = ref(run.route), run.call.skeleton, run.call.numbers, run.values.scalars
        if (known := self._fitted)[0] != question:
            known = self._fitted = question, self.layout.fits(run)
        return known[1]

    def _other_weights(self, route: Route | None) -> str | None:
        if route and weights_of(route) == self.layout.weights:
            return None
        self._variants.clear()
        return WEIGHTS

    def _judge(self, track: Track) -> str | None:
        """Say why a call's request is not one that the plan was made for."""
        trace, watch = track.trace, self.recipe.watch
        if trace.stopped:
            return trace.verdict
        if not track.step:
            trace.verdict = watch.judge_settings(trace) if watch else None
        elif trace.step < track.step:
            trace.step = track.step
            if self._is_read(track.step):
                trace.add_sample(track.step, track.sample, track.last)
            trace.verdict = watch.judge_step(trace, self.recipe.bounds) if watch else None
        if trace.verdict == DRIFT:  # The step before has shown what the samples so far got wrong.
            modes = self.recipe.modes
            trace.corrected_until = len(modes) - len(modes[track.step :].lstrip(SKIP))
        return trace.verdict

    def _is_read(self, step: int) -> bool:
        return self.traces is not None or not self.recipe.watch or self.recipe.watch.needs(step)

    def _stopped_step(self, run: Run, track: Track) -> Sequence[Tensor]:
        track.outputs = run.confirmed()
        return self._sums.corrected(track, track.outputs) if track.step < track.trace.corrected_until else track.outputs

    def _planned_step(self, run: Run, track: Track) -> Sequence[Tensor]:
        self._variants.stage.tally.lossy_calls += self._is_lossy
        if self.recipe.skips(track.step):
            run.skipped_work = sum(run.route.work)
        outputs = self._sums.take(track, partial(self._compute, run, track), self._is_read(track.step))
        if self._observer:
            self._observer(track)
        return outputs

    def _compute(self, run: Run, track: Track) -> Sequence[Tensor]:
        recipe, past = self.recipe, track.past
        mode, weights = (recipe.modes[track.step], recipe.coefficients[track.step]) if recipe.modes else (FULL, ())
        outputs = None
        if mode == SHALLOW:
            outputs = self._variants.from_features(run, self._cuts[0], combine(weights, past[self._cuts[0]]))
        elif mode == HALF and len(past[HALF]) >= len(weights):
            outputs = self._one_branch(run, track, combine(weights, past[HALF]))
        if outputs is None:
            outputs, features = self._variants.with_features(run, self._cuts)
            for cut, values in zip(self._cuts, features, strict=True):
                track.keep(cut, values, DEPTH[SHALLOW])
            if HALF in self._kept and (difference := self._guidance(track, outputs)):
                track.keep(HALF, difference, DEPTH[HALF])
        slots = run.route.recording.outputs  # Where the original gives one tensor twice, an engine may give a copy.
        return [outputs[slots.index(slot)] for slot in slots]

    def _guidance(self, track: Track, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Return how this branch differs from its leader, or the first half of a guidance batch from the second."""
        if track.trace.copies % 2 == 0:
            halves = [item.chunk(2) for item in outputs if item.shape[:1] == track.sample.shape[:1]]
            return [first - second for first, second in halves] if len(halves) == len(outputs) else []
        leader = self._tracks.leader(track)
        return [own - other for own, other in zip(outputs, leader.outputs, strict=True)] if leader else []

    def _one_branch(self, run: Run, track: Track, difference: Sequence[Tensor]) -> list[Tensor] | None:
        if track.trace.copies % 2 == 0:
            run.skipped_work = run.route.work[-1] // 2
            second = self._variants.second_half(run, len(track.sample))
            return [torch.cat([item + change, item]) for item, change in zip(second, difference, strict=True)]
        if leader := self._tracks.leader(track):
            run.skipped_work = sum(run.route.work)
            return [item + change for item, change in zip(leader.outputs, difference, strict=True)]
        return None
