"""A stage's state at one moment, with a test for change that is quick enough for every call."""

from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import chain
from operator import call, is_, itemgetter

from torch import nn

from stepfold.base.tensors import text_digest
from stepfold.watch.walk import Walk
from stepfold.weights.dense import Weights


class Snapshot:
    """`structure` identifies what a capture depends on, in any process; `values` adds the weights."""

    def __init__(self, module: nn.Module, method: str, loose: Collection[str]) -> None:
        self.walk = walk = Walk(module, method, loose)
        self._states = [state for state, _ in walk.states]
        self._getters = [itemgetter(*names) for _, names in walk.states]
        self._sized = [*walk.views, *self._states]
        self._lengths = list(map(len, self._sized))
        self._filled = list(filter(None, walk.views))
        self._objects = list(self._members())
        self._arrays = self._array_bytes()
        self.structure = text_digest(method, walk.tokens, self._arrays)
        self.dials = tuple(dial.value for dial in walk.dials)

    @cached_property
    def weights(self) -> Weights:
        return Weights(self.walk.tensors)

    @cached_property
    def values(self) -> str:
        return text_digest(self.structure, self.weights.digests)

    def is_current(self) -> bool:
        """False means that something may have changed; a new snapshot tells what, if anything."""
        walk = self.walk
        return (
            list(map(len, self._sized)) == self._lengths
            and self._has_same_members()
            and all(read() is value for read, value in walk.cells)
            and self._array_bytes() == self._arrays
            and ("weights" not in vars(self) or self.weights.unchanged())
        )

    def _members(self) -> Iterator[object]:
        """After a step none of this is in the cache, so it touches as few objects as it can, all from C."""
        return chain.from_iterable(chain(self._filled, map(call, self._getters, self._states)))

    def _has_same_members(self) -> bool:
        try:
            return all(map(is_, self._members(), self._objects))
        except KeyError:
            return False

    def _array_bytes(self) -> list[object]:
        return [(array.shape, array.dtype.str, array.tobytes()) for array in self.walk.arrays]
