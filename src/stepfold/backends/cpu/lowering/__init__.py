"""Passes that put stepfold's CPU kernels in place of ATen's. A dynamic size needs a typical value."""

from torch.fx import Graph

from stepfold.backends.cpu.lowering.attention import lower_attention
from stepfold.backends.cpu.lowering.convolution import lower_convolutions, pointwise_as_linear
from stepfold.backends.cpu.lowering.epilogue import fuse_epilogues, gates, split_gated
from stepfold.backends.cpu.lowering.halves import narrow_remaining_products
from stepfold.backends.cpu.lowering.layers import MIN_FLOPS, MIN_REPLAYED_FLOPS, Layer, choose_forms
from stepfold.backends.cpu.lowering.linear import lower_linears, lower_single_products
from stepfold.backends.cpu.lowering.norms import lower_group_norms, lower_layer_norms
from stepfold.backends.cpu.lowering.rows import fuse_rows, join_scatters
from stepfold.backends.cpu.lowering.sharing import share_batch_halves
from stepfold.backends.cpu.lowering.video import lower_video_convolutions
from stepfold.backends.cpu.lowering.video_layout import keep_channels_last
from stepfold.backends.cpu.lowering.video_norms import activate_group_norms, lower_video_norms
from stepfold.backends.cpu.lowering.windows import patches_as_linear, read_windows_in_place, sequences_as_linear
from stepfold.backends.cpu.replay.choice import allow_replay, calls_engines, is_brief
from stepfold.graph.cost import flops
from stepfold.passes import Rewrites
from stepfold.passes.projections import fuse_projections
from stepfold.passes.split import Part

# With more rows than this, a wider product is no faster than several narrow ones.
_FUSED_ROWS = 512
_FUSED_SHARE = 0.8
# A launch from Python costs about as much as this many of torch's operators.
_FUSED_OPERATIONS = 3


def lower_to_kernels(graph: Graph, rewrites: Rewrites) -> None:
    if sum(map(flops, graph.nodes)) < MIN_FLOPS and not (rewrites.repeated or calls_engines(graph)):
        return
    layers: list[Layer] = []
    replayed = "replay" not in rewrites.skip and is_brief(graph)
    least = MIN_REPLAYED_FLOPS if replayed else MIN_FLOPS
    if "linear" not in rewrites.skip:
        rewrites.apply("convolution", sequences_as_linear, graph, least, rewrites)
        rewrites.apply("convolution", patches_as_linear, graph, least)
    # Joined weights differ from size to size, and gain less than most other uses of memory.
    if rewrites.budget >= _FUSED_SHARE * Part("step", graph).weight_bytes:
        rewrites.apply("fuse_projections", fuse_projections, graph, rewrites.budget // 2, _FUSED_ROWS, gates(graph))
    rewrites.apply("epilogue", split_gated, graph)
    rewrites.apply("norms", lower_video_norms, graph)
    rewrites.apply("norms", lower_group_norms, graph)
    rewrites.apply("norms", lower_layer_norms, graph)
    rewrites.apply("convolution", pointwise_as_linear, graph)
    rewrites.apply("convolution", lower_convolutions, graph, layers, rewrites.skip)
    rewrites.apply("convolution", lower_video_convolutions, graph, layers, rewrites.skip)
    rewrites.apply("epilogue", activate_group_norms, graph)
    rewrites.apply("linear", lower_linears, graph, layers, "strassen" not in rewrites.skip, least)
    rewrites.apply("linear", lower_single_products, graph, replayed)
    rewrites.counts.update(choose_forms(graph, layers, rewrites))
    read_windows_in_place(graph)
    rewrites.apply("attention", lower_attention, graph, "prune_keys" not in rewrites.skip, least)
    rewrites.apply("epilogue", fuse_epilogues, graph)
    rewrites.apply("convolution", keep_channels_last, graph)
    rewrites.apply("fuse_rows", join_scatters, graph)
    rewrites.apply("fuse_rows", fuse_rows, graph, 1 if replayed else _FUSED_OPERATIONS)
    rewrites.apply("share_batch", share_batch_halves, graph)
    narrow_remaining_products(graph)
    if replayed:
        rewrites.apply("replay", allow_replay, graph)
