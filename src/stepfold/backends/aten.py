"""The `torch` backend: the rewritten graph as a flat Python function, with stepfold's own kernels on the CPU."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.fx import Graph

from stepfold import kernels
from stepfold.backends.base import Engine, bind_constants
from stepfold.graph import to_function
from stepfold.kernels import buffers
from stepfold.lowering import lower_to_kernels
from stepfold.passes import Rewrites
from stepfold.passes.projections import fuse_projections
from stepfold.passes.widen import widen

SPECIALISES = True
COPIES_WEIGHTS = False

build = None


def probe(device: torch.device) -> str:
    return str(torch.__version__)


def lower(graph: Graph, device: torch.device, rewrites: Rewrites) -> None:
    if device.type != "cpu":
        rewrites.apply("fuse_projections", fuse_projections, graph, rewrites.budget // 8, float("inf"))
        return
    native = {torch.bfloat16: torch.cpu._is_avx512_bf16_supported(), torch.float16: torch.cpu._is_amx_fp16_supported()}
    rewrites.apply("widen", widen, graph, [dtype for dtype, supported in native.items() if not supported])
    if kernels.supported():
        lower_to_kernels(graph, rewrites)


def load(graph: Graph, artifact: bytes, constants: Mapping[str, Tensor], device: torch.device, copy: bool) -> Engine:
    run = bind_constants(to_function(graph), graph, constants)

    def engine(*inputs: Tensor) -> Sequence[Tensor]:
        try:
            return run(*inputs)
        finally:
            buffers.trim(generous=copy)

    return engine
