"""Run an ONNX model on ONNX Runtime. Inputs and results are bound by address, on the tensors' own device."""

import contextlib
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor

from stepfold.backends.onnx_file import DTYPES, TYPE_NUMBERS
from stepfold.backends.ort.bindings import library
from stepfold.backends.ort.providers import CPU, TENSORRT, TensorrtCaches, candidates, open_session
from stepfold.backends.ort.shortcut import make_shortcut
from stepfold.backends.ports import Port, Shortcut
from stepfold.base.machine import fork_safe_lock, keep_in_forks
from stepfold.base.options import Runtime
from stepfold.base.tensors import address
from stepfold.base.torch_private import from_dlpack, storage_address
from stepfold.errors import UsageError

_BY_NAME = {f"tensor({onnx.TensorProto.DataType.Name(number).lower()})": dtype for number, dtype in DTYPES.items()}


def session_options() -> Any:
    options = library().SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads would otherwise spin while torch's run the scheduler.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


class OrtRunner:
    """`identity` stands for the model with its weights. `static` promises that every call has the same shapes."""

    def __init__(
        self,
        model: bytes | Path,
        options: Any,
        device: torch.device,
        runtime: Runtime,
        identity: object,
        *,
        tensorrt: Mapping[str, str] | None = None,
        static: bool = False,
    ) -> None:
        self._caches = TensorrtCaches(runtime, device, identity) if TENSORRT in candidates(device, runtime)[0] else None
        settings = {**(self._caches.settings if self._caches else {}), **(tensorrt or {})}
        graphs = static and runtime.cuda_graphs and device.type == "cuda"
        self._session, self._replays = open_session(model, options, device, runtime, settings, graphs)
        keep_in_forks(self._session)
        self.provider: str = self._session.get_providers()[0]
        self.inputs = [*map(_port, self._session.get_inputs())]
        self.inputs += [_port(item, optional=True) for item in self._session.get_overridable_initializers()]
        self.outputs = [*map(_port, self._session.get_outputs())]
        self._types = {port.name: port.dtype for port in self.outputs}
        self._device, self._lane = device, runtime.lanes[device] if device.type == "cuda" else None
        # Binding hundreds of weights takes milliseconds, so there is one binding, and one call at a time uses it.
        self._lock, self._binding = fork_safe_lock(awaited=True), self._session.io_binding()
        self._shared: dict[str, Tensor] = {}
        self._addresses: list[int] = []
        self._bound: set[str] = set()
        self._per_thread = threading.local()
        self._buffers: dict[str, Tensor] = {}
        self._shapes_seen: set[tuple[torch.Size, ...]] = set()
        self._thread = threading.get_ident()

    def share(self, tensors: Mapping[str, Tensor]) -> None:
        """Bind inputs that stay the same from call to call."""
        # Detached, they keep their memory alive when a parameter is given other data.
        self._shared = {name: self._bind(name, tensor.detach()) for name, tensor in tensors.items()}
        self._addresses = list(map(storage_address, self._shared.values()))

    def __call__(self, feeds: Mapping[str, Tensor]) -> list[Tensor]:
        with self._lock:
            # An optional input must not keep its last address, nor a weight that was resized or put in shared memory.
            if not self._bound <= feeds.keys() or list(map(storage_address, self._shared.values())) != self._addresses:
                self._addresses = []
                self._binding.clear_binding_inputs()
                self.share(self._shared)
            self._bound = set(feeds)
            values = self._replay(feeds) if self._replays else self._run(feeds)
            if self._caches and (shapes := tuple(tensor.shape for tensor in feeds.values())) not in self._shapes_seen:
                self._shapes_seen.add(shapes)  # The provider builds when it meets a new shape.
                self._caches.save()
        return [values[port.name] for port in self.outputs]

    def _run(self, feeds: Mapping[str, Tensor], run_options: Any = None) -> dict[str, Tensor]:
        _alive = [self._bind(name, tensor) for name, tensor in feeds.items()]
        for name in self._types:
            self._binding.bind_output(name, self._device.type, self._device.index or 0)
        with self._lane.turn() if self._lane else contextlib.nullcontext():
            self._session.run_with_iobinding(self._binding, run_options)
        pairs = zip(self._types.items(), self._binding.get_outputs(), strict=True)
        values = {name: _to_torch(value, dtype) for (name, dtype), value in pairs}
        self._binding.clear_binding_outputs()
        # On a GPU the runtime's arena would reuse a freed result without regard to the caller's stream.
        return {name: value.clone() for name, value in values.items()} if self._lane else values

    def _replay(self, feeds: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A CUDA graph fixes every address, so inputs are copied in and results out. It belongs to one thread."""
        assert self._lane
        # The TensorRT provider cannot be asked to leave its graph out: once it has one, every thread replays it.
        if not self._buffers or (threading.get_ident() != self._thread and self.provider != TENSORRT):
            without_graph = library().RunOptions()
            without_graph.add_run_config_entry("gpu_graph_id", "-1")
            values = self._run(feeds, without_graph)
            with torch.inference_mode(False):
                self._buffers = self._buffers or {
                    name: torch.empty(tensor.shape, dtype=tensor.dtype, device=self._device)
                    for name, tensor in {**values, **feeds}.items()
                }
            return values
        for name, tensor in feeds.items():
            self._bind(name, self._buffers[name].copy_(tensor))
        for name in self._types:
            self._binding.bind_output(name, *_describe(self._buffers[name]))
        with self._lane.turn():
            self._session.run_with_iobinding(self._binding)
        return {name: self._buffers[name].clone() for name in self._types}

    def _bind(self, name: str, tensor: Tensor) -> Tensor:
        """Bind a tensor, and return what must stay alive. A binding has no strides and takes no null pointer."""
        dense = tensor.contiguous() if tensor.numel() else tensor.new_empty(1)[:0].view(tensor.shape)
        self._binding.bind_input(name, *_describe(dense))
        return dense


class ArrayRunner(OrtRunner):
    """For a file on the CPU whose types NumPy has: the same zero copies in one call, on any number of threads."""

    def __call__(self, feeds: Mapping[str, Tensor]) -> list[Tensor]:
        if not self._by_array:
            return super().__call__(feeds)
        arrays = {name: tensor.numpy(force=True) for name, tensor in feeds.items()}
        state = vars(self._per_thread)
        with state.get("lock") or state.setdefault("lock", fork_safe_lock(awaited=True)):  # Only a fork waits for it.
            return [*map(torch.from_numpy, self._session.run(None, arrays))]

    def shortcut(self, feeds: Mapping[str, Tensor], results: Sequence[Tensor]) -> Shortcut | None:
        # Another provider would copy each input as it is bound.
        on_cpu = self._device.type == "cpu" and self.provider == CPU
        return make_shortcut(self._session, feeds, results) if on_cpu else None

    @cached_property
    def _by_array(self) -> bool:
        plain = all(port.dtype is not torch.bfloat16 for port in (*self.inputs, *self.outputs))
        return plain and self._device.type == "cpu" and not self._caches


def _describe(tensor: Tensor) -> tuple[Any, ...]:
    device = tensor.device
    return device.type, device.index or 0, TYPE_NUMBERS[tensor.dtype], tensor.shape, address(tensor)


def _port(item: Any, optional: bool = False) -> Port:
    kind = item.type[len("optional(") : -1] if item.type.startswith("optional(") else item.type
    if kind not in _BY_NAME:
        raise UsageError(
            f"`{item.name}` is a {item.type}, which is no torch tensor; export the model with plain tensors"
        )
    return Port(item.name, _BY_NAME[kind], tuple(item.shape), optional or kind != item.type)


def _to_torch(value: Any, dtype: torch.dtype) -> Tensor:
    tensor = from_dlpack(value.__dlpack__())
    return tensor if tensor.dtype == dtype else tensor.view(dtype)  # Booleans may come back as bytes.
