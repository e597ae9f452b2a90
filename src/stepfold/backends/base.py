"""What a backend provides."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.fx import Graph

from stepfold.graph import placeholders
from stepfold.passes import Rewrites

# Takes the placeholders that are not constants, in order, with any strides. Its work is ordered on the caller's
# current stream, it may be called from several threads at once, and it never overwrites an earlier result.
Engine = Callable[..., Sequence[Tensor]]


class Backend(Protocol):
    # It is given static shapes, and makes an engine for each. That suits a backend with nothing to build.
    SPECIALISES: bool
    # It is fastest with a copy of the weights of its own.
    COPIES_WEIGHTS: bool
    # Returns an artifact that holds no weights, given an example of each dynamic size. None if there is none to make.
    build: Callable[[Graph, Mapping[str, int]], bytes] | None

    def probe(self, device: torch.device) -> str:
        """Return the versions that an artifact depends on, or raise UnavailableError with the remedy."""

    def lower(self, graph: Graph, device: torch.device, rewrites: Rewrites) -> None:
        """Rewrite the graph for this runtime. Whatever then reads only weights becomes a constant."""

    def load(
        self, graph: Graph, artifact: bytes, constants: Mapping[str, Tensor], device: torch.device, copy: bool
    ) -> Engine:
        """Make an engine. Unless `copy` is true it must read the constants where they are."""


def bind_constants(function: Callable[..., Sequence[Tensor]], graph: Graph, constants: Mapping[str, Tensor]) -> Engine:
    """Turn a function of all the graph's placeholders into an engine."""
    template = [constants.get(str(node.target)) for node in placeholders(graph)]
    free = [i for i, value in enumerate(template) if value is None]

    def engine(*inputs: Tensor) -> Sequence[Tensor]:
        values = template.copy()
        for i, tensor in zip(free, inputs, strict=True):
            values[i] = tensor
        return function(*values)

    return engine
