"""A loop's repeated step, as a graph that another graph calls many times."""

from collections import Counter
from collections.abc import Sequence

from torch import Tensor
from torch.fx import Graph

from stepfold.graph.function import to_function


class Body:
    """Graph operation: run `graph`.

    A call's first argument is a `bundle` of the graph's weights, and the others are for its other placeholders.
    Those named `value` are the same at every call, and those named `input` differ. Passes may leave some unread.
    """

    __name__ = __qualname__ = "body"

    def __init__(self, graph: Graph) -> None:
        self.graph, self.names = graph, _names(graph)  # of all that a call gives it, the weights first

    def __call__(self, weights: Sequence[Tensor], *values: Tensor) -> Sequence[Tensor]:
        given = dict(zip(self.names, (*weights, *values), strict=True))
        return to_function(self.graph)(*map(given.__getitem__, _names(self.graph)))


def _names(graph: Graph) -> list[str]:
    return [str(node.target) for node in graph.find_nodes(op="placeholder")]


def bundle(*weights: Tensor) -> Sequence[Tensor]:
    """Graph operation: a body's weights. Whoever counts or watches the calling graph's weights then finds them."""
    return weights


def bodies(graph: Graph) -> Counter[Body]:
    """Count the calls of each body."""
    return Counter(node.target for node in graph.nodes if type(node.target) is Body)
