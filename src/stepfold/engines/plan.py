"""A recording's graph, rewritten and cut into parts. It never changes: new roles or a retreat make another plan."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch.fx import Graph

from stepfold.base import machine
from stepfold.base.accuracy import limit_for
from stepfold.base.options import Options
from stepfold.engines.budget import Budget
from stepfold.graph import is_opaque, is_tensor, placeholders, source, spec, specialise
from stepfold.graph.bodies import Body, bodies
from stepfold.graph.cost import flops, work
from stepfold.graph.exchanges import exchange
from stepfold.graph.guards import guard
from stepfold.passes import Rewrites
from stepfold.passes.dependence import Role, fleeting, is_stored, weights_only
from stepfold.passes.guards import defer_guards, fold_pinned
from stepfold.passes.loops import roll
from stepfold.passes.portable import rewrite
from stepfold.passes.recompose import recompose
from stepfold.passes.segments import Segment, cut, operations
from stepfold.passes.split import Part, split

_INDEXING = ("index", "embedding", "gather", "scatter", "take", "one_hot")
_ROUNDS_INPUT = re.compile("_int_mm|int8_linear|w4a4")
# Fewer bytes of weights stay in the processor's cache.
_MIN_FORESEEN = 2**23


@dataclass(frozen=True, eq=False)
class Plan:
    graph: Graph  # rewritten, and still whole
    roles: Mapping[str, Role]
    options: Options
    budget: Budget
    merged: tuple[str, ...]  # the numbers that it reads as weights
    passes: Mapping[str, int]
    limit: float  # on the error
    is_loop: bool = False  # It is of a whole sampling loop.
    is_remote: bool = False  # and on a GPU, where to look for repeated inputs is to wait, and a part is another launch
    guards: tuple[int, ...] = ()  # the number of the guard behind each element of its last result, if they are deferred

    @classmethod
    def of(cls, graph: Graph, roles: Mapping[str, Role], merge_numbers: bool, options: Options, held: int) -> "Plan":
        """Take over a graph. `held` bytes are about to be freed."""
        devices = (spec(node).device for node in graph.nodes if is_tensor(node))
        device = next((item for item in devices if item.type != "cpu"), torch.device("cpu"))
        whole, room = Part("whole", graph), (machine.available(device) + held) // 2
        budget = Budget(device, options.memory, room, bool(roles), frugal=whole.is_frugal)
        limit, rewrites = _limit(graph), Rewrites(options.skip, budget.for_rewrites(whole.weight_bytes))
        merged = rewrite(graph, merge_numbers, rewrites)
        budget = replace(budget, merges="merge_lora" in rewrites.counts)
        return cls(graph, roles, options, budget, merged, rewrites.counts, limit)

    @classmethod
    def of_loop(cls, graph: Graph, roles: Mapping[str, Role], remote: bool, options: Options, held: int) -> "Plan":
        """Take over the flat graph of a whole sampling loop."""
        recompose(graph)
        fold_pinned(graph)
        guards = defer_guards(graph) if remote else ()
        graph = roll(graph)
        plan = cls.of(graph, roles, False, options, held)
        limit, passes = plan.limit, Counter(plan.passes)
        for body, calls in bodies(graph).items():
            limit = max(limit, _limit(body.graph))
            rewrites = Rewrites(options.skip, plan.budget.for_rewrites(Part("step", body.graph).weight_bytes))
            rewrite(body.graph, False, rewrites)
            passes += rewrites.counts + Counter(whole_loop=calls)
        budget = replace(plan.budget, in_loop=True, merges="merge_lora" in passes)
        return replace(
            plan, budget=budget, passes=dict(passes), limit=limit, is_loop=True, is_remote=remote, guards=guards
        )

    def with_roles(self, roles: Mapping[str, Role]) -> "Plan":
        return replace(self, roles=roles, budget=replace(self.budget, in_loop=bool(roles) or self.is_loop))

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        numbers = {str(node.target): Role.TIMESTEP for node in placeholders(self.graph) if source(node) == "number"}
        reuses = self.roles and "reuse" not in self.options.skip and not self.is_remote
        # Only the torch backend runs a part for many timesteps at once.
        foresees = "schedule" not in self.options.skip and (self.options.starts_on == "torch" or self.budget.frugal)
        return tuple(split(self.graph, {**numbers, **self.roles} if reuses else {}, foresees))

    @cached_property
    def is_guarded(self) -> bool:
        """Tell whether a run can raise a GuardError."""
        return bool(self.guards or self.graph.find_nodes(op="call_function", target=guard))

    @cached_property
    def bodies(self) -> dict[Body, Part]:
        return {body: Part("body", body.graph) for body in bodies(self.step.graph)}

    @cached_property
    def stretches(self) -> list[tuple[Segment, Part | None]]:
        """The step, cut round its exchanges with other ranks if it has any. A stretch with layers in it is a part."""
        graph = self.step.graph
        starts = [i + after for i, node in enumerate(operations(graph)) if node.target is exchange for after in (0, 1)]
        segments = cut(graph, starts, weights_only(graph) | fleeting(graph)) if starts else []
        return [(item, Part("stretch", item.graph) if any(map(flops, item.graph.nodes)) else None) for item in segments]

    @cached_property
    def pieces(self) -> tuple[Part, ...]:
        """All that is loaded, and so shares the budget."""
        if self.stretches:
            return *(part for _, part in self.stretches if part), *self.parts[:-1]
        return *self.bodies.values(), *self.parts

    @cached_property
    def clocks(self) -> tuple[str, ...]:
        """The inputs that may be the timestep, if it pays to run the timestep part for all of a request's at once."""
        part = next((part for part in self.parts if part.name == "timestep"), None)
        if not part or "schedule" in self.options.skip or not (part.is_frugal or part.weight_bytes >= _MIN_FORESEEN):
            return ()
        return tuple(name for name in part.reads if self.roles.get(name) is Role.TIMESTEP)

    @property
    def step(self) -> Part:
        return self.parts[-1]

    @property
    def device(self) -> torch.device:
        return self.budget.device

    @cached_property
    def reads(self) -> tuple[str, ...]:
        return tuple(sorted({name for part in self.parts for name in part.reads if not name.startswith("value")}))

    @cached_property
    def kept_bytes(self) -> dict[str, int]:
        weights = sum(spec(node).nbytes for node in self.graph.nodes if is_stored(node))
        return {part.name: self.budget.for_results(weights, part.name) for part in self.parts}

    @cached_property
    def keeps_results(self) -> bool:
        return "reuse" not in self.options.skip and not self.is_remote and not any(map(is_opaque, self.graph.nodes))

    @cached_property
    def indexes(self) -> bool:
        """With weights other than the expected ones an index could be out of range, which a GPU does not survive."""
        names = {str(node.target) for node in self.step.graph.nodes if node.op == "call_function"}
        return any(word in name for name in names for word in _INDEXING)

    @cached_property
    def suits_any_size(self) -> bool:
        """Tell whether the torch backend is as fast with dynamic sizes: on the CPU, with at most a patch embedding."""
        return self.device.type == "cpu" and sum("conv" in str(node.target) for node in self.graph.nodes) <= 1

    def work(self, sizes: Mapping[str, int]) -> list[int]:
        return [work(specialise(part.graph, sizes) if part.dynamic else part.graph) for part in self.parts]

    def work_per_step(self, roles: Mapping[str, Role], sizes: Mapping[str, int]) -> int:
        """Estimate the work of a typical call, if the inputs really have these roles."""
        missed = [any(name.startswith("input") and name not in roles for name in part.reads) for part in self.parts]
        return sum(amount for amount, runs in zip(self.work(sizes), [*missed[:-1], True], strict=True) if runs)


def _limit(graph: Graph) -> float:
    """TF32, which torch allows in convolutions by default, is as coarse as fp16."""
    brief, (convolutions, products) = fleeting(graph), machine.tf32()  # Weights are widened bit for bit.
    nodes = [node for node in graph.nodes if is_tensor(node) and node not in brief]
    nodes = [node for node in nodes if not (is_stored(node) and brief.issuperset(node.users))]
    heavy = [n for n in nodes if spec(n).device.type == "cuda" and spec(n).dtype is torch.float32 and flops(n)]
    coarse = any(convolutions if "conv" in str(node.target) else products for node in heavy)
    dtypes = {spec(node).dtype for node in nodes} | ({torch.float16} if coarse else set())
    # Where a layer rounds its input to a byte, the least difference before it can become one whole step.
    computed = [node for node in nodes if not is_stored(node)]
    rounds = any("float8" in str(spec(node).dtype) or _ROUNDS_INPUT.search(str(node.target)) for node in computed)
    return limit_for(dtypes | ({torch.bfloat16} if rounds else set()))
