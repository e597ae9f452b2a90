"""Attention on the runtimes that take ONNX."""

import pytest
import torch
from helpers import error
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import stepfold
from stepfold.backends import ort


class Attention(nn.Module):
    def __init__(self, **keywords):
        super().__init__()
        self.keywords, self.project = keywords, nn.Linear(8, 8)

    def forward(self, query, key, mask=None):
        return scaled_dot_product_attention(query, key, self.project(key), mask, **self.keywords)


def run(model, backend, calls):
    expected = [model(*call) for call in calls]
    stepfold.accelerate(model, backend=backend, strict=True, progress=False)
    for call, wanted in zip(calls, expected, strict=True):
        assert error(model(*call), wanted) < 1e-5
    (stage,) = stepfold.report(model).stages
    assert stage.engine_calls == len(calls)


@pytest.mark.parametrize(("keywords", "fused"), [({"scale": 0.7}, True), ({"is_causal": True}, False)])
def test_long_unmasked_attention_uses_the_runtimes_operator(keywords, fused, monkeypatch):
    built, build = [], ort.build
    monkeypatch.setattr(ort, "build", lambda job: built.append(build(job)) or built[-1])
    sizes = [(2, 5, 256), (3, 7, 300), (4, 9, 11)][: 3 if fused else 1]
    calls = [(torch.randn(batch, 3, rows, 8), torch.randn(batch, 3, keys, 8)) for batch, rows, keys in sizes]
    run(Attention(**keywords), "onnxruntime", calls)
    assert {b"MultiHeadAttention" in artifact for artifact in built} == {fused}


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_a_query_that_a_later_mask_hides_every_key_from_gives_zeros(backend):
    pytest.importorskip(backend)
    masks = torch.ones(2, 2, 1, 4, 6, dtype=torch.bool)
    masks[1, 0, :, 2] = False
    run(Attention(), backend, [(torch.randn(2, 3, 4, 8), torch.randn(2, 3, 6, 8), mask) for mask in masks])
