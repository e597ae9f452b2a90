"""Ranges of dynamic sizes, for runtimes that must be told them in advance."""

from collections.abc import Mapping
from dataclasses import dataclass

from stepfold.graph.expr import Expr, holds

_SMALL = 64  # Kernels are chosen alike for all sizes up to this.


@dataclass(frozen=True)
class Profile:
    least: Mapping[str, int]
    usual: Mapping[str, int]
    most: Mapping[str, int]

    def covers(self, sizes: Mapping[str, int]) -> bool:
        """Sizes that it has no name for belong to other parts of a plan."""
        return all(self.least[name] <= sizes[name] <= self.most[name] for name in sizes.keys() & self.usual.keys())

    @classmethod
    def around(cls, sizes: Mapping[str, int], guards: tuple[Expr, ...]) -> "Profile":
        """Reach from half to twice each size, as far as the guards allow: both ends must be shapes that can run."""
        return cls(_stretched(sizes, guards, 1 / 2), dict(sizes), _stretched(sizes, guards, 2))

    @classmethod
    def near(cls, sizes: Mapping[str, int], factor: int) -> "Profile":
        """For an engine that is right at any size, and tuned for these."""
        least = {name: size // factor if size > _SMALL else 0 for name, size in sizes.items()}
        return cls(least, dict(sizes), {name: factor * max(size, _SMALL) for name, size in sizes.items()})

    @classmethod
    def scaled(cls, sizes: Mapping[str, int], degrees: Mapping[str, int]) -> "Profile":
        """Reach from half to twice each side, where a size is a product of as many sides as its degree."""
        factors = {name: 2 ** degrees.get(name, 0) for name in sizes}
        halves = all(size % factors[name] == 0 and size > factors[name] for name, size in sizes.items())
        least = {name: size // factors[name] if halves else size for name, size in sizes.items()}
        return cls(least, dict(sizes), {name: size * factors[name] for name, size in sizes.items()})


def _stretched(sizes: Mapping[str, int], guards: tuple[Expr, ...], factor: float) -> dict[str, int]:
    together = {name: max(1, int(size * factor)) for name, size in sizes.items()}
    if holds(guards, together):
        return together
    result = dict(sizes)
    for size in dict.fromkeys(sizes.values()):  # Equal sizes are probably tied, so they move as one.
        for other in range(max(1, int(size * factor)), size, 1 if factor < 1 else -1):
            moved = result | {name: other for name in sizes if sizes[name] == size}
            if holds(guards, moved):
                result = moved
                break
    return result
