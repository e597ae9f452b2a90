"""Things that models do with torch, and results that share memory or objects with something else."""

import time
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import Function, only, pair
from torch import nn
from torch.nn.utils import parametrize, prune

import stepfold


def same(fast, twin, call=lambda model, x: model(x), calls=5):
    for x in torch.randn(calls, 2, 8):
        stream = torch.get_rng_state()
        actual = call(fast, x.clone())
        torch.set_rng_state(stream)
        torch.testing.assert_close(actual, call(twin, x.clone()), rtol=1e-4, atol=1e-4)


BODIES = {
    "recurrent": lambda m, x: m.lstm(m.layer(x)[None]),
    "vmap": lambda m, x: torch.vmap(m.layer)(x),
    "distribution": lambda m, x: torch.distributions.Normal(m.layer(x), 1.0, validate_args=False).rsample(),
    "seeding": lambda m, x: (torch.manual_seed(3), m.layer(x) + torch.rand(8))[1],
    "dropout": lambda m, x: nn.functional.dropout(m.layer(x), 0.5, True),
    "complex": lambda m, x: (torch.fft.fft(m.layer(x)).conj() * 1j).imag,
}


@pytest.mark.parametrize("body", BODIES)
def test_it_runs_on_an_engine(body):
    fast, twin = pair(Function(BODIES[body], lstm=nn.LSTM(8, 8, batch_first=True)))
    same(fast, twin)
    assert (only(fast).engine_calls, only(fast).checks) == (5, 1)


@pytest.mark.parametrize(
    "patch",
    [
        lambda: mock.patch.object(torch.Tensor, "relu", lambda x: x.sin(), create=True),
        lambda: mock.patch("torch._C._nn.silu", torch.sin),
        lambda: nn.modules.module.register_module_forward_hook(lambda _, __, y: y * 2),
        lambda: mock.patch.object(nn.Linear, "__call__", lambda self, x: x, create=True),
    ],
)
def test_patches_deep_in_torch(patch):
    fast, twin = pair(Function(lambda m, x: nn.functional.silu(m.layer(x)).relu()))
    same(fast, twin)
    with patch():
        same(fast, twin)
    same(fast, twin)
    assert only(fast).engine_calls == 15


def test_parametrised_and_pruned_weights():
    fast, twin = pair(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)))
    for edit in (
        lambda m: parametrize.register_parametrization(m[0], "weight", nn.Tanh()),
        lambda m: prune.l1_unstructured(m[1], "weight", 0.5),
        lambda m: m[1].weight_orig.mul_(2),
    ):
        edit(fast), edit(twin)
        same(fast, twin)
    assert only(fast).engine_calls == 15


GAIN = [1.0]


@torch.library.custom_op("stepfold_tests::gained", mutates_args=())
def gained(x: torch.Tensor) -> torch.Tensor:
    return x * GAIN[0]


def test_a_custom_operator_runs_at_every_call():
    fast, twin = pair(Function(lambda m, x: gained(m.layer(x)) + gained(m.layer.bias)))
    for GAIN[0] in (1.0, 3.0):
        same(fast, twin, lambda model, _: model(torch.ones(2, 8)))
    assert (only(fast).engine_calls, only(fast).checks) == (10, 1)


def test_the_default_type():
    fast, twin = pair(Function(lambda m, x: m.layer(x) + torch.ones(8)))
    same(fast, twin)
    try:
        torch.set_default_dtype(torch.float64)
        same(fast, twin, lambda model, x: model(x.float()))
    finally:
        torch.set_default_dtype(torch.float32)
    assert only(fast).engine_calls == 10


def test_a_clock_that_is_handed_to_a_c_function():
    fast, _ = pair(Function(lambda m, x: m.layer(x) * next(iter(time.monotonic, 0))))
    for x in torch.randn(8, 2, 8):
        fast(x)
    assert "monotonic" in only(fast).dry_reason and only(fast).dry_calls + only(fast).checks == 8


def test_state_that_numpy_edits_after_it_has_been_read():
    def body(m, x):
        y = m.layer(x) + m.tensor
        m.array[:] += m.step
        return y

    def build():
        torch.manual_seed(0)
        return Function(body, array=(array := np.zeros(8, np.float32)), tensor=torch.from_numpy(array), step=0)

    fast, twin = stepfold.accelerate(build(), backend="torch"), build()
    same(fast, twin)
    fast.step = twin.step = 1
    with pytest.warns(stepfold.FallbackWarning):
        same(fast, twin)
    assert only(fast).engine_calls == 5


def test_results_share_what_the_originals_share():
    def body(m, x):
        return (y := m.layer(x))[0], y, x, x.t()[1:], m.table, m.table[1:]

    def edit(model, x):
        results = model(x)
        assert results[2] is x and results[4] is model.table
        for tensor in results:
            tensor.mul_(1.01)
        return results, x, model.table.clone()

    fast, twin = pair(Function(body, table=torch.ones(3)))
    for _ in range(5):
        fast(torch.randn(2, 8))
    same(fast, twin, edit, 1)
    assert (only(fast).engine_calls, only(fast).checks, only(fast).dry_calls) == (6, 1, 1)


def test_a_result_that_holds_one_of_the_models_own_lists():
    fast, _ = pair(Function(lambda m, x: (m.layer(x), m.names), names=["a"]))
    assert all(fast(x)[1] is fast.names for x in torch.randn(5, 2, 8))
    assert only(fast).engine_calls == 5


def test_a_copy_made_from_the_dict_runs_its_own_layers():
    fast, twin = pair(Function(lambda m, x: m.layer(x)))
    same(fast, twin)
    layer, copies = nn.Linear(8, 8), [Function.__new__(Function) for _ in range(2)]
    for model, source in zip(copies, (fast, twin), strict=True):
        vars(model).update(vars(source), _modules={"layer": layer})
    same(*copies)
    assert only(fast).engine_calls == 5


@pytest.mark.filterwarnings("ignore::stepfold.FallbackWarning")
@pytest.mark.parametrize("keeps_state", [False, True])
def test_an_error_that_the_model_catches_only_later(keeps_state):
    def body(m, x):
        m.calls += keeps_state
        try:
            return m.layer(x) + torch.linalg.cholesky(torch.eye(2) * x[0, 0]).sum()
        except torch.linalg.LinAlgError:
            return m.layer(x)

    fast, twin = pair(Function(body, calls=0), strict=False)
    same(fast, twin, lambda model, x: model(x.abs()))
    assert only(fast).engine_calls == 5
    same(fast, twin, lambda model, x: model(-x.abs()))
    assert fast.calls == twin.calls
