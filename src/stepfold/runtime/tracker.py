"""Follow a stage's state from call to call, and learn which of its numbers move."""

from collections import deque
from collections.abc import Mapping

from torch import Tensor, nn

from stepfold.engines.fold import Weight
from stepfold.runtime.route import number_tensor
from stepfold.watch import Snapshot

_WINDOW = 10
# A number that has changed in this many of the latest calls is an input rather than a weight.
_RESTLESS = 5


class Tracker:
    def __init__(self, module: nn.Module, method: str) -> None:
        self._module, self._method = module, method
        self._loose: set[str] = set()
        self._snapshot: Snapshot | None = None
        self._last: tuple[str, str, Mapping[str, float]] = ("", "", {})
        self._moves: deque[set[str]] = deque(maxlen=_WINDOW)
        self._edits_in_a_row = 0
        self.live: frozenset[str] = frozenset()

    @property
    def weights_are_restless(self) -> bool:
        """Something rewrites the weights between calls, so an engine would be checked and never used."""
        return self._edits_in_a_row > _WINDOW

    def tensors(self) -> list[Tensor]:
        """Return the stage's tensors as they were last seen."""
        return self._snapshot.walk.tensors if self._snapshot else []

    @property
    def latest(self) -> Snapshot:
        """The state as the latest call found it."""
        return self._snapshot or self.current()

    def current(self) -> Snapshot:
        old = self._snapshot
        if old is not None and old.is_current():
            return old
        self._snapshot = Snapshot(self._module, self._method, self._loose)
        if old is not None:
            before, after = old.walk.numbers, self._snapshot.walk.numbers
            # When layers come or go, a number at the same path is another number, not one that has moved.
            if before.keys() == after.keys() and (moved := {path for path in after if after[path] != before[path]}):
                self._loose |= moved
                self._snapshot = Snapshot(self._module, self._method, self._loose)
        return self._snapshot

    def note_call(self, state: Snapshot, numbers: Mapping[str, float], settled: tuple[str, ...]) -> None:
        structure, values, previous = self._last
        self._last = state.structure, state.values, numbers
        same = structure == state.structure
        self._edits_in_a_row = self._edits_in_a_row + 1 if same and values != state.values else 0
        moved = (
            {name for name in settled if previous.get(name) != numbers.get(name)}
            if same and previous != numbers
            else set()
        )
        self._moves.append(moved)
        self.live |= {name for name in moved if sum(name in names for names in self._moves) >= _RESTLESS}


def weights_for(settled: tuple[str, ...], state: Snapshot, numbers: Mapping[str, float]) -> dict[str, Weight]:
    """Name the tensors and the settled numbers as a rewritten graph does."""
    tensors = zip(state.walk.tensors, state.weights.digests, strict=True)
    named = {f"weight_{i}": Weight(*pair) for i, pair in enumerate(tensors)}
    return named | {f"weight_{name}": Weight(number_tensor(numbers[name]), numbers[name]) for name in settled}
