"""Run a copy of a stage for real, and refuse it if it does anything that a file would not."""

import contextlib
import gc
import random
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepfold.base.calls import Call, Result, clone_call
from stepfold.base.machine import is_exhausted
from stepfold.base.tensors import aliases
from stepfold.capture.draws import bookmark
from stepfold.capture.recorder import Recorder
from stepfold.capture.recording import Recording
from stepfold.errors import StageError, StepfoldError, summarise
from stepfold.files.state import Copier, State
from stepfold.runtime.ways import arithmetic

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Example:
    """A call that only computes."""

    copier: Copier  # of the stage
    weights: list[Tensor]  # all that it may read, apart from its arguments
    result: Result
    arithmetic: Counter[str]

    def run(self, call: Call) -> Result:
        """Make another call of a copy of the stage, which must only compute as well."""
        with _undoing_draws(call):
            return _record(self.copier.copy(), call)[1]


class RejectedError(StageError):
    """The model itself raises an error on a call."""


class _Stop(BaseException):
    """Passes through the model's own `except Exception`."""


class _Strict(Recorder):
    work: tuple[object, ...] = ()  # stands for the operations, and the numbers and held tensors that they read
    failure: str | None = None  # of an operation
    recording: Recording | None = None

    def give_up(self, reason: str) -> None:
        """Stop before the operation is carried out, since it could be an edit to one of the user's tensors."""
        if self.raised:  # The error goes on its way, to show whether the model catches it.
            self.raised, self.failure = False, reason
            return
        self.fault = self.fault or reason
        raise _Stop


def run_example(original: Callable[..., Any], call: Call) -> Example:
    """Raise a StageError unless a file can stand for the call."""
    method = Copier(original).copy()
    roots = [method, *call.objects]
    with _undoing_draws(call):
        # The first run may fill caches. It shows which code runs, and so which state the second must leave alone.
        first, _ = _record(method, call)
        before = State(roots, first.profile)
        contents = before.contents()
        second, result = _record(method, call)
        if not all(aliases(tensor, result.tensors) for tensor in second.outputs[len(result.tensors) :]):
            raise StageError("it keeps tensors for later, outside its result")
        # A file freezes all that the code reads, so state that guards cannot watch matters only if it shows.
        reason = second.profile.opaque or before.opaque
        if reason and (second.profile.draws or _differs(method, call, second)):
            raise StageError(f"{reason}, and a file can hold only arithmetic on tensors")
        if not before.hold() and State(roots, first.profile).contents() != contents:
            raise StageError("it changes its own state, or a global, at every call")
    copier = Copier(method)
    weights = {id(tensor): tensor for tensor in (*copier.tensors, *first.values.held, *second.values.held)}
    assert second.recording
    return Example(copier, list(weights.values()), result, arithmetic(second.recording))


def record_loop(original: Callable[..., Any], call: Call) -> tuple[Recorder, Result]:
    """Record a sampling loop. It may draw, and may rebuild its state, if the next call is none the wiser."""
    method = Copier(original).copy()
    roots, rewind = [method, *call.objects], bookmark({_CPU, *(t.device for t in call.tensors)}, call.generators)

    def run() -> tuple[_Strict, Result]:
        """Each run gets the same noise, which the code may branch on."""
        try:
            return _record(method, call, True)
        finally:
            rewind()

    with _undoing_draws(call):
        first, _ = run()
        contents = State(roots, first.profile).contents(False)
        second, result = run()
        # The first run may have filled caches.
        if first.work != second.work and run()[0].work != second.work:
            raise StageError("each call leaves something that the next one reads")
        if second.profile.draws:
            raise StageError(f"{second.profile.opaque}, and a file can hold only arithmetic on tensors")
        if State(roots, first.profile).contents(False) != contents:
            raise StageError("it changes its own state, or a global, at every call")
    return second, result


def _differs(method: Callable[..., Any], call: Call, earlier: _Strict) -> bool:
    """Tell whether the call has other operations or numbers when it is made again."""
    again, _ = _record(method, call)
    return again.work != earlier.work


def _record(method: Callable[..., Any], call: Call, is_loop: bool = False) -> tuple[_Strict, Result]:
    recorder = _Strict(call := clone_call(call), speculates=is_loop)
    with contextlib.suppress(_Stop):  # The recorder has the reason.
        try:
            value = recorder.run(method)
        except Exception as error:  # Models raise what they like.
            if isinstance(error, StepfoldError) or is_exhausted(error):
                raise
            raise RejectedError(f"the module now raises {summarise(error)}") from error
        result = Result(value, call)
        del value
        gc.collect()  # A tensor in a cycle of garbage would count as kept.
        if recording := recorder.finish(result.tensors):
            recorder.recording = recording
            recorder.work = recording.key, repr(recorder.values.scalars), *map(id, recorder.values.held)
    if reason := recorder.failure or recorder.fault:
        raise StageError(reason)
    if recorder.draws and not is_loop:
        raise StageError("it draws random numbers, and a file cannot use torch's random stream")
    return recorder, result


@contextlib.contextmanager
def _undoing_draws(call: Call) -> Iterator[None]:
    """A stage that draws is refused. Otherwise the streams are left alone, since other threads may be using them."""
    gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    generators = [(item, item.get_state()) for item in (torch.default_generator, *gpus, *call.generators)]
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    except BaseException:
        for generator, state in generators:
            generator.set_state(state)
        random.setstate(python)
        np.random.set_state(numpy)
        raise
