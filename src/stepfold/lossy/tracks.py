"""Follow each guidance branch of each request through the schedule, from the calls alone.

Nothing tells a stage where a request starts or ends. A call continues a track of its own thread if it has the same
conditioning, the next timestep of the schedule, and a sample close to the last one. Any other call ends the tracks
that were under way, and at the first timestep it starts a new one.
"""

import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from stepfold.base.calls import Call
from stepfold.base.tensors import text_digest
from stepfold.lossy.layout import Layout, read
from stepfold.lossy.traces import Trace, copies_in

_MAX_TRACKS = 8

# Takes the number of steps, and of the sample's copies in a guidance batch.
NewTrace = Callable[[int, int], Trace]


@dataclass(eq=False)
class Track:
    conditioning: list[Tensor | float]
    sample: Tensor
    trace: Trace  # which the branches of one request share
    step: int = 0
    moved: float = 0.0  # the sample's latest move, as a share of its size
    outputs: Sequence[Tensor] = ()  # of this step, once it has run
    last: Sequence[Tensor] = ()  # those of the step before
    past: defaultdict[Hashable, deque[Sequence[Tensor]]] = field(default_factory=lambda: defaultdict(deque))
    spectra: Sequence[tuple[Tensor, Tensor]] = ()  # of the latest full steps' results and samples, latest first
    ahead: dict[int, Tensor] = field(default_factory=dict)  # their sums for coming steps

    def keep(self, series: Hashable, values: Sequence[Tensor], depth: int) -> None:
        past = self.past[series]
        past.appendleft(values)
        if len(past) > depth:
            past.pop()


class Tracks(threading.local):
    def __init__(self, layout: Layout, reach: Sequence[float]) -> None:
        self._layout, self._reach = layout, reach
        self._tracks: list[Track] = []
        self._latest: tuple[ref[Call], Track | None] | None = None

    def coming(self) -> Iterator[int]:
        """Yield the steps that the next call may be for."""
        return (track.step + 1 for track in self._tracks if track.outputs and not track.trace.stopped)

    def follow(self, call: Call, new_trace: NewTrace) -> Track | None:
        """Return the call's track, moved on to its step, or None if the call is off the schedule."""
        if not (self._latest and self._latest[0]() is call):
            self._latest = ref(call), self._move_on(call, new_trace)
        return self._latest[1]

    def _move_on(self, call: Call, new_trace: NewTrace) -> Track | None:
        layout = self._layout
        tick, inputs = text_digest(read(call, layout.clock)), [*call.tensors, *call.numbers]
        conditioning: list[Any] = [inputs[i] for i in layout.conditioning]
        sample = call.tensors[layout.sample].detach().clone()
        waiting = [
            (track.step, _distance(sample, track.sample), track)
            for track in self._tracks
            if track.outputs and layout.ticks[track.step + 1 : track.step + 2] == (tick,)
            if all(map(_equal, track.conditioning, conditioning))
        ]
        near = [item for item in waiting if item[1] <= (self._reach[item[0] + 1] if self._reach else math.inf)]
        if near:
            step, moved, track = min(near, key=lambda item: item[:2])
            track.step, track.moved, track.sample = step + 1, moved, sample
            track.last, track.outputs = track.outputs, ()
            return track
        if tick != layout.ticks[0]:
            self._tracks = []  # A finer schedule would meet this one again, and must not take it up.
            return None
        self._tracks = [track for track in self._tracks if track.step == 0][1 - _MAX_TRACKS :]
        alike = [track for track in self._tracks if torch.equal(track.sample, sample)]
        if any(all(map(_equal, track.conditioning, conditioning)) for track in alike):  # The request starts again.
            self._tracks, alike = [track for track in self._tracks if track not in alike], []
        trace = alike[-1].trace if alike else new_trace(len(layout.ticks), copies_in(sample))
        trace.settings += [value for i in layout.settings for value in floats_in(inputs[i])]
        self._tracks.append(Track([x.clone() if isinstance(x, Tensor) else x for x in conditioning], sample, trace))
        return self._tracks[-1]

    def leader(self, track: Track) -> Track | None:
        """Return the branch that has just taken this step on the same sample, if guidance makes a call for each."""
        others = (item for item in self._tracks if item.outputs and item.step == track.step)
        return next((item for item in others if torch.equal(item.sample, track.sample)), None)


def floats_in(setting: Any) -> list[float]:
    """Integers name a class, and are no setting."""
    return [x for x in (setting.flatten().tolist() if isinstance(setting, Tensor) else [setting]) if type(x) is float]


def _equal(kept: Any, given: Any) -> bool:
    """Compare tensors where they are. A digest would bring a long prompt to the host at every step."""
    return bool(torch.equal(kept, given) if isinstance(kept, Tensor) else kept == given)


def _distance(sample: Tensor, earlier: Tensor) -> float:
    moved, size = torch.dist(sample.float(), earlier.float()), torch.linalg.vector_norm(earlier.float())
    return float(moved) / max(float(size), 1e-30)
