"""The rewrites that suit every backend, in their order."""

from collections.abc import Collection

from torch.fx import Graph

from stepfold.graph import placeholders, source
from stepfold.passes import Rewrites
from stepfold.passes.batch_norm import fold_batch_norms
from stepfold.passes.frames import flatten_single_frames
from stepfold.passes.lora import merge_lora
from stepfold.passes.ranks import add_attention_axes
from stepfold.passes.simplify import merge_duplicates, remove_identities


def rewrite(graph: Graph, live: Collection[str], rewrites: Rewrites) -> tuple[str, ...]:
    """Rewrite a captured graph, and return the numbers that it now reads as weights. None of them is `live`."""
    rewrites.apply("remove_identities", remove_identities, graph)
    rewrites.apply("merge_duplicates", merge_duplicates, graph)
    rewrites.apply("attention_axes", add_attention_axes, graph)
    rewrites.apply("single_frame", flatten_single_frames, graph)
    rewrites.apply("batch_norm", fold_batch_norms, graph, rewrites.budget)
    numbers = {str(node.target) for node in placeholders(graph) if source(node) in ("argument", "attribute")}
    steady = numbers.difference(live)
    settled = {name for name in steady if name.startswith("attribute")}
    rewrites.apply("merge_lora", merge_lora, graph, steady, rewrites.budget, settled)
    for node in placeholders(graph):
        if node.target in settled:
            node.target = f"weight_{node.target}"
    return tuple(sorted(settled))
