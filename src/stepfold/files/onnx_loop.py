"""Write a graph that calls bodies as one ONNX model, whose steps are a `Loop`. Each weight is in it once."""

from collections.abc import Callable, Mapping, Sequence

import onnx
from onnx import TensorProto, helper
from torch import Tensor
from torch.fx import Graph, Node

from stepfold.backends.base import Folded
from stepfold.backends.onnx_reading import all_nodes
from stepfold.backends.reexport import to_onnx
from stepfold.files.steps import Steps, take_steps
from stepfold.graph import placeholders, results, source, substitute
from stepfold.passes import Rewrites
from stepfold.passes.portable import rewrite

_LOOP = "loop/"


def to_model(
    graph: Graph, fold: Callable[[Graph], Folded], titles: Mapping[str, str], outputs: Sequence[str]
) -> tuple[onnx.ModelProto, dict[str, Tensor]]:
    """Take over a graph. Return a model whose weights are inputs, and those, named after their values."""
    constants: dict[str, Tensor] = {}

    def convert(part: Graph, names: Sequence[str]) -> onnx.ModelProto:
        rewrite(part, False, Rewrites())
        folded = fold(part)
        renamed = {f"constant_{i}": f"weight_{key}" for i, key in enumerate(folded.identity)}
        _merge_inputs(folded.graph, renamed)
        constants.update({renamed[name]: value for name, value in folded.constants().items()})
        others = [str(node.target) for node in placeholders(folded.graph) if source(node) != "constant"]
        renamed |= {name: titles.get(name, _LOOP + name) for name in others}
        return onnx.load_from_string(to_onnx(folded.graph, {}, renamed, names))

    if (steps := take_steps(graph)) is None:
        model = convert(graph, outputs)
    else:
        lists = {"same": steps.same, "first": steps.states, "table": steps.tables}
        model = convert(graph, [*outputs, *(name for kind, nodes in lists.items() for name in _names(kind, nodes))])
        _join(model, convert(steps.graph, _names("next", results(steps.graph))), steps, len(outputs))
    order = {name: i for i, name in enumerate(titles.values())}
    model.graph.input.sort(key=lambda item: order.get(item.name, len(order)))
    return model, constants


def _merge_inputs(graph: Graph, names: Mapping[str, str]) -> None:
    first: dict[str, Node] = {}
    for node in placeholders(graph):
        if node.target in names and first.setdefault(names[str(node.target)], node) is not node:
            substitute(node, first[names[str(node.target)]])


def _names(kind: str, items: Sequence[object]) -> list[str]:
    return [f"{_LOOP}{kind}_{i}" for i in range(len(items))]


def _join(model: onnx.ModelProto, step: onnx.ModelProto, steps: Steps, outputs: int) -> None:
    """The outer model's last outputs go into the loop, and its `kept` inputs come out of it."""
    outer, firsts = model.graph, _names("first", steps.states)
    types = {item.name: item.type for item in outer.output}
    inner = onnx.compose.add_prefix_graph(step.graph, f"{_LOOP}step/", rename_inputs=False)
    counter = helper.make_tensor_value_info(f"{_LOOP}index", TensorProto.INT64, [])
    going, going_on = (helper.make_tensor_value_info(_LOOP + name, TensorProto.BOOL, []) for name in ("go", "go_on"))
    states = [
        helper.make_value_info(*pair)
        for pair in zip(_names("state", firsts), map(types.__getitem__, firsts), strict=True)
    ]
    rows = zip(_names("table", steps.tables), _names("row", steps.tables), strict=True)
    nodes = [helper.make_node("Gather", [table, counter.name], [row], row) for table, row in rows]
    always = helper.make_tensor("", TensorProto.BOOL, [], [True])  # TensorRT cannot read a condition that is left out.
    nodes += [helper.make_node("Constant", [], [going_on.name], going_on.name, value=always), *inner.node]
    body = helper.make_graph(nodes, "step", [counter, going, *states], [going_on, *inner.output], inner.initializer)

    kept, count = [_LOOP + name for name in steps.kept], f"{_LOOP}count"
    outer.initializer.append(helper.make_tensor(count, TensorProto.INT64, [], [steps.count]))
    loop = helper.make_node("Loop", [count, "", *firsts], [*_names("last", firsts), *kept], "loop", body=body)
    before, after, late = list[onnx.NodeProto](), list[onnx.NodeProto](), set(kept)
    for node in outer.node:
        waits = any(not late.isdisjoint(item.input) for item in all_nodes([node]))
        (after if waits else before).append(node)
        late.update(node.output if waits else ())
    inputs = [item for item in outer.input if item.name not in kept]
    given = [*(item for item in outer.input if item.name in kept), *outer.output[outputs:], *outer.value_info]
    described = {item.name: item for item in given}.values()
    joined = helper.make_graph([*before, loop, *after], "policy", inputs, outer.output[:outputs], outer.initializer)
    joined.value_info.extend(described)
    outer.CopyFrom(joined)
    known = {(item.domain, item.name) for item in model.functions}
    model.functions.extend(item for item in step.functions if (item.domain, item.name) not in known)
    versions = {item.domain: item.version for item in model.opset_import}
    versions |= {item.domain: max(item.version, versions.get(item.domain, 0)) for item in step.opset_import}
    model.ClearField("opset_import")
    model.opset_import.extend(helper.make_opsetid(*pair) for pair in versions.items())
