"""Record a policy from its observation to its actions, as one graph that a file can hold.

Random draws become inputs. What the code assumed about the observation is tested in the graph, which gives NaN in
place of every result where that does not hold.
"""

import inspect
import logging
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph
from torch.utils._pytree import tree_leaves

from stepfold.base.calls import Call, Result, copy_call
from stepfold.capture.pattern import Pattern, exact
from stepfold.capture.program import to_graph
from stepfold.capture.recorder import Recorder
from stepfold.errors import StageError, summarise
from stepfold.files.coverage import MAX_TRACES, Seen, calls_to_write
from stepfold.files.exportable import record_loop
from stepfold.files.manifest import Entry
from stepfold.files.naming import Arguments, result_names
from stepfold.files.noise import noise_inputs, plan_noise
from stepfold.files.state import Copier
from stepfold.graph import (
    Spec,
    add_placeholder,
    aten,
    emit,
    extract,
    has_effect,
    placeholders,
    results,
    spec,
    substitute,
)
from stepfold.graph.guards import guard
from stepfold.passes.guards import defer_guards, fold_pinned
from stepfold.passes.loops import roll
from stepfold.passes.recompose import recompose
from stepfold.policies.loop import Loop
from stepfold.runtime.stage import Stage
from stepfold.runtime.ways import Ways


@dataclass(frozen=True)
class Whole:
    """One way of calling a policy's method."""

    graph: Graph  # It calls bodies.
    titles: dict[str, str]  # the file's name for each input
    weights: Sequence[Tensor]
    feeds: dict[str, Tensor]  # an example, by the file's names
    expected: dict[str, Tensor]  # what the original gave for it
    entry: Entry  # with no file yet


@dataclass(frozen=True)
class Policy:
    loop: Loop
    stage: Stage  # the method that is written: the loop's own, or one that leads to it
    ways: list[Whole]

    def holds(self, other: Stage) -> bool:
        """Tell the loop, and a layer that the files contain. That may have been a stage while the loop was found."""
        if isinstance(other, Loop) or not other.router:
            return other is self.loop
        return not {id(item) for item in self.ways[0].weights}.isdisjoint(map(id, other.module.parameters()))


def record_policy(loop: Loop, paths: Mapping[Any, str]) -> Policy:
    """Record the outermost method that a file can stand for, of the loop's own and those that lead to it."""
    assert loop.router
    for stage in reversed(loop.callers):
        try:
            if stage.module in paths and stage.ways:
                return Policy(loop, stage, list(_record_ways(stage, stage.ways, paths[stage.module], loop)))
        except StageError as error:  # It keeps a queue, for instance. The file is named after the one that is written.
            logging.getLogger("stepfold").info("No file can stand for %s: %s", stage.tally.name, summarise(error))
    return Policy(loop, loop, list(_record_ways(loop, loop.router.ways, paths[loop.module], loop)))


def _record_ways(stage: Stage, ways: Ways, path: str, loop: Loop) -> Iterator[Whole]:
    calls = calls_to_write(stage, ways)
    if not calls or len(calls) > MAX_TRACES or any(item.way.more_numbers for item in calls):
        raise StageError(f"its calls would need more than {MAX_TRACES} files; pad them to one length")
    for seen in calls:
        call, recorder, result = _record(stage, seen)
        _refuse_observations_in_state(stage, recorder, loop)
        yield _whole(
            stage, Arguments(call, inspect.signature(stage.original), seen.way.autocast), recorder, result, path
        )


def _record(stage: Stage, seen: Seen) -> tuple[Call, Recorder, Result]:
    if not seen.way.has_values:
        raise StageError("a call was too large to keep")
    call = copy_call(seen.way.call(seen.numbers))
    with seen.way.casting():
        return call, *record_loop(stage.original, call)


def _refuse_observations_in_state(stage: Stage, recorder: Recorder, loop: Loop) -> None:
    """A tensor that is read from a queue, or is replaced between calls, would be written as if it were a weight."""
    assert loop.router
    held = {id(tensor) for tensor in recorder.values.held if not isinstance(tensor, nn.Parameter)}
    queues = [item for module in stage.module.modules() for item in tree_leaves(vars(module).copy(), _is_queue)]
    changing = {id(item) for queue in filter(_is_queue, queues) for item in tree_leaves(list(queue))}
    strange = held - {*map(id, stage.module.buffers())}
    strange -= set() if loop.module is stage.module else {*map(id, Copier(loop.original).tensors)}
    state = loop.router.latest.pattern.state if loop.router.latest else ()
    if strange or state:
        own = recorder if stage is loop else _record(loop, calls_to_write(loop, loop.router.ways)[0])[1]
        # What only a caller holds, it gives the loop in place of an argument.
        changing |= strange - {*map(id, own.values.held)}
        changing |= {id(tensor) for i, tensor in enumerate(own.values.held) if i in state}
    if not changing.isdisjoint(held):
        raise StageError("it reads an observation from a queue or an attribute; pass that as an argument")


def _is_queue(value: Any) -> bool:
    return isinstance(value, deque)


def _whole(stage: Stage, arguments: Arguments, recorder: Any, result: Result, path: str) -> Whole:
    values = recorder.values
    graph = to_graph(recorder.recording, Pattern(exact(values.scalars)), values.scalars)
    names = ["actions" if name == "output" else name for name in result_names(result)]
    wanted = dict(zip(names, results(graph), strict=False))  # What the call leaves in its module comes after these.
    graph = extract(list(wanted.values()), {}, effects=filter(has_effect, graph.nodes))
    _refuse_exact_guards(graph)
    for node in graph.find_nodes(op="call_function", target=aten._is_all_true.default):
        substitute(node, emit(node, aten.all.default, *node.args, like=spec(node)))  # ONNX knows only this one.
    recompose(graph)
    fold_pinned(graph)
    if assumes := bool(defer_guards(graph)):
        _spoil_unless_valid(graph)
    graph = roll(graph)

    tensors = {name: value for name, value in arguments.values.items() if isinstance(value, Tensor)}
    numbers = {name: slot for name, slot in arguments.slots.items() if name not in tensors}
    noise = plan_noise(recorder.draws, values.noise, arguments.values)
    feeds = tensors | noise_inputs(noise, values.noise)
    titles = {arguments.slots[name]: name for name in tensors} | _take_noise(graph, noise, feeds, len(values.input))
    entry = Entry(
        file="",
        module=path,
        method=stage.method,
        shapes={name: list(tensor.shape) for name, tensor in tensors.items()},
        numbers=numbers,
        fixed={name: repr(value) for name, value in arguments.fixed.items()},
        guards=[("eq", slot, arguments.values[name]) for name, slot in numbers.items()],
        outputs=[],
        types=arguments.types,
        autocast=arguments.autocast,
        noise=noise,
        assumes=assumes,
    )
    return Whole(graph, titles, values.held, feeds, dict(zip(names, result.tensors, strict=True)), entry)


def _refuse_exact_guards(graph: Graph) -> None:
    """A guard compares a tensor with what the code read from it. No other observation would give the same floats."""
    for node in graph.find_nodes(op="call_function", target=guard):
        if spec(node.args[0].args[0].args[0]).dtype.is_floating_point:
            raise StageError("it reads a float that depends on its observation or its noise; keep that in a tensor")


def _spoil_unless_valid(graph: Graph) -> None:
    (*given, flags), output = results(graph), graph.output_node()
    if not all(spec(node).dtype.is_floating_point for node in given):
        raise StageError("it branches on its observation and returns integers, which cannot be NaN where it differs")
    valid = emit(output, aten.all.default, flags, like=spec(flags).reshaped())
    spoilt = []
    for node in given:
        like = spec(node)
        nan = emit(output, aten.full.default, [], math.nan, dtype=like.dtype, device=like.device, like=like.reshaped())
        local = emit(
            output, aten._to_copy.default, valid, device=like.device, like=replace(spec(valid), device=like.device)
        )
        spoilt.append(emit(output, aten.where.self, local, node, nan, like=like))
    output.args = (tuple(spoilt),)


def _take_noise(graph: Graph, noise: dict[str, Any], feeds: dict[str, Tensor], first: int) -> dict[str, str]:
    """Have the graph read its draws from the file's inputs, and return those inputs' names."""
    drawn, titles = {str(node.target): node for node in placeholders(graph)}, {}
    start = next(node for node in graph.nodes if node.op != "placeholder")
    for i, (name, group) in enumerate(noise.items()):
        tensor, titles[f"noise_{i}"] = feeds[name], name
        with graph.inserting_before(next(iter(graph.nodes))):
            whole = add_placeholder(graph, f"noise_{i}", Spec(tuple(tensor.shape), tensor.dtype, tensor.device))
        for row, draw in enumerate(group["draws"]):
            if node := drawn.get(f"input_{first + draw}"):
                piece = emit(start, aten.select.int, whole, 0, row, like=spec(node)) if group["stacked"] else whole
                node.replace_all_uses_with(piece)
    return titles
