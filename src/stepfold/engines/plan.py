"""A capture, rewritten and cut into parts, with a backend and a memory budget for each."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch

from stepfold.backends.profiles import Profile
from stepfold.base import machine
from stepfold.base.accuracy import limit_of
from stepfold.base.options import Options
from stepfold.base.tensors import text_digest
from stepfold.capture import Capture
from stepfold.graph import is_tensor, spec, specialise
from stepfold.graph.cost import work
from stepfold.passes import Rewrites
from stepfold.passes.dependence import Role
from stepfold.passes.portable import rewrite
from stepfold.passes.split import Part, split

# On a GPU, looking for equal inputs makes the host wait. A stage stops after this many calls with none.
PATIENCE = 32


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
        self.limit = limit_of(graph)
        self._room = (machine.available(self.device) + held) // 2
        self.memory, self.skip = options.memory, options.skip  # Either is tightened if an engine fails.
        weight_bytes = Part("whole", graph).weight_bytes
        self.kept_bytes = min(
            self._room // 4, max(machine.KEPT_BYTES[self.memory], int(0.1 * self._share(weight_bytes)))
        )

        self.rewrites = Rewrites(
            options.skip, min(self._room, int(machine.SHARES[self.memory] * weight_bytes) + self._floor())
        )
        self.settled = rewrite(graph, self.live, self.rewrites)

        guesses = {name: Role.TIMESTEP for name in self.live if name.startswith("attribute")} | self.roles
        self.parts = split(graph, {} if "reuse" in options.skip else guesses)
        self.step = self.parts[-1]
        self.reads = tuple(sorted({name for part in self.parts for name in part.reads if not name.startswith("value")}))
        self.choices = {part: self._recall(part) for part in self.parts}
        self.verdict: str | None = None  # why the original code is the better choice
        self.raced = False
        self.patience = 0 if self.roles else PATIENCE
        self._profiles: list[Profile] = []

    def budget(self, part: Part) -> int:
        """Return the bytes that a part's engine may take."""
        wanted = max(self._share(part.weight_bytes), self._floor() // (1 if part is self.step else 4))
        room = self._room * (part.weight_bytes + 1) // sum(item.weight_bytes + 1 for item in self.parts)
        return min(max(wanted, int(1.05 * part.narrow_bytes)), room)

    def allowance(self, copies: bool) -> int:
        """Return the bytes that the stage's engines may take together."""
        budgets = sum(map(self.budget, self.parts))
        return max(budgets, sum(part.weight_bytes for part in self.parts)) if copies else budgets

    def may_copy_weights(self, part: Part, nbytes: int) -> bool:
        plain = self.memory != "low" and nbytes <= 1.05 * part.weight_bytes and 1.1 * nbytes <= self._room
        return plain or nbytes <= self.budget(part)

    def profile(self, sizes: Mapping[str, int]) -> Profile:
        """Return a range of sizes that covers these."""
        found = next((item for item in self._profiles if item.covers(sizes)), None)
        if found is None:
            self._profiles.append(found := Profile.around(sizes, self.capture.size_guards))
        return found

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
        return Choice(*self.options.store.get_json(self._choice_key(part)) or [self.options.first_choice])

    def _choice_key(self, part: Part) -> str:
        return text_digest("choice", part.key, machine.describe(self.device), self.memory, sorted(self.options.skip))

    def _share(self, weight_bytes: int) -> int:
        wanted = machine.SHARES[self.memory] * weight_bytes
        if self.device.type == "cpu":
            return int(wanted)
        usual = machine.GPU_SHARE * weight_bytes
        return int(min(wanted, max(usual, min(2 * usual, machine.GPU_LOOP_BYTES) if self.roles else 0)))

    def _floor(self) -> int:
        return machine.FLOORS[self.memory if self.device.type == "cpu" else "low"]
