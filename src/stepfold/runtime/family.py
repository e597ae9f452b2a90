"""The captures and plans for calls that differ only in their sizes and numbers."""

from collections.abc import Callable, Collection, Mapping

import torch

from stepfold import __version__
from stepfold.base.calls import Call
from stepfold.base.options import Options
from stepfold.base.tensors import text_digest
from stepfold.capture import Capture
from stepfold.engines.plan import Plan
from stepfold.passes.dependence import Role
from stepfold.runtime.roles import CALLS_TO_LEARN, WINDOW, History

MAX_CAPTURES = 16
_MAX_REVISIONS = 4
# New roles must save this share of a step to be worth another plan.
_WORTH_REVISING = 0.02


class Family:
    def __init__(self, identity: object, call: Call, options: Options, roles: dict[str, Role] | None) -> None:
        """`roles` are those of the same calls before the stage changed, if there were any."""
        self._options = options
        self._key = text_digest("captures", __version__, torch.__version__, identity)
        captures, saved = options.store.get_json(self._key) or ([], None)
        self.captures = [Capture.from_json(item) for item in captures]
        self.stored = set(self.captures)  # made by another process, perhaps from other code
        self.roles = roles if saved is None else {name: Role(value) for name, value in saved.items()}
        self.history = History(call, wanted="reuse" not in options.skip)
        self.plans: dict[Capture, Plan] = {}
        self.failures = 0
        self.unfit: str | None = None  # why no call of this family can have an engine
        self.is_loop = False
        self._revisions = 0
        self._proposed: Mapping[str, Role] | None = None
        self._rejected: Mapping[str, Role] | None = None

    @property
    def is_learning(self) -> bool:
        """Where a second plan would mean a second build, a stage that seems to sit in a loop is watched first."""
        builds = (self._options.first_choice if self._options.backend == "auto" else self._options.backend) != "torch"
        return builds and self.roles is None and self.history.suggests_loop and self.history.count < CALLS_TO_LEARN

    def find(self, call: Call, numbers: Mapping[str, float]) -> Capture | None:
        fitting = (item for item in self.captures if item.bind(call.tensors) is not None and item.accepts(numbers))
        return next(fitting, None)

    def refusals(self, call: Call) -> int:
        """Count the captures that hold for this call's sizes; if none was found, its numbers are why."""
        return sum(item.bind(call.tensors) is not None for item in self.captures if item not in self.stored)

    def varying_dimensions(self, call: Call) -> list[tuple[int, int]]:
        """Return the (tensor, dimension) pairs that have been seen with another size."""
        found = set()
        for item in self.captures:
            if len(item.shapes) != len(call.tensors):  # An export's example has no tensor in two places.
                continue
            for i, (shape, tensor) in enumerate(zip(item.shapes, call.tensors, strict=True)):
                differing = {d for d, size in enumerate(shape) if size != tensor.shape[d]}
                picture = {len(shape) - 2, len(shape) - 1} if len(shape) >= 4 else set()
                found |= {(i, d) for d in differing | (picture if differing & picture else set())}
        return sorted(found)

    def add(self, capture: Capture) -> None:
        self.captures.append(capture)
        if len(self.captures) > MAX_CAPTURES:
            self.discard(self.captures[0])
        self._save()

    def discard(self, capture: Capture) -> None:
        self.captures.remove(capture)
        self.plans.pop(capture, None)

    def plan(self, capture: Capture, live: Collection[str], held: int) -> Plan:
        if self.roles is None:
            self.roles = self.history.roles() or {}
            self._save()
        if not self.is_current(self.plans.get(capture), live):
            self.plans[capture] = Plan(capture, self.roles, live, self._options, held)
        return self.plans[capture]

    def is_current(self, plan: Plan | None, live: Collection[str]) -> bool:
        return (
            plan is not None and self.plans.get(plan.capture) is plan and plan.roles == self.roles and plan.live == live
        )

    def review_roles(self, plan: Plan, sizes: Mapping[str, int], held: Callable[[], int]) -> None:
        """Now and then, see whether the latest calls show a better way to cut the graph."""
        count = self.history.count
        first = count == CALLS_TO_LEARN and not self.roles
        if self.history.is_closed or not (first or count % (WINDOW // 2) == 0) or self._revisions >= _MAX_REVISIONS:
            return
        previous, roles = self._proposed, self.history.roles()
        self._proposed = roles
        if roles is None or roles == self.roles or not (first or roles == previous) or roles == self._rejected:
            return
        other = Plan(plan.capture, roles, plan.live, self._options, held())
        worth = 0 if first and self.history.suggests_loop else _WORTH_REVISING
        if other.work_per_step(roles, sizes) >= (1 - worth) * plan.work_per_step(roles, sizes):
            self._rejected = roles
            return
        self.roles, self.plans = roles, {plan.capture: other}
        self._revisions += 1
        self._save()

    def _save(self) -> None:
        roles = None if self.roles is None else {name: role.value for name, role in self.roles.items()}
        self._options.store.put_json(self._key, [[item.to_json() for item in self.captures], roles], "graphs")
