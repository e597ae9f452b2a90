"""Load a step that other ranks take part in: an engine for each stretch between two exchanges.

Such a step cannot be started again. So if an engine fails, torch's own operations do its stretch, and the step goes on.
"""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from functools import partial

from torch import Tensor
from torch.fx import Graph, Node

from stepfold.backends.base import Engine
from stepfold.base.accuracy import all_finite
from stepfold.engines.fold import Folded, Weight
from stepfold.engines.loop import Load
from stepfold.engines.plan import Plan
from stepfold.errors import NOT_FINITE, StageError, summarise
from stepfold.graph import placeholders, source
from stepfold.graph.exchanges import is_alone
from stepfold.passes.segments import chain

_faults = ContextVar[list[str]]("faults")  # of the step that this thread is running


class Salvaged(StageError):
    """An engine failed in a step that was finished without it."""

    def __init__(self, reason: str, outputs: Sequence[Tensor]) -> None:
        super().__init__(reason)
        self.outputs = outputs


class Unfinished(StageError):
    """A step stopped among its exchanges. Its cause is what the original would have raised."""


def load_between_exchanges(load: Load, plan: Plan, weights: Mapping[str, Weight], backend: str) -> Engine:
    """Return an engine for the plan's step part."""
    # To look for overflow makes the host wait, and torch's GPU kernels overflow only where the original does.
    looks = plan.device.type == "cpu" or backend not in ("torch", "inductor")
    steps = []
    for segment, part in plan.stretches:
        if part:  # A CUDA graph for each stretch would keep a copy of every layer's activations.
            engine: Engine = partial(_stretch, load(part, backend, False), _Finite(looks), part.graph, weights)
        else:
            engine = Folded(segment.graph, weights, 0).on_torch()
        steps.append((engine, _inputs(segment.reads), segment.gives))
    return partial(_step, chain(plan.step.graph, _inputs(placeholders(plan.step.graph)), steps), _Finite(looks))


class _Finite:
    """Tells whether the tensors that were finite in the check still are."""

    def __init__(self, looks: bool) -> None:
        self._looks, self._places = looks, list[int]()

    def __call__(self, tensors: Sequence[Tensor]) -> bool:
        if self._looks and is_alone():
            self._places = [i for i, tensor in enumerate(tensors) if all_finite([tensor])]
        return all_finite([tensors[i] for i in self._places])


def _step(engine: Engine, is_finite: _Finite, *inputs: Tensor) -> Sequence[Tensor]:
    if not is_finite(inputs):  # An earlier part may be to blame, and the original can still take over.
        raise StageError(NOT_FINITE)
    if is_alone():
        return engine(*inputs)
    _faults.set(faults := list[str]())
    try:
        outputs = engine(*inputs)
    except Exception as error:
        raise Unfinished(summarise(error)) from error
    if faults:
        raise Salvaged(faults[0], outputs)
    return outputs


def _stretch(
    engine: Engine, is_finite: _Finite, graph: Graph, weights: Mapping[str, Weight], *inputs: Tensor
) -> Sequence[Tensor]:
    try:
        if not is_finite(outputs := engine(*inputs)):
            raise StageError(NOT_FINITE)
        return outputs
    except Exception as error:  # Runtimes raise what they like. It is reported when the step is over.
        if is_alone():
            raise
        _faults.get().append(summarise(error))
    return Folded(graph, weights, 0).on_torch()(*inputs)


def _inputs(nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if node.op != "placeholder" or source(node) != "weight"]
