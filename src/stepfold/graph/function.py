"""Turn a graph into a Python function of its placeholders."""

import types
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

Function = Callable[..., Sequence[Tensor]]


def to_function(graph: Graph) -> Function:
    """FX's own code generator takes several times as long, and looks each operation up again at every call."""
    names = {node: f"v{i}" for i, node in enumerate(graph.nodes)}
    scope: dict[str, Any] = {}

    def named(value: Any) -> str:
        scope[name := f"g{id(value)}"] = value
        return name

    def spell(value: Any) -> str:
        if isinstance(value, Node):
            return names[value]
        if value is None or type(value) in (int, bool):
            return repr(value)
        if isinstance(value, (list, tuple)):
            items = "".join([spell(item) + "," for item in value])
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if isinstance(value, dict):
            return f"dict({spell(list(value.items()))})"
        return f"slice(*{spell((value.start, value.stop, value.step))})" if type(value) is slice else named(value)

    lines, read = [], set[Node]()
    for node in reversed(graph.nodes):
        last = [item for item in node.all_input_nodes if item not in read]
        read.update(last)
        if node.op == "output":
            lines.append(f"return {spell(node.args[0])}")
        elif node.op != "placeholder":
            given = [*map(spell, node.args), *(f"{key}={spell(item)}" for key, item in node.kwargs.items())]
            callee = f"{given.pop(0)}.{node.target}" if node.op == "call_method" else named(node.target)
            freed = "".join([f";del {names[item]}" for item in last if item.op != "placeholder"])
            lines.append(f"{names[node] + '=' if node.users else ''}{callee}({','.join(given)}){freed}")
    parameters = ",".join(names[node] for node in graph.find_nodes(op="placeholder"))
    exec("\n ".join([f"def forward({parameters}):", *reversed(lines)]), scope)
    return scope.pop("forward")


def with_callees(function: Any, wrap: Callable[[Any], Any]) -> Function:
    """Return a copy of such a function that calls `wrap(f)` for each `f`."""
    scope = {name: wrap(value) if callable(value) else value for name, value in function.__globals__.items()}
    return types.FunctionType(function.__code__, scope)
