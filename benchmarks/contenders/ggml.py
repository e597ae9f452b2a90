"""ggml's own product for every layer that a GGUF file packs, and eager for the rest.

`library=FOLDER` holds `libggml-cpu.so`, which should be built for this processor. ggml rounds each product's input to
8 bits. Unless `repack=false`, it keeps a rearranged copy of the weights where it has a faster kernel for one, as
llama.cpp does.
"""

import ctypes
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.contenders.eager import warm_up
from benchmarks.workloads.base import Workload, components

_WORD = ctypes.c_int64  # Pointers and sizes alike.
_CONTEXT_BYTES = 2**20
_F32 = 0


class _Parameters(ctypes.Structure):
    _fields_ = (("mem_size", ctypes.c_size_t), ("mem_buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


class Library:
    def __init__(self, folder: str, repack: bool) -> None:
        self._library = ctypes.CDLL(str(Path(folder, "libggml-cpu.so")))
        self.backend = self.call("backend_cpu_init")
        self.call("backend_cpu_set_n_threads", self.backend, torch.get_num_threads())
        self.device, self.buffer_types = self.call("backend_get_device", self.backend), []
        found = self.call(
            "backend_reg_get_proc_address", self.call("backend_cpu_reg"), b"ggml_backend_dev_get_extra_bufts"
        )
        extra = ctypes.CFUNCTYPE(ctypes.POINTER(_WORD), _WORD)(found)(self.device)
        while repack and extra[len(self.buffer_types)]:
            self.buffer_types.append(extra[len(self.buffer_types)])

    def call(self, name: str, *arguments: Any) -> int:
        function = getattr(self._library, f"ggml_{name}")
        function.restype = _WORD
        return int(function(*(_WORD(item) if isinstance(item, int) else item for item in arguments)))

    def context(self) -> int:
        return self.call("init", _Parameters(_CONTEXT_BYTES, None, True))

    def place(self, tensor: int, memory: Tensor) -> int:
        """Put a ggml tensor in a torch tensor's memory, and return the buffer that stands for that."""
        buffer = self.call("backend_cpu_buffer_from_ptr", memory.data_ptr(), memory.nbytes)
        self.call("backend_tensor_alloc", buffer, tensor, memory.data_ptr())
        return buffer


class Product:
    """Stands in for a packed layer's `forward`."""

    def __init__(self, ggml: Library, layer: Any) -> None:
        self.ggml, self.bias, self.width = ggml, layer.bias, layer.out_features
        shape, data = (int(layer.weight.quant_type), layer.in_features, self.width), layer.weight.as_tensor()
        for kind in ggml.buffer_types:
            self.weight = ggml.call("new_tensor_2d", context := ggml.context(), *shape)
            buffer = ggml.call("backend_alloc_ctx_tensors_from_buft", context, kind)
            x = ggml.call("new_tensor_2d", context, _F32, layer.in_features, 16)
            if ggml.call("backend_dev_supports_op", ggml.device, ggml.call("mul_mat", context, self.weight, x)) & 1:
                ggml.call("backend_tensor_set", self.weight, data.data_ptr(), 0, data.nbytes)
                return
            ggml.call("backend_buffer_free", buffer)
        self.weight, self.data = ggml.call("new_tensor_2d", ggml.context(), *shape), _aligned(data)
        ggml.place(self.weight, self.data)

    def __call__(self, x: Tensor) -> Tensor:
        ggml, context = self.ggml, self.ggml.context()
        rows, out = _aligned(x.float()).flatten(0, -2), torch.empty(*x.shape[:-1], self.width)
        source = ggml.call("new_tensor_2d", context, _F32, rows.shape[1], len(rows))
        result, graph = ggml.call("mul_mat", context, self.weight, source), ggml.call("new_graph", context)
        buffers = ggml.place(source, rows), ggml.place(result, out)
        ggml.call("build_forward_expand", graph, result)
        if ggml.call("backend_graph_compute", ggml.backend, graph) & 0xFFFFFFFF:
            raise RuntimeError("ggml's product failed")
        for buffer in buffers:
            ggml.call("backend_buffer_free", buffer)
        ggml.call("free", context)
        return (out if self.bias is None else out.add_(self.bias)).to(x.dtype)


def _aligned(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format) if tensor.data_ptr() % 64 else tensor.contiguous()


def set_up(workload: Workload, model: Any, library: str = "", repack: bool = True) -> dict[str, Any]:
    layers = [layer for part in components(model) for layer in part.modules() if isinstance(layer, nn.Linear)]
    layers = [layer for layer in layers if hasattr(layer.weight, "quant_type")]
    if not (layers and library) or workload.settings.on_cuda:
        raise ValueError("this peer needs a GGUF workload on the CPU, and library=FOLDER")
    ggml = Library(library, repack)
    for layer in layers:
        layer.forward = Product(ggml, layer)  # type: ignore[method-assign]
    warm_up(workload, model)
    return {"precision": "int8"}
