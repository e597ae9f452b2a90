"""Compute a half-precision graph in single precision, for processors and runtimes that have no half kernels.

Inputs and results keep their types. Values keep their rounding up to the first product or convolution, because there
rounding can change the meaning: bfloat16 turns timestep 999 into 1000. After that it is only noise.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from stepfold.graph import aten, cast, is_random, is_tensor, is_view, literal, results, spec
from stepfold.graph.cost import flops
from stepfold.graph.packed import unpack

HALVES = (torch.float16, torch.bfloat16)


def widen(graph: Graph, dtypes: Collection[torch.dtype] = HALVES) -> int:
    narrow = {node: spec(node).dtype for node in graph.nodes if is_tensor(node) and spec(node).dtype in dtypes}
    # Bit patterns and random draws depend on the type.
    if not narrow or any(node.target is aten.view.dtype or is_random(node) for node in graph.nodes):
        return 0
    output, wanted = graph.output_node(), [spec(node).dtype for node in results(graph)]
    body = next(node for node in graph.nodes if node.op != "placeholder")
    noisy: set[Node] = set()
    for node in list(graph.nodes):
        if flops(node) or node.target is unpack or not noisy.isdisjoint(node.all_input_nodes):
            noisy.add(node)
        given = node.op == "placeholder" or node.target is literal
        if node.target is unpack:  # The rounding inside it is part of the weight.
            node.update_arg(5, _widened(node.args[5], dtypes))
        elif not given:
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), lambda item: _widened(item, dtypes))
        if node not in narrow:
            continue
        if not given:
            node.meta["spec"] = replace(spec(node), dtype=torch.float32)
        if given or not (node in noisy or is_view(node)):
            users, before = list(node.users), body if node.op == "placeholder" else node.next
            wide = cast(before, cast(before, node, narrow[node]), torch.float32)
            for user in users:
                user.replace_input_with(node, wide)
    output.args = (tuple(cast(output, node, dtype) for node, dtype in zip(results(graph), wanted, strict=True)),)
    return len(narrow)


def _widened(value: Any, dtypes: Collection[torch.dtype]) -> Any:
    return torch.float32 if isinstance(value, torch.dtype) and value in dtypes else value
