"""Run each chain of elementwise operations, norms and rotations as one kernel.

Going through the graph in order, an operation joins the groups that it reads if their shapes agree. A group closes when
anything else reads it, so it can run where its last member stood. Each value is rounded to its own type, as in eager.
Last, groups of one shape that read the same tensor, such as a query's and a key's rotation, share a kernel.
"""

import math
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
# Two groups with longer rows would need too many registers.
_MAX_SHARED_WIDTH = 2048


@dataclass(eq=False)
class _Group:
    members: dict[Node, Formula]
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    open: bool = True

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(1 if i in self.axes else size for i, size in enumerate(self.shape))

    @property
    def inputs(self) -> list[Node]:
        read = (item for node in sorted(self.members) for item in self.members[node].inputs)
        return list(dict.fromkeys(item for item in read if item not in self.members))

    def allows(self, axes: tuple[int, ...]) -> bool:
        """Tell whether its rows can be made to lie along these axes."""
        reduces = any(item.reduces for item in self.members.values())
        return self.axes in (axes, ()) or (self.axes == axes[-1:] and not reduces)


def fuse_rows(graph: Graph) -> int:
    fixed = weights_only(graph)
    groups: dict[Node, _Group] = {}
    for node in graph.nodes:
        read = list(dict.fromkeys(groups[item] for item in node.all_input_nodes if item in groups))
        found = None if node in fixed else formula(node)
        if found:
            group = _Group({node: found}, spec(found.inputs[0] if found.axes else node).shape, found.axes)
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
    count = sum(len(group.members) for group in worthy)
    for group in _with_siblings(sorted(worthy, key=lambda group: max(group.members))):
        _replace(group, replaced)
    return count


def _absorb(group: _Group, other: _Group, node: Node) -> None:
    """Add an earlier group to the one that `node` has just started, if one kernel can compute both."""
    if len(group.members) + len(other.members) > _MAX_MEMBERS:
        return
    axes = max(group.axes, other.axes, key=len)
    if other.shape == group.shape:
        if not (group.allows(axes) and other.allows(axes)):
            return
    elif other.axes:
        if group.axes or group.shape != other.row_shape or len(group.members) > 1:
            return
        group.shape = other.shape  # The node works on what the rows were reduced to.
    elif any(user is not node and user not in other.members for item in other.members for user in item.users):
        return  # Smaller values are recomputed for each row, so nothing else can be given them.
    group.axes = axes
    group.members |= other.members


def _with_siblings(groups: list[_Group]) -> list[_Group]:
    """Merge groups, which come in the order of their last members, into later ones that nothing keeps them from."""
    latest: dict[tuple[object, ...], _Group] = {}
    merged: set[_Group] = set()
    for group in groups:
        other = latest.get(kind := (group.shape, group.axes))
        latest[kind] = group
        if not other or math.prod(group.shape[i] for i in group.axes) > _MAX_SHARED_WIDTH:
            continue
        last, shared = max(group.members), not set(group.inputs).isdisjoint(other.inputs)
        unread = all(user in other.members or user > last for node in other.members for user in node.users)
        if shared and unread and len(group.members) + len(other.members) <= _MAX_MEMBERS:
            group.members |= other.members
            merged.add(other)
    return [group for group in groups if group not in merged]


def _replace(group: _Group, replaced: dict[Node, Node]) -> None:
    members, inputs = sorted(group.members), group.inputs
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
    call = emit(members[-1], fused, tuple(body), group.shape, group.axes, results, *tensors, like=None)
    for i, node in enumerate(outputs):
        replaced[node] = emit(members[-1], operator.getitem, call, i, like=spec(node))
        node.replace_all_uses_with(replaced[node], lambda user: user not in group.members)
