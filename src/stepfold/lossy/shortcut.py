"""Answer a stage's calls by a recipe, for as long as the weights, the sizes and the schedule are the plan's."""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from stepfold.base.torch_private import without_autocast
from stepfold.lossy.layout import Layout, weights_of
from stepfold.lossy.recipe import DEPTH, FULL, HALF, SHALLOW, SKIP, Recipe
from stepfold.lossy.tracks import SAMPLES, Track, Tracks
from stepfold.lossy.variants import Variants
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

    def admits(self, shortcut: "Shortcut", mismatch: str | None) -> bool:
        """Take a stage's verdict on its call, and tell whether that call may be lossy."""
        known = self._mismatches.by_stage
        known[shortcut] = mismatch and f"{shortcut.name}: {mismatch}"
        self.idle = next(filter(None, known.values()), None)
        self.misses += mismatch is not None
        # Later stages have only seen the request before, so of them only a loop's word counts, and not with a loop.
        place = self.shortcuts.index(shortcut) + 1
        later = [] if shortcut.layout.ticks else [item for item in self.shortcuts[place:] if item.layout.ticks]
        return not any(map(known.get, [*self.shortcuts[:place], *later]))


class Shortcut:
    def __init__(self, layout: Layout, recipe: Recipe, variants: Variants, agreement: Agreement) -> None:
        self.layout, self.recipe, self.agreement, self.name = layout, recipe, agreement, variants.stage.tally.name
        self._variants, self._is_lossy = variants, bool(recipe.methods)
        self._cuts: tuple[float, ...] = () if recipe.cut is None else (recipe.cut,)
        self._kept = set(recipe.modes)
        self._observer: Callable[[Track], None] | None = None
        self._tracks = Tracks(layout, recipe.reach)
        agreement.shortcuts.append(self)

    def observe(self, observer: Callable[[Track], None], cuts: tuple[float, ...]) -> None:
        """Show it each track after each step, with every series kept, and the features of these cuts."""
        self._observer, self._cuts, self._kept = observer, cuts, set(DEPTH)

    def outputs(self, run: Run) -> Sequence[Tensor]:
        mismatch, track = self._other_weights(run.route), None
        if not mismatch and (self._is_lossy or self.layout.ticks):
            if not self.layout.fits(run):
                mismatch = "the size or the arguments differ"
            elif self.layout.ticks and (track := self._tracks.follow(run.call)) is None:
                mismatch = "the schedule differs"
        if not self.agreement.admits(self, mismatch):
            return run.outputs()
        self._variants.stage.tally.lossy_calls += self._is_lossy
        if track is None:
            return self._variants.outputs(run)
        with torch.no_grad(), without_autocast():
            track.outputs = self._step(run, track)
        if self._observer:
            self._observer(track)
        if track.step == len(self.layout.ticks) - 1:
            track.past.clear()
        return track.outputs

    def bypassed(self) -> None:
        route = (router := self._variants.stage.router) and router.latest
        changed = (
            self._other_weights(route if route and route.weights.unchanged() else None) if self.layout.weights else None
        )
        self.agreement.admits(self, changed or ("it ran the original code" if self._is_lossy else None))

    def _other_weights(self, route: Route | None) -> str | None:
        if route and weights_of(route) == self.layout.weights:
            return None
        self._variants.clear()
        return "the weights have changed"

    def _step(self, run: Run, track: Track) -> Sequence[Tensor]:
        recipe, past = self.recipe, track.past
        mode, weights = (recipe.modes[track.step], recipe.coefficients[track.step]) if recipe.modes else (FULL, ())
        if mode == SKIP:
            run.skipped_work = sum(run.route.work)
            return _combine(weights, [*past[SKIP], *past[SAMPLES], _aligned(track.sample, past[SKIP][0])])
        outputs = None
        if mode == SHALLOW:
            outputs = self._variants.from_features(run, self._cuts[0], _combine(weights, past[self._cuts[0]]))
        elif mode == HALF and len(past[HALF]) >= len(weights):
            outputs = self._one_branch(run, track, _combine(weights, past[HALF]))
        if outputs is None:
            outputs, features = self._variants.with_features(run, self._cuts)
            for cut, values in zip(self._cuts, features, strict=True):
                _keep(track, cut, values, DEPTH[SHALLOW])
            if HALF in self._kept and (difference := self._guidance(track, outputs)):
                _keep(track, HALF, difference, DEPTH[HALF])
        if SKIP in self._kept:
            _keep(track, SKIP, outputs, DEPTH[SKIP])
            _keep(track, SAMPLES, _aligned(track.sample, outputs), DEPTH[SKIP])
        return outputs

    def _guidance(self, track: Track, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Return how this branch differs from its leader, or the first half of a guidance batch from the second."""
        if _is_doubled(track.sample):
            halves = [item.chunk(2) for item in outputs if item.shape[:1] == track.sample.shape[:1]]
            return [first - second for first, second in halves] if len(halves) == len(outputs) else []
        leader = self._tracks.leader(track)
        return [own - other for own, other in zip(outputs, leader.outputs, strict=True)] if leader else []

    def _one_branch(self, run: Run, track: Track, difference: Sequence[Tensor]) -> list[Tensor] | None:
        if _is_doubled(track.sample):
            run.skipped_work = run.route.work[-1] // 2
            second = self._variants.second_half(run, len(track.sample))
            return [torch.cat([item + change, item]) for item, change in zip(second, difference, strict=True)]
        if leader := self._tracks.leader(track):
            run.skipped_work = sum(run.route.work)
            return [item + change for item, change in zip(leader.outputs, difference, strict=True)]
        return None


def _keep(track: Track, series: Hashable, values: Sequence[Tensor], depth: int) -> None:
    past = track.past[series]
    past.appendleft(values)
    if len(past) > depth:
        past.pop()


def _aligned(sample: Tensor, outputs: Sequence[Tensor]) -> list[Tensor]:
    """Return the sample in each result's shape, if it has it but for further channels: a mask, or a variance."""
    shape = sample.shape
    if sample.ndim < 2 or any(
        item.ndim < 2 or (*item.shape[:1], *item.shape[2:]) != (shape[0], *shape[2:]) for item in outputs
    ):
        return []
    spaces = [0, 0] * (sample.ndim - 2)
    return [torch.constant_pad_nd(sample, [*spaces, 0, item.shape[1] - shape[1]]) for item in outputs]


def _is_doubled(sample: Tensor) -> bool:
    return sample.ndim > 0 and len(sample) % 2 == 0 and torch.equal(*sample.chunk(2))


def _combine(weights: Sequence[float], terms: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Sum the first terms, as many as have a weight. Extrapolation cancels digits, so half types are widened."""
    sums = [item.to(torch.promote_types(item.dtype, torch.float32)) * weights[0] for item in terms[0]]
    for weight, term in list(zip(weights, terms, strict=False))[1:]:
        for total, item in zip(sums, term, strict=True):
            total.add_(item, alpha=weight)
    return [total.to(item.dtype) for total, item in zip(sums, terms[0], strict=True)]
