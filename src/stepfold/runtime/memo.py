"""Results kept between calls, by the value of their inputs."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence

from torch import Tensor

from stepfold.base.tensors import aliases, storage_bytes


class Memo:
    """Drops the least recently used results beyond a number of entries or of bytes."""

    def __init__(self, max_entries: int) -> None:
        self._max_entries = max_entries
        self._entries: OrderedDict[Hashable, tuple[Sequence[Tensor], int]] = OrderedDict()
        self._lock = threading.Lock()
        self.nbytes = 0

    def get(self, key: Hashable) -> Sequence[Tensor] | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, values: Sequence[Tensor], inputs: Sequence[Tensor], max_bytes: int) -> None:
        # The caller may edit its inputs, and with them any result that is a view of one.
        kept = [value.clone() if aliases(value, inputs) else value for value in values]
        size = storage_bytes(kept)
        with self._lock:
            if size > max_bytes or key in self._entries:
                return
            self._entries[key] = kept, size
            self.nbytes += size
            while self.nbytes > max_bytes or len(self._entries) > self._max_entries:
                self.nbytes -= self._entries.popitem(last=False)[1][1]
