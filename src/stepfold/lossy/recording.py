"""Watch exact requests: first for the shape of each stage's calls, then for the series that reuse would forecast."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
from torch import Tensor

from stepfold.base.timing import Stopwatch, now
from stepfold.lossy.forecast import SKETCH, Series
from stepfold.lossy.layout import Layout, Seen, kind_of, learn, numbers_of, weights_of
from stepfold.lossy.quality import sketch
from stepfold.lossy.tracks import Track
from stepfold.runtime.roles import scalars
from stepfold.runtime.run import Run
from stepfold.runtime.stage import Shortcut, Stage

_MAX_EXAMPLES = 8


class Recorder(Shortcut):
    """A shortcut that changes nothing. It keeps a few of the step's inputs, spread evenly over all calls."""

    def __init__(self, stage: Stage) -> None:
        self.stage, self.seconds, self.first_call = stage, 0.0, 0.0
        self.requests: list[list[Seen]] = []
        self.examples: list[tuple[Run, list[Tensor]]] = []
        self._runs, self._spacing = 0, 1

    def outputs(self, run: Run) -> Sequence[Tensor]:
        call = run.call
        self.bypassed()
        with Stopwatch(call.tensors) as watch:
            outputs = run.outputs()
        self.seconds += watch.seconds
        if not outputs or not all(item.is_floating_point() for item in outputs):
            return outputs
        shapes = [tensor.shape for tensor in call.tensors]
        floating = [i for i, tensor in enumerate(call.tensors) if tensor.is_floating_point()]
        likely = sorted(floating, key=lambda i: shapes[i] != outputs[0].shape)
        self.requests[-1].append(
            Seen(kind_of(run), shapes, [*call.digests, *call.numbers], numbers_of(run), likely, scalars(call))
        )
        if not run.reused:
            if self._runs % self._spacing == 0:
                self.examples.append((run, [tensor.clone() for tensor in run.inputs(-1)]))
            if len(self.examples) > _MAX_EXAMPLES:
                self.examples, self._spacing = self.examples[::2], 2 * self._spacing
            self._runs += 1
        return outputs

    def bypassed(self) -> None:
        self.first_call = self.first_call or now()

    def layout(self) -> Layout:
        route = self.stage.router and self.stage.router.latest
        weights = weights_of(route) if route else ""
        return learn(weights, self.requests) if all(self.requests) else Layout(weights, "")


class Observer:
    """Collects each series of a stage in a loop, from the branches that go through the whole schedule."""

    def __init__(self, steps: int) -> None:
        self.series: dict[Hashable, Series] = {}
        self.moves = np.zeros(steps)
        self._steps = steps
        self._rows: defaultdict[Track, defaultdict[Hashable, list[Tensor]]] = defaultdict(lambda: defaultdict(list))

    def __call__(self, track: Track) -> None:
        self.moves[track.step] = max(self.moves[track.step], track.moved)
        rows = self._rows[track]
        for name, past in track.past.items():
            if past and past[0]:
                rows[name].append(sketch(past[0], SKETCH))
        if track.step < self._steps - 1:
            return
        del self._rows[track]
        for name, values in rows.items():
            if len(values) == self._steps:
                self.series.setdefault(name, Series(self._steps)).add(values)
