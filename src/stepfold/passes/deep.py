"""Find where a step can be cut so that nearly all of its work lies behind one or two tensors, the deep features.

In a UNet that is late on the way up, and what remains is the last layers with the skip connections that they read. In a
transformer it is late on the residual stream, and the feature is what the middle blocks add to it. Unlike the other
passes, a graph that is given old features computes something else.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import Graph, Node

from stepfold.graph import add_placeholder, ancestors, aten, calls, duplicate, emit, is_tensor, prune, results, spec
from stepfold.graph.cost import node_work

_MAX_FEATURES = 2
# A tensor this far along the longest path is never computed again.
_DEEP = 0.4
_COPIES = (aten.clone.default, aten._to_copy.default, aten.contiguous.default)


@dataclass
class Cut:
    anchors: dict[Node, Node | None]  # each deep tensor, and the early one on the same residual stream
    share: float  # of the step's work, that still runs


def find_cut(graph: Graph, most: float) -> Cut | None:
    """Return a cut that leaves up to this share of the work, and at least a third as much. Shapes must be static."""
    costs = {node: node_work(node) for node in graph.nodes}
    depths: dict[Node, int] = {}
    for node in graph.nodes:
        depths[node] = costs[node] + max(map(depths.__getitem__, node.all_input_nodes), default=0)
    length, total = max(depths.values()), sum(costs.values())
    live: set[Node] = set()
    cuts = []
    for node in reversed(graph.nodes):
        live = live - {node} | {item for item in node.all_input_nodes if depths[item] > _DEEP * length}
        if not 0 < len(live) <= _MAX_FEATURES or not all(map(_is_feature, live)):
            continue
        anchors = {item: _anchor(item, depths, length - depths[item]) for item in sorted(live)}
        remaining = ancestors([*results(graph), *filter(None, anchors.values())], live) - live
        share = sum(map(costs.__getitem__, remaining)) / total
        if share > 2 * most:
            break
        if most / 3 <= share <= most:
            cuts.append(Cut(anchors, share))
    return min(cuts, key=lambda cut: (len(cut.anchors), None in cut.anchors.values(), -cut.share), default=None)


def give_features(graph: Graph, cuts: Sequence[Cut]) -> None:
    """Add each cut's features to the graph's results."""
    end = graph.output_node()
    features = [
        node if anchor is None else emit(end, aten.sub.Tensor, node, anchor, like=spec(node))
        for cut in cuts
        for node, anchor in cut.anchors.items()
    ]
    end.args = ((*results(graph), *features),)


def take_features(graph: Graph, cut: Cut, names: Sequence[str]) -> Graph:
    """Read the features from new placeholders, and return what is left of the graph."""
    for (node, anchor), name in zip(cut.anchors.items(), names, strict=True):
        with graph.inserting_before(next(iter(graph.nodes))):
            given = add_placeholder(graph, name, spec(node))
        node.replace_all_uses_with(
            given if anchor is None else emit(node, aten.add.Tensor, anchor, given, like=spec(node))
        )
    prune(graph)
    return duplicate(graph)


def _is_feature(node: Node) -> bool:
    return is_tensor(node) and spec(node).static and spec(node).dtype.is_floating_point


def _anchor(node: Node, depths: dict[Node, int], most: int) -> Node | None:
    """Follow a residual stream back to no deeper than `most`. Of a sum's two operands, the stream is the shallower."""
    like = spec(node)
    while depths[node] > most:
        operands = [item for item in node.all_input_nodes if is_tensor(item) and spec(item).shape == like.shape]
        if not calls(node, aten.add.Tensor, *_COPIES) or not operands:
            return None
        node = min(operands, key=depths.__getitem__)
    return node if spec(node) == like else None
