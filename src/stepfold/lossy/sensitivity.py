"""Measure how much narrowing each layer would change its stage's result, on calls from across the schedule.

Each layer's real rounding error is added to its result with a weight of zero. The gradient of a random projection of
the stage's result with respect to that weight then says how far the error carries, for all layers in one backward pass.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import is_not
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from stepfold.graph import arguments, aten, emit, placeholders, spec, to_function
from stepfold.graph.cost import work
from stepfold.lossy.precision import Narrowing, emit_narrow, find_layers, saving, to_quarter_octaves
from stepfold.lossy.variants import step_graph, step_weights
from stepfold.runtime.run import Run

# The share of the possible saving that each attempt takes in the narrowest type. The next type gets the rest.
_SHARES = (1.0, 0.9, 0.7, 0.4, 0.0)
_LEAST_SAVING = 0.08
_BACKWARD_PASSES = 3

Example = tuple[Run, list[Tensor]]


@dataclass
class _Layer:
    savings: dict[str, float]
    peaks: Tensor | None = None


def narrowings(examples: Sequence[Example], kinds: Sequence[str]) -> list[Narrowing]:
    """Return choices of narrow layers, fastest first. The layers that do most harm for their saving leave first."""
    graph = step_graph(examples[0][0])
    layers = {
        name: _Layer({kind: sum(saving(node, kind) for node in nodes) for kind in kinds})
        for name, nodes in find_layers(graph).items()
    }
    layers = {name: layer for name, layer in layers.items() if layer.savings[kinds[0]] > 0}
    total, least = sum(layer.savings[kinds[0]] for layer in layers.values()), _LEAST_SAVING * work(graph)
    if total < least:
        return []
    for example in examples:
        _find_peaks(example, layers)
    peaks = {name: to_quarter_octaves(layer.peaks) for name, layer in layers.items() if layer.peaks is not None}
    harm: Counter[str] = Counter()
    with torch.inference_mode(False), torch.no_grad():
        for example in examples[:: -(-len(examples) // _BACKWARD_PASSES)]:
            harm.update(_harm(example, kinds[0], peaks))

    ranked, found = sorted(peaks, key=lambda name: harm[name] / layers[name].savings[kinds[0]]), []
    for share in _SHARES:
        narrowing, taken = {}, 0.0
        for name in ranked:
            savings = layers[name].savings
            kind = kinds[0] if taken < share * total else kinds[1] if len(kinds) > 1 else None
            taken += savings[kinds[0]]
            if kind and savings[kind] > 0:
                narrowing[name] = kind, peaks[name] if kind != "bf16" else []
        if narrowing not in found and sum(layers[name].savings[kind] for name, (kind, _) in narrowing.items()) >= least:
            found.append(narrowing)
    return list(found)


def _find_peaks(example: Example, layers: dict[str, _Layer]) -> None:
    def note(layer: _Layer, x: Tensor) -> None:
        peaks = x.abs().reshape(-1, x.shape[-1]).amax(0)
        layer.peaks = peaks if layer.peaks is None else torch.maximum(peaks, layer.peaks)

    graph = step_graph(example[0])
    for name, nodes in find_layers(graph).items():
        for node in nodes if name in layers else ():
            emit(node, _named(partial(note, layers[name])), arguments(node)["input"], like=None)
    _run(graph, example)


def _harm(example: Example, kind: str, peaks: dict[str, list[int]]) -> dict[str, float]:
    """Return the squared change in the result that each layer's rounding causes, by itself."""
    dials: list[tuple[str, Tensor]] = []
    local: Counter[str] = Counter()

    def blend(name: str, exact: Tensor, narrow: Tensor) -> Tensor:
        error = narrow - exact.detach()
        local[name] += float(error.float().norm() / exact.detach().float().norm().clamp_min(1e-30)) ** 2  # type: ignore[assignment]
        # Rounding in different channels is unrelated, so a dial for each makes the estimate steadier.
        dials.append((name, exact.new_zeros(exact.shape[-1], requires_grad=True)))
        return exact + dials[-1][1] * error

    graph = step_graph(example[0])
    for name, nodes in find_layers(graph).items():
        for node in nodes if name in peaks else ():
            x = arguments(node)["input"]
            narrow = emit_narrow(node, emit(node, aten.detach.default, x, like=spec(x)), kind, peaks[name], {})
            blended = emit(node.next, _named(partial(blend, name)), node, narrow, like=spec(node))
            node.replace_all_uses_with(blended, partial(is_not, blended))
    try:
        with torch.enable_grad():
            outputs = [item for item in _run(graph, example) if item.requires_grad]
        generator = torch.Generator().manual_seed(0)
        probes = [torch.randn(item.shape, generator=generator, device="cpu").to(item) for item in outputs]
        slopes = torch.autograd.grad(outputs, [dial for _, dial in dials], probes, materialize_grads=True)
    except RuntimeError:  # No memory for a backward pass, or an operation that has none. Take each error as it is made.
        local.clear()
        with torch.no_grad():
            _run(graph, example)
        return dict(local)
    harm = dict.fromkeys(peaks, 0.0)
    for (name, _), slope in zip(dials, slopes, strict=True):
        harm[name] += float(slope.float().square().sum().nan_to_num(torch.inf))
    return harm


def _run(graph: Graph, example: Example) -> Sequence[Tensor]:
    run, inputs = example
    values = {name: weight.tensor.detach() for name, weight in step_weights(run).items()}
    # A copy of a tensor from inference mode can take part in a backward pass.
    values |= {name: tensor.detach().clone() for name, tensor in zip(run.route.plan.step.reads, inputs, strict=True)}
    return to_function(graph)(*(values[str(node.target)] for node in placeholders(graph)))


def _named(function: Callable[..., Any]) -> Callable[..., Any]:
    """A graph's code calls its targets by name."""

    def measure(*args: Any) -> Any:
        return function(*args)

    return measure
