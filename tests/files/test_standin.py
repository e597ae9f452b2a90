"""A file in a module's place, among accelerated stages."""

import copy
import pickle

import pytest
import torch
from helpers import error, only, stages
from test_files import refused, written
from torch import nn

import stepfold

GAIN = 1.0
SCALE = """g (float[n, 2] x) => (float[n, 2] y) <float[2] w = {2, 3}> { y = Mul(x, w) }"""


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.offset = nn.Parameter(torch.tensor([2.0, 3.0])), 0.0

    def forward(self, x):
        self.scratch = [None]
        return x * self.weight * GAIN + self.offset


@pytest.fixture
def like():
    return Scale()


@pytest.fixture
def loaded(like, tmp_path):
    return stepfold.load(written(tmp_path, SCALE), like=like)


def test_each_shape_is_compared_once(like, loaded):
    for rows in (2, 3, 2, 3, 2):
        x = torch.randn(rows, 2)
        assert torch.equal(loaded(x), like(x))
    assert (only(loaded).backend, only(loaded).engine_calls, only(loaded).checks) == ("file", 5, 2)


@pytest.mark.parametrize("change", ["attribute", "own attribute", "global", "code"])
def test_any_change_brings_another_comparison(like, loaded, change, monkeypatch):
    x = torch.randn(2, 2)
    for _ in range(2):
        loaded(x)
    if change == "global":
        monkeypatch.setitem(globals(), "GAIN", 2.0)
    elif change == "code":
        monkeypatch.setattr(Scale, "forward", lambda self, x: -x)
    else:
        (like if change == "attribute" else loaded).offset = 1.0
    for _ in range(2):
        with refused("does not match"):
            loaded(x)


def test_copies_keep_the_file(like, loaded):
    x, deep = torch.randn(2, 2), copy.deepcopy(loaded)
    copy.copy(loaded)(x)
    deep(x)
    assert (only(loaded).engine_calls, only(deep).engine_calls) == (1, 1)
    deep.weight.data.mul_(2)
    with refused("does not match"):
        deep(x)
    assert torch.equal(loaded(x), like(x))
    with refused("cannot be pickled"):
        pickle.dumps(loaded)


def test_it_outlasts_accelerate_warmup_export_and_restore(loaded, tmp_path):
    models = nn.ModuleDict({"file": loaded, "layer": nn.Linear(2, 2)})

    def run(seed):
        return models["layer"](models["file"](torch.randn(2, 2)))

    assert stepfold.warmup(stepfold.accelerate(models, progress=False), run).error < 1e-5
    assert [path.name for path in stepfold.export(models, tmp_path / "out")] == ["layer.onnx"]
    stepfold.accelerate(models, progress=False)
    assert stages(models)["layer"].engine_calls
    before = stages(models)["file"].engine_calls
    stepfold.restore(models)
    run(0)
    assert only(models).engine_calls == before + 1


@pytest.mark.parametrize("bare", [False, True])
def test_a_stage_never_dry_runs_through_a_file(like, loaded, bare, tmp_path):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.file = nn.Linear(2, 2), stepfold.load(tmp_path / "model.onnx") if bare else loaded

        def forward(self, x, use):
            hidden = self.layer(x)
            return self.file(hidden) + 1 if use else hidden

    model = stepfold.accelerate(Outer(), progress=False)
    with pytest.warns(stepfold.FallbackWarning, match="runs from a file"):
        for use, x in zip([0] * 3 + [1] * 12, torch.randn(15, 2, 2), strict=True):
            hidden = nn.functional.linear(x, model.layer.weight, model.layer.bias)
            assert error(model(x, use), like(hidden) + 1 if use else hidden) < 1e-5
    assert stages(model)["Outer"].engine_calls == 3
    with refused("runs from a file"):
        stepfold.export(model, tmp_path / "out")


def test_torch_compile_goes_round_the_file(like, loaded):
    torch.compiler.reset()
    for fast in (torch.compile(loaded, backend="eager"), torch.compile(lambda x: loaded(x + 0), backend="eager")):
        for x in torch.randn(2, 2, 2):
            assert torch.equal(fast(x), like(x))
    assert only(loaded).engine_calls == 4
