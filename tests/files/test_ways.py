"""`export` writes every way in which a stage was called, and `load` answers a call rightly or not at all."""

import copy
import json

import pytest
import torch
from helpers import ROOT, Function, error, only, slow, stages
from test_files import refused
from torch import nn

import stepfold
from stepfold.runtime import ways
from stepfold.runtime.router import Router

pytestmark = pytest.mark.filterwarnings("ignore::stepfold.FallbackWarning", "error:.*is (not )?written")
X, MASK = torch.linspace(-2, 2, 24).view(3, 8), torch.linspace(0, 1, 24).view(3, 8)


class Many(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x, mask=None, *, act="tanh", gain=1.0, rows=None, return_dict=True):
        y = self.layer(x if mask is None else x * mask)
        y = getattr(y, act)() if act else y
        y = y * gain if gain > 0 else y + gain
        y = y if rows is None else y * len(rows)
        return {"y": y, "x": x + 1} if return_dict else (y, x + 1)


def first(result):
    return result["y"] if isinstance(result, dict) else result[0] if isinstance(result, tuple) else result


def round_trip(model, calls, folder, limit=1e-5, **options):
    """Return the files' names, and the model loaded from them with no check to lean on."""
    reference = copy.deepcopy(model.eval())
    stepfold.accelerate(model, progress=False)
    for call in calls:
        call(model)
    names = [path.name for path in stepfold.export(model, folder, **options)]
    loaded = stepfold.load(folder, like=copy.deepcopy(reference), check=False)
    for call in calls:
        actual, expected = call(loaded), call(reference)
        assert type(actual) is type(expected) and error(first(actual), first(expected)) < limit
    assert (only(loaded).backend, only(loaded).engine_calls) == ("file", len(calls))
    return names, loaded


def manifest(folder):
    return json.loads((folder / "stepfold.json").read_text())


def test_a_mask_a_string_a_none_and_a_branch_on_a_number_each_get_a_file(tmp_path):
    calls = [
        lambda m: m(X),
        lambda m: m(X, MASK),
        lambda m: m(X, act="relu"),
        lambda m: m(X, act=None),
        lambda m: m(X, return_dict=False, gain=2.0),
        lambda m: m(X, gain=-2.0),
        lambda m: m(X, gain=2.0),
    ]
    model = Many()
    names, loaded = round_trip(model, calls, tmp_path)
    assert names == ["Many.onnx", *(f"Many-{i}.onnx" for i in range(2, 6))] and manifest(tmp_path)["format"] == 2
    for other in ({"act": "sin"}, {"mask": MASK, "act": "relu"}, {"mask": MASK, "gain": 3.0}, {"rows": X}):
        with refused("^none of the ways that were exported fits this call; export it again[^\n]*$"):
            loaded(X, **other)
    reference = stepfold.restore(model)
    assert error(stepfold.load(tmp_path / "Many.onnx")(X, 4.0)[0], reference(X, gain=4.0)["y"]) < 1e-5
    by_one_file = stepfold.load(tmp_path / "Many-3.onnx", like=reference)
    assert all(error(first(call(by_one_file)), first(call(reference))) < 1e-5 for call in calls)


def test_one_way_is_format_1_and_refuses_a_call_that_leaves_something_out(tmp_path):
    _, loaded = round_trip(Many(), [lambda m: m(X, act="relu", gain=-1.0, rows=X)], tmp_path)
    earliest = manifest(ROOT / "tests" / "exports" / "format-1")
    assert manifest(tmp_path)["format"] == 1
    assert manifest(tmp_path)["stages"]["Many"].keys() == earliest["stages"]["Scale"].keys()
    for arguments, message in (
        ({"gain": -1.0, "rows": X}, "`act`='relu' is missing"),
        ({"act": "relu", "gain": -1.0}, "`rows` is missing"),
        ({"act": "relu", "rows": X}, "does not hold for `gain` = 1.0"),
        ({"act": "relu", "gain": -1.0, "rows": X[:2]}, r"does not hold for `rows` = \(2, 8\)"),
        ({"act": None, "gain": -1.0, "rows": X}, "cannot take `act`=None"),
    ):
        with refused(message):
            loaded(X, **arguments)


def test_sizes_that_one_graph_cannot_serve(tmp_path):
    model = Function(lambda self, x: self.layer(x) * (2 if x.shape[0] % 2 else 3))
    names, _ = round_trip(model, [lambda m, n=n: m(torch.ones(n, 8)) for n in (2, 3, 4, 5, 1)], tmp_path)
    assert len(names) == 2


@pytest.mark.parametrize("rows", [slow((3,)), slow((1,)), (1, 3)])
def test_code_that_treats_one_item_apart(tmp_path, rows):
    model = Function(lambda self, x: self.layer(x) if x.shape[0] == 1 else self.layer(x) - x.mean(0))
    names, loaded = round_trip(model, [lambda m, n=n: m(X[:n]) for n in rows], tmp_path, dynamic=True)
    assert len(names) == len(rows)
    for other in {1, 3}.difference(rows):
        with refused("export it"):
            loaded(X[:other])


@pytest.mark.slow
def test_a_tensor_given_twice_is_two_inputs_and_the_right_size_is_free(tmp_path):
    model = Function(lambda self, a, b, c: self.layer(a) - 2 * b + c.sum(0))
    round_trip(model, [lambda m, n=n: m(X, X, torch.ones(n, 8)) for n in (2, 4)], tmp_path)
    shapes = manifest(tmp_path)["stages"]["Function"]["shapes"]
    assert shapes == {"args.0": [3, 8], "args.1": [3, 8], "args.2": ["size_0", 8]}
    c = torch.randn(5, 8)
    assert error(stepfold.load(tmp_path / "Function.onnx")(X, MASK, c), model(X, MASK, c)) < 1e-5

    model = stepfold.accelerate(Function(lambda self, a, b: self.layer(a) if a is b else a + b), progress=False)
    model(X, X)
    with refused("two arguments are one tensor"):
        stepfold.export(model, tmp_path)


@pytest.mark.parametrize("inside", [slow(False), True])
def test_autocast_is_written_as_each_call_had_it(tmp_path, inside):
    model = Function(lambda self, x: self.layer(x).softmax(-1).float() + x).eval()
    reference, half = copy.deepcopy(model), torch.autocast("cpu", torch.bfloat16)
    half(stepfold.accelerate(model, progress=False))(X)
    export = half(stepfold.export) if inside else stepfold.export
    export(model, tmp_path / "one")
    with refused("exported under autocast to bfloat16"):
        stepfold.load(tmp_path / "one", like=reference, check=False)(X)
    model(X)
    assert len(export(model, tmp_path / "both")) == 2
    loaded = stepfold.load(tmp_path / "both", like=reference)
    assert error(half(loaded)(X), half(reference)(X)) < 1e-2 and error(loaded(X), reference(X)) < 1e-6
    assert only(loaded).engine_calls == 2


def test_calls_that_fell_back_or_were_too_large_to_keep_are_written(tmp_path, monkeypatch):
    monkeypatch.setattr(ways, "MAX_BYTES", 0)
    model, large = Many().eval(), torch.randn(100, 8)
    reference = copy.deepcopy(model)
    stepfold.accelerate(model, progress=False)(X)
    with torch.enable_grad():
        model(large, large + 1)
    with pytest.raises(RuntimeError):
        model(X[:, :5])
    assert only(model).eager_calls == 1 and len(stepfold.export(model, tmp_path)) == 2
    loaded = stepfold.load(tmp_path, like=reference)
    assert error(loaded(large, large + 1)["y"], reference(large, large + 1)["y"]) < 1e-5 and only(loaded).engine_calls


def test_a_call_that_the_module_no_longer_takes_is_left_out_with_a_warning(tmp_path):
    model = stepfold.accelerate(Function(lambda self, x: self.layer(x)), progress=False)
    model(X)
    model.double()(X.double())
    with pytest.warns(UserWarning, match="not written for an earlier call"):
        assert len(stepfold.export(model, tmp_path)) == 1


def test_an_attribute_that_chose_another_path_earns_a_warning(tmp_path):
    model = Function(lambda self, x: getattr(self.layer(x), self.act)(), act="relu")
    stepfold.accelerate(model, progress=False)(X)
    model.act = "tanh"
    expected = model(X)
    with pytest.warns(UserWarning, match="written only as it is now"):
        (path,) = stepfold.export(model, tmp_path)
    assert error(stepfold.load(path)(X), expected) < 1e-5


@pytest.mark.parametrize(
    ("body", "limits", "reason"),
    [
        (lambda self, x, i: self.layer(x).repeat(1, 3)[:, i], {}, "more than 16 files"),
        (lambda self, x, i: self.layer(x) * (i if i > 0 else 1), {"MAX_NUMBERS": 4}, "numbers that took more than"),
        (lambda self, x, i: self.layer(x), {"MAX_WAYS": 1}, "more than 1 sets of arguments"),
        (lambda self, x, i: self.layer(x) if i else x + torch.rand(8), {}, "draws random numbers"),
    ],
)
def test_ways_that_cannot_all_be_written_are_refused(tmp_path, monkeypatch, body, limits, reason):
    for name, value in limits.items():
        monkeypatch.setattr(ways, name, value)
    model = stepfold.accelerate(Function(body), progress=False)
    with torch.enable_grad():  # No engine is needed.
        for i in range(24):
            model(X if i < 8 else X[:2], i)
    with refused(f"^Function cannot be exported: .*{reason}.*$"):
        stepfold.export(model, tmp_path / "out")
    assert not list(tmp_path.glob("out/*"))


def test_a_loop_is_not_left_out_while_its_layers_have_had_no_call(tmp_path, monkeypatch):
    monkeypatch.setattr(Router, "max_unrolled", 2)
    loop = Function(lambda self, x: self.layer(self.layer(self.layer(x))))
    models = stepfold.accelerate(nn.ModuleDict({"loop": loop, "other": nn.Linear(8, 8)}), progress=False)
    models["other"](loop(X))
    with refused("loop cannot be exported: it is a loop.*run each request again"):
        stepfold.export(models, tmp_path)
    expected = loop(X)
    assert [path.name for path in stepfold.export(models, tmp_path)] == ["loop.layer.onnx", "other.onnx"]
    models["again"] = models["other"]
    stepfold.load(tmp_path, like=stepfold.restore(models))
    assert error(loop(X), expected) < 1e-5 and stages(models)["loop.layer"].engine_calls == 3
    models["again"](X)
    assert stages(models)["other"].engine_calls == 1
