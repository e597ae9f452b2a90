"""No change to a weight, attribute, argument or piece of code is ignored."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import Function, agree, only, pair
from torch import nn

import stepfold

GAIN = 1.0


def body(m, x):
    return m.layer(x) * m.gain * m.scales["a"] * m.settings.factor * GAIN + m.offset + (1 if m.flag else 0)


def model():
    return Function(
        body, gain=1.0, scales={"a": 1.0}, settings=SimpleNamespace(factor=2), flag=False, offset=torch.ones(8)
    )


def follows(fast, reference, change):
    """The same input, before and after a change, so that a kept result would show."""
    x = torch.randn(3, 8)
    before = [agree(fast, reference, lambda m: m(x)) for _ in range(2)][-1]
    for module in (fast, reference):
        change(module)
    after = [agree(fast, reference, lambda m: m(x)) for _ in range(2)][-1]
    assert not torch.allclose(before, after)
    agree(fast, reference, lambda m: m(x + 1))


def edit_in_inference_mode(m):
    with torch.inference_mode():
        m.layer.weight.data.mul_(2)


CHANGES = {
    "one element through data": lambda m: m.layer.weight.data[3, 5].add_(1),
    "new data": lambda m: setattr(m.layer.weight, "data", m.layer.weight * 2),
    "transposed data": lambda m: setattr(m.layer.weight, "data", m.layer.weight.data.t()),
    "new parameter": lambda m: setattr(m.layer, "bias", nn.Parameter(torch.ones(8))),
    "no bias": lambda m: setattr(m.layer, "bias", None),
    "state dict": lambda m: m.load_state_dict({k: v + 1 for k, v in m.state_dict().items()}),
    "numpy": lambda m: np.copyto(m.layer.bias.detach().numpy(), 3),
    "inference mode": edit_in_inference_mode,
    "plain tensor": lambda m: m.offset.add_(1),
    "float": lambda m: setattr(m, "gain", 3.0),
    "float in a dict": lambda m: m.scales.update(a=0.5),
    "int in an object": lambda m: setattr(m.settings, "factor", 5),
    "flag": lambda m: setattr(m, "flag", True),
    "submodule": lambda m: setattr(m, "layer", nn.Sequential(m.layer, nn.Tanh())),
    "patched forward": lambda m: setattr(m.layer, "forward", lambda x, m=m: x @ m.layer.weight),
    "hook on the stage": lambda m: m.register_forward_hook(lambda _, __, out: out + 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_on_the_next_call(change):
    follows(*pair(model()), CHANGES[change])


def test_a_changed_global_or_class_takes_effect(monkeypatch):
    follows(*pair(model()), lambda _: monkeypatch.setitem(globals(), "GAIN", 4.0))
    follows(*pair(model()), lambda _: monkeypatch.setattr(nn.Linear, "forward", lambda m, x: x @ m.weight))


def big():
    """Large enough for the engine to hold a rearranged copy."""
    return nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 512), nn.Linear(512, 8))


def test_a_numpy_view_made_earlier_is_watched():
    module = big()
    views = {module: module[1].weight.detach().numpy()}
    fast, reference = pair(module)
    views[reference] = reference[1].weight.detach().numpy()
    follows(fast, reference, lambda m: views[m][0].fill(1))


def test_weights_that_an_array_owns_stay_tied_to_it():
    fast, reference = pair(big())
    array = np.random.default_rng(0).normal(size=(512, 512)).astype(np.float32)
    for module in (fast, reference):
        module[1].weight = nn.Parameter(torch.from_numpy(array))
    follows(fast, reference, lambda _: array[0].fill(1))


def test_switching_back_to_earlier_data():
    fast, reference = pair(big())
    banks = [torch.randn(512, 512) for _ in range(2)]
    for i in range(4):
        follows(fast, reference, lambda m, i=i: setattr(m[1].weight, "data", banks[i % 2]))


def test_two_stages_that_share_weights_both_see_an_edit():
    first, reference = pair(big())
    second = stepfold.accelerate(nn.Sequential(*first), strict=True)
    x = torch.randn(3, 8)
    for _ in range(3):
        for module in (first, second):
            agree(module, reference, lambda m: m(x))
        for module in (first, reference):
            module[1].weight.data.mul_(1.5)


def test_a_new_dtype_takes_effect():
    fast, reference = pair(big())
    for dtype in (torch.float32, torch.float64, torch.float32):
        x = torch.randn(3, 8, dtype=dtype)
        agree(fast.to(dtype), reference.to(dtype), lambda m, x=x: m(x))


def test_autocast_is_followed():
    fast, reference = pair(big())
    for enabled in (False, True, True, False):
        x = torch.randn(3, 8)
        with torch.autocast("cpu", enabled=enabled):
            agree(fast, reference, lambda m, x=x: m(x), 8e-2 if enabled else 1e-4)


@pytest.mark.parametrize("backend", ["torch", "onnxruntime"])
def test_the_callers_autocast_does_not_reach_what_is_computed_from_weights(backend):
    def in_single_precision(m, x):
        with torch.autocast("cpu", enabled=False):
            return x @ (m.layer.weight @ m.layer.weight)

    fast, reference = pair(Function(in_single_precision), backend=backend)
    with torch.autocast("cpu"):
        agree(fast, reference, lambda m: m(torch.ones(3, 8)), 1e-6)


NUMBER_USES = {
    "factor": lambda m, x, s: m.layer(x) * s + (1 - s / 2) * x,
    "branch": lambda m, x, s: m.layer(x) * s if s > 3 else x - s,
    "timestep": lambda m, x, s: m.layer(x) + torch.tensor([s], dtype=torch.long).sin(),
    "filled": lambda m, x, s: m.layer(x) + torch.full((8,), s),
}


@pytest.mark.parametrize("kind", [int, float])
@pytest.mark.parametrize("use", NUMBER_USES)
def test_a_number_that_changes_at_each_step_becomes_an_input(use, kind):
    fast, reference = pair(Function(NUMBER_USES[use]))
    for step in range(20):
        x = torch.randn(3, 8)
        torch.testing.assert_close(fast(x, kind(step)), reference(x, kind(step)))
    assert only(fast).engine_calls == 20
    assert only(fast).checks <= (4 if use == "branch" else 2)


def test_an_attribute_that_changes_at_each_step_becomes_an_input():
    fast, reference = pair(model())
    for step in range(30):
        fast.gain = reference.gain = step / 7
        x = torch.randn(3, 8)
        agree(fast, reference, lambda m, x=x: m(x))
    assert only(fast).checks == 2


def test_a_number_that_no_graph_can_take_costs_a_bounded_number_of_checks():
    fast, reference = pair(Function(lambda m, x, s: m.layer(x).clamp(max=math.sqrt(s))))
    for value in [*range(40), *[7.5] * 40]:
        x = torch.randn(3, 8)
        torch.testing.assert_close(fast(x, float(value)), reference(x, float(value)))
    assert (only(fast).checks, only(fast).backend) == (6, "torch")


@pytest.mark.parametrize("backend", ["torch", "onnxruntime"])
def test_sizes_that_take_another_branch(backend):
    fast, reference = pair(
        Function(lambda m, x: nn.functional.pad(m.layer(x), (0, 0, 0, 12 - x.shape[0])) if x.shape[0] < 12 else x * 2),
        backend=backend,
    )
    for rows in (5, 6, 7, 16, 11, 12, 1, 30):
        for x in torch.randn(2, rows, 8):
            agree(fast, reference, lambda m, x=x: m(x))
    assert only(fast).checks == 8 and only(fast).builds <= (0 if backend == "torch" else 6)


def test_a_value_that_moves_to_another_tuple_key_is_noticed():
    fast, reference = pair(Function(lambda m, x: m.layer(x) * m.gains.get(("up", 1), 1.0), gains={("up", 0): 3.0}))
    x = torch.randn(2, 8)
    first = agree(fast, reference, lambda model: model(x))
    for model in (fast, reference):
        model.gains["up", 1] = model.gains.pop(("up", 0))
    assert torch.allclose(agree(fast, reference, lambda model: model(x)), 3 * first)
