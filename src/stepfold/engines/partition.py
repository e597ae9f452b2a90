"""Run on a backend the operations that it has, and on torch the rest."""

from collections.abc import Callable

from stepfold.backends.base import Engine
from stepfold.errors import UnavailableError
from stepfold.graph import is_tensor, placeholders, source, spec
from stepfold.passes.segments import Segment, chain, cut, operations
from stepfold.passes.split import Part


def partitioned(load: Callable[[Part, str], Engine], part: Part, backend: str) -> Engine:
    """Load a part whole if the backend can. Otherwise try each kind of operation, and cut round those that fail."""
    try:
        return load(part, backend)
    except UnavailableError:
        raise
    except Exception as error:  # An exporter or a runtime lacks something.
        failure = error

    verdicts: dict[object, bool] = {}

    def supported(segment: Segment) -> bool:
        kind = tuple(
            (node.target if node.op != "placeholder" else None, is_tensor(node) and spec(node).dtype)
            for node in segment.graph.nodes
        )
        if kind not in verdicts:
            try:
                verdicts[kind] = bool(load(Part("trial", segment.graph), backend))
            except Exception:
                verdicts[kind] = False
        return verdicts[kind]

    position = {node: i for i, node in enumerate(operations(part.graph))}
    singles = cut(part.graph, range(len(position)))
    if len(singles) < 2 or len({*map(supported, singles)}) < 2:
        raise failure
    changes = [item for i, item in enumerate(singles) if i == 0 or supported(item) != supported(singles[i - 1])]
    steps = []
    for segment in cut(part.graph, [position[item.first] for item in changes[1:]]):
        leader = max(
            (item for item in changes if item is changes[0] or item.first <= segment.first), key=lambda x: x.first
        )
        engine = load(Part(part.name, segment.graph), backend if supported(leader) else "torch")
        steps.append((engine, [node for node in segment.reads if source(node) != "weight"], segment.gives))
    return chain(part.graph, [node for node in placeholders(part.graph) if source(node) != "weight"], steps)
