"""Make a whole loop's program anew with a plan inside it, so that a skipped step runs no Python.

The exact recording is replayed under a recorder. A skipped call's steps are left out, and the plan's sums take their
place. Beside the loop's results, the new program gives all that the plan's watch would have read.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepfold.base.calls import Call
from stepfold.base.tensors import exact_copy
from stepfold.base.torch_private import without_autocast
from stepfold.capture.recorder import Recorder
from stepfold.capture.recording import Span, Values, varying
from stepfold.errors import StageError, summarise
from stepfold.lossy.layout import SCHEDULE
from stepfold.lossy.shortcut import Shortcut
from stepfold.lossy.sums import Sums
from stepfold.lossy.traces import Trace
from stepfold.lossy.tracks import Tracks, floats_in
from stepfold.reports import StageReport
from stepfold.runtime.check import Checker
from stepfold.runtime.refusals import Refusal, Refusals
from stepfold.runtime.roles import Roles
from stepfold.runtime.run import Route, Run
from stepfold.runtime.stage import Stage
from stepfold.weights.inventory import Inventory

_GIVEN = ("input", "held", "noise")


class _Places(Trace):
    """A trace whose rows are only numbers: their places in one of a program's results."""

    def __init__(self, shortcut: Shortcut, steps: int, copies: int) -> None:
        super().__init__(steps, copies, whole=False)
        self.shortcut, self._whole = shortcut, True
        self.rows: list[Tensor] = []  # until they are joined, as that result
        self.floats: list[Tensor] = []  # the settings, until they are results too
        self.results = range(0)  # the places of both

    def _read(self, tensor: Tensor) -> list[Any]:
        self.rows.append(self._some_of(tensor).to(torch.float32, copy=True))
        return list(range((len(self.rows) - 1) * self.copies, len(self.rows) * self.copies))

    def judge(self, results: Sequence[Tensor]) -> str | None:
        """Say why a run's request is not one that the plan was made for."""
        recipe, (joined, *settings) = self.shortcut.recipe, map(results.__getitem__, self.results)
        assert recipe.watch
        rows: np.ndarray = joined.cpu().numpy()
        trace = Trace(len(recipe.modes), self.copies, whole=False)
        trace.settings = [value for item in settings for value in floats_in(item)]
        trace.samples = {step: rows[place] for step, place in self.samples.items()}
        for own, places in ((trace.given, self.given), (trace.computed, self.computed)):
            own.update((step, list(rows[found])) for step, found in places.items())
        verdict = recipe.watch.judge_settings(trace)
        while not verdict and trace.step < self.step:
            trace.step = max(1, trace.step + 1)
            verdict = recipe.watch.judge_step(trace, recipe.bounds)
        return verdict


@dataclass
class Program:
    route: Route
    values: Values
    count: int  # of the loop's own results
    traces: Sequence[_Places]
    clocks: Mapping[int, Tensor]  # the results that are timesteps which a caller could change, and the plan's

    def run(self, exact: Run) -> tuple[Sequence[Tensor], tuple[Shortcut, str] | None]:
        """Take the same inputs, state and noise. Return the results, or for which stage and why they will not do."""
        call, first = Call(tuple(map(Tensor.detach, (*exact.call.tensors, *exact.extras))), {}), self.traces[0]
        run = self.route.start(call, self.values._replace(input=call.tensors))
        assert run
        try:
            results = run.confirmed()
        except Exception as error:  # A guard has failed. So will the exact program's, unless the plan is to blame.
            return (), (first.shortcut, summarise(error))
        if not all(torch.equal(results[i], clock) for i, clock in self.clocks.items()):
            return (), (first.shortcut, SCHEDULE)
        if verdict := next(((item.shortcut, reason) for item in self.traces if (reason := item.judge(results))), None):
            return (), verdict
        exact.skipped_work = max(0, sum(exact.route.work) - sum(self.route.work))
        return results[: self.count], None


def copy_of(run: Run) -> tuple[Call, Values]:
    """Return a run's inputs, state and noise as one call, and as its recording's values. They are copies."""
    inputs, extras = (list(map(exact_copy, tensors)) for tensors in (run.call.tensors, run.extras))
    held, rest = list(run.values.held), iter(extras)
    for place in run.route.pattern.state:
        held[place] = next(rest)
    return Call((*inputs, *extras), {}), run.values._replace(input=inputs, held=held, noise=list(rest))


def splice(stage: Stage, route: Route, call: Call, values: Values, shortcuts: Mapping[str, Shortcut]) -> Program:
    """Raise a StageError if no program can have the plan inside."""
    exact = route.recording
    if exact.seals or exact.exchanges or any(step.op == "borrowed" for step in exact.steps):
        raise StageError("its loop does more than arithmetic")
    recorder = Recorder(call, inventory=Inventory(stage.module), speculates=True)
    replay = _Replay(recorder, route, values, shortcuts)
    with torch.inference_mode(), without_autocast():
        results = recorder.run(replay.run)
        if (recording := recorder.finish(results)) is None:
            raise StageError(recorder.fault)
    # A program that goes one way at a branch must not guard the other.
    if [step.told for step in recording.steps if step.tells] != replay.told:
        raise StageError("its loop branches on values that the plan changes")
    options = replace(route.plan.options, backend=route.engines[-1].backend)
    checker = Checker(options, StageReport(stage.tally.name, retreats=stage.tally.retreats), Refusals())
    if isinstance(run := checker.check(recorder, recording, Roles(call, options, route.plan.roles), 0), Refusal):
        raise StageError(run.reason)
    clocks = {i: results[i] for i in replay.clocks}
    return Program(run.route, recorder.values._replace(input=()), len(exact.outputs), replay.traces, clocks)


class _Tensors(dict[Any, Tensor]):
    def __missing__(self, slot: int) -> Tensor:
        raise StageError("a skipped step would have left values for later ones")


class _Replay:
    """Whatever outlives `run` would be one more of the new program's results, so it keeps no tensor."""

    def __init__(self, recorder: Recorder, route: Route, values: Values, shortcuts: Mapping[str, Shortcut]) -> None:
        self._recorder, self._recording, self._values, self._shortcuts = recorder, route.recording, values, shortcuts
        self._spans = [span for span in values.spans if span.module in shortcuts]
        ends = (slot for span in self._spans for slot in (*span.inputs, *span.outputs) if slot is not None)
        self._keep = {*route.recording.outputs, *ends}
        self._varying = varying(route.recording.steps, route.recording.roots, route.pattern.state)
        self.traces: list[_Places] = []
        self.clocks: list[int] = []
        self.told: list[str] = []  # what the host had learnt from the steps that are kept

    def run(self, *_: Tensor) -> list[Tensor]:
        tensors, clocks, done = _Tensors(), list[Tensor](), 0
        followers = {name: (Tracks(item.layout, ()), Sums(item.recipe)) for name, item in self._shortcuts.items()}
        for span in self._spans:
            self._take(tensors, range(done, span.steps.start))
            clocks += self._call(tensors, span, *followers[span.module])
            done = span.steps.stop
        self._take(tensors, range(done, len(self._recording.steps)))
        results = [tensors[slot] for slot in self._recording.outputs]
        self.clocks = list(range(len(results), len(results) + len(clocks)))
        results += clocks
        for trace in self.traces:
            trace.results = range(len(results), len(results) + 1 + len(trace.floats))
            results += [torch.cat(trace.rows), *trace.floats]
            trace.rows, trace.floats = [], []
        return results

    def _call(self, tensors: _Tensors, span: Span, tracks: Tracks, sums: Sums) -> list[Tensor]:
        """Take one of a network's calls by the plan. Return the timesteps that a caller could change."""
        shortcut, steps = self._shortcuts[span.module], self._recording.steps
        layout, watch = shortcut.layout, shortcut.recipe.watch
        self._take(tensors, [i for i in span.steps if steps[i].op in _GIVEN])
        given = [torch.empty(0) if slot is None else tensors[slot] for slot in span.inputs]
        inputs: list[Any] = [*given, *span.numbers]
        with self._recorder.aside():
            track = tracks.follow(Call(tuple(inputs), {}), partial(_Places, shortcut))
        if not (track and watch and isinstance(trace := track.trace, _Places)):
            raise StageError(SCHEDULE)
        if not track.step:
            self.traces += [trace] * (trace not in self.traces)
            trace.floats += [_as_tensor(inputs[i]) for i in layout.settings]

        def compute() -> list[Tensor]:
            self._take(tensors, [i for i in span.steps if steps[i].op not in _GIVEN])
            return [tensors[slot] for slot in span.outputs]

        track.sample = given[layout.sample].clone()  # The track's own copy was made out of the recorder's sight.
        for slot, value in zip(span.outputs, sums.take(track, compute, watch.needs(track.step)), strict=True):
            assert slot is not None
            tensors[slot] = self._recording.layouts[slot].empty().copy_(value)  # The loop may edit it, or take views.
        slots = {i: slot for i, slot in enumerate(span.inputs) if i in layout.clock and slot is not None}
        return [given[i].clone() for i, slot in slots.items() if self._recording.roots[slot] in self._varying]

    def _take(self, tensors: _Tensors, places: Iterable[int]) -> None:
        taken = self._recording.run(self._values, tensors, self._keep, places)
        self.told += [step.told for step, _ in taken if step.tells]


def _as_tensor(setting: Tensor | float) -> Tensor:
    if isinstance(setting, Tensor):
        return setting.clone()
    return torch.tensor(setting, dtype=torch.float64 if isinstance(setting, float) else torch.int64, device="cpu")
