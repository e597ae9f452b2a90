"""Note where a whole loop's recording calls each of its networks, so that a lossy plan can act on those calls."""

from typing import Any

from torch import nn

from stepfold.base.calls import Call, Result
from stepfold.capture.recorder import Recorder
from stepfold.capture.recording import Span
from stepfold.errors import StageError


def is_network(module: nn.Module) -> bool:
    """A loop may call thousands of single layers, which no plan would skip."""
    return next(module.children(), None) is not None


def note_span(recorder: Recorder, name: str, module: nn.Module, start: int, arguments: Any, value: Any) -> None:
    """Take a call that has just returned."""
    if recorder.busy or recorder.fault:
        return
    with recorder.aside():
        if not is_network(module):
            return
        try:
            result = Result(value, call := Call(*arguments))
        except StageError:  # It could not have an engine either, and so has no plan.
            return
        inputs, outputs = (tuple(map(recorder.number_of, item.tensors)) for item in (call, result))
        span = Span(name, range(start, recorder.length), call.skeleton, inputs, tuple(call.numbers), outputs)
        recorder.values.spans.append(span)
