"""Tell which tensor another one is, where a library makes new objects on old memory out of the dispatcher's sight."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from weakref import ref

from torch import Tensor, UntypedStorage

from stepfold.base.torch_private import storage_id_of, without_subclasses
from stepfold.capture.recording import Layout


class Places:
    """Tensors by where they lie. `owners` are the model's weights that are subclasses with memory of their own."""

    def __init__(self, owners: Iterable[Tensor]) -> None:
        with without_subclasses():
            self._owners = {_place(tensor): tensor for tensor in owners}
        self._slots: dict[Hashable, tuple[ref[UntypedStorage], int]] = {}
        self.wanted = bool(self._owners)  # Few models need it, and it takes time.

    def add(self, tensor: Tensor, slot: int) -> None:
        self._slots[_place(tensor)] = ref(tensor.untyped_storage()), slot

    def slot(self, tensor: Tensor) -> int | None:
        storage, slot = self._slots.get(_place(tensor), (None, None))
        return slot if storage and storage() is tensor.untyped_storage() else None

    def owner(self, tensor: Tensor) -> Tensor:
        return self._owners.get(_place(tensor), tensor) if type(tensor) is Tensor else tensor


class Swaps:
    """Things that have been given other contents for the moment. Each swap is a call that is its own inverse."""

    def __init__(self) -> None:
        self.subjects: dict[Callable[[], None], object] = {}

    def add(self, swap: Callable[[], None], subject: object = None) -> Callable[[], None]:
        swap()
        self.subjects[swap] = subject
        return swap

    def end(self, swaps: Sequence[Callable[[], None]], undo: bool = True) -> None:
        for swap in reversed(swaps):
            del self.subjects[swap]
            if undo:
                swap()

    def undo(self) -> None:
        self.end(list(self.subjects))

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """Have things as the model keeps them, for a block."""
        subjects = self.subjects.copy()
        try:
            self.undo()
            yield
        finally:
            for swap, subject in subjects.items():
                if swap not in self.subjects:
                    self.add(swap, subject)


def _place(tensor: Tensor) -> Hashable:
    return storage_id_of(tensor), tensor.storage_offset(), Layout.of(tensor)
