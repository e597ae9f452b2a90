"""A tensor's memory: its address, its digest, and whom it shares with."""

import ctypes
from collections.abc import Hashable, Iterable
from typing import Any

import torch
import xxhash
from torch import Tensor

from stepfold.base.torch_private import is_alias, storage_address

LENDER = "stepfold_lender"
_WORDS = 2**22
# Odd multipliers whose bits look random.
_MIXERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85)
_READ_ONLY = 0x100
_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def address(tensor: Tensor) -> int:
    """Return the address of the first element. Unlike `data_ptr`, this does not count as a write."""
    return storage_address(tensor) + int(tensor.storage_offset()) * tensor.itemsize


def memory(tensor: Tensor) -> memoryview:
    """Return the bytes of a contiguous CPU tensor, valid while the tensor lives."""
    return _view(address(tensor), tensor.nbytes, _READ_ONLY) if tensor.numel() else memoryview(b"")


def digest(tensor: Tensor) -> Hashable:
    """Return a key that is equal for tensors with the same shape, type and bits."""
    dense = tensor.resolve_conj().resolve_neg().contiguous().cpu()
    return xxhash.xxh3_128_intdigest(memory(dense)), tensor.shape, tensor.dtype


def device_digest(data: Tensor) -> Hashable:
    """Hash a vector of whole 64-bit words where it lies. Each is mixed with its position, one to one, and summed."""
    words, sums = data.view(torch.int64), []
    for start in range(0, len(words), _WORDS):
        piece = words[start : start + _WORDS]
        mixed = torch.arange(start, start + len(piece), device=data.device).mul_(_MIXERS[0]).add_(piece)
        for factor in _MIXERS:
            mixed.bitwise_xor_((mixed >> 32).bitwise_and_(2**32 - 1)).mul_(factor)
            sums.append(mixed.sum())
    return text_digest(torch.stack(sums).tolist(), len(words))


def text_digest(*parts: object) -> str:
    """Hash values whose `repr` is the same in every process."""
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def aliases(tensor: Tensor, others: Iterable[Tensor]) -> bool:
    """Tell whether a tensor shares its storage with any of the others."""
    return any(is_alias(tensor, other) for other in others)


def exact_copy(tensor: Tensor) -> Tensor:
    """Return a copy with the same strides, even if they have gaps or repeats."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    span = tensor.detach().as_strided([tensor.numel() and last + 1], [1]).clone()
    return span.as_strided(tensor.shape, tensor.stride()).detach().requires_grad_(tensor.requires_grad)


def lender_of(tensor: Tensor) -> Any:
    """Return the lender that a ticket stands for, or None for any other tensor. See `weights.lender`."""
    return vars(tensor).get(LENDER)


def storage_bytes(tensors: Iterable[Tensor]) -> int:
    """Return the memory that the tensors keep alive."""
    return sum({storage_address(tensor): tensor.untyped_storage().nbytes() for tensor in tensors}.values())
