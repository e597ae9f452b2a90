"""Notice writes to tensors, by any route, without reading them.

Version counters miss writes through `.data`. So each storage gets a mark that any write clears. A cleared mark is only
a suspicion, which a digest settles. Memory that NumPy or another process can write to is digested at every call.
"""

import time
from collections.abc import Hashable, Iterable
from operator import attrgetter, call
from typing import ClassVar
from weakref import WeakKeyDictionary, ref

from torch import Tensor, UntypedStorage

from stepfold.base.machine import fork_safe_lock
from stepfold.base.tensors import device_digest, digest, lender_of, text_digest
from stepfold.base.torch_private import has_storage, storage_address, storage_id, storage_id_of, without_subclasses
from stepfold.weights.holders import find_lent, strangers
from stepfold.weights.marks import as_bytes, marks

_PROBES = (storage_id_of, storage_address, attrgetter("dtype"), Tensor.storage_offset, Tensor.stride, Tensor.size)


class _Registry:
    """What is known of every storage. Stages share it, since they can share weights."""

    lock = fork_safe_lock()
    # The size and digest of each marked storage. A resize leaves the mark on.
    digests: ClassVar[WeakKeyDictionary[UntypedStorage, tuple[int, Hashable]]] = WeakKeyDictionary()
    # The number of strangers with which a storage was found unfit for a mark.
    refused: ClassVar[WeakKeyDictionary[UntypedStorage, int]] = WeakKeyDictionary()
    # Counts markings. Another stage may have found an edit first, and set the mark again.
    epoch = 0


class Weights:
    """The values of some tensors at one moment. A ticket stands for all that its lender would lend."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors, self._digests = tensors, list[Hashable]()
        self._lenders = list(filter(None, map(lender_of, tensors)))
        self._watched = [*tensors, *(home for lender in self._lenders for home in lender.homes)]
        self._devices = [tensor.device for tensor in self._watched]
        # Every storage that has held these values. An engine may still read one that its tensor has left.
        self._held: WeakKeyDictionary[UntypedStorage, Hashable] = WeakKeyDictionary()
        self._next_search = 0.0
        with without_subclasses():
            self._compare()
        self.digests, homes = self._digests[: len(tensors)], iter(self._digests[len(tensors) :])
        for i, lender in enumerate(map(lender_of, tensors) if self._lenders else ()):
            if lender:
                self.digests[i] = text_digest(lender.stamp, [next(homes) for _ in lender.homes])

    def unchanged(self, at_a_glance: bool = False) -> bool:
        """A glance sees writes and new storages, but not a resize, or another view of the same storage."""
        if self._lenders and not all(lender.is_current() for lender in self._lenders):
            return False
        with without_subclasses():
            return self._unchanged(1 if at_a_glance else len(_PROBES))

    def _unchanged(self, count: int) -> bool:
        layout, probes, epoch, others = self._quick
        # The layout vouches for the probes. The epoch comes last, since it moves before a mark is set.
        if layout[:count] != _layout(self._watched, count) or not all(map(call, probes)) or epoch != _Registry.epoch:
            return self._compare()
        return not others or self._still_hold([storage for storage in map(call, others) if storage is not None])

    def _compare(self) -> bool:
        with _Registry.lock:
            layout, storages = _layout(self._watched), [tensor.untyped_storage() for tensor in self._watched]
            contents = self._read([*storages, *self._held])
            pairs = list(zip(storages, self._watched, strict=True))
            digests: list[Hashable] = [
                (contents[s], t.dtype, t.storage_offset(), t.stride(), t.size()) for s, t in pairs
            ]
            self._digests = self._digests or digests
            same = digests == self._digests and [tensor.device for tensor in self._watched] == self._devices
            if not same or any(contents[storage] != value for storage, value in self._held.items()):
                return False
            self._held.update(contents)
            marked = {storage: tensor for storage, tensor in pairs if storage in _Registry.digests}
            others = [ref(storage) for storage in contents if storage not in marked]
            self._quick = layout, list(map(marks().probe, marked.values())), _Registry.epoch, others
            return True

    def _still_hold(self, storages: list[UntypedStorage]) -> bool:
        with _Registry.lock:
            return all(self._held[storage] == value for storage, value in self._read(storages).items())

    def _read(self, storages: list[UntypedStorage]) -> dict[UntypedStorage, Hashable]:
        """Return the storages' digests. A record goes before its mark is renewed, so an interrupt loses no edit."""
        known = {storage: _Registry.digests.get(storage, (-1, None)) for storage in storages}
        contents = {s: value for s, (size, value) in known.items() if size == s.nbytes() and marks().has(s)}
        stale = [storage for storage in known if storage not in contents]
        fit = self._fit_for_marks(stale) if stale else {}
        for storage in stale:
            _Registry.digests.pop(storage, None)
            _Registry.epoch += storage in fit or known[storage][0] >= 0
            marked = storage in fit and marks().put(storage)
            data = as_bytes(storage)
            large = data.is_cuda and len(data) >= 2**21 and len(data) % 8 == 0
            contents[storage] = device_digest(data) if large else digest(data)
            if marked:
                _Registry.digests[storage] = len(data), contents[storage]
                _Registry.refused.pop(storage, None)
            elif storage in fit:
                _Registry.refused[storage] = fit[storage]
        return contents

    def _fit_for_marks(self, storages: list[UntypedStorage]) -> dict[UntypedStorage, int]:
        """Return those that are not lent out, each with its number of strangers."""
        users: dict[int, dict[int, Tensor]] = {storage_id(storage): {} for storage in storages}
        for tensor, key in zip(self._watched, map(storage_id_of, self._watched), strict=True):
            if key in users:
                users[key][id(tensor)] = tensor
        counts = {storage: strangers(storage, users[storage_id(storage)].values()) for storage in storages}
        counts = {storage: count for storage, count in counts.items() if _Registry.refused.get(storage) != count}
        doubtful, start = [storage for storage, count in counts.items() if count], time.monotonic()
        if not doubtful or start < self._next_search:
            return {storage: count for storage, count in counts.items() if not count}
        lent = find_lent(doubtful, self._watched)
        # Code that clears a mark at every call must not spend more than a tenth of its time on searches.
        self._next_search = start + 10 * (time.monotonic() - start) if self._digests else 0.0
        _Registry.refused.update({storage: counts[storage] for storage in doubtful if storage_id(storage) in lent})
        return {storage: count for storage, count in counts.items() if storage_id(storage) not in lent}


def release(tensors: Iterable[Tensor]) -> None:
    """Take the marks off. Whoever still watches these tensors will digest them once more, and mark them again."""
    with _Registry.lock, without_subclasses():
        for storage in map(Tensor.untyped_storage, filter(has_storage, tensors)):
            if storage in _Registry.digests:
                marks().remove(storage)


def _layout(tensors: list[Tensor], count: int = len(_PROBES)) -> list[int]:
    """Hash where the tensors lie. Keeping thousands of tuples would cost cache misses and garbage collections."""
    return [hash(tuple(map(hash, map(probe, tensors)))) for probe in _PROBES[:count]]  # type: ignore[arg-type]
