"""Guess each input's role from how it has changed. A wrong guess costs time, never a result."""

from collections import deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import pairwise

from stepfold.base.calls import Call
from stepfold.base.options import Options
from stepfold.base.tensors import text_digest
from stepfold.capture.recording import Recording
from stepfold.passes.dependence import Role
from stepfold.runtime import readback
from stepfold.runtime.run import Route

# Guidance that alternates two prompts shows its pattern by the third call.
CALLS_TO_LEARN = 3
WINDOW = 16
_MAX_REVISIONS = 4
# A recording with this many steps starts from a guess, since a second plan would be felt.
LONG = 1500
# New roles must save this share of a step to be worth another plan.
_WORTH_REVISING = 0.02


class Roles:
    """The roles of the inputs other than the sample, for calls whose tensors have the same ranks and types."""

    def __init__(self, call: Call, options: Options, fixed: Mapping[str, Role] | None = None) -> None:
        self.current, self._store = fixed, options.store
        self._scalar = scalars(call)
        self._remote = list(map(readback.is_remote, call.tensors))
        # To read a timestep on a GPU costs more than its part saves, unless that fetches or widens weights.
        self._unread = self._remote
        self.suggest_loop = (any(self._scalar) or bool(call.numbers)) and not all(self._scalar)
        self._open = fixed is None and len(call.tensors) > 1 and "reuse" not in options.skip
        self._rows: deque[list[Hashable]] = deque(maxlen=WINDOW)
        self._count = self._revisions = 0
        self._guessed = False  # The current roles have not been observed.
        self._proposed: Mapping[str, Role] | None = None
        self._rejected: Mapping[str, Role] | None = None

    def add(self, call: Call) -> None:
        if self._open:
            self._rows.append(call.digests)
            self._count += 1
            # Reading a GPU's tensors makes the host wait, so their roles are settled by the first calls.
            self._open = self._revisions < _MAX_REVISIONS and not (self._count > WINDOW and any(self._remote))

    def decide(self, recording: Recording, waits: bool) -> bool:
        """Choose roles for a first plan. Where a second would mean a second build, `waits` for a loop to show them."""
        outline, may_loop = recording.outline, self._open and self.suggest_loop and self._count < CALLS_TO_LEARN
        if recording.is_frugal:
            self._unread, waits = [False] * len(self._remote), False
        if self.current is None and (saved := self._store.get_json(text_digest("roles", outline))) is not None:
            self.current = {name: Role(value) for name, value in saved.items()}
        if self.current is None and may_loop and not waits and (len(recording.steps) >= LONG or recording.is_frugal):
            # Denoisers take their sample first.
            guess = {i: Role.TIMESTEP if scalar else Role.CONDITIONING for i, scalar in enumerate(self._scalar) if i}
            hoisted = {i: role for i, role in guess.items() if not (self._scalar[i] and self._unread[i])}
            self.current, self._guessed = {f"input_{i}": role for i, role in hoisted.items()}, True
        if self.current is None and not (waits and may_loop):
            self._adopt(self._observed() or {}, outline)
        return self.current is not None

    def review(self, route: Route) -> None:
        """Now and then, see whether the latest calls show a better way to cut the graph."""
        first = self._count == CALLS_TO_LEARN and (self._guessed or not self.current)
        if not self._open or not (first or self._count % (WINDOW // 2) == 0):
            return
        previous, roles = self._proposed, self._observed()
        self._proposed = roles
        if roles is None or roles == self.current or not (first or roles == previous) or roles == self._rejected:
            return
        now, then = (plan.work_per_step(roles, route.sizes) for plan in (route.plan, route.plan.with_roles(roles)))
        # An input that was wrongly taken for conditioning would be hashed, and its results kept, at every step.
        misled = self._guessed and any(name not in roles for name in self.current or ())
        keen, self._guessed = first and self.suggest_loop and not self._guessed, False
        if then >= (1 if keen else 1 - _WORTH_REVISING) * now and not misled:
            self._rejected = roles
        else:
            self._revisions += 1
            self._adopt(roles, route.outline)

    def _adopt(self, roles: Mapping[str, Role], outline: str) -> None:
        self.current = roles
        if roles:
            self._store.put_json(text_digest("roles", outline), {name: role.value for name, role in roles.items()})

    def _observed(self) -> dict[str, Role] | None:
        """Return None if nothing has changed to tell them by."""
        if (roles := tell_apart(self._rows, self._scalar)) is None:
            return None
        return {f"input_{i}": role for i, role in roles.items() if role is Role.CONDITIONING or not self._unread[i]}


def scalars(call: Call) -> list[bool]:
    """Tell which tensors could be a timestep: one number, or one for each item of the batch."""
    return [tensor.ndim == 0 or tensor.numel() == len(tensor) for tensor in call.tensors]


def tell_apart(rows: Iterable[Sequence[Hashable]], scalar: Sequence[bool]) -> dict[int, Role] | None:
    """Return the roles of the inputs that are not samples, from their values at each call; or None if none changes."""
    columns = list(zip(*rows, strict=True))
    rates = list(map(_novelty, columns))
    fastest = max((rate for rate, is_scalar in zip(rates, scalar, strict=False) if not is_scalar), default=0)
    if not fastest:
        return None
    roles = {}
    for i, (column, rate, is_scalar) in enumerate(zip(columns, rates, scalar, strict=True)):
        # A schedule comes round again, so its changes count rather than its new values.
        if (_changes(column) if is_scalar else rate) <= fastest / 2:
            roles[i] = Role.CONDITIONING
        elif is_scalar:
            roles[i] = Role.TIMESTEP
    return roles


def _changes(column: Sequence[Hashable]) -> int:
    return sum(before != after for before, after in pairwise(column))


def _novelty(column: Sequence[Hashable]) -> float:
    """Count the new values. Going back to an old one, which a noisy sample never does, takes a half off."""
    fresh = len(set(column)) - 1
    return fresh - 0.5 * (_changes(column) > fresh)
