"""Guess each input's role from how it has changed. A wrong guess costs time, never a result."""

from collections import deque
from collections.abc import Hashable, Sequence
from itertools import pairwise

from stepfold.base.calls import Call
from stepfold.passes.dependence import Role
from stepfold.runtime import readback

# Guidance that alternates two prompts shows its pattern by the third call.
CALLS_TO_LEARN = 3
WINDOW = 16


class History:
    """The values of the latest calls' inputs."""

    def __init__(self, call: Call, wanted: bool) -> None:
        self._wanted = wanted
        self._names = [f"input_{i}" for i in range(len(call.tensors))] + [
            f"argument_{i}" for i in range(len(call.numbers))
        ]
        # A timestep is one number, or one for each item of the batch.
        self._scalar = [t.ndim == 0 or t.numel() == len(t) for t in call.tensors] + [True] * len(call.numbers)
        self._remote = [*map(readback.is_remote, call.tensors), *[False] * len(call.numbers)]
        self._rows: deque[list[Hashable]] = deque(maxlen=WINDOW)
        self.count = 0

    @property
    def suggests_loop(self) -> bool:
        return any(self._scalar) and not all(self._scalar)

    @property
    def is_closed(self) -> bool:
        """Reading a GPU's tensors makes the host wait, so their roles are settled by the first calls."""
        return not self._wanted or (self.count > WINDOW and any(self._remote))

    def add(self, call: Call) -> None:
        if not self.is_closed:
            self._rows.append([*call.digests, *call.numbers])
        self.count += 1

    def roles(self) -> dict[str, Role] | None:
        """Return the roles of the inputs other than the sample, or None if nothing has changed to tell them by."""
        if not self._rows:
            return None
        columns = list(zip(*self._rows, strict=True))
        rates = [_novelty(column) for column in columns]
        fastest = max((rate for rate, scalar in zip(rates, self._scalar, strict=True) if not scalar), default=0)
        if not fastest:
            return None
        roles = {}
        for name, column, rate, scalar in zip(self._names, columns, rates, self._scalar, strict=True):
            if scalar:  # A schedule comes round again, so its changes count rather than its new values.
                roles[name] = Role.TIMESTEP if _changes(column) > fastest / 2 else Role.CONDITIONING
            elif rate <= fastest / 2:
                roles[name] = Role.CONDITIONING
        # A timestep on a GPU would have to be read at each step, which costs more than its part saves.
        local = {name for name, remote in zip(self._names, self._remote, strict=True) if not remote}
        return {name: role for name, role in roles.items() if role is not Role.TIMESTEP or name in local}


def _changes(column: Sequence[Hashable]) -> int:
    return sum(before != after for before, after in pairwise(column))


def _novelty(column: Sequence[Hashable]) -> float:
    """Count the new values. Going back to an old one, which a noisy sample never does, takes a half off."""
    fresh = len(set(column)) - 1
    return fresh - 0.5 * (_changes(column) > fresh)
