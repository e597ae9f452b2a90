"""Attention on the runtimes that take ONNX."""

import onnx
import pytest
import torch
from helpers import error, slow
from torch import nn
from torch.fx import Graph
from torch.nn.functional import scaled_dot_product_attention

import stepfold
from stepfold.backends import ort
from stepfold.backends.onnx_file import TYPE_NUMBERS
from stepfold.backends.ort.attention import fuse_attention
from stepfold.backends.ort.providers import CPU, CUDA, TENSORRT
from stepfold.backends.reexport import lower_for_gpu, to_onnx
from stepfold.graph import Spec, add_placeholder, aten, emit


class Attention(nn.Module):
    def __init__(self, **keywords):
        super().__init__()
        self.keywords, self.project = keywords, nn.Linear(8, 8)

    def forward(self, query, key, mask=None):
        return scaled_dot_product_attention(query, key, self.project(key), mask, **self.keywords)


def run(model, backend, calls, limit=1e-5):
    expected = [model(*call) for call in calls]
    stepfold.accelerate(model, backend=backend, strict=True, progress=False)
    for call, wanted in zip(calls, expected, strict=True):
        assert error(model(*call), wanted) < limit
    (stage,) = stepfold.report(model).stages
    assert stage.engine_calls == len(calls)


@pytest.fixture
def built(monkeypatch):
    """Return the list of the models that are written for ONNX Runtime."""
    models, build = [], ort.build
    monkeypatch.setattr(ort, "build", lambda job: models.append(build(job)) or models[-1])
    return models


@pytest.mark.parametrize(("keywords", "fused"), [({"scale": 0.7}, True), ({"is_causal": True}, False)])
def test_long_unmasked_attention_uses_the_runtimes_operator(keywords, fused, built):
    sizes = [(2, 5, 256), (3, 7, 300), (4, 9, 11)][: 3 if fused else 1]
    calls = [(torch.randn(batch, 3, rows, 8), torch.randn(batch, 3, keys, 8)) for batch, rows, keys in sizes]
    run(Attention(**keywords), "onnxruntime", calls)
    assert {b"MultiHeadAttention" in artifact for artifact in built} == {fused}


@pytest.mark.parametrize(("provider", "operator"), [(CUDA, "MultiHeadAttention"), (TENSORRT, "Softmax")])
def test_the_cuda_provider_gets_the_operator_and_tensorrt_does_not(provider, operator, built, monkeypatch):
    """The graph is the one for a GPU, and the CPU provider runs it."""
    monkeypatch.setattr(ort, "candidates", lambda device, runtime: [[provider, CPU]])
    monkeypatch.setattr(ort, "lower", lambda graph, device, rewrites: lower_for_gpu(graph, rewrites))
    call = torch.randn(2, 3, 5, 8).half(), torch.randn(2, 3, 256, 8).half()
    run(Attention(scale=0.7).half(), "onnxruntime", [call], 3e-3)
    (model,) = map(onnx.load_from_string, built)
    assert {node.op_type for node in model.graph.node} & {"MultiHeadAttention", "Softmax"} == {operator}


@pytest.mark.parametrize("dtype", [slow(torch.float16), torch.bfloat16], ids=str)
def test_the_operator_is_exported_in_half_precision_from_another_device(dtype):
    graph, like = Graph(), Spec((2, 3, 256, 8), dtype, torch.device("meta"))
    x, end = add_placeholder(graph, "input_0", like), graph.output(())
    attended = emit(end, aten.scaled_dot_product_attention.default, x, x, x, like=like)
    end.args = ((emit(end, aten.add.Tensor, attended, x, like=like),),)
    fuse_attention(graph)
    model = onnx.load_from_string(to_onnx(graph, {}))
    onnx.checker.check_model(model, full_check=True)
    (node,) = (node for node in model.graph.node if node.op_type == "MultiHeadAttention")
    types = {item.name: item.type.tensor_type.elem_type for item in model.graph.value_info}
    assert {types[name] for name in (*node.input, *node.output)} == {TYPE_NUMBERS[dtype]}


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_a_query_that_a_later_mask_hides_every_key_from_gives_zeros(backend):
    pytest.importorskip(backend)
    masks = torch.ones(2, 2, 1, 4, 6, dtype=torch.bool)
    masks[1, 0, :, 2] = False
    run(Attention(), backend, [(torch.randn(2, 3, 4, 8), torch.randn(2, 3, 6, 8), mask) for mask in masks])
