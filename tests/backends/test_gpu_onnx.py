"""The half-precision graphs that TensorRT and ONNX Runtime get on a GPU are valid ONNX. This needs no GPU."""

import math
from dataclasses import replace
from importlib.util import find_spec

import onnx
import pytest
import torch
from helpers import Function, error
from more_pipelines import PIPELINES
from onnx.reference import ReferenceEvaluator
from torch import nn
from torch.nn import functional as F

import stepfold
from benchmarks.settings import Settings
from benchmarks.workloads import WORKLOADS
from stepfold.backends import aten
from stepfold.backends.complex_ports import RealPorts
from stepfold.backends.onnx_file import write_model
from stepfold.backends.reexport import lower_for_gpu, to_onnx
from stepfold.backends.trt.builder import build_plan
from stepfold.base.options import Runtime
from stepfold.engines.fold import Folded
from stepfold.graph import duplicate
from stepfold.passes import Rewrites
from stepfold.runtime.check import Checker

HALVES = (torch.float16, torch.bfloat16)
DEEP = ("qwen", "zimage", "ltx")
BUILT = ("sd15", "sdxl", "sd3", "flux", "wan_video", *DEEP)


@pytest.fixture
def files(monkeypatch, tmp_path):
    """Return a function that makes a request, and then writes and checks the graph of each stage that it called."""
    routes, prepare = {}, Checker._prepare
    monkeypatch.setattr(aten, "lower", lambda *args: None)

    def remember(checker, *args):
        order, route = prepare(checker, *args)
        # SDXL's pipelines cast their VAE back after its call.
        weights = {name: replace(item, tensor=item.tensor.clone()) for name, item in order.weights.items()}
        routes[checker._tally.name] = weights, route
        return order, route

    def write(target, request):
        request(stepfold.accelerate(target, backend="torch", skip="reuse", strict=True, progress=False))
        assert routes
        for name, (weights, route) in routes.items():
            lower_for_gpu(graph := duplicate(route.plan.step.graph), Rewrites())
            folded, path = RealPorts(Folded(graph, weights, math.inf)), tmp_path / f"{name}.onnx"
            write_model(onnx.load_from_string(to_onnx(folded.graph, route.sizes)), folded.constants(), path)
            onnx.checker.check_model(path, full_check=True)
        return [tmp_path / f"{name}.onnx" for name in routes]

    monkeypatch.setattr(Checker, "_prepare", remember)
    return write


def build(paths):
    if find_spec("tensorrt_rtx"):
        assert all(build_plan(path, {}, (), torch.device("cpu"), Runtime.parse()) for path in paths)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_the_operations_that_need_care(dtype, files):
    def body(m, x):
        angles = torch.arange(4.0)[:, None] * torch.ones(4)
        pairs = torch.view_as_complex(m.conv(x.sin()).float().unflatten(-1, (-1, 2)))
        turned = torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(3).to(x.dtype)
        mixed = torch.concat([turned, x.float().cos()], 1).to(x.dtype)
        return m.up(F.interpolate(F.pad(mixed, (1, 1)).clamp(-1, 1), scale_factor=2))

    model = Function(body, conv=nn.Conv2d(2, 2, 1), up=nn.ConvTranspose2d(4, 2, 1)).to(dtype).eval()
    x = torch.randn(1, 2, 4, 8).to(dtype)
    expected = model(x)
    (path,) = files(model, lambda model: model(x))
    build([path])
    graph = onnx.load(path)
    (port,) = graph.graph.input
    given = x.float().numpy().astype(onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type))
    (actual,) = ReferenceEvaluator(graph).run(None, {port.name: given})
    assert error(torch.from_numpy(actual.astype("float32")), expected.float()) < 4 * torch.finfo(dtype).eps
    types = {item.name: item.type.tensor_type.elem_type for item in graph.graph.value_info}
    (up,) = (node for node in graph.graph.node if node.op_type == "ConvTranspose")
    assert types[up.input[0]] == (onnx.TensorProto.FLOAT16 if dtype is torch.float16 else onnx.TensorProto.FLOAT)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("family", [*(name for name in PIPELINES if "half" not in name and "tiled" not in name), *DEEP])
def test_every_stage_of_every_family(family, dtype, files):
    if family in DEEP:
        workload = WORKLOADS[family](Settings(smoke=True, steps=2, dtype=str(dtype).removeprefix("torch.")))
        pipe, call = workload.build(), workload.request
    else:
        pipe, call = PIPELINES[family]()
    paths = files(pipe.to(dtype), lambda pipe: call(pipe, 0))
    build(paths if family in BUILT else ())
