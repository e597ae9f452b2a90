"""Why the original code runs. Each reason lapses with its cause."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from stepfold.base.lru import LRU


@dataclass(frozen=True)
class Refusal:
    reason: str | None = None  # None while the stage is being watched
    fault: bool = False  # it earns a warning, or an error under `strict`
    delegate: bool = False  # submodules may use engines of their own
    is_loop: bool = False  # it is no stage, but calls some


@dataclass
class _Entry:
    refusal: Refusal
    lasts: Callable[[Hashable], bool] | None
    pause: float
    wait: float


class Refusals:
    """Where nothing can vouch that a cause is still there, the stage tries again after a growing number of calls."""

    def __init__(self) -> None:
        self._entries = LRU[Hashable, _Entry](256)

    def add(
        self, key: Hashable, refusal: Refusal, longest: float, lasts: Callable[[Hashable], bool] | None = None
    ) -> Refusal:
        """`longest` limits the pause between tries. `lasts` tells whether the cause is certainly there for a call."""
        earlier = self._entries.get(key)
        # To find out that a stage is a loop, or that its engine fails, is too dear to repeat soon.
        pause = longest if longest > 64 else min(2 * earlier.pause if earlier else 1, longest)
        self._entries.put(key, _Entry(refusal, lasts, pause, pause))
        return refusal

    def extend(self, key: Hashable, refusal: Refusal, pause: float) -> None:
        """Make sure of a refusal, and of a long pause unless its cause is being watched."""
        entry = self._entries.get(key)
        if entry and entry.lasts:
            entry.refusal = refusal
        else:
            self._entries.put(key, _Entry(refusal, None, pause, pause))

    def find(self, key: Hashable, call: Hashable = None) -> Refusal | None:
        if (entry := self._entries.get(key)) is None:
            return None
        if entry.lasts and entry.lasts(call):
            entry.wait = 0
            return entry.refusal
        entry.lasts, entry.wait = None, entry.wait - 1
        return entry.refusal if entry.wait >= 0 else None

    def forget_causes(self) -> None:
        """Their tests keep the model's tensors alive."""
        for entry in self._entries.values():
            entry.lasts = None

    def discard(self, key: Hashable) -> None:
        self._entries.discard(key)
