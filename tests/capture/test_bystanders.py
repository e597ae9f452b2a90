"""What other libraries keep beside a model must not cost it its guards, or its check."""

import gc
import sys
import types

import pytest
import torch
from helpers import Function, agree, only, pair
from torch import nn
from tqdm import tqdm

import stepfold


class Layer(nn.Linear):
    def __init__(self, body):
        super().__init__(256, 256)
        self.body = body

    def forward(self, x):
        return self.body(super().forward(x))


def run(layer, between=lambda: None):
    stepfold.accelerate(layer, backend="torch")
    with torch.no_grad():
        for _ in range(8):
            layer(torch.randn(64, 256))
            between()
    row = layer.forward.report()
    assert row.engine_calls == 8
    return row


def test_a_moving_progress_bar():
    with tqdm(total=8, file=sys.stdout) as bar:
        assert run(Layer(lambda x: x if x.ndim else tqdm.write("")), bar.update).dry_calls <= 2


def test_the_pages_of_a_streamed_layer():
    layer = Layer(torch.relu)
    layer._pin_state = {}
    assert run(layer, lambda: vars(layer).update(_v_signature=object())).dry_calls <= 2
    layer.body, x = torch.neg, torch.randn(64, 256)
    with torch.no_grad():
        assert layer(x).min() < 0


def test_an_input_that_is_rounded_to_a_byte_has_a_wider_limit():
    for body, limit in ((torch.relu, 1e-4), (lambda x: x.to(torch.float8_e4m3fn).float(), 8e-2)):
        run(layer := Layer(body))
        assert layer.forward.router.latest.plan.limit == limit


def test_a_finalizer_that_runs_during_a_call():
    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            pass

    layer, threshold = Layer(lambda x: [[] for _ in range(300)] and x), gc.get_threshold()
    try:
        gc.set_threshold(200, 10**6, 10**6)
        assert not run(layer, Garbage).dry_reason
    finally:
        gc.set_threshold(*threshold)


@pytest.mark.parametrize("name", ["unrelated", "wanted"])
def test_a_name_that_a_library_gains_counts_only_if_the_code_has_it(name):
    library = types.ModuleType("torch.made_up")
    fast, reference = pair(Function(lambda self, x: self.layer(x) * getattr(library, "wanted", 1)))
    for _ in range(3):
        agree(fast, reference, lambda model: model(torch.ones(2, 8)))
    before = only(fast).dry_calls + only(fast).checks
    setattr(library, name, 2)
    agree(fast, reference, lambda model: model(torch.ones(2, 8)))
    assert only(fast).dry_calls + only(fast).checks == before + (name == "wanted")
