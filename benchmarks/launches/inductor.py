"""Run torch.compile on a step of fake CUDA tensors as far as Inductor's schedule, and count the kernels in that."""

import contextlib
import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._inductor import config, ir, scheduler
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._subclasses import FakeTensorMode

from benchmarks.launches import steps
from benchmarks.launches.tally import Tally, is_product

_H100 = {"major": 9, "multi_processor_count": 132, "max_threads_per_multi_processor": 2048, "warp_size": 32}


class _Scheduled(BaseException):
    """Stops the compile. torch would wrap an ordinary exception."""


def count(name: str, blocks: int | None) -> Tally:
    tally = Tally()

    def stop(graph: GraphLowering) -> None:
        graph.init_wrapper_code()
        graph._update_scheduler()
        for node in graph.scheduler.nodes:
            _add(tally, node)
        raise _Scheduled

    torch.compiler.reset()
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        step = steps.create(name, blocks, "cuda")
        for layer in step.model.modules():  # As diffusers advises. Otherwise each step would rearrange these.
            if isinstance(layer, torch.nn.Conv2d):
                layer.weight = torch.nn.Parameter(layer.weight.contiguous(memory_format=torch.channels_last), False)
        with _pretending(), patch.object(GraphLowering, "codegen", stop), contextlib.suppress(_Scheduled):
            torch.compile(step.model, fullgraph=True, dynamic=False)(**step.arguments)
    return tally


def _add(tally: Tally, node: Any) -> None:
    if isinstance(node, scheduler.NopKernelSchedulerNode):
        return
    if not isinstance(node, scheduler.ExternKernelSchedulerNode):
        tally.add("triton", _generated_bytes(node), False)
        return
    call = node.node
    if isinstance(call, ir.MultiOutput) or getattr(call.op_overload, "is_view", False):
        return
    name = str(call.op_overload or call.python_kernel_name).split(".")[1]
    tensors = [*call.inputs, call.outputs[0] if isinstance(call.layout, ir.MultiOutputLayout) else call]
    tally.add(name, sum(map(_bytes, tensors)), is_product(name))
    tally.waits += isinstance(call, ir.DeviceCopy)


def _generated_bytes(node: Any) -> int:
    """Inductor's own estimate charges a fused kernel for the whole of a buffer, even if it reads a slice."""
    uses = {*node.read_writes.reads, *node.read_writes.writes}
    estimates = node.get_read_write_buffer_accesses(include_reads=True, include_writes=True)
    return sum(
        min(size, sum(use.numbytes_hint() for use in uses if use.name == name)) for name, size in estimates.items()
    )


def _bytes(tensor: Any) -> int:
    steps = zip(tensor.get_size(), tensor.get_stride(), strict=True)
    return tensor.get_dtype().itemsize * math.prod(int(size) for size, step in steps if step)


def _flash(query: Tensor, key: Tensor, value: Tensor, attn_mask: None = None, **_: Any) -> Tensor:
    """torch's own choice of kernel asks the driver."""
    assert attn_mask is None
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value)[0]


@contextlib.contextmanager
def _pretending() -> Iterator[None]:
    card = SimpleNamespace(**_H100, minor=0, name="H100", total_memory=80 * 2**30, L2_cache_size=50 * 2**20)
    with (
        patch.multiple(torch.cuda, get_device_properties=lambda *_: card, current_device=lambda: 0),
        patch.object(DeviceProperties, "create", lambda device: DeviceProperties("cuda", 0, cc=90, **_H100)),
        patch("torch.nn.functional.scaled_dot_product_attention", _flash),
        patch("torch._inductor.compile_fx._check_triton_bf16_support"),
        patch.object(scheduler, "has_triton", lambda: True),
        config.patch(fx_graph_cache=False, compile_threads=1),
    ):
        yield
