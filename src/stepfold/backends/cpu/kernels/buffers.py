"""Memory for the kernels' results.

Fresh pages cost more than most kernels do: the system must map and clear each one. So large blocks come from NumPy,
which asks for huge pages, and a block that no tensor refers to any more is used again.

The pool has no lock, so a fork or a KeyboardInterrupt cannot leave one held. Its list is replaced whole, never edited:
if two threads do so at once, a block at worst leaves the pool and is freed with its last tensor.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stepfold.backends.cpu.kernels.launch import is_recorded
from stepfold.base.torch_private import storage_users

_ALIGNMENT = 16  # floats, a cache line
_SMALL = 2**14  # floats; the C library recycles these well enough
# What may lie idle while a new block is mapped.
_IDLE_FLOATS = 2**26

_blocks: list[tuple[int, int, torch.UntypedStorage]] = []  # size, handle, storage; smallest first


def permanent(*shape: int) -> Tensor:
    """Return an uninitialised tensor that is outside the pool."""
    count = math.prod(shape)
    array = np.empty(count + _ALIGNMENT, np.float32)
    start = -(array.ctypes.data // 4) % _ALIGNMENT
    return torch.from_numpy(array[start : start + count]).view(shape)


def empty(shape: Sequence[int], strides: Sequence[int] = (), slack: float = 4) -> Tensor:
    """Return an uninitialised tensor. `strides`, if given, must describe a dense layout.

    It may take an idle block up to `slack` times its size.
    """
    global _blocks
    count = math.prod(shape)
    if count < _SMALL or is_recorded():  # A replay has memory of its own.
        return _NOTHING.new_empty_strided(shape, strides) if strides else _NOTHING.new_empty(shape)
    for size, handle, storage in _blocks:
        if count <= size <= slack * count and storage_users(handle) == 1:
            tensor = _NOTHING.new_empty(0).set_(storage, 0, shape, strides)
            if storage_users(handle) == 2:  # Otherwise another thread has claimed it too.
                return tensor
    _release(_IDLE_FLOATS)
    storage = permanent(count).untyped_storage()
    tensor = _NOTHING.new_empty(0).set_(storage, 0, shape, strides)
    _blocks = sorted([*_blocks, (count, storage._cdata, storage)])
    return tensor


def result(shape: Sequence[int], rounded: bool) -> Tensor:
    """Return an uninitialised tensor, in bfloat16 if `rounded`. Its width is then even."""
    return empty((*shape[:-1], shape[-1] // 2)).view(torch.bfloat16) if rounded else empty(shape)


def trim(generous: bool) -> None:
    """Give idle blocks back to the system, the largest first."""
    _release(_IDLE_FLOATS if generous else _IDLE_FLOATS // 8)


def _release(keep: int) -> None:
    global _blocks
    idle, kept = 0, []
    for block in _blocks:
        free = storage_users(block[1]) == 1
        idle += block[0] * free
        if not free or idle <= keep:
            kept.append(block)
    _blocks = kept


with torch.inference_mode(False):
    _NOTHING = torch.empty(0, dtype=torch.float32, device="cpu")
