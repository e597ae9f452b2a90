"""Tell the graphs that can be replayed, and would gain by it."""

import operator
from typing import Any

from torch.fx import Graph, Node

from stepfold.graph import has_effect, is_foreign, is_tensor, is_view, source, spec
from stepfold.graph.guards import guard
from stepfold.passes.dependence import is_computed, weights_only

# For an input, and for a value that the graph computes. With larger ones the kernels' own time hides the Python,
# and the memory that is kept would matter.
LARGEST_BYTES, _LARGEST_COMPUTED_BYTES = 2**20, 2**21
# Copying this much of the inputs takes about as long as one node's Python.
_INPUT_BYTES_A_NODE = 2**14
_KERNELS = "stepfold.backends.cpu.kernels."
_ALLOWED = "replayed"


def is_brief(graph: Graph) -> bool:
    """Tell whether a graph can be replayed, and is small enough to gain by that."""
    fixed = weights_only(graph)
    nodes = [node for node in graph.nodes if node not in fixed and node.op != "output"]
    tensors = list(filter(is_tensor, nodes))
    if not all(spec(node).static and spec(node).device.type == "cpu" for node in tensors):
        return False
    copied = [spec(node).nbytes for node in tensors if node.op == "placeholder"]
    return (
        all(map(_is_repeatable, nodes))
        and all(spec(node).nbytes <= _LARGEST_COMPUTED_BYTES for node in tensors if not is_view(node))
        and max(copied, default=0) <= LARGEST_BYTES
        and sum(copied) <= _INPUT_BYTES_A_NODE * len(nodes)
    )


def allow_replay(graph: Graph) -> int:
    """Mark a lowered graph if it would gain. Kernels, steps and views do; torch's other operators lose a little."""
    fixed = weights_only(graph)
    nodes = [node for node in graph.nodes if node.op == "call_function" and node not in fixed]
    kernels = [node for node in nodes if _is_kernel(node) or hasattr(node.target, "engine")]
    free = sum(is_view(node) or node.target is operator.getitem for node in nodes)
    if not kernels or 4 * len(kernels) + 2 * free < len(nodes):
        return 0
    kernels[0].meta[_ALLOWED] = True
    return 1


def suits_replay(graph: Graph) -> bool:
    """Tell whether a marked graph, now folded, is still brief and remakes no weights."""
    if not any(_ALLOWED in node.meta for node in graph.nodes):
        return False
    return not any(is_computed(node) for node in weights_only(graph) if is_tensor(node)) and is_brief(graph)


def calls_engines(graph: Graph) -> bool:
    return any(hasattr(node.target, "engine") for node in graph.nodes)


def _is_kernel(node: Node) -> bool:
    return getattr(node.target, "__module__", "").startswith(_KERNELS)


def is_called_whole(target: Any) -> bool:
    """Tell a guard, or the engine of a loop's step. A replay calls it as it is, or takes in its replay."""
    return target is guard or hasattr(target, "engine")


def _is_repeatable(node: Node) -> bool:
    if node.op == "placeholder":
        return source(node) != "size"
    is_aten = hasattr(node.target, "overloadpacket") and not is_foreign(node) and not has_effect(node)
    return is_aten or node.target is operator.getitem or _is_kernel(node) or is_called_whole(node.target)
