"""Run a graph's function on several sets of inputs together, an operation at a time.

What they share is done once, so a weight is fetched and widened once. A linear layer takes all their rows at once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx.node import map_aggregate

from stepfold.graph import aten
from stepfold.graph.function import Function, with_callees

# The keyword arguments of a kernel that has `by_rows` which go with the rows of its first argument.
_WITH_ROWS = ("factor", "addend")


@dataclass(frozen=True)
class Each:
    """A value that differs from one set of inputs to the next."""

    values: Sequence[Any]


def in_lockstep(function: Function) -> Function:
    """Return a function that takes an `Each` for any input, and gives one for each result that depends on it."""
    return with_callees(function, lambda callee: partial(_call, callee))


def one_of(values: Any, index: int) -> Any:
    return map_aggregate(values, lambda item: item.values[index] if type(item) is Each else item)


def _call(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (varying := _varying((args, kwargs))):
        return callee(*args, **kwargs)
    count, operands = len(varying[0].values), {key: kwargs[key] for key in _WITH_ROWS if kwargs.get(key) is not None}
    others = {key: item for key, item in kwargs.items() if key not in operands}
    if (callee is aten.linear.default or getattr(callee, "by_rows", False)) and not _varying((args[1:], others)):
        rows = one_of(args[0], 0).shape[:-1]

        def stacked(value: Any) -> torch.Tensor:
            return torch.stack([one_of(value, i).expand(*rows, -1) for i in range(count)])

        operands = {key: stacked(item) for key, item in operands.items()}
        return Each(callee(stacked(args[0]), *args[1:], **others, **operands).unbind())
    return Each([callee(*one_of(args, i), **one_of(kwargs, i)) for i in range(count)])


def _varying(values: Any) -> list[Each]:
    found: list[Each] = []
    map_aggregate(values, lambda item: found.append(item) if type(item) is Each else None)
    return found
