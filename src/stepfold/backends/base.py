"""What a backend provides."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Protocol

import torch
from torch import Tensor
from torch.fx import Graph

from stepfold.backends.profiles import Profile
from stepfold.base.options import Runtime
from stepfold.base.torch_private import without_subclasses
from stepfold.graph import placeholders, source
from stepfold.passes import Rewrites

# Takes the placeholders that are not constants, in order, with any strides. Its work is ordered on the caller's
# current stream, it may be called from several threads at once, and it never overwrites an earlier result. It may
# have a `provider` attribute, which names what really runs it.
Engine = Callable[..., Sequence[Tensor]]


class Folded(Protocol):
    """A graph whose work on weights alone has been replaced by constants."""

    graph: Graph
    identity: list[str]  # stands for the constants' values

    def constants(self) -> Mapping[str, Tensor]: ...


@dataclass
class Job:
    """One graph to make an engine for."""

    folded: Folded
    device: torch.device
    profile: Profile  # examples and bounds of the dynamic sizes
    runtime: Runtime
    copy: bool  # there is memory for the runtime to copy the constants

    @property
    def graph(self) -> Graph:
        return self.folded.graph

    @property
    def inputs(self) -> list[str]:
        return [str(node.target) for node in placeholders(self.graph) if source(node) != "constant"]

    @cached_property
    def constants(self) -> Mapping[str, Tensor]:
        return self.folded.constants()


class Backend(Protocol):
    # The sizes that one engine serves: a single set, filled into its graph; those within a profile; or all.
    SIZES: Literal["exact", "bounded", "any"]
    # It is fastest with a copy of the weights of its own.
    COPIES_WEIGHTS: bool
    # Returns an artifact that holds no weights. None if there is nothing to build.
    build: Callable[[Job], bytes] | None

    def probe(self, device: torch.device, runtime: Runtime) -> str:
        """Return the versions and settings that an artifact depends on, or raise UnavailableError with the remedy."""

    def lower(self, graph: Graph, device: torch.device, rewrites: Rewrites) -> None:
        """Rewrite the graph for this runtime. Whatever then reads only weights becomes a constant."""

    def load(self, job: Job, artifact: bytes) -> Engine:
        """Make an engine on the job's constants."""


def bind_constants(function: Callable[..., Sequence[Tensor]], graph: Graph, constants: Mapping[str, Tensor]) -> Engine:
    """Turn a function of all the graph's placeholders into an engine."""
    template = [constants.get(str(node.target)) for node in placeholders(graph)]
    free = [i for i, value in enumerate(template) if value is None]

    def engine(*inputs: Tensor) -> Sequence[Tensor]:
        values = template.copy()
        for i, tensor in zip(free, inputs, strict=True):
            values[i] = tensor
        with without_subclasses():  # A quantiser's parameter is read as the bytes that it is.
            return function(*values)

    return engine
