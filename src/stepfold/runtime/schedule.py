"""Foresee a request's timesteps, so that the timestep part can run once for all of them.

Results are kept by the value of their inputs, so a wrong guess costs time, never a result.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from torch import Tensor

from stepfold.base.lru import LRU

MAX_STEPS = 64
# After this many guesses in a row that no call has used, a stage guesses only now and then.
_PATIENCE, _RETRY_EVERY = 4, 32
# How pipelines turn their scheduler's timesteps into their denoiser's.
_FORMS: tuple[Callable[[Tensor, Any], Tensor], ...] = (
    lambda steps, dtype: steps.to(dtype),
    lambda steps, dtype: steps.to(dtype) / 1000,
    lambda steps, dtype: (steps / 1000).to(dtype),
    lambda steps, dtype: ((1000 - steps) / 1000).to(dtype),
    lambda steps, dtype: (1 - steps / 1000).to(dtype),
)


class Schedule:
    """Without a hint that fits, a request is taken to go as the last one did."""

    def __init__(self) -> None:
        self.hint: Callable[[], object] | None = None  # gives the scheduler's timesteps
        self._form = 0
        self._latest: dict[str, Hashable] = {}
        self._next = LRU[Hashable, tuple[Hashable, Tensor]](4096)
        self._unused = 0  # guesses, made or withheld, since a call last found its results kept

    def note(self, name: str, key: Hashable, value: Tensor, found: bool) -> None:
        """Take note of an input that may be the timestep. `key` is its digest. Its results were `found`, or not."""
        self._unused *= not found
        if (before := self._latest.get(name, key)) != key and (self._next.get((name, before)) or [None])[0] != key:
            self._next.put((name, before), (key, value.clone()))
        self._latest[name] = key

    def foresee(self, inputs: Mapping[str, Tensor]) -> tuple[str, list[Tensor]]:
        """Return which of the inputs that have just been noted is the timestep, and its coming values."""
        hinted = [(name, self._from_hint(value)) for name, value in inputs.items()]
        guesses = [(name, values) for name, values in hinted if values is not None]
        guesses = guesses or [(name, self._from_history(name, value)) for name, value in inputs.items()]
        name, values = max(guesses, key=lambda guess: len(guess[1]))
        self._unused += bool(values)
        return name, values if self._unused <= _PATIENCE or self._unused % _RETRY_EVERY == 0 else []

    def _from_hint(self, value: Tensor) -> list[Tensor] | None:
        steps, numbers = self.hint and self.hint(), set(value.flatten().tolist())
        if not isinstance(steps, Tensor) or steps.ndim != 1 or len(numbers) != 1:
            return None
        for place in (self._form, *range(len(_FORMS))):
            coming = _FORMS[place](steps, value.dtype)
            if coming.dtype == value.dtype and min(numbers) in (listed := coming.tolist()):
                self._form, start = place, listed.index(min(numbers)) + 1
                return [item.to(value.device).expand(value.shape).clone() for item in coming[start:][:MAX_STEPS]]
        return None

    def _from_history(self, name: str, value: Tensor) -> list[Tensor]:
        """A request ends where its timesteps turn round."""
        key, values, rises = self._latest[name], [value], set[bool]()
        while len(values) <= MAX_STEPS and (found := self._next.get((name, key))) and found[1].shape == value.shape:
            key = found[0]
            rises.add(bool(found[1].sum() > values[-1].sum()))
            if len(rises) > 1:
                break
            values.append(found[1])
        return values[1:]
