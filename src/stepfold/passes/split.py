"""Cut a graph by how often each part must run.

The conditioning part reads no timestep and no sample; the timestep part reads no conditioning and no sample; the step
part is the rest. Each computes for itself whatever it needs from the weights. Asserting operations stay in the step,
in their order.

Most transformers add a summary of the prompt to the timestep, and give the sum to modulation layers that hold a third
of their weights. If asked, the timestep part takes those layers too, and so reads that conditioning.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from torch.fx import Graph, Node

from stepfold.base.tensors import text_digest
from stepfold.graph import ancestors, duplicate, extract, is_foreign, is_sealed, is_tensor, placeholders, source, spec
from stepfold.graph.cost import flops, weight_count
from stepfold.graph.serial import to_json
from stepfold.passes.dependence import Role, fleeting, frontier, is_computed, is_packed, label, weights_only

_FEW_ROWS, _MODULATION_SHARE = 16, 0.05


@dataclass(frozen=True, eq=False)
class Part:
    name: str
    graph: Graph
    gives: tuple[str, ...] = ()  # the step part's names for this part's results
    narrow_bytes: int = 0  # narrow copies of weights, which must fit its budget

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """Its placeholders other than weights, in order."""
        return tuple(str(node.target) for node in placeholders(self.graph) if source(node) != "weight")

    @cached_property
    def weight_bytes(self) -> int:
        return sum(spec(node).nbytes for node in placeholders(self.graph) if source(node) == "weight")

    @cached_property
    def folded_bytes(self) -> int:
        """The size of what it computes from weights alone."""
        fixed = weights_only(self.graph)
        folded = frontier(fixed, [node for node in self.graph.nodes if node not in fixed])
        return sum(spec(node).nbytes for node in folded if is_computed(node))

    @cached_property
    def is_frugal(self) -> bool:
        """Tell whether it works on packed or borrowed weights."""
        brief = fleeting(self.graph)
        fixed = brief | weights_only(self.graph) if brief else brief
        unpacks = any(is_foreign(node) and any(map(is_packed, node.all_input_nodes)) for node in self.graph.nodes)
        return unpacks or any(not fixed.issuperset(node.users) for node in brief)

    @cached_property
    def needs_torch(self) -> str | None:
        """Say why no other backend will do, if that is so."""
        if any(map(is_sealed, self.graph.nodes)):
            return "it cannot call the layers that branch on values"
        return "it would copy packed or streamed weights" if self.is_frugal else None

    @cached_property
    def dynamic(self) -> bool:
        return any(is_tensor(node) and not spec(node).static for node in self.graph.nodes)

    @cached_property
    def key(self) -> str:
        return text_digest(to_json(self.graph))


def split(graph: Graph, roles: Mapping[str, Role], modulation: bool = False) -> list[Part]:
    """Return the parts that have work to do. The step part is always there, and last."""
    labels = label(graph, roles)
    labels |= dict.fromkeys(_modulation(labels) if modulation else (), Role.TIMESTEP)
    groups = {
        "conditioning": (Role.SIZES, Role.CONDITIONING, Role.CONDITIONING | Role.SIZES),
        "timestep": (Role.TIMESTEP, Role.TIMESTEP | Role.SIZES),
    }
    hoisted = {role for group in groups.values() for role in group}
    step = [node for node, role in labels.items() if role and role not in hoisted]
    parts: list[Part] = []
    given: dict[Node, str] = {}
    for name, group in groups.items():
        inside = {node for node, role in labels.items() if role in group}
        # A size that depends on data would be unknown to the step's runtime.
        kept = [node for node in frontier(inside, step) if is_computed(node) and None not in spec(node).shape]
        if kept:
            names = tuple(f"value_{len(given) + i}" for i in range(len(kept)))
            given |= dict(zip(kept, names, strict=True))
            parts.append(Part(name, extract(kept, {}), names))
    return [*parts, Part("step", duplicate(graph, given))]


def _modulation(labels: Mapping[Node, Role]) -> set[Node]:
    """Return the layers on a few rows that read the prompt and the timestep, and what leads to them, if they matter."""
    mixed = {node for node, role in labels.items() if role & ~Role.SIZES == Role.CONDITIONING | Role.TIMESTEP}
    sizes = {node: weight_count(node) for node in labels if labels[node]} if mixed else {}
    dear: set[Node] = set()
    for node, size in sizes.items():
        if flops(node) > 2 * _FEW_ROWS * size or not dear.isdisjoint(node.all_input_nodes):
            dear.add(node)
    layers = [node for node in mixed - dear if sizes[node]]
    worthwhile = sum(map(sizes.__getitem__, layers)) >= _MODULATION_SHARE * sum(sizes.values())
    return ancestors(layers) & mixed if worthwhile else set()
