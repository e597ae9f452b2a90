"""The private interfaces of torch that stepfold uses. A new torch release is checked against this file."""

import ctypes
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext


class _Bindings:
    """`torch._C`, where a name that has gone fails when it is called: in a self-test, and not at import."""

    def __getattr__(self, name: str) -> Any:
        vars(self)[name] = found = getattr(torch._C, name, lambda *_, **__: getattr(torch._C, name))
        return found


_C: Any = _Bindings()

# Storages. `weights.marks` also reads and writes the fields of the C++ object that a storage's id points to.

# The address of a tensor's storage. Unlike `data_ptr`, it does not count as a write.
storage_address: Callable[[Tensor], int] = _C._data_address
storage_id_of: Callable[[Tensor], int] = _C._storage_address
storage_users: Callable[[int], int] = _C._storage_Use_Count
has_storage: Callable[[Tensor], bool] = _C._has_storage
is_alias: Callable[[Tensor, Tensor], bool] = _C._is_alias_of
is_copy_on_write: Callable[[Tensor], bool] = _C._is_cow_tensor
lazy_clone: Callable[[Tensor], Tensor] = torch._lazy_clone
storage_from_id: Callable[[int], UntypedStorage] = UntypedStorage._new_with_weak_ptr
from_dlpack: Callable[[Any], Tensor] = _C._from_dlpack


# For a block, subclasses of Tensor act as the ordinary tensors that they are underneath.
without_subclasses: Callable[[], AbstractContextManager[None]] = _C.DisableTorchFunctionSubclass
with_subclasses: Callable[[], AbstractContextManager[None]] = _C._EnableTorchFunction
subclasses_are_on: Callable[[], bool] = _C._is_torch_function_enabled


def as_class(kind: type[Tensor], tensor: Tensor) -> Tensor:
    """Return another tensor on the same memory. No mode or subclass sees this."""
    return Tensor._make_subclass(kind, tensor, False)


def generator_id(generator: torch.Generator) -> int:
    """The dispatcher may hand over another object for the same generator."""
    return generator._cdata  # type: ignore[attr-defined, no-any-return]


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

# Frees the scratch memory that torch keeps for cuBLAS on each stream. The next product allocates it again.
clear_cublas_workspaces: Callable[[], None] = _C._cuda_clearCublasWorkspaces


@cache
def library() -> ctypes.CDLL:
    folder = Path(torch.__file__).with_name("lib")
    return ctypes.CDLL(
        str(next(path for path in folder.glob("*torch_cpu.*") if path.suffix in (".so", ".dll", ".dylib")))
    )


def release_threads() -> None:
    """End this thread's OpenMP helpers. While there are more than cores, GNU's runtime slows all the others down."""
    is_gnu = sys.platform == "linux" and not hasattr(library(), "__kmpc_fork_call")
    if is_gnu and (pause := getattr(library(), "omp_pause_resource_all", None)):
        pause(1)  # omp_pause_soft


# The libraries that export turns off for the whole process, with the getter and setter of each one's switch.
LIBRARY_SWITCHES: dict[Any, tuple[Callable[[], bool], Callable[[bool], None]]] = {
    getattr(torch.backends, name): (getattr(_C, f"_get_{name}_enabled"), getattr(_C, f"_set_{name}_enabled"))
    for name in ("mkldnn", "nnpack", "cudnn")
}


def export_switch_resets() -> list[Callable[[], None]]:
    """Return calls that put the switches which export flips back to where they are now."""
    flags = vars(torch.compiler).keys() & {"_is_compiling_flag", "_is_exporting_flag"}  # By 2.16, each thread's own.
    return [
        *(partial(write, read()) for read, write in LIBRARY_SWITCHES.values()),
        *(partial(setattr, torch.compiler, name, getattr(torch.compiler, name)) for name in flags),
    ]


def onnx_exporter_chores() -> tuple[tuple[Any, str], tuple[Any, str]]:
    """Return the owner and name of what builds the table of translations, and of what lists composite operations."""
    from torch._export import utils
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    return (ONNXRegistry, "from_torchlib"), (utils, "_materialize_cpp_cia_ops")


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


# Recording: the stacks of modes, and the dispatcher's switches. Each belongs to one thread.

Operation = torch._ops.OpOverload
push_dispatch_mode, pop_dispatch_mode = _C._push_on_torch_dispatch_stack, _C._pop_torch_dispatch_stack
push_function_mode, pop_function_mode = _C._push_on_torch_function_stack, _C._pop_torch_function_stack
dispatch_modes, function_modes = _C._len_torch_dispatch_stack, _C._len_torch_function_stack
# Autograd would take `linear` and `conv2d` apart before a mode saw them.
below_autograd = _C._AutoDispatchBelowAutograd
without_autocast = _C._DisableAutocast
any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled
_VIEWS = _C.DispatchKeySet(_C.DispatchKey.ADInplaceOrView)
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd


def with_autograd() -> Any:
    """Undo `below_autograd` for a block."""
    return _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.AutogradFunctionality, False)


def resume_autograd() -> None:
    """Undo `below_autograd` until its block ends."""
    _C._dispatch_tls_set_dispatch_key_excluded(_C.DispatchKey.AutogradFunctionality, torch.is_inference_mode_enabled())


@cache
def _has_kernel(op: Operation, *keys: str) -> bool:
    known = _C._dispatch_has_kernel(op.name())
    return known and any(_C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)


def is_composite(op: Operation) -> bool:
    """Tell whether torch runs an operation by calling others."""
    return _has_kernel(op, _COMPOSITE.name) and not _has_kernel(op, "CPU", "CUDA", "CompositeExplicitAutograd")


def run_composite(mode: Any, op: Operation, args: Any, kwargs: Any) -> Any:
    """From inside a dispatch mode, run a composite operation so that the mode sees its parts, under autocast if on."""
    tensors = (
        item for group in args for item in (group if type(group) is list else [group]) if isinstance(item, Tensor)
    )
    cast = _has_kernel(op, "AutocastCUDA" if any(tensor.is_cuda for tensor in tensors) else "AutocastCPU")
    with without_autocast() if cast else _C._RestorePythonTLSSnapshot(), _C._ExcludeDispatchKeyGuard(_VIEWS):
        push_dispatch_mode(mode)
        try:
            return op._op_dk(_COMPOSITE, *args, **kwargs)
        finally:
            pop_dispatch_mode(None)


def schema(op: Any) -> Any:
    return op._schema


def attention_kernels() -> tuple[bool, ...]:
    """Tell which kernels `sdpa_kernel` allows."""
    flags = _C._get_flash_sdp_enabled, _C._get_mem_efficient_sdp_enabled, _C._get_math_sdp_enabled
    return flags[0](), flags[1](), flags[2](), _C._get_cudnn_sdp_enabled()


def default_devices() -> list[torch.device] | None:
    """Return what `torch.device` blocks have set, or None if another mode, a tracer or a transform is at work."""
    if dispatch_modes() or _C._is_tracing() or _C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return None
    modes = [_C._get_function_stack_at(i) for i in range(function_modes())]
    return [mode.device for mode in modes] if all(type(mode) is DeviceContext for mode in modes) else None


# torch.distributed


def collective(name: str) -> Callable[..., Tensor]:
    return getattr(torch.ops._c10d_functional, name).default  # type: ignore[no-any-return]


def pending_tensor_class() -> Any:
    """Return the wrapper in which a functional collective's result comes."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return AsyncCollectiveTensor


def group_name(group: Any) -> str:
    """Take a process group, as the dispatcher may give it."""
    if isinstance(group, torch.ScriptObject):
        group = torch.distributed.ProcessGroup.unbox(group)
    return str(getattr(group, "group_name", group))


def process_group(name: str) -> Any:
    return _C._distributed_c10d._resolve_process_group(name)


def finished_work() -> Any:
    """Return what the dispatcher gives for a collective that is over."""
    (future := torch.futures.Future[Any]()).set_result(None)
    return _C._distributed_c10d._create_work_from_future(future).boxed()


# Files and Dynamo

HigherOrderOperation = torch._ops.HigherOrderOperator
function_mode_at: Callable[[int], Any] = _C._get_function_stack_at


def version(tensor: Tensor) -> int:
    """Count the in-place edits that autograd has seen."""
    return tensor._version


# None unless Dynamo is looking at the frames that this thread enters, as inside a call of `torch.compile`'s result.
frame_compiler: Callable[[], object] = _C._dynamo.eval_frame.get_eval_frame_callback


def skip_frame(function: Any, callees: bool) -> None:
    """Have Dynamo start no graph at a function, and perhaps none at what it calls. A caller's graph can include it."""
    frames = _C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip if callees else default))


def without_aliasing_check(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function outside the mode that AOTAutograd puts round a graph's first run, to inspect custom operators."""
    count = dispatch_modes()
    if not count or type(_C._get_dispatch_stack_at(count - 1)).__name__ != "_AnalyzeCustomOpInputOutputMode":
        return function(*args)
    mode = pop_dispatch_mode(None)
    try:
        return function(*args)
    finally:
        push_dispatch_mode(mode)


def aot_backend(training: Callable[..., Any], inference: Callable[..., Any], decomposed: Any) -> Callable[..., Any]:
    """Return a Dynamo backend that hands functional graphs, without the `decomposed` operations, to these compilers."""
    from torch._decomp import get_decompositions
    from torch._dynamo.backends.common import aot_autograd  # Dynamo takes a second to import.

    table: Any = get_decompositions(decomposed)
    return aot_autograd(fw_compiler=training, inference_compiler=inference, decompositions=table)
