"""Take a loop's steps out of a graph that calls bodies, as one graph for a runtime to repeat.

A *step* here is all that depends on the bodies, from one call of the main body to the next. Steps that are alike read
three kinds of value from outside: the same one, a result of an earlier step, and one of their own from a table.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from stepfold.graph import add_placeholder, ancestors, aten, emit, is_tensor, prune, results, spec, substitute
from stepfold.graph.bodies import Body, bodies
from stepfold.passes.dependence import weights_only

# Guidance and solvers of higher order call the network up to this often in a step.
_MAX_CALLS = 4
_MIN_STEPS = 2

Column = tuple[Node, ...]  # a node for each step


@dataclass
class Steps:
    """The outer graph gives the lists' values as its last results, and takes the `kept` ones as placeholders.

    `graph` reads `same_i`, a flat `state_i` and `row_i`. It gives the next states, then what is kept from every step.
    """

    count: int
    graph: Graph = field(default_factory=Graph)
    same: list[Node] = field(default_factory=list)
    states: list[Node] = field(default_factory=list)  # their first values
    tables: list[Node] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)


def take_steps(graph: Graph) -> Steps | None:
    """Afterwards no graph calls a body. Steps that cannot be taken are written out one after another."""
    runs = (_longest_run(graph, calls) for calls in range(1, _MAX_CALLS + 1) if bodies(graph))
    steps = None
    for run in sorted(runs, key=lambda run: -sum(map(len, run))):
        if len(run) >= _MIN_STEPS and (steps := _cut(graph, run)):
            _inline(steps.graph)
            break
    _inline(graph)
    return steps


def _longest_run(graph: Graph, calls: int) -> list[list[Node]]:
    """Return steps in a row that are alike. The last may stop early, as where a solver's final update differs."""
    counts = bodies(graph)
    main, seen = max(counts, key=lambda body: counts[body] * len(body.graph.nodes)), 0
    steps, later = list[list[Node]](), set[Node]()
    for node in graph.nodes:
        if node.target is main:
            steps += [] if seen % calls else [[]]
            seen += 1
        if steps and node.op != "output" and (type(node.target) is Body or not later.isdisjoint(node.all_input_nodes)):
            steps[-1].append(node)
            later.add(node)
    forms = list(map(_form, steps))
    alike = max((list(group) for _, group in groupby(range(len(steps)), forms.__getitem__)), key=len)
    run = steps[alike[0] : alike[-1] + 1]
    if (after := alike[-1] + 1) < len(steps):
        pairs = enumerate(zip(forms[alike[0]], forms[after], strict=False))
        last = steps[after][: next((i for i, (a, b) in pairs if a != b), min(len(run[0]), len(steps[after])))]
        while any(not is_tensor(node) and not set(last).issuperset(node.users) for node in last):
            last.pop()
        run += [last] if last else []
    return run


def _form(step: Sequence[Node]) -> list[Any]:
    places = {node: f"%{i}" for i, node in enumerate(step)}
    return [
        (node.target, repr(map_arg((node.args, node.kwargs), lambda x: places.get(x) or x.meta.get("spec"))))
        for node in step
    ]


def _reads(node: Node) -> list[Node]:
    found: list[Node] = []
    map_arg((node.args, node.kwargs), found.append)
    return found


def _cut(graph: Graph, run: list[list[Node]]) -> Steps | None:
    places = {node: (k, i) for k, step in enumerate(run) for i, node in enumerate(step)}
    reads = [list(zip(*(_reads(step[i]) for step in run if i < len(step)), strict=True)) for i in range(len(run[0]))]
    outside = dict.fromkeys(column for columns in reads for column in columns if column[0] not in places)
    fixed, carried, tables, same = weights_only(graph), dict[Column, int | Column](), list[Column](), list[Column]()
    for column in outside:
        lag, index = sum(node not in places for node in column), places.get(column[-1], (0, -1))[1]
        if lag == len(column):
            (same if len(set(column)) == 1 else tables).append(column)
        elif all(places.get(node) == (k, index) for k, node in enumerate(column[lag:])):
            for i in range(lag):  # A multistep solver's earlier results move up by one at each step.
                carried[column[i:]] = index if i == lag - 1 else column[i + 1 :]
        else:
            return None
    leaving = [node for node in places if any(user not in places for user in node.users)]
    passed = [column[0] for column in (*carried, *tables, *(item for item in same if item[0] not in fixed))]
    if not all(map(is_tensor, (*leaving, *passed))):
        return None

    steps = Steps(len(run))
    inner, found, copies = steps.graph, dict[Column, Node](), dict[Node, Node]()
    constants = sorted(ancestors(column[0] for column in same if column[0] in fixed))
    same = [column for column in same if column[0] not in fixed]
    for kind, columns in (("same", same), ("state", carried), ("row", tables)):
        found |= {column: add_placeholder(inner, f"{kind}_{i}", spec(column[0])) for i, column in enumerate(columns)}
    for node in sorted(constants, key=lambda node: node.op != "placeholder"):
        copies[node] = inner.node_copy(node, copies.__getitem__)
    for node, columns in zip(run[0], reads, strict=True):
        given = iter([found.get(column) or copies[column[0]] for column in columns])
        copies[node] = inner.node_copy(node, lambda _, given=given: next(given))  # type: ignore[misc]
    kept = sorted({places[node][1] for node in leaving})
    inner.output(tuple(copies[run[0][x]] if isinstance(x, int) else found[x] for x in (*carried.values(), *kept)))

    output, first = graph.output_node(), next(node for node in graph.nodes if node.op != "placeholder")
    steps.states = [_flat(output, column[0]) for column in carried]
    _flatten_states(inner, [found[column] for column in carried])
    steps.same, steps.kept = [column[0] for column in same], [f"kept_{i}" for i in range(len(kept))]
    for column in tables:
        rows, like = [*column, column[-1]][: len(run)], spec(column[0])
        steps.tables.append(emit(output, aten.stack.default, rows, like=like.reshaped(len(run), *like.shape)))
    output.args = ((*results(graph), *steps.same, *steps.states, *steps.tables),)
    with graph.inserting_before(first):
        likes = [spec(run[0][i]).reshaped(len(run), *spec(run[0][i]).shape) for i in kept]
        given_back = dict(zip(kept, map(partial(add_placeholder, graph), steps.kept, likes), strict=True))
    for node in leaving:
        k, i = places[node]
        node.replace_all_uses_with(emit(node, aten.select.int, given_back[i], 0, k, like=spec(node)))
    prune(graph)
    return steps


def _flat(before: Node, node: Node) -> Node:
    return emit(before, aten.reshape.default, node, [spec(node).numel], like=spec(node).reshaped(spec(node).numel))


def _flatten_states(graph: Graph, states: Sequence[Node]) -> None:
    """TensorRT cannot build a loop in which one state is a transposed view of another."""
    output, given = graph.output_node(), results(graph)
    output.args = ((*(_flat(output, node) for node in given[: len(states)]), *given[len(states) :]),)
    start = next(node for node in graph.nodes if node.op != "placeholder")
    for node in states:
        users, shaped = list(node.users), emit(start, aten.reshape.default, node, spec(node).shape, like=spec(node))
        for user in users:
            user.replace_input_with(node, shaped)
        node.meta["spec"] = spec(node).reshaped(spec(node).numel)


def _inline(graph: Graph) -> None:
    for call in [node for node in graph.nodes if type(node.target) is Body]:
        body, (bundle, *values) = call.target, call.args
        given, copies = dict(zip(body.names, (*bundle.args, *values), strict=True)), dict[Node, Node]()
        with graph.inserting_before(call):
            for node in body.graph.nodes:
                if node.op != "output":
                    is_input = node.op == "placeholder"
                    copies[node] = given[node.target] if is_input else graph.node_copy(node, copies.__getitem__)
        for user in list(call.users):
            substitute(user, copies[results(body.graph)[user.args[1]]])
    prune(graph)
