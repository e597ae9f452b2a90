"""Graphs as JSON data, for the store. Reading one runs no code from the file."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch.fx import Graph, Node

from stepfold.base.tensors import text_digest
from stepfold.base.torch_private import Operation
from stepfold.errors import StageError
from stepfold.graph import Spec, literal, symbolic
from stepfold.graph.bodies import Body, bodies, bundle
from stepfold.graph.expr import OPERATORS
from stepfold.graph.fp8 import fp8_linear, fp8_scale, to_fp8
from stepfold.graph.guards import guard
from stepfold.graph.loans import borrowed
from stepfold.graph.packed import unpack

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **OPERATORS,
    "getitem": operator.getitem,
    "int": torch.sym_int,
    "log2": math.log2,
    "literal": literal,
    "borrowed": borrowed,
    "symbolic": symbolic,
    "to_fp8": to_fp8,
    "fp8_linear": fp8_linear,
    "fp8_scale": fp8_scale,
    "unpack": unpack,
    "guard": guard,
    "bundle": bundle,
}
_NAMES = {function: name for name, function in _FUNCTIONS.items()}


def to_json(graph: Graph) -> list[Any]:
    """Describe a graph. Equal graphs give equal data, whatever their nodes are called."""
    index = {node: i for i, node in enumerate(graph.nodes)}
    names = {body: text_digest(to_json(body.graph)) for body in bodies(graph)}  # They cannot be read back.
    rows = []
    for node in graph.nodes:
        like = node.meta.get("spec")
        fields = (node.args, list(node.kwargs.items()), like and (like.shape, like.dtype, like.device))
        name = names[node.target] if type(node.target) is Body else _target_name(node)
        rows.append([node.op, name, *_encode(fields, index)])
    return rows


def from_json(rows: list[Any]) -> Graph:
    graph = Graph()
    nodes: list[Node] = []
    for op, name, *fields in rows:
        args, kwargs, like = decode(fields, nodes)
        target = name
        if op == "call_function":
            target = _FUNCTIONS.get(name) or reduce(getattr, name.split("."), torch.ops)
        nodes.append(graph.create_node(op, target, args, dict(kwargs)))
        if like:
            nodes[-1].meta["spec"] = Spec(*like)
    return graph


def decode(value: Any, nodes: list[Node]) -> Any:
    """Read one value back. Lists become tuples."""
    if isinstance(value, list):
        return tuple(decode(item, nodes) for item in value)
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "node":
        return nodes[content]
    if kind == "complex":
        return complex(*content)
    return torch.device(content) if kind == "device" else getattr(torch, content)


def _target_name(node: Node) -> str:
    if node.op in ("placeholder", "output") or isinstance(node.target, Operation):
        return str(node.target)
    if node.target not in _NAMES:
        raise StageError(f"it uses {node.target}, which is not a plain tensor operation")
    return _NAMES[node.target]  # type: ignore[index]


def _encode(value: Any, index: dict[Node, int]) -> Any:
    if isinstance(value, Node):
        return {"node": index[value]}
    if isinstance(value, (list, tuple)):
        return [_encode(item, index) for item in value]
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if value is None or isinstance(value, (int, float, str)):
        return value
    raise StageError(f"an operation takes a {type(value).__name__}, which a graph cannot hold")
