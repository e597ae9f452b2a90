"""`torch.compile(model, backend="stepfold")`, and `backend="onnxrt"` for the same on ONNX Runtime alone.

Each graph that Dynamo finds becomes a small module whose weights are the graph's parameter inputs, and that module is
accelerated like any other. Torch finds both names through entry points.
"""

import logging
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from stepfold import api, backends
from stepfold.base.calls import is_plain
from stepfold.base.lru import LRU
from stepfold.base.options import Options
from stepfold.base.torch_private import aot_backend, storage_id, storage_id_of, version, without_aliasing_check
from stepfold.errors import UsageError
from stepfold.graph import aten, placeholders, to_function
from stepfold.reports import Report
from stepfold.runtime.stage import Stage

# One graph serves every instance of a module's class. Each instance has engines of its own, up to this many.
_MAX_INSTANCES = 64
_PROBES: tuple[Any, ...] = (storage_id_of, Tensor.storage_offset, Tensor.stride, Tensor.size)

_stages: "weakref.WeakValueDictionary[int, Stage]" = weakref.WeakValueDictionary()


def report() -> Report:
    """Say what has run for each graph that torch.compile has handed over and still holds."""
    return Report([stage.report() for stage in list(_stages.values()) if stage.router])


def stepfold_backend(module: GraphModule, inputs: Sequence[Any], mode: str | None = None, options: Any = None) -> Any:
    return _compile(module, inputs, dict(options or {}))


def onnxrt_backend(module: GraphModule, inputs: Sequence[Any], mode: str | None = None, options: Any = None) -> Any:
    if (options or {}).get("backend", "onnxruntime") != "onnxruntime":
        raise UsageError('the onnxrt backend always uses ONNX Runtime; use backend="stepfold" to choose another')
    return _compile(module, inputs, {**(options or {}), "backend": "onnxruntime"})


def _compile(module: GraphModule, inputs: Sequence[Any], given: dict[str, Any]) -> Callable[..., Any]:
    if "provider" in given:
        given["providers"] = given.pop("provider")
    defaults: dict[str, Any] = {"providers": os.environ.get("ONNXRT_PROVIDER", ""), "progress": False}
    options = replace(api.make_options(**defaults | given), partition=True)
    device = torch.device(next((x.device for x in inputs if isinstance(x, Tensor) and not x.is_cpu), "cpu"))
    if options.backend != "auto":
        backends.get(options.backend).probe(device, options.runtime)
    elif reason := backends.obstacle("onnxruntime", device, options.runtime):
        logging.getLogger("stepfold").info("A compiled graph starts on the torch backend: %s", reason)
    else:
        options = replace(options, first_choice="onnxruntime", rival="torch")

    nodes = placeholders(module.graph)
    weights = [_is_weight(node, value) for node, value in zip(nodes, inputs, strict=True)]
    if torch.is_grad_enabled() and any(getattr(item, "requires_grad", False) for item in inputs):
        return module.forward  # An engine has no backward pass.
    if not _shares_memory(module.graph):
        return _Compiled(module, weights, options)

    # AOTAutograd makes the graph functional, and replays its edits and views around whatever runs it.
    steady = [weight and not edited for weight, edited in zip(weights, _edited(module.graph), strict=True)]

    def functional(inner: GraphModule, examples: Sequence[Any]) -> Any:
        # It merges inputs that share memory, and then their positions no longer say which are weights.
        return make_boxed_func(
            _Compiled(inner, steady if len(steady) == len(examples) else [False] * len(examples), options)
        )

    def plain(inner: GraphModule, _: Sequence[Any]) -> Any:
        return make_boxed_func(inner.forward)

    # The recorder takes any batch norm in training mode for one that edits its statistics.
    spelled_out = [aten._native_batch_norm_legit_functional.default]
    return aot_backend(plain, functional, spelled_out)(module, inputs)


def _is_weight(node: Node, value: Any) -> bool:
    held = isinstance(value, nn.Parameter) or (isinstance(value, Tensor) and "_buffers_" in node.name)
    return held and is_plain(value)


def _example(node: Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def _edited(graph: Graph) -> list[bool]:
    """Tell which inputs the graph writes to. Dynamo's stand-ins start at version 0."""
    values = map(_example, placeholders(graph))
    return [isinstance(value, Tensor) and (value.is_inference() or version(value) > 0) for value in values]


def _shares_memory(graph: Graph) -> bool:
    """Tell whether the graph writes to an input, or gives results that are views of its inputs or of each other."""
    ends = [*placeholders(graph), *(item for item in tree_leaves(graph.output_node().args) if isinstance(item, Node))]
    storages = [storage_id(value.untyped_storage()) for value in map(_example, ends) if _is_strided(value)]
    return any(_edited(graph)) or len(set(storages)) < len(storages)


def _is_strided(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided


class _Graph(nn.Module):
    def __init__(self, function: Callable[..., Any], marks: list[bool], weights: list[Tensor]) -> None:
        super().__init__()
        self.function, self.marks = function, marks
        self.weights = weights

    def forward(self, *inputs: Any) -> Any:
        sources = iter(inputs), iter(self.weights)
        return self.function(*(next(sources[mark]) for mark in self.marks))


class _Instance:
    """The stage for one set of weights.

    Dynamo keeps a graph for as long as its code lives. So the stage has other tensors on the weights' memory, and
    `forget` is called when one of the model's own goes.
    """

    def __init__(self, graph: _Graph, weights: list[Tensor], options: Options, forget: Callable[[Any], None]) -> None:
        number = max(_stages, default=-1) + 1
        self.stage = _stages[number] = Stage(graph, "forward", f"graph_{number}", options)
        self._graph, self._constants, self._layout = graph, graph.weights, list[Any]()
        self._references = [weakref.ref(weight, forget) for weight in weights]

    def follow(self, weights: list[Tensor]) -> None:
        """`weight.data = other` moves a weight to other memory."""
        if (layout := [list(map(probe, weights)) for probe in _PROBES]) != self._layout:
            self._graph.weights, self._layout = [*map(_alias, weights), *self._constants], layout


def _alias(weight: Tensor) -> Tensor:
    return nn.Parameter(weight.detach(), requires_grad=False) if isinstance(weight, nn.Parameter) else weight.detach()


class _Compiled:
    """Takes a graph's flat inputs, and hands those that are not weights to the stage for those weights."""

    def __init__(self, module: GraphModule, marks: list[bool], options: Options) -> None:
        self._module, self._options = module, options
        self._instances = LRU[tuple[int, ...], _Instance](_MAX_INSTANCES)
        graph = Graph()
        graph.output(graph.graph_copy(module.graph, {}))
        nodes = placeholders(graph)
        used = _derive_sizes(graph)
        self._weights = [i for i, mark in enumerate(marks) if mark]
        self._inputs = [i for i, node in enumerate(nodes) if node in used and not marks[i]]
        self._marks = [mark for mark, node in zip(marks, nodes, strict=True) if node in used]
        self._constants = _lift_constants(graph, module)
        self._function = to_function(graph) if self._constants is not None else None

    def __call__(self, *args: Any) -> Any:
        if self._function is None or self._constants is None:  # It holds control flow, which stays in torch.
            return self._module.forward(*args)
        weights = [args[i] for i in self._weights]
        key = tuple(map(id, weights))
        if (instance := (instances := self._instances).get(key)) is None:
            graph = _Graph(self._function, [*self._marks, *[True] * len(self._constants)], self._constants)
            instance = instances.put(key, _Instance(graph, weights, self._options, lambda _: instances.discard(key)))
        instance.follow(weights)
        return without_aliasing_check(instance.stage, *[args[i] for i in self._inputs])


def _derive_sizes(graph: Graph) -> set[Node]:
    """Read each symbolic size from a tensor that has it, not from an int input. Return the inputs that remain."""
    nodes = placeholders(graph)
    tensors = [(node, _example(node)) for node in nodes if isinstance(_example(node), Tensor)]
    places = {str(size): (node, d) for node, value in tensors for d, size in enumerate(value.shape)}
    body = next(node for node in graph.nodes if node.op != "placeholder")
    for node in nodes:
        if isinstance(_example(node), torch.SymInt) and str(_example(node)) in places:
            with graph.inserting_before(body):
                node.replace_all_uses_with(graph.call_method("size", places[str(_example(node))]))
            graph.erase_node(node)
    return set(placeholders(graph))


def _lift_constants(graph: Graph, module: GraphModule) -> list[Tensor] | None:
    """Make the tensors that a graph holds into its last inputs. Return None if it holds anything else."""
    constants = []
    for node in [node for node in graph.nodes if node.op in ("get_attr", "call_module")]:
        constants.append(getattr(module, str(node.target), None))
        if not isinstance(constants[-1], Tensor):
            return None
        with graph.inserting_before(next(item for item in graph.nodes if item.op != "placeholder")):
            node.replace_all_uses_with(graph.placeholder(f"held_{len(constants)}"))
        graph.erase_node(node)
    return constants  # type: ignore[return-value]
