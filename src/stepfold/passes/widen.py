"""Compute a half-precision graph in single precision, for processors and runtimes that have no half kernels.

Inputs and results keep their types. Values keep their rounding up to the first product or convolution, because there
rounding can change the meaning: bfloat16 turns timestep 999 into 1000. After that it is only noise.
"""

import operator
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from stepfold.graph import aten, cast, is_foreign, is_random, is_tensor, is_view, literal, spec
from stepfold.graph.cost import flops
from stepfold.graph.packed import unpack

HALVES = (torch.float16, torch.bfloat16)
# In a node's meta: the type that its value had.
WIDENED = "widened"

_LOOKUPS = (aten.embedding.default, aten.index_select.default, aten.index.Tensor)


def widen(graph: Graph, dtypes: Collection[torch.dtype] = HALVES, weights: Collection[Node] = ()) -> int:
    """The nodes in `weights` keep their types, and so does a table until its rows have been looked up."""
    narrow = {node: spec(node).dtype for node in graph.nodes if is_tensor(node) and spec(node).dtype in dtypes}
    noisy, unchanged = set[Node](), set[Node]()
    wide: dict[Node, Node] = {}

    def widened(node: Node, reader: Node) -> Node:
        if node in narrow and node not in wide:
            rounds = node in unchanged or not (node in noisy or is_view(node))
            wide[node] = cast(reader, cast(reader, node, narrow[node]), torch.float32) if rounds else node
            wide[node].meta[WIDENED] = narrow[node]
        return wide.get(node, node)

    for node in list(graph.nodes) if narrow else ():
        inputs = node.all_input_nodes
        if node not in weights and (flops(node) or node.target is unpack or not noisy.isdisjoint(inputs)):
            noisy.add(node)
        is_item = node.target is operator.getitem and inputs[0] in unchanged
        if node in weights or is_item or _needs_its_types(node) or (node.target in _LOOKUPS and inputs[0] in weights):
            unchanged.add(node)
            given = {item: cast(node, item, narrow[item]) for item in inputs if item in narrow}
        else:
            given = {item: widened(item, node) for item in inputs}
            if node.target is unpack:  # The rounding inside it is part of the weight.
                node.update_arg(5, _widened(node.args[5], dtypes))
            else:
                node.args, node.kwargs = map_aggregate((node.args, node.kwargs), lambda item: _widened(item, dtypes))
            if node in narrow:
                node.meta |= {"spec": replace(spec(node), dtype=torch.float32), WIDENED: narrow[node]}
        for old, new in given.items():
            if new is not old:
                node.replace_input_with(old, new)
    return len(narrow)


def _needs_its_types(node: Node) -> bool:
    """Bit patterns and random draws depend on the type, and another library's operator may."""
    fixed = node.op in ("placeholder", "output") or node.target in (literal, aten.view.dtype)
    return fixed or is_random(node) or is_foreign(node)


def _widened(value: Any, dtypes: Collection[torch.dtype]) -> Any:
    return torch.float32 if isinstance(value, torch.dtype) and value in dtypes else value
