"""Take a step through stepfold's recorder, passes and CUDA lowering, and count what its engine launches."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.fx import Graph

from benchmarks.launches.steps import Step
from benchmarks.launches.tally import Counting, Tally, footprint
from stepfold.backends.cuda import lowering
from stepfold.backends.cuda.kernels import attention, convolution, group_norm, linear, rows
from stepfold.base.calls import Call
from stepfold.base.options import Options, Runtime
from stepfold.capture.pattern import Pattern, exact
from stepfold.capture.program import to_graph
from stepfold.capture.recorder import Recorder
from stepfold.engines.fold import Folded, Weight
from stepfold.engines.plan import Plan
from stepfold.graph import duplicate, placeholders, spec, to_function
from stepfold.passes import Rewrites
from stepfold.passes.dependence import Role
from stepfold.passes.device import move_to_device

_FREE_BYTES = 40 * 2**30


def lower(step: Step) -> tuple[Graph, dict[str, Tensor]]:
    """Return the step part, as an engine would run it, and its constants. The timestep is on the GPU, so it stays."""
    call = Call((), step.arguments)
    recorder = Recorder(call)
    # The recorder declines tensors that have no values.
    with patch.multiple("stepfold.capture.tape", is_dense=lambda _: True, is_plain=lambda _: True), torch.no_grad():
        recording = recorder.finish(recorder.run(step.model))
    if recording is None:
        raise RuntimeError(f"the step cannot be recorded: {recorder.fault}")
    scalars, roles = recorder.values.scalars, {f"input_{i}": Role.CONDITIONING for i in range(2, len(call.tensors))}
    with patch("stepfold.base.machine.available", lambda device: _FREE_BYTES):
        plan = Plan.of(
            to_graph(recording, Pattern(exact(scalars)), scalars), roles, True, Options("torch", Runtime.parse()), 0
        )
    graph, rewrites = duplicate(plan.step.graph), Rewrites(budget=plan.budget.for_part(plan.step, plan.pieces))
    rewrites.apply("move_to_device", move_to_device, graph, plan.device)
    lowering.lower_to_triton(graph, rewrites)
    weights = {f"weight_{i}": Weight(item, object()) for i, item in enumerate(recorder.values.held)}
    folded = Folded(graph, weights, rewrites.budget)
    return folded.graph, folded.constants()


def arguments(graph: Graph, constants: Mapping[str, Tensor]) -> list[Tensor]:
    likes = {str(node.target): spec(node) for node in placeholders(graph)}
    inputs = {name: torch.empty(like.shape, dtype=like.dtype, device=like.device) for name, like in likes.items()}
    return list((inputs | dict(constants)).values())


def count(graph: Graph, constants: Mapping[str, Tensor], own: bool) -> Tally:
    """With `own`, stepfold's product and attention kernels win their races. Otherwise torch's libraries do."""
    values = arguments(graph, constants)
    with torch.inference_mode(), Counting() as counting, _counting_triton(counting.tally, own):
        to_function(graph)(*values)
    return counting.tally


@contextlib.contextmanager
def _counting_triton(tally: Tally, own: bool) -> Iterator[None]:
    def launch(kernel: Any, grid: Any, *args: Any, **_: Any) -> None:
        name, tensors = kernel.__name__, [getattr(item, "base", item) for item in args]
        if name == "_finish" and tensors[1] is not None:  # Given partial sums, it reads one pixel of the picture.
            tensors[0] = tensors[0][..., 0]
        tally.add(f"triton {name}", footprint(tensors), name in ("_linear", "_attend"))

    def fastest(problem: Any, device: Any, candidates: Mapping[str, Callable[[], Tensor]]) -> Tensor:
        preferred = "triton" if own else "cublas epilogue"
        return candidates[next((name for name in candidates if name.startswith(preferred)), next(iter(candidates)))]()

    with contextlib.ExitStack() as patches:
        for module in (attention, convolution, group_norm, linear, rows):
            patches.enter_context(patch.object(module, "launch", launch))
        for module in (attention, linear):
            patches.enter_context(patch.object(module, "fastest", fastest))
        yield
