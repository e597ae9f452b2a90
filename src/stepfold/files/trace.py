"""Trace a copy of the stage with torch.export. The user's own module is never touched."""

import copy
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from stepfold.backends.tracing import export_function
from stepfold.base.calls import Call, Result, constants, rebuild_arguments
from stepfold.capture.convert import convert
from stepfold.capture.numbers import Number, Numbers
from stepfold.capture.record import Capture, number_names
from stepfold.capture.repeats import expand
from stepfold.errors import StageError, summarise
from stepfold.graph.expr import Expr
from stepfold.graph.serial import to_json
from stepfold.watch import Snapshot


def capture(original: Callable[..., Any], state: Snapshot, call: Call, dynamic: Collection[tuple[int, int]]) -> Capture:
    """Capture a call, leaving its numbers and the `dynamic` (tensor, dimension) pairs free where the code allows."""
    has_numbers = bool(call.numbers or state.dials)
    attempts = dict.fromkeys([(tuple(dynamic), has_numbers), ((), has_numbers), ((), False)])
    for dimensions, follow_numbers in attempts:
        try:
            return _trace(original, state, call, dimensions, follow_numbers)
        except Exception as error:  # Tracing runs arbitrary code on stand-ins.
            failure = error
    if isinstance(failure, StageError):
        raise failure
    if "DataDependent" in type(failure).__name__:
        raise StageError("its control flow depends on the values in a tensor") from failure
    raise StageError(f"torch.export cannot capture it ({summarise(failure)})") from failure


def _trace(
    original: Callable[..., Any], state: Snapshot, call: Call, dynamic: Collection[tuple[int, int]], follow: bool
) -> Capture:
    walk = state.walk
    values = number_names(call.numbers, state.dials)
    inputs = {f"input_{i}": _example(tensor) for i, tensor in enumerate(call.tensors)}
    weights = {f"weight_{i}": _weight_example(tensor) for i, tensor in enumerate(walk.tensors)}
    examples = inputs | weights | {name: torch.tensor(float(v), dtype=torch.float64) for name, v in values.items()}
    guards: list[Expr] = []

    def run(*flat: Tensor) -> tuple[Tensor, ...]:
        traced = dict(zip(examples, flat, strict=True))
        trace = Numbers(traced)
        numbers = {name: Number(value, name, trace) for name, value in values.items()}
        stand_ins = numbers if follow else {name: number.pin() for name, number in numbers.items()}
        twins: dict[int, Any] = {id(item): item for item in walk.shared}
        twins |= {id(hook): None for hook in walk.library_hooks}
        twins |= {id(tensor): traced[name] for tensor, name in zip(walk.tensors, weights, strict=True)}
        function = copy.deepcopy(getattr(original, "traceable", original), twins)  # see `loop`
        for i, dial in enumerate(walk.dials):
            twin = twins.get(id(dial.owner), dial.owner)
            if twin is dial.owner or isinstance(twin, tuple) or walk.reachable_from_outside:
                numbers[f"attribute_{i}"].pin()
            else:
                (twin if isinstance(twin, (dict, list)) else vars(twin))[dial.key] = stand_ins[f"attribute_{i}"]
        arguments = [stand_ins[f"argument_{i}"] for i in range(len(call.numbers))]
        twin_call = Call(*rebuild_arguments(call, [traced[name] for name in inputs], arguments))
        with trace:
            result = Result(function(*twin_call.args, **twin_call.kwargs), twin_call)
        for skeleton in (result.skeleton, *(edit for _, edit in result.edits)):
            for value in constants(skeleton):
                if type(value) is Number:
                    value.pin()
                elif isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)) and not value.node.has_hint():
                    raise StageError("it returns a Python number that it reads from a tensor")
        guards[:] = trace.guards
        return tuple(result.tensors)

    dimensions = [[d for t, d in dynamic if t == i] for i in range(len(examples))]
    try:
        program = export_function(run, list(examples.values()), dimensions)
        graph, shapes, size_guards = convert(program, list(examples), walk.tensors)
    finally:  # Export's garbage lingers, and must not keep a weight's memory from being freed.
        for example in weights.values():
            example.set_()  # type: ignore[call-overload]
    expand(graph)
    return Capture(to_json(graph), shapes[: len(inputs)], size_guards, tuple(guards))


def _example(tensor: Tensor) -> Tensor:
    """Return a dense tensor of the same kind. Export reads no values, so its pages stay unmapped."""
    with torch.inference_mode(False):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def _weight_example(tensor: Tensor) -> Tensor:
    """On a GPU even an empty tensor takes memory, so the example borrows the weight's."""
    if tensor.is_cpu or tensor.untyped_storage().nbytes() < tensor.nbytes:
        return _example(tensor)
    with torch.inference_mode(False):
        example: Any = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return example.set_(tensor.untyped_storage(), 0, tensor.shape)
