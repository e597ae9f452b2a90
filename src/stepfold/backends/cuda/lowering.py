"""The order of the passes."""

import math

from torch.fx import Graph

from stepfold.backends.cuda import joins, kernels, layers, regrouping
from stepfold.backends.cuda.fusion import fuse_rows
from stepfold.backends.cuda.rotary import find_rotations, find_turns
from stepfold.graph import spec
from stepfold.passes import Rewrites
from stepfold.passes.dependence import frontier, is_computed, weights_only
from stepfold.passes.device import channels_last
from stepfold.passes.projections import fuse_projections
from stepfold.passes.segments import operations
from stepfold.passes.simplify import splits_as_slices


def lower_to_triton(graph: Graph, rewrites: Rewrites) -> None:
    """Every tensor in the graph must be on the GPU."""
    rewrites.apply("splits_as_slices", splits_as_slices, graph)
    rewrites.apply("convolution", layers.absorb_padding, graph)
    rewrites.apply("upsample", layers.lower_upsampled, graph)
    rewrites.apply("convolution", layers.lower_convolutions, graph)
    rewrites.apply("convolution", channels_last, graph)
    rewrites.apply("fuse_projections", fuse_projections, graph, rewrites.budget - _constant_bytes(graph), math.inf)
    rewrites.apply("linear", layers.lower_packed, graph)
    rewrites.apply("epilogue", layers.lower_activations, graph)
    rewrites.apply("norms", layers.lower_group_norms, graph)
    rewrites.apply("attention", layers.lower_attention, graph, "prune_keys" not in rewrites.skip)
    rewrites.apply("joins", joins.cancel_splits, graph)
    if "fuse_rows" not in rewrites.skip:
        rewrites.apply("rotary", find_turns, graph)
        rewrites.apply("rotary", find_rotations, graph)
        rewrites.apply("regroup", regrouping.split_heads_before_norms, graph)
        rewrites.apply("regroup", regrouping.work_before_joins, graph)
        rewrites.apply("regroup", regrouping.repeat_widenings, graph)
        rewrites.apply("regroup", regrouping.delay_joins, graph)
        rewrites.apply("fuse_rows", fuse_rows, graph)
    rewrites.apply("joins", joins.write_in_place, graph)
    rewrites.counts["triton"] = sum(node.target.__module__.startswith(kernels.__name__) for node in operations(graph))


def _constant_bytes(graph: Graph) -> int:
    fixed = weights_only(graph)
    return sum(spec(node).nbytes for node in frontier(fixed, set(graph.nodes) - fixed) if is_computed(node))
