"""Notice writes to tensors, by any route, without reading them.

Version counters miss writes through `.data`. So each storage is marked copy-on-write with no second owner: any write
clears the mark and copies nothing. A cleared mark is only a suspicion, which a digest settles. Memory that NumPy can
also write to has no such protection, and is digested at every call.
"""

import sys
import threading
from collections.abc import Hashable
from functools import cache
from pathlib import Path
from typing import ClassVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from stepfold.base.tensors import device_digest, digest, is_copy_on_write, storage_address

_PROBES = (storage_address, Tensor.storage_offset, Tensor.stride, Tensor.size)


class _Registry:
    """The digest of every marked storage. Stages share it, since they can share weights."""

    lock = threading.RLock()
    digests: ClassVar[WeakKeyDictionary[torch.UntypedStorage, Hashable]] = WeakKeyDictionary()
    # Counts markings. Another stage may have found an edit first, and set the mark again.
    epoch = 0


class Weights:
    """The values of some tensors at one moment."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors
        self._read()

    def unchanged(self) -> bool:
        marked = self._marked
        if (
            self._epoch == _Registry.epoch
            and all(map(is_copy_on_write, marked))
            and self._layout == _layout(self.tensors)
            and len(marked) == len(self.tensors)
        ):
            return True
        before = self.digests
        self._read()
        return self.digests == before

    def _read(self) -> None:
        with _Registry.lock:
            _private_file_mappings.cache_clear()
            polled: dict[int, Hashable] = {}
            contents = [_storage_digest(tensor, polled) for tensor in self.tensors]
            self._epoch = _Registry.epoch
        self._marked = list(filter(is_copy_on_write, self.tensors))
        self._layout = _layout(self.tensors)
        pairs = zip(contents, self.tensors, strict=True)
        self.digests = [(content, t.dtype, t.storage_offset(), t.stride(), t.shape) for content, t in pairs]


def _layout(tensors: list[Tensor]) -> list[int]:
    """Hash where the tensors lie. Keeping thousands of tuples would cost cache misses and garbage collections."""
    return [hash(tuple(map(hash, map(probe, tensors)))) for probe in _PROBES]  # type: ignore[arg-type]


def _storage_digest(tensor: Tensor, polled: dict[int, Hashable]) -> Hashable:
    storage = tensor.untyped_storage()
    if is_copy_on_write(tensor) and storage in _Registry.digests:
        return _Registry.digests[storage]
    if storage._cdata in polled:
        return polled[storage._cdata]
    # Handing memory to NumPy makes its storage fixed in size. The two owners are the tensor and `storage`.
    exposed = not storage.resizable() and torch._C._storage_Use_Count(storage._cdata) > 2 + _has_own_base(tensor)
    if not exposed and not _mark(tensor) and _is_mapped_checkpoint(tensor):
        # Mapped memory cannot be marked, and nothing else refers to this piece, so it moves to the heap.
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = tensor.data.clone()
        _mark(tensor)
    storage = tensor.untyped_storage()
    with torch.inference_mode():
        data = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
        value = device_digest(data) if data.is_cuda and len(data) >= 2**21 and len(data) % 8 == 0 else digest(data)
    if is_copy_on_write(tensor):
        _Registry.digests[storage] = value
        _Registry.epoch += 1
    else:
        polled[storage._cdata] = value
    return value


def _has_own_base(tensor: Tensor) -> bool:
    """Tell whether a tensor is a view of one that nobody else holds, as the buffers of a loaded checkpoint are."""
    if tensor._base is None or storage_address(tensor._base) != storage_address(tensor):
        return False
    fresh = torch.empty(1, device="cpu").view(1)
    return fresh._base is not None and sys.getrefcount(tensor._base) == sys.getrefcount(fresh._base)


def _mark(tensor: Tensor) -> bool:
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:  # torch does not own the memory
        return False
    return True


def _is_mapped_checkpoint(tensor: Tensor) -> bool:
    """Tell a loaded file from an array that its owner may still write to."""
    start = storage_address(tensor)
    mappings = _private_file_mappings()
    # Where the system does not list mappings, size decides: an array this small is cheap to digest.
    return tensor.nbytes > 2**16 if mappings is None else any(start in mapping for mapping in mappings)


@cache
def _private_file_mappings() -> list[range] | None:
    maps = Path("/proc/self/maps")
    if not maps.exists():
        return None
    rows = [line.split() for line in maps.read_bytes().splitlines()]
    return [range(*(int(end, 16) for end in row[0].split(b"-"))) for row in rows if row[1][3:] == b"p" and int(row[4])]
