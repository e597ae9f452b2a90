"""Name the leaves of a call or a result as a file's inputs and outputs are named: `added_cond_kwargs.text_embeds`."""

import inspect
from collections.abc import Iterator

from stepfold.base.calls import Call, Result, Skeleton


def argument_leaves(call: Call, signature: inspect.Signature) -> Iterator[tuple[str, Skeleton]]:
    """Yield each tensor, number and constant of a call, leaving out None and whatever equals its default."""
    args, kwargs = call.skeleton[2]
    bound = signature.bind(*args[2], **dict(zip(kwargs[1], kwargs[2], strict=True)))
    for name, value in bound.arguments.items():
        parameter = signature.parameters[name]
        if parameter.kind is parameter.VAR_POSITIONAL:
            items = [(f"{name}.{i}", item) for i, item in enumerate(value)]
        else:
            items = list(value.items()) if parameter.kind is parameter.VAR_KEYWORD else [(name, value)]
        for prefix, item in items:
            for path, leaf in _leaves(item, prefix):
                if leaf[0] != "constant" or not (leaf[1] is None or leaf[1] == parameter.default):
                    yield path, leaf


def result_names(result: Result) -> list[str]:
    """Name each tensor of a result. One that occurs twice has one name."""
    paths = {leaf[1]: path for path, leaf in _leaves(result.skeleton, "") if leaf[0] == "tensor"}
    names: dict[int, str] = {}
    for i, tensor in enumerate(result.tensors):
        path = paths.get(i, str(i))
        names.setdefault(id(tensor), path if path[:1].isalpha() else f"output_{path}".rstrip("_"))
    return [names[id(tensor)] for tensor in result.tensors]


def _leaves(skeleton: Skeleton, path: str) -> Iterator[tuple[str, Skeleton]]:
    if isinstance(skeleton[0], str):
        yield path, skeleton
        return
    kind, keys, items, names, attributes = skeleton
    keys = keys or getattr(kind, "_fields", range(len(items)))
    for key, child in zip((*keys, *names), (*items, *attributes), strict=True):
        yield from _leaves(child, f"{path}.{key}" if path else str(key))
