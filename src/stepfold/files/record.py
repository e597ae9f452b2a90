"""A captured graph, with the conditions under which it stands for the stage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Graph

from stepfold.graph.expr import Expr, holds
from stepfold.graph.serial import decode, from_json


@dataclass(eq=False)
class Capture:
    rows: list[Any]  # the graph as JSON data, which is smaller than the graph and all that most captures need
    shapes: tuple[tuple[int | str, ...], ...]  # of the call's tensors; a dynamic size has a name
    size_guards: tuple[Expr, ...]
    number_guards: tuple[Expr, ...]

    def graph(self) -> Graph:
        return from_json(self.rows)

    def bind(self, tensors: Sequence[Tensor]) -> dict[str, int] | None:
        """Return the dynamic sizes of a call, or None if the graph does not hold for its shapes."""
        sizes: dict[str, int] = {}
        for shape, tensor in zip(self.shapes, tensors, strict=True):
            for expected, size in zip(shape, tensor.shape, strict=True):
                if size != (sizes.setdefault(expected, size) if isinstance(expected, str) else expected):
                    return None
        return sizes if holds(self.size_guards, sizes) else None

    def accepts(self, numbers: Mapping[str, float]) -> bool:
        return holds(self.number_guards, numbers)

    def to_json(self) -> list[Any]:
        return [self.rows, self.shapes, self.size_guards, self.number_guards]

    @classmethod
    def from_json(cls, data: list[Any]) -> "Capture":
        return cls(data[0], *decode(data[1:], []))


def number_names(arguments: Sequence[float], attributes: Sequence[float]) -> dict[str, float]:
    """Name a call's and a stage's numbers as the graph does."""
    named = {f"argument_{i}": value for i, value in enumerate(arguments)}
    return named | {f"attribute_{i}": value for i, value in enumerate(attributes)}
