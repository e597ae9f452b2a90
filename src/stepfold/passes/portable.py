"""The rewrites that suit every backend, in their order."""

from torch.fx import Graph

from stepfold.graph import placeholders, source
from stepfold.passes import Rewrites
from stepfold.passes.batch_norm import fold_batch_norms
from stepfold.passes.frames import flatten_single_frames, forward_frames
from stepfold.passes.lora import merge_lora
from stepfold.passes.packed import find_packed
from stepfold.passes.patches import detach_patches
from stepfold.passes.products import gather_products, open_products
from stepfold.passes.ranks import add_attention_axes
from stepfold.passes.simplify import merge_duplicates, remove_identities


def rewrite(graph: Graph, merge_numbers: bool, rewrites: Rewrites) -> tuple[str, ...]:
    """Rewrite a recorded graph. Return the numbers that it now reads as weights, which only `merge_numbers` allows."""
    rewrites.apply("remove_identities", remove_identities, graph)
    rewrites.apply("lora_branch", detach_patches, graph)
    if "unpack" not in rewrites.skip:
        rewrites.apply("open_products", open_products, graph)
        rewrites.apply("unpack", find_packed, graph)
        rewrites.apply("gather_products", gather_products, graph)
    rewrites.apply("merge_duplicates", merge_duplicates, graph)
    rewrites.apply("attention_axes", add_attention_axes, graph)
    rewrites.apply("single_frame", flatten_single_frames, graph)
    rewrites.apply("forward_frames", forward_frames, graph)
    rewrites.apply("batch_norm", fold_batch_norms, graph, rewrites.budget)
    steady = {str(node.target) for node in placeholders(graph) if merge_numbers and source(node) == "number"}
    settled: set[str] = set()
    rewrites.apply("merge_lora", merge_lora, graph, steady, rewrites.budget, settled)
    for node in placeholders(graph):
        if node.target in settled:
            node.target = f"weight_{node.target}"
    return tuple(sorted(settled))
