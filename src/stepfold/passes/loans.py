"""Have a lowered graph fetch its borrowed weights itself, a loan at a time, as the offloader would.

A loan holds only the tensors that this graph reads. It is taken just before the first reader and ends after the last.
Once it is taken the next is announced, which lets an offloader with a stream of its own start copying.
"""

import operator
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from torch.fx import Graph, Node

from stepfold.graph import aten, emit, is_view, results, spec, substitute
from stepfold.graph.loans import Loan, borrowed
from stepfold.passes.dependence import fleeting


@dataclass
class _Span:
    weights: list[Any]  # the nodes that call `borrowed`
    last: Node

    @property
    def nbytes(self) -> int:
        return sum(spec(node).nbytes for node in self.weights)


def schedule_loans(graph: Graph) -> int:
    """It must come last: the nodes that it adds are for running, and other passes would take them for dead."""
    brief = fleeting(graph)
    for node in sorted(brief, reverse=True):  # A widened weight lives no longer than it must either.
        min(node.users, default=node.next).prepend(node)
    turns = defaultdict[Any, list[Node]](list)
    for node in sorted(graph.find_nodes(op="call_function", target=borrowed)):
        turns[node.args[2]].append(node)
    spans = _without_overlaps([_Span(weights, _last_reader(graph, weights, brief)) for weights in turns.values()])
    takes: list[Node] = []
    for span in spans:
        first = span.weights[0]
        wanted = [node.args[1] for node in span.weights]
        loan = emit(first, Loan, first.args[0], wanted, like=None)
        takes.append(emit(first, Loan.take, loan, like=None))
        emit(span.last.next, Loan.end, loan, like=None)
        for i, node in enumerate(span.weights):
            substitute(node, emit(node, operator.getitem, takes[-1], i, like=spec(node)))
    for take, following in pairwise(takes):
        take.append(following.all_input_nodes[0])
    return len(spans)


def _last_reader(graph: Graph, weights: list[Node], brief: set[Node]) -> Node:
    """Whatever is made from weights alone may share their memory, and so may a view."""
    readers, pending = set(weights), list(weights)
    while pending:
        node = pending.pop()
        if node in results(graph):
            copy = emit(graph.output_node(), aten.clone.default, node, like=spec(node))
            graph.output_node().replace_input_with(node, copy)
        fresh = [user for user in node.users if user not in readers]
        readers.update(fresh)
        pending += [user for user in fresh if user in brief or is_view(user)]
    return max(readers)


def _without_overlaps(spans: list[_Span]) -> list[_Span]:
    """Of two loans that must be out alone and are not, the smaller is left to be copied."""
    kept: list[_Span] = []
    for span in [span for span in spans if span.weights[0].args[3]]:
        if kept and kept[-1].last > span.weights[0]:
            # Even a copy takes a loan, so it is made before the other begins.
            smaller, kept[-1] = sorted([span, kept[-1]], key=lambda item: item.nbytes)
            for node in [node for node in smaller.weights if node > kept[-1].weights[0]]:
                kept[-1].weights[0].prepend(node)
        else:
            kept.append(span)
    return sorted([*kept, *(span for span in spans if not span.weights[0].args[3])], key=lambda span: span.weights[0])
