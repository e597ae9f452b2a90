"""Trace a copy of a stage with torch.export, to get one graph for a range of sizes and numbers."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from stepfold.backends.tracing import export_function
from stepfold.base.accuracy import limit_for
from stepfold.base.calls import Call, Result, constants, rebuild_arguments
from stepfold.base.torch_private import without_autocast
from stepfold.errors import StageError, summarise
from stepfold.files.convert import Shapes, convert
from stepfold.files.exportable import Example
from stepfold.files.numbers import Number, Numbers
from stepfold.graph import is_tensor, placeholders, spec, to_function
from stepfold.graph.expr import Expr
from stepfold.runtime.run import number_tensor


@dataclass(frozen=True)
class Trace:
    """A graph, with the conditions under which it stands for the stage."""

    graph: Graph
    shapes: Shapes  # of the call's tensors; a free size has a name
    sizes: dict[str, int]  # an example of each free size
    size_guards: tuple[Expr, ...]
    number_guards: tuple[Expr, ...]

    @property
    def limit(self) -> float:
        return limit_of(self.graph)

    def run(self, call: Call, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        """Run the graph in torch, on a call of the structure that was traced."""
        values = call_values(call) | {f"weight_{i}": tensor for i, tensor in enumerate(weights)}
        for name, size in free_sizes(self.shapes, call.tensors).items():
            values[name] = torch.empty(size, dtype=torch.int32, device="cpu")
        with without_autocast():  # The graph has its casts written out.
            return to_function(self.graph)(*[values[str(node.target)] for node in placeholders(self.graph)])


def limit_of(graph: Graph) -> float:
    return limit_for({spec(node).dtype for node in graph.nodes if is_tensor(node)})


def call_values(call: Call) -> dict[str, Tensor]:
    """Return a call's tensors and numbers, under their names in a graph."""
    numbers = {f"number_{i}": number_tensor(value) for i, value in enumerate(call.numbers)}
    return {f"input_{i}": tensor for i, tensor in enumerate(call.tensors)} | numbers


def free_sizes(shapes: Iterable[Sequence[int | str]], tensors: Iterable[Tensor]) -> dict[str, int]:
    pairs = (pair for shape, x in zip(shapes, tensors, strict=True) for pair in zip(shape, x.shape, strict=True))
    return {name: size for name, size in pairs if isinstance(name, str)}


def trace(example: Example, call: Call, free: Collection[tuple[int, int]]) -> Trace:
    """Trace a call, leaving its numbers and the `free` (tensor, dimension) pairs open where the code allows."""
    attempts = dict.fromkeys([(tuple(free), bool(call.numbers)), ((), bool(call.numbers)), ((), False)])
    for dimensions, follow_numbers in attempts:
        try:
            return _trace(example, call, dimensions, follow_numbers)
        except Exception as error:  # Tracing runs arbitrary code on stand-ins. The manifest shows what stayed free.
            failure = error
    if isinstance(failure, StageError):
        raise failure
    if "DataDependent" in type(failure).__name__:
        raise StageError("its control flow depends on the values in a tensor") from failure
    raise StageError(f"torch.export cannot capture it ({summarise(failure)})") from failure


def _trace(example: Example, call: Call, free: Collection[tuple[int, int]], follow_numbers: bool) -> Trace:
    values = {f"number_{i}": value for i, value in enumerate(call.numbers)}
    inputs = {f"input_{i}": _example(tensor) for i, tensor in enumerate(call.tensors)}
    weights = {f"weight_{i}": _weight_example(tensor) for i, tensor in enumerate(example.weights)}
    examples = inputs | weights | {name: torch.tensor(float(v), dtype=torch.float64) for name, v in values.items()}
    guards: list[Expr] = []

    def run(*flat: Tensor) -> tuple[Tensor, ...]:
        traced = dict(zip(examples, flat, strict=True))
        mode = Numbers(traced)
        numbers = [Number(value, name, mode) for name, value in values.items()]
        arguments = numbers if follow_numbers else [number.pin() for number in numbers]
        method = example.copier.copy({id(x): traced[name] for x, name in zip(example.weights, weights, strict=True)})
        twin = Call(*rebuild_arguments(call, [traced[name] for name in inputs], arguments))
        with mode:
            result = Result(method(*twin.args, **twin.kwargs), twin)
        for skeleton in (result.skeleton, *(edit for _, edit in result.edits)):
            for value in constants(skeleton):
                if type(value) is Number:
                    value.pin()
                elif isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)) and not value.node.has_hint():
                    raise StageError("it returns a Python number that it reads from a tensor")
        guards[:] = mode.guards
        return tuple(result.tensors)

    dimensions = [[d for d in range(x.ndim) if (i, d) in free] for i, x in enumerate(call.tensors)]
    dimensions += [[]] * (len(examples) - len(inputs))
    try:
        program = export_function(run, list(examples.values()), dimensions)
        graph, shapes, size_guards = convert(program, list(examples), example.weights)
    finally:  # Export's garbage lingers, and must not keep a weight's memory from being freed.
        for tensor in weights.values():
            tensor.set_()  # type: ignore[call-overload]
    shapes = shapes[: len(inputs)]
    return Trace(graph, shapes, free_sizes(shapes, call.tensors), size_guards, tuple(guards))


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
