"""The private interfaces of torch that stepfold uses. A new torch release is checked against this file."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

_C: Any = torch._C

# Storages. `weights.marks` also reads and writes the fields of the C++ object that a storage's id points to.

# The address of a tensor's storage. Unlike `data_ptr`, it does not count as a write.
storage_address: Callable[[Tensor], int] = _C._data_address
storage_id_of: Callable[[Tensor], int] = _C._storage_address
has_storage: Callable[[Tensor], bool] = _C._has_storage
is_alias: Callable[[Tensor, Tensor], bool] = _C._is_alias_of
is_copy_on_write: Callable[[Tensor], bool] = _C._is_cow_tensor
lazy_clone: Callable[[Tensor], Tensor] = torch._lazy_clone
storage_from_id: Callable[[int], UntypedStorage] = UntypedStorage._new_with_weak_ptr
from_dlpack: Callable[[Any], Tensor] = _C._from_dlpack


def storage_id(storage: UntypedStorage) -> int:
    return storage._cdata


def storage_owners(storage: UntypedStorage) -> int:
    """Count the tensors on a storage, and the slices of it."""
    return int(_C._storage_Use_Count(storage._cdata)) - 1


def tensor_owners(tensor: Tensor) -> int:
    """Count the references to a tensor from C++: its views, autograd's records, DLPack capsules."""
    return int(tensor._use_count()) - 1  # type: ignore[attr-defined]


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def tensor_guard(tensors: Iterable[Tensor]) -> Callable[..., bool]:
    """Return a test for tensors of the same class, type, device, sizes, strides, `requires_grad` and dispatch keys."""
    return _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


# Switches

# Like `torch.inference_mode`, with no Python code in which Ctrl-C could strand it. On exit it restores grad mode too.
inference_mode: Callable[[bool], AbstractContextManager[None]] = _C._InferenceMode
set_grad_enabled: Callable[[bool], None] = _C._set_grad_enabled

# The libraries that export turns off for the whole process, with the getter and setter of each one's switch.
LIBRARY_SWITCHES: dict[Any, tuple[Callable[[], bool], Callable[[bool], None]]] = {
    getattr(torch.backends, name): (getattr(_C, f"_get_{name}_enabled"), getattr(_C, f"_set_{name}_enabled"))
    for name in ("mkldnn", "nnpack", "cudnn")
}


def export_switch_resets() -> list[Callable[[], None]]:
    """Return calls that put the switches which export flips back to where they are now."""
    flags = ("_is_compiling_flag", "_is_exporting_flag")
    return [
        *(partial(write, read()) for read, write in LIBRARY_SWITCHES.values()),
        *(partial(setattr, torch.compiler, name, getattr(torch.compiler, name)) for name in flags),
    ]


def mode_reset() -> Callable[[], None]:
    """Return a call that leaves the modes which this thread enters from now on, such as that of fake tensors."""
    unset = [key for key in _C._TorchDispatchModeKey.__members__.values() if _C._get_dispatch_mode(key) is None]
    dispatch, function = _C._len_torch_dispatch_stack(), _C._len_torch_function_stack()

    def reset() -> None:
        for key in unset:
            _C._unset_dispatch_mode(key)
        while _C._len_torch_dispatch_stack() > dispatch:
            _C._pop_torch_dispatch_stack(None)
        while _C._len_torch_function_stack() > function:
            _C._pop_torch_function_stack()

    return reset
