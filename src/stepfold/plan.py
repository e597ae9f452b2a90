"""A capture, rewritten and cut into parts, with a backend and a memory budget for each."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch

from stepfold import machine
from stepfold.accuracy import limit_for
from stepfold.capture import Capture
from stepfold.cost import work
from stepfold.graph import is_tensor, placeholders, source, spec, specialise
from stepfold.options import Options
from stepfold.passes import Rewrites
from stepfold.passes.dependence import Role
from stepfold.passes.frames import flatten_single_frames
from stepfold.passes.lora import merge_lora
from stepfold.passes.ranks import add_attention_axes
from stepfold.passes.simplify import merge_duplicates, remove_identities
from stepfold.passes.split import Part, split
from stepfold.tensors import text_digest

FIRST_CHOICE = "torch"


@dataclass
class Choice:
    """The backend that runs a part, and what is known about the others."""

    backend: str
    trials: dict[str, str] = field(default_factory=dict)
    runs: int = 0
    fastest: float = math.inf  # seconds for one run; the mean would count cold starts and a busy machine

    def count(self, seconds: float) -> None:
        self.runs += 1
        self.fastest = min(self.fastest, seconds)


class Plan:
    """`live` names the numbers that change too often to be treated as weights. `held` bytes are about to be freed."""

    def __init__(
        self, capture: Capture, roles: Mapping[str, Role], live: Collection[str], options: Options, held: int
    ) -> None:
        self.capture, self.roles, self.live, self.options = capture, dict(roles), frozenset(live), options
        graph = capture.graph()
        specs = [spec(node) for node in graph.nodes if is_tensor(node)]
        self.device = next((item.device for item in specs if item.device.type != "cpu"), torch.device("cpu"))
        self.limit = limit_for({item.dtype for item in specs})
        self._room = (machine.available(self.device) + held) // 2
        self.memory, self.skip = options.memory, options.skip  # Either is tightened if an engine fails.
        weight_bytes = Part("whole", graph).weight_bytes
        self.kept_bytes = min(
            self._room // 4, max(machine.KEPT_BYTES[self.memory], int(0.1 * self._share(weight_bytes)))
        )

        self.rewrites = Rewrites(options.skip, min(self._room, self._share(weight_bytes) + machine.FLOORS[self.memory]))
        self.rewrites.apply("remove_identities", remove_identities, graph)
        self.rewrites.apply("merge_duplicates", merge_duplicates, graph)
        self.rewrites.apply("attention_axes", add_attention_axes, graph)
        self.rewrites.apply("single_frame", flatten_single_frames, graph)
        numbers = {str(node.target) for node in placeholders(graph) if source(node) in ("argument", "attribute")}
        settled = {name for name in numbers - self.live if name.startswith("attribute")}
        self.rewrites.apply("merge_lora", merge_lora, graph, numbers - self.live, self.rewrites.budget, settled)
        self.settled = tuple(sorted(settled))
        for node in placeholders(graph):
            if node.target in settled:
                node.target = f"weight_{node.target}"

        guesses = {name: Role.TIMESTEP for name in numbers if name.startswith("attribute")} | self.roles
        self.parts = split(graph, {} if "reuse" in options.skip else guesses)
        self.step = self.parts[-1]
        self.reads = tuple(sorted({name for part in self.parts for name in part.reads if not name.startswith("value")}))
        self.choices = {part: self._recall(part) for part in self.parts}
        self.verdict: str | None = None  # why the original code is the better choice
        self.raced = False

    def budget(self, part: Part) -> int:
        """Return the bytes that a part's engine may take."""
        wanted = max(self._share(part.weight_bytes), machine.FLOORS[self.memory] // (1 if part is self.step else 4))
        return min(wanted, self._room * (part.weight_bytes + 1) // sum(item.weight_bytes + 1 for item in self.parts))

    def may_copy_weights(self, part: Part, nbytes: int) -> bool:
        return nbytes * machine.SHARES["default"] <= self.budget(part) + 1

    def work(self, sizes: Mapping[str, int]) -> list[int]:
        return [work(specialise(part.graph, sizes) if part.dynamic else part.graph) for part in self.parts]

    def work_per_step(self, roles: Mapping[str, Role], sizes: Mapping[str, int]) -> int:
        """Estimate the work of a typical call, if the inputs really have these roles."""
        missed = [any(name.startswith("input") and name not in roles for name in part.reads) for part in self.parts]
        return sum(amount for amount, runs in zip(self.work(sizes), [*missed[:-1], True], strict=True) if runs)

    def remember(self, part: Part) -> None:
        choice = self.choices[part]
        self.options.store.put_json(self._choice_key(part), [choice.backend, choice.trials])

    def _recall(self, part: Part) -> Choice:
        if self.options.backend != "auto":
            return Choice(self.options.backend)
        return Choice(*self.options.store.get_json(self._choice_key(part)) or [FIRST_CHOICE])

    def _choice_key(self, part: Part) -> str:
        return text_digest("choice", part.key, machine.describe(self.device), self.memory, sorted(self.options.skip))

    def _share(self, weight_bytes: int) -> int:
        return int(machine.SHARES[self.memory] * weight_bytes)
