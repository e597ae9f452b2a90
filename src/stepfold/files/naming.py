"""Name the leaves of a call or a result as a file's inputs and outputs are named: `added_cond_kwargs.text_embeds`."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from stepfold.base.calls import Call, Result, Skeleton

# It chooses the wrapping of the result, which is learnt from the original.
WRAPPING = "return_dict"


class Arguments:
    """A call, by name. An argument that only repeats its default is left out, unless it is a number."""

    def __init__(self, call: Call, signature: inspect.Signature, autocast: Iterable[tuple[str, torch.dtype]]) -> None:
        self.parameters = signature.parameters
        self.autocast = {kind: _title(dtype) for kind, dtype in autocast}
        self.slots: dict[str, str] = {}  # what a graph calls each tensor and number
        self.values: dict[str, Any] = {}  # those tensors and numbers
        self.fixed: dict[str, Any] = {}  # flags, strings and other constants
        self.objects: dict[str, Any] = {}
        self.types: dict[str, str] = {}  # the rest that code can tell calls apart by
        for name, skeleton in _by_parameter(call, signature):
            for path, node in _nodes(skeleton, name):
                self._add(call, path, node)

    def default(self, name: str) -> Any:
        return self.parameters[name].default if name in self.parameters else inspect.Parameter.empty

    def is_default(self, name: str) -> bool:
        """Tell whether a number could as well have been left out."""
        default, value = self.default(name), self.values[name]
        return isinstance(default, (int, float)) and isinstance(value, (int, float)) and value == default

    def defaults(self, names: Iterable[str]) -> dict[str, float]:
        """Return the defaults of the numbers among these."""
        defaults = {name: self.default(name) for name in names if name not in self.fixed}
        return {name: value for name, value in defaults.items() if isinstance(value, (int, float))}

    def _add(self, call: Call, path: str, node: Skeleton) -> None:
        kind, default = node[0], self.default(path)
        if kind == "tensor":
            self.slots[path], self.values[path] = f"input_{node[1]}", call.tensors[node[1]]
            self.types[path] = _title(self.values[path].dtype)
        elif kind == "number":
            self.slots[path], self.values[path] = f"number_{node[1]}", call.numbers[node[1]]
            self.types |= {} if node[2] is type(default) else {path: node[2].__name__}
        elif kind == "object":
            self.objects[path] = call.objects[node[1]]
        elif kind != "constant":
            self.types[path] = kind if isinstance(kind, str) else kind.__name__
        elif node[1] is None and default is inspect.Parameter.empty:
            self.types[path] = "None"
        elif node[1] != default:
            self.fixed[path] = node[1]


def result_paths(result: Result) -> list[str]:
    """Name each tensor of a result after its place."""
    paths = {node[1]: path for path, node in _nodes(result.skeleton, "") if node[0] == "tensor"}
    found = [paths.get(i, str(i)) for i in range(len(result.tensors))]
    return [path if path[:1].isalpha() else f"output_{path}".rstrip("_") for path in found]


def result_names(result: Result) -> list[str]:
    """Name each tensor of a result. One that occurs twice has one name."""
    names: dict[int, str] = {}
    return [names.setdefault(id(x), path) for x, path in zip(result.tensors, result_paths(result), strict=True)]


def _by_parameter(call: Call, signature: inspect.Signature) -> Iterator[tuple[str, Skeleton]]:
    args, kwargs = call.skeleton[2]
    for name, value in signature.bind(*args[2], **dict(zip(kwargs[1], kwargs[2], strict=True))).arguments.items():
        kind = signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            yield from ((f"{name}.{i}", item) for i, item in enumerate(value))
        else:
            yield from value.items() if kind is inspect.Parameter.VAR_KEYWORD else [(name, value)]


def _nodes(skeleton: Skeleton, path: str) -> Iterator[tuple[str, Skeleton]]:
    """Yield each container and each leaf."""
    yield path, skeleton
    if not isinstance(skeleton[0], str):
        kind, keys, items, names, attributes = skeleton
        keys = keys or getattr(kind, "_fields", range(len(items)))
        for key, child in zip((*keys, *names), (*items, *attributes), strict=True):
            yield from _nodes(child, f"{path}.{key}" if path else str(key))


def _title(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
