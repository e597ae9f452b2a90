"""Load a whole sampling loop: an engine for each body, and one round them that calls those in turn.

The outer engine is the `torch` backend's, so on a GPU the whole loop is captured as one CUDA graph.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from stepfold.backends.base import Engine
from stepfold.engines.fold import Folded, Weight
from stepfold.engines.plan import Plan
from stepfold.graph import aten, duplicate, emit, extract, has_effect, results, spec
from stepfold.graph.bodies import Body
from stepfold.passes.dependence import weights_only
from stepfold.passes.split import Part

# Takes a part, a backend's name, and whether the engine may make a CUDA graph.
Load = Callable[[Part, str, bool], Engine]


@dataclass(eq=False)
class Step:
    """Graph operation: a body that has been loaded. Its first argument is the bundle, which it does not need."""

    engine: Engine
    __name__ = "step"

    def __call__(self, _: object, *values: Tensor) -> Sequence[Tensor]:
        return self.engine(*values)


def load_loop(load: Load, plan: Plan, weights: Mapping[str, Weight], backend: str) -> Engine:
    """Return an engine for the plan's step part."""
    graph = duplicate(plan.step.graph)
    steps = {
        body: Step(load(Part(part.name, _on_device(duplicate(part.graph), plan.device)), backend, False))
        for body, part in plan.bodies.items()
    }
    for node in graph.nodes:
        if type(body := node.target) is Body:
            given = dict(zip(reversed(body.names), reversed(node.args[1:]), strict=False))
            node.target, node.args = steps[body], (node.args[0], *map(given.__getitem__, plan.bodies[body].reads))
    name = "torch" if steps or any(map(has_effect, graph.nodes)) else backend
    graphed = name == backend or backend == "inductor"  # Other runtimes have streams of their own.
    hosted = [i for i, node in enumerate(results(graph)) if spec(node).device != plan.device]
    if not hosted:
        return load(Part("step", graph), name, graphed)
    fixed, wanted = weights_only(graph), results(graph)
    known = {
        i: Folded(extract([wanted[i]], {}), weights, math.inf).on_torch()()[0] for i in hosted if wanted[i] in fixed
    }
    graph.output_node().args = (tuple(node for i, node in enumerate(wanted) if i not in known),)
    return _WithHostResults(load(Part("step", _on_device(graph, plan.device)), name, graphed), hosted, known)


def _on_device(graph: Graph, device: torch.device) -> Graph:
    """Have a graph give all its results on the device, so that nothing in it need stay on the host."""
    output = graph.output_node()
    moved = [
        emit(output, aten._to_copy.default, node, device=device, like=replace(spec(node), device=device))
        if spec(node).device != device
        else node
        for node in results(graph)
    ]
    output.args = (tuple(moved),)
    return graph


@dataclass(eq=False)
class _WithHostResults:
    """A scheduler's tables are `known` beforehand, and do not make the host wait."""

    engine: Any
    hosted: Sequence[int]
    known: Mapping[int, Tensor]

    @property
    def provider(self) -> str | None:
        return getattr(self.engine, "provider", None)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        values = list(self.engine(*inputs))
        for i in self.hosted:
            if i in self.known:
                values.insert(i, self.known[i])
            else:
                values[i] = values[i].cpu()
        return values
