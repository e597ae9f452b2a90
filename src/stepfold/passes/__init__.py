"""Exact rewrites of a graph. Each edits the graph in place and returns how many places it changed."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph

from stepfold.base.lru import LRU
from stepfold.graph import prune

# What `accelerate(skip=...)` can switch off.
OPTIONAL = (
    "reuse",
    "schedule",
    "whole_loop",
    "merge_lora",
    "lora_branch",
    "unpack",
    "single_frame",
    "share_batch",
    "bf16",
    "fuse_projections",
    "linear",
    "strassen",
    "convolution",
    "winograd",
    "upsample",
    "norms",
    "attention",
    "prune_keys",
    "epilogue",
    "triton",
    "fuse_rows",
    "joins",
    "replay",
)
# These round more than the original does, or elsewhere, so they are the first to go if an engine fails its check.
REASSOCIATING = frozenset({"winograd", "strassen", "half_attention", "bf16"})

# The bytes of each rearranged weight, by the digests of the weights that it is made from and by how it is made.
Stored = LRU[tuple[frozenset[Hashable], str], int]


@dataclass
class Rewrites:
    """What the passes may do to one graph, and what they have done."""

    skip: Collection[str] = ()
    budget: int = 2**62  # bytes, for values computed from the weights
    counts: Counter[str] = field(default_factory=Counter)
    stored: Stored = field(default_factory=lambda: LRU(0))  # by engines for other sizes
    digests: Mapping[str, Hashable] = field(default_factory=dict)  # of the weights, by name
    repeated: bool = False  # The graph is a loop's body.

    def apply(self, name: str, rewrite: Callable[..., int], graph: Graph, *args: Any) -> None:
        if name not in self.skip and (changed := rewrite(graph, *args)):
            self.counts[name] += changed
            prune(graph)
