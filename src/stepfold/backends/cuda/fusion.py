"""Run each chain of elementwise operations, norms and rotations as one kernel.

Going through the graph in order, an operation joins the groups that it reads if their shapes agree. A group closes when
anything else reads it, so it can run where its last member stood. Each value is rounded to its own type, as in eager.
"""

import operator
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from stepfold.backends.cuda.formulas import TYPES, Formula, formula
from stepfold.backends.cuda.kernels.rows import fused
from stepfold.graph import emit, spec
from stepfold.passes.dependence import weights_only

# One operation on fewer values than this is no slower in ATen, and not worth a compile.
MIN_LONE_VALUES = 2**17
_MAX_MEMBERS = 48


@dataclass(eq=False)
class _Group:
    members: dict[Node, Formula]
    shape: tuple[int, ...]
    axis: int | None
    open: bool = True

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(1 if i == self.axis else size for i, size in enumerate(self.shape))


def fuse_rows(graph: Graph) -> int:
    fixed = weights_only(graph)
    groups: dict[Node, _Group] = {}
    for node in graph.nodes:
        read = list(dict.fromkeys(groups[item] for item in node.all_input_nodes if item in groups))
        found = None if node in fixed else formula(node)
        if found:
            group = _Group({node: found}, spec(node if found.axis is None else found.inputs[0]).shape, found.axis)
            for other in read:
                if other.open and not other.members.keys().isdisjoint(found.inputs):
                    _absorb(group, other, node)
            groups.update(dict.fromkeys(group.members, group))
        for other in read:
            other.open = False
    worthy = [
        group
        for group in dict.fromkeys(groups.values())
        if len(group.members) > 1 or torch.Size(group.shape).numel() >= MIN_LONE_VALUES
    ]
    replaced: dict[Node, Node] = {}
    for group in sorted(worthy, key=lambda group: max(group.members)):
        _replace(group, replaced)
    return sum(len(group.members) for group in worthy)


def _absorb(group: _Group, other: _Group, node: Node) -> None:
    """Add an earlier group to the one that `node` has just started, if one kernel can compute both."""
    if len(group.members) + len(other.members) > _MAX_MEMBERS:
        return
    if other.shape == group.shape:
        if None not in (group.axis, other.axis) and group.axis != other.axis:
            return
    elif other.axis is not None:
        if group.axis is not None or group.shape != other.row_shape or len(group.members) > 1:
            return
        group.shape = other.shape  # The node works on what the rows were reduced to.
    elif any(user is not node and user not in other.members for item in other.members for user in item.users):
        return  # Smaller values are recomputed for each row, so nothing else can be given them.
    group.axis = other.axis if group.axis is None else group.axis
    group.members |= other.members


def _replace(group: _Group, replaced: dict[Node, Node]) -> None:
    members = sorted(group.members)
    inputs = list(dict.fromkeys(x for node in members for x in group.members[node].inputs if x not in group.members))
    outputs = [node for node in members if any(user not in group.members for user in node.users)]
    names = {node: f"x{i}" for i, node in enumerate(inputs)} | {node: f"v{i}" for i, node in enumerate(members)}
    body = []
    for node in members:
        found, dtype = group.members[node], spec(node).dtype
        operands = {key: names[x] if isinstance(x, Node) else f"({float(x)!r})" for key, x in found.operands.items()}
        rounding = f".to({TYPES[dtype]}).to(tl.float32)" if dtype.itemsize == 2 else ""
        body.append(f"{names[node]} = ({found.text.format_map(operands)}){rounding}")
    body += [f"y{i} = {names[node]}" for i, node in enumerate(outputs)]
    results = [(spec(node).shape, spec(node).dtype) for node in outputs]
    tensors = [replaced.get(node, node) for node in inputs]
    call = emit(members[-1], fused, tuple(body), group.shape, group.axis, results, *tensors, like=None)
    for i, node in enumerate(outputs):
        replaced[node] = emit(members[-1], operator.getitem, call, i, like=spec(node))
        node.replace_all_uses_with(replaced[node], lambda user: user not in group.members)
