"""What varies between recordings of the same operations, and so becomes an input of their graph.

Nothing here is inferred. Every call is recorded or followed, so its own numbers and sizes are known, and a pattern only
says which places have so far always agreed.
"""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from stepfold.base.lru import LRU
from stepfold.capture.recording import Exact, Recording, Step, Values, map_sizes
from stepfold.weights.inventory import Inventory


class Size(NamedTuple):
    """Among a step's arguments and shapes: a dynamic size."""

    name: str


@dataclass(frozen=True)
class Pattern:
    """Each of a recording's scalars and sizes is a constant, or the name of an input."""

    scalars: tuple[Exact | str, ...]
    sizes: tuple[int | str, ...] = ()  # none, if they are all as recorded
    state: tuple[int, ...] = ()  # the held tensors that change too often to be weights
    restless: bool = False  # the same goes for the numbers
    degrees: tuple[tuple[str, int], ...] = ()  # each size's power in the inputs' sides, if that can be told

    def numbers(self, scalars: Sequence[float]) -> dict[str, float] | None:
        """Return the inputs for a call's scalars, or None if they do not fit."""
        found = bind(self.scalars, exact(scalars))
        return found and {name: text.value for name, text in found.items()}

    def divide[T](self, held: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
        """Return the weights and the state."""
        weights = [item for i, item in enumerate(held) if i not in self.state] if self.state else held
        return weights, [held[i] for i in self.state]

    def with_sizes(self, earlier: Sequence[int], sizes: Sequence[int], inputs: Sequence[Tensor]) -> "Pattern":
        wider = widen(self.sizes or earlier, sizes, "size")
        sides = wider[: sum(size > 1 for tensor in inputs for size in tensor.shape)]  # The inputs are the first steps.
        first, second = bind(wider, earlier) or {}, bind(wider, sizes) or {}
        return replace(self, sizes=wider, degrees=_degrees([*first.keys() & set(sides)], first, second))


@dataclass(frozen=True)
class _Seen:
    pattern: Pattern
    sizes: Sequence[int]
    scalars: Sequence[Exact]
    held: Sequence[Hashable]
    changed: frozenset[int] = frozenset()  # the held tensors that have done so before


class Patterns:
    """A pattern for each outline, with the latest call that was fitted to it."""

    def __init__(self) -> None:
        self._seen = LRU[str, _Seen](64)

    def fit(
        self,
        recording: Recording,
        values: Values,
        digests: Sequence[Hashable],
        arguments: Mapping[int, int],
        ranged: bool,
        restless: bool,
        inventory: Inventory,
    ) -> Pattern:
        """Widen a pattern to fit a call. The scalars that are its `arguments` are inputs from the start.

        Sizes vary only if `ranged`. With `restless`, numbers that have just changed are no longer merged into weights.
        """
        scalars, held = exact(values.scalars), list(zip(map(id, values.held), digests, strict=True))
        first = tuple(f"number_{arguments[i]}" if i in arguments else value for i, value in enumerate(scalars))
        seen = self._seen.get(recording.outline) or _Seen(Pattern(first), recording.sizes, scalars, held)
        restless = seen.pattern.restless or (restless and scalars != seen.scalars)
        pattern = replace(seen.pattern, restless=restless, sizes=seen.pattern.sizes if ranged else ())
        if bind(pattern.scalars, scalars) is None:
            pattern = replace(pattern, scalars=widen(pattern.scalars, scalars, "number"))
        if ranged and bind(pattern.sizes or seen.sizes, recording.sizes) is None:
            pattern = pattern.with_sizes(seen.sizes, recording.sizes, values.input)
        changed = {i for i, item in enumerate(held) if item != seen.held[i]}
        state = {i for i in changed & seen.changed if not inventory.is_weight(values.held[i])}
        state |= {i for i, tensor in enumerate(values.held) if inventory.is_state(tensor)}
        pattern = replace(pattern, state=tuple(sorted({*pattern.state, *state})))
        return self._seen.put(
            recording.outline, _Seen(pattern, recording.sizes, scalars, held, seen.changed | changed)
        ).pattern


def exact(scalars: Sequence[float]) -> tuple[Exact, ...]:
    return tuple([Exact(repr(value)) for value in scalars])


def bind(pattern: Sequence[Any], values: Sequence[Any]) -> dict[str, Any] | None:
    found: dict[str, Any] = {}
    fits = all((found.setdefault(a, b) if type(a) is str else a) == b for a, b in zip(pattern, values, strict=True))
    return found if fits else None


def widen(pattern: Sequence[Any], values: Sequence[Any], kind: str) -> tuple[Any, ...]:
    """Return the narrowest pattern that fits the values, and all that the given one does."""
    names: dict[Hashable, str] = {}
    pairs = zip(pattern, values, strict=True)
    return tuple([a if a == b else names.setdefault((a, b), f"{kind}_{len(names)}") for a, b in pairs])


def with_sizes(steps: Sequence[Step], sizes: Sequence[int | str]) -> Sequence[Step]:
    given = (Size(size) if isinstance(size, str) else size for size in sizes)
    return map_sizes(steps, lambda _: next(given)) if sizes else steps


def _degrees(sides: Sequence[str], first: dict[str, int], second: dict[str, int]) -> tuple[tuple[str, int], ...]:
    """Return each size's power in the sides, as two examples suggest: 1 for a length, 2 for an area."""
    products = [group for count in (1, 2, 3) for group in itertools.combinations_with_replacement(sides, count)]
    ratios = [
        (len(group), *(math.prod(map(sizes.__getitem__, group)) for sizes in (first, second))) for group in products
    ]
    found = {name: next((n for n, a, b in ratios if first[name] * b == second[name] * a), 0) for name in first}
    return tuple(found.items()) if all(found.values()) else ()
