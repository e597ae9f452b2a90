"""Cut a graph into consecutive segments that can be built apart, and find the blocks that it repeats."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from stepfold.graph import ancestors, extract, has_effect, is_tensor, placeholders, results, source, spec

Function = Callable[..., Sequence[Tensor]]


@dataclass
class Segment:
    graph: Graph  # Its placeholders are numbered in order of use, so equal blocks are equal graphs.
    reads: list[Node]  # nodes of the whole graph
    gives: list[Node]
    first: Node


def operations(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "call_function"]


def cut(graph: Graph, starts: Sequence[int], redone: Collection[Node] = ()) -> list[Segment]:
    """Start a segment at each of these positions among the operations.

    Only tensors pass between segments, and of those not the `redone`, which each computes for itself.
    """
    nodes = operations(graph)
    bounds = sorted({0, *starts, len(nodes)})
    wanted, segments = set(results(graph)), []
    passed = set(filter(is_tensor, nodes)).difference(redone)
    for start, stop in reversed(list(pairwise(bounds))):
        own = nodes[start:stop]
        gives, effects = [node for node in own if node in wanted], list(filter(has_effect, own))
        if not gives and not effects:
            continue
        earlier = {*placeholders(graph), *passed.intersection(nodes[:start])}
        body = sorted(ancestors([*gives, *effects], earlier) - earlier)
        reads = list(dict.fromkeys(item for node in body for item in node.all_input_nodes if item in earlier))
        fixed = [node.op == "placeholder" and source(node) == "weight" for node in reads]
        names = {node: str(node.target) if fixed[i] else f"value_{i}" for i, node in enumerate(reads)}
        segments.append(Segment(extract(gives, names, effects=effects, order=reads), reads, gives, own[0]))
        wanted.update(reads)
    return segments[::-1]


def chain(
    graph: Graph, inputs: Sequence[Node], steps: Sequence[tuple[Function, Sequence[Node], Sequence[Node]]]
) -> Function:
    """Return a function of `inputs` that runs (function, reads, gives) steps in turn, freeing values as it goes."""
    outputs = results(graph)
    last = {node: i for i, (_, reads, _) in enumerate(steps) for node in reads if node not in outputs}
    spent = [[node for node, i in last.items() if i == step] for step in range(len(steps))]

    def run(*tensors: Tensor) -> Sequence[Tensor]:
        values = dict(zip(inputs, tensors, strict=True))
        for (function, reads, gives), done in zip(steps, spent, strict=True):
            values.update(zip(gives, function(*(values[node] for node in reads)), strict=True))
            for node in done:
                del values[node]
        return [values[node] for node in outputs]

    return run


def block_starts(graph: Graph, least_saving: int) -> list[int]:
    """Return where to cut so that runs of equal blocks become equal segments, if that saves so many operations."""
    codes: dict[str, int] = {}
    kinds = (
        repr((node.target, map_arg((node.args, node.kwargs), lambda _: 0), is_tensor(node) and spec(node)))
        for node in operations(graph)
    )
    return _runs(np.array([codes.setdefault(kind, len(codes)) for kind in kinds]), 0, least_saving)


def _runs(codes: np.ndarray, offset: int, least_saving: int) -> list[int]:
    saving, start, period = 0, 0, 0
    for length in range(8, len(codes) // 2 + 1):
        breaks = np.flatnonzero(np.concatenate(([True], codes[length:] != codes[:-length], [True])))
        longest = int(np.argmax(np.diff(breaks)))
        repeated = (breaks[longest + 1] - breaks[longest] - 1) // length * length
        if repeated > saving:
            saving, start, period = int(repeated), int(breaks[longest]), length
    if saving < least_saving:
        return []
    stop = start + saving + period
    before, after = _runs(codes[:start], offset, least_saving), _runs(codes[stop:], offset + stop, least_saving)
    return [*before, *range(offset + start, offset + stop + 1, period), *after]
