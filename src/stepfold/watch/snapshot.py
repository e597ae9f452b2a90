"""A stage's state at one moment, with a test for change that is quick enough for every call."""

from collections.abc import Collection
from functools import cached_property
from itertools import chain
from operator import is_

from torch import nn

from stepfold.tensors import text_digest
from stepfold.watch.walk import Walk
from stepfold.watch.weights import Weights


class Snapshot:
    """`structure` identifies what a capture depends on, in any process; `values` adds the weights."""

    def __init__(self, module: nn.Module, method: str, loose: Collection[str]) -> None:
        self.walk = walk = Walk(module, method, loose)
        self._lengths = list(map(len, walk.views))
        self._filled = list(filter(None, walk.views))
        self._objects = list(chain.from_iterable(self._filled))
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
            list(map(len, walk.views)) == self._lengths
            and all(map(is_, chain.from_iterable(self._filled), self._objects))
            and all(read() is value for read, value in walk.cells)
            and self._array_bytes() == self._arrays
            and ("weights" not in vars(self) or self.weights.unchanged())
        )

    def _array_bytes(self) -> list[object]:
        return [(array.shape, array.dtype.str, array.tobytes()) for array in self.walk.arrays]
