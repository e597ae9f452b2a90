"""The inputs and outputs of a model file, and what runs one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

# Runs a file on values in a fixed order. It returns None unless they are tensors just like those that it was made for.
Shortcut = Callable[[Sequence[Any]], list[Tensor] | None]


@dataclass(frozen=True)
class Port:
    name: str
    dtype: torch.dtype
    shape: tuple[int | str | None, ...] | None  # a free size is a name or None; no shape means any rank
    optional: bool = False
    max_batch: int | None = None

    def __str__(self) -> str:
        sizes = "..." if self.shape is None else ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{self.name}: {str(self.dtype).removeprefix('torch.')}[{sizes}]{' (optional)' * self.optional}"


class Runner(Protocol):
    """It may also have a method `shortcut(feeds, results)`, which returns a `Shortcut` or None."""

    inputs: Sequence[Port]
    outputs: Sequence[Port]
    provider: str

    def __call__(self, feeds: Mapping[str, Tensor]) -> list[Tensor]:
        """Run on tensors of the ports' types. The caller owns the results."""
