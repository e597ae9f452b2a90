"""`torch.compile(model, backend="stepfold")`."""

import copy
import gc
import weakref

import pytest
import torch
from helpers import Denoiser, error, only, pair, python, sample, slow
from pipelines import PIPELINES
from torch import nn
from torch._dynamo.utils import counters

import stepfold
from benchmarks import operators
from stepfold import dynamo


@pytest.fixture(autouse=True)
def fresh():
    torch._dynamo.reset()
    counters.clear()
    gc.collect()
    dynamo._stages.clear()


def compiled(model, **options):
    return torch.compile(model, backend="stepfold", options={"strict": True} | options)


def totals():
    found = dynamo.report().stages
    return sum(stage.engine_calls for stage in found), sum(stage.eager_calls for stage in found)


def network():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 4)).eval()


def test_both_names_are_found_without_an_import():
    printed = python("""
import os, sys, torch
model = torch.nn.Linear(2, 2).requires_grad_(False)
for name in ("stepfold", "onnxrt"):
    torch.testing.assert_close(torch.compile(model, backend=name)(torch.ones(2)), model(torch.ones(2)))
stages = sys.modules["stepfold.dynamo"].report().stages
print(*[stage.engine_calls for stage in stages], stages[1].provider)  # The first may have lost its race to torch.
torch._dynamo.reset()
os.environ["ONNXRT_PROVIDER"] = "NoSuchProvider"
try:
    torch.compile(model, backend="onnxrt")(torch.ones(2))
except Exception as error:
    print("has no NoSuchProvider" in str(error))
""")
    assert printed.split() == ["1", "1", "CPUExecutionProvider", "True"]


def test_symbolic_sizes_edited_weights_and_two_instances():
    models = [network(), network()]
    for rows in range(2, 9):
        for model in models:
            x = torch.randn(rows, 8)
            assert error(compiled(model)(x), model(x)) < 1e-5
            model[0].weight.data.mul_(1.1)
            model[1].running_mean.add_(0.1)
    assert totals() == (14, 0)
    assert max(stage.builds for stage in dynamo.report().stages) <= 4


def test_a_deleted_model_is_freed_and_another_of_its_class_goes_on():
    model, other, x = network(), network(), torch.randn(2, 8)
    for item in (model, other) * 3:
        compiled(item)(x)
    weight, memory = weakref.ref(model[0].weight), weakref.ref(model[0].weight.untyped_storage())
    del model
    gc.collect()
    assert weight() is None
    gc.collect()
    assert memory() is None
    assert error(compiled(other)(x), other(x)) < 1e-5
    assert totals() == (4, 0)


def test_steady_calls_skip_the_python_and_still_see_a_weight_move():
    model = network()
    fast, dry = compiled(model), []
    for x in torch.randn(10, 2, 8):
        assert error(fast(x), model(x)) < 1e-5
        dry.append(dynamo.report().stages[0].dry_calls)
    assert dry[3] == dry[-1] <= 2
    model[0].weight.data = torch.randn(8, 8)
    assert error(fast(x), model(x)) < 1e-5
    assert totals() == (11, 0)


@pytest.mark.parametrize("backend", ["eager", "inductor", "stepfold"])
@pytest.mark.parametrize("called", [False, True])
@pytest.mark.parametrize("in_place", [slow(False), True])
def test_an_accelerated_model_compiles_once_as_a_whole_graph(backend, called, in_place):
    fast, reference = pair(Denoiser())
    if called:
        sample(fast, 0)
    settings = {"fullgraph": True, "backend": backend}
    whole = (fast.compile(**settings) or fast) if in_place else torch.compile(fast, **settings)
    for seed in range(3):
        assert error(sample(whole, seed), sample(reference, seed)) < 1e-5
    assert counters["stats"]["unique_graphs"] == 1


def test_a_model_keeps_its_engines_and_its_stages_beside_its_compiled_form():
    fast, reference = pair(network())
    whole = torch.compile(fast, fullgraph=True, backend="eager")
    for x in torch.randn(3, 2, 8):
        assert error(whole(x), reference(x)) < 1e-5 and error(fast(x), reference(x)) < 1e-5
    assert (counters["stats"]["unique_graphs"], only(fast).engine_calls) == (1, 3)
    fast[0](x)
    assert len(stepfold.report(fast).stages) == 2


@pytest.mark.parametrize("backend", ["eager", slow("inductor"), slow("stepfold")])
@pytest.mark.parametrize("called", [False, True])
def test_equal_blocks_share_one_whole_graph(backend, called):
    from diffusers import FluxTransformer2DModel

    sizes = {"in_channels": 4, "attention_head_dim": 8, "num_attention_heads": 2, "axes_dims_rope": (2, 2, 4)}
    sizes |= {"num_layers": 0, "num_single_layers": 10, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    fast, reference = pair(FluxTransformer2DModel(**sizes))
    rest = torch.randn(1, 3, 8), torch.randn(1, 8), torch.ones(1), torch.rand(5, 3), torch.rand(3, 3)
    if called:
        fast(torch.randn(1, 5, 4), *rest)
    fast.compile_repeated_blocks(fullgraph=True, backend=backend)
    reference.compile_repeated_blocks(fullgraph=True, backend=backend)
    inputs = [x.clone() for x in torch.randn(8, 1, 5, 4)]
    expected, graphs = [reference(x, *rest).sample for x in inputs], counters["stats"]["unique_graphs"]
    for x, result in zip(inputs, expected, strict=True):
        assert error(fast(x, *rest).sample, result) < 1e-5
    assert counters["stats"]["unique_graphs"] == graphs <= 3


def test_a_whole_transformer_compiles_in_its_pipeline():
    (pipe, call), (twin, _) = PIPELINES["flux"](), PIPELINES["flux"]()
    stepfold.accelerate(pipe, progress=False).transformer.compile(fullgraph=True, backend="eager")
    assert error(call(pipe, 0), call(twin, 0)) < 1e-4
    assert counters["stats"]["unique_graphs"] == 1


def test_graph_breaks_and_python_numbers():
    model = network()

    def function(x, scale):
        y = model(x).reshape(x.shape[0] * 2, -1)
        return y * scale if y.sum() > 0 else y - scale

    fast = compiled(function)
    for i in range(6):
        x = torch.randn(3 + i, 8)
        assert error(fast(x, i + 0.5), function(x, i + 0.5)) < 1e-5
    assert totals()[0] >= 10
    assert not any(stage.reason for stage in dynamo.report().stages)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_edited_inputs_and_views_behave_as_in_eager(mode):
    layer = nn.Linear(8, 8)

    def function(x):
        x.add_(layer(x))
        return x[1:], x.sin()

    with mode():
        for x in torch.randn(3, 4, 8):
            outcomes = []
            for run in (compiled(function), function):
                view, other = run(given := x.clone())
                view.mul_(2)
                outcomes.append((given, view, other))
            torch.testing.assert_close(*outcomes)
    assert totals() == (3, 0)


@torch.library.custom_op("stepfold_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


def test_an_unsupported_operation_stays_in_torch_between_engines(monkeypatch):
    from stepfold.backends.ort.runner import OrtRunner

    runs, run = [], OrtRunner.__call__
    monkeypatch.setattr(OrtRunner, "__call__", lambda *args: runs.append(1) or run(*args))
    first, second = nn.Linear(8, 8), nn.Linear(8, 8)
    function = lambda x: second(twice(first(x).relu())) + x  # noqa: E731
    fast = torch.compile(function, backend="onnxrt", options={"strict": True})
    for x in torch.randn(3, 2, 8):
        assert error(fast(x), function(x)) < 1e-5
    assert (len(runs), totals()) == (6, (3, 0))


def test_gradients_are_right_and_training_updates_buffers():
    model = network().train()
    twin, x = copy.deepcopy(model), torch.randn(4, 8)
    with torch.enable_grad():
        for run in (compiled(model), twin):
            run(x).square().sum().backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    torch.testing.assert_close(compiled(model)(x), twin(x))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_an_unknown_option_is_an_error():
    with pytest.raises(Exception, match="no option 'fast'"):
        compiled(network(), fast=True)(torch.ones(2, 8))


@pytest.mark.slow
def test_a_sample_of_torchs_operator_database_is_never_wrong():
    outcomes = operators.survey(every=40)
    assert not outcomes["wrong"]
    assert len(outcomes["on the engine"]) >= 5
