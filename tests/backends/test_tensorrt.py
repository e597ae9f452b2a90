"""TensorRT without a GPU: real builds with TensorRT-RTX, and runs against a strict stand-in."""

import enum
import inspect
from importlib.util import find_spec

import fake_cuda
import fake_tensorrt
import onnx
import pytest
import torch
from helpers import Denoiser, Function, agree, error, only, pair, sample, stages
from pipelines import PIPELINES
from torch import nn

import stepfold
from stepfold.backends import aten, formats, trt
from stepfold.backends.profiles import Profile
from stepfold.backends.trt import bindings, builder, runner
from stepfold.base.options import Runtime

needs_rtx = pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="TensorRT-RTX is not installed")


@pytest.fixture
def events(monkeypatch):
    """Put the stand-ins in place, and return the list of what the library is asked to do."""
    fake_cuda.install(monkeypatch)
    found, address = bindings.Library(fake_tensorrt), runner.address
    for module in (trt, builder, runner, formats):
        monkeypatch.setattr(module, "library", lambda: found)
    monkeypatch.setattr(runner, "address", lambda tensor: fake_tensorrt._track(tensor, address(tensor)))
    monkeypatch.setattr(fake_tensorrt, "_events", [])
    return lambda kind: [value for name, value in fake_tensorrt._events if name == kind]


@needs_rtx
@pytest.mark.slow
@pytest.mark.parametrize("family", ["sd15", "sdxl", "hunyuan_dit", "anima"])
def test_tensorrt_rtx_builds_every_stage_with_profiles(family, tmp_path, monkeypatch):
    pipe, call = PIPELINES[family]()
    stepfold.accelerate(pipe, progress=False)
    for seed in range(2):
        call(pipe, seed)
    profiles, build = [], builder.build_plan
    monkeypatch.setattr("stepfold.files.export.build_plan", lambda *args: profiles.append(args[1]) or build(*args))
    paths = stepfold.export(pipe, tmp_path, format="tensorrt", dynamic=True)
    assert {path.name for path in paths} == {f"{name}.plan" for name in stages(pipe)}
    assert all(path.stat().st_size > 1000 for path in paths)
    assert all(any(least != most for least, _, most in ranges.values()) for ranges in profiles)


@needs_rtx
@pytest.mark.slow
@pytest.mark.parametrize("family", ["sd15", "flux"])
def test_tensorrt_rtx_builds_every_stage_with_its_weights_as_inputs(family, monkeypatch):
    fake_cuda.install(monkeypatch)
    monkeypatch.setattr("stepfold.engines.budget.Budget.allows_copy", lambda *args: False)
    plans = []
    monkeypatch.setattr(trt, "load", lambda job, plan: plans.append(plan) or aten.load(job, b""))
    pipe, call = PIPELINES[family]()
    call(stepfold.accelerate(pipe, backend="tensorrt", strict=True, progress=False), 0)
    assert len(plans) >= len(stages(pipe)) and all(len(plan) > 1000 for plan in plans)


@needs_rtx
def test_the_stand_in_has_the_names_and_signatures_of_the_real_bindings():
    import tensorrt_rtx

    public = [
        (name, item)
        for name, item in vars(fake_tensorrt).items()
        if getattr(item, "__module__", "") == "fake_tensorrt" and name[0] != "_"
    ]
    assert len(public) > 20
    for name, fake in public:
        real = getattr(tensorrt_rtx, name)
        members = fake.__members__ if isinstance(fake, enum.EnumType) else vars(fake) if inspect.isclass(fake) else {}
        for member, value in members.items():
            if member[0] != "_":
                text = getattr(real, member).__doc__
                parameters = list(inspect.signature(value).parameters)[1:] if inspect.isfunction(value) else []
                assert all(f" {parameter}:" in text for parameter in parameters), (name, member, text[:300])


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_running_without_a_gpu_is_a_clear_error(tmp_path):
    (tmp_path / "model.plan").write_bytes(b"plan")
    with pytest.raises(stepfold.StepfoldError, match=r"no GPU here|pip install tensorrt"):
        stepfold.accelerate(nn.Linear(2, 2), backend="tensorrt")
    with pytest.raises(stepfold.StepfoldError, match=r"no GPU here|pip install tensorrt"):
        stepfold.load(tmp_path / "model.plan")


def test_a_loop_shares_scratch_and_timings_and_new_weights_are_refitted(events, store):
    fast, reference = pair(Denoiser(), backend="tensorrt", workspace_gb=0.5)
    stepfold.warmup(fast, lambda seed: sample(fast, seed))
    agree(fast, reference, lambda model: sample(model, 7, steps=6))
    assert only(fast).provider.startswith("fake_tensorrt")
    assert events("timings") == [b"", b".", b".."] and set(events("workspace")) == {500_000_000}
    assert len(set(events("scratch")[-8:])) == 1 and set(events("tf32")) == {False}

    base = sample(fast, 8)
    for layer in ("query", "key", "query"):  # Each adapter is on another layer, and must leave nothing behind.
        for sign in (1, -1):
            for model in (fast, reference):
                getattr(model, layer).weight.data.add_(sign * 0.25)
            result = agree(fast, reference, lambda model: sample(model, 8))
            assert (error(result, base) < 1e-5) == (sign < 0)
    assert len(events("build")) == 3
    assert not any(fast.out.weight.detach().numpy().tobytes()[:64] in path.read_bytes() for path in store.iterdir())


@pytest.mark.parametrize("memory", ["default", "low"])
def test_weights_are_copied_only_where_there_is_memory_and_the_copy_is_counted(events, memory):
    fast, reference = pair(nn.Linear(1024, 512, bias=False), backend="tensorrt", memory=memory)
    for x in torch.randn(2, 3, 1024):
        agree(fast, reference, lambda model, x=x: model(x))
        (engine,) = fast.forward.router.latest.engines
        assert sum(engine.held.values()) == sum(events("copied")[-1:]) == (0 if memory == "low" else 2**21)
        for model in (fast, reference):
            model.weight.data.add_(1)
    assert len(events("build")) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_batch_norm_that_cannot_be_folded_is_refitted(events, dtype):
    model = nn.Sequential(nn.Tanh(), nn.BatchNorm1d(3), nn.BatchNorm1d(3, affine=False))
    model(torch.randn(4, 3, 5) + 1)
    fast, reference = pair(model.to(dtype), backend="tensorrt")
    for x in torch.randn(2, 2, 3, 5).to(dtype):
        agree(fast, reference, lambda model, x=x: model(x), 5 * torch.finfo(dtype).eps)
        for model in (fast, reference):
            model[1].weight.data.add_(1)
    assert len(events("build")) == 1 and max(events("scratch share")) < 1


def test_a_build_follows_torchs_newer_switch_for_tf32(events, tf32_products):
    fast, reference = pair(nn.Linear(8, 8), backend="tensorrt")
    agree(fast, reference, lambda model: model(torch.ones(2, 8)))
    assert events("tf32") == [True]


@needs_rtx
@pytest.mark.parametrize(("card", "targets"), [((7, 5), ["SM75"]), ((8, 6), [])])
def test_tensorrt_rtx_builds_for_turing_on_turing(card, targets, tmp_path, monkeypatch):
    fake_cuda.install(monkeypatch)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: card)
    kind, seen = bindings.library().trt.Builder, []
    real = kind.build_serialized_network

    def build(self, network, config):
        seen.extend(config.get_compute_capability(i).name for i in range(config.num_compute_capabilities))
        return real(self, network, config)

    monkeypatch.setattr(kind, "build_serialized_network", build)
    text = '<ir_version: 10, opset_import: ["": 20]> relu (float[4] x) => (float[4] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "model.onnx")
    assert builder.build_plan(path, {}, (), torch.device("cuda", 0), Runtime.parse()) and seen == targets


def test_sizes_within_a_profile_share_a_plan_and_misaligned_inputs_are_copied(events):
    fast, reference = pair(Function(lambda m, x: m.layer(x).relu()), backend="tensorrt")
    builds = []
    for rows in (3, 8, 5, 16, 40, 30):
        for x in (torch.randn(rows * 8 + 1)[1:].view(rows, 8), torch.randn(8, rows).t()):
            agree(fast, reference, lambda model, x=x: model(x))
        builds.append(len(events("build")))
    assert builds == [1, 2, 2, 2, 3, 3]


@pytest.mark.slow
def test_stages_of_one_pipeline_on_different_backends(events):
    (pipe, call), (reference, _) = PIPELINES["anima"](), PIPELINES["anima"]()
    choice = {"transformer": "tensorrt", "text_conditioner": "onnxruntime", "*": "torch"}
    stepfold.accelerate(pipe, backend=choice, strict=True, progress=False)
    call(pipe, 0)
    call(pipe, 5)
    agree(pipe, reference, lambda target: call(target, 10))
    assert {name: stage.backend for name, stage in stages(pipe).items()} == {
        "transformer": "tensorrt",
        "text_conditioner": "onnxruntime",
        "text_encoder": "torch",
        "vae.decode": "torch",
    }
    with pytest.raises(stepfold.StepfoldError, match="names the stage 'unet'"):
        stepfold.accelerate(pipe, backend={"unet": "torch"})


def test_half_precision_keeps_fp32_where_it_would_overflow(events):
    fast, reference = pair(Function(lambda m, x: m.layer(nn.functional.rms_norm(x, (8,)))).half(), backend="tensorrt")
    x = (torch.randn(4, 8) * 3000).half()
    agree(fast, reference, lambda model: model(x), 1e-2)
    assert only(fast).passes["widen_reductions"] == 1


def foreign_plan(tmp_path, function, example, ranges):
    path = tmp_path / "foreign.onnx"
    shapes = {"args": ({0: torch.export.Dim.DYNAMIC},)}
    torch.onnx.export(
        Function(function).eval(), (example,), path, input_names=["x"], dynamic_shapes=shapes, verbose=False
    )
    plan = tmp_path / "foreign.plan"
    plan.write_bytes(builder.build_plan(path, ranges, (), torch.device("cpu"), Runtime.parse()))
    return plan


def test_a_loaded_plan_splits_large_batches_and_names_its_limits(events, tmp_path):
    plan = foreign_plan(tmp_path, lambda m, x: x.cumsum(1), torch.ones(2, 8), {"x": ((1, 8), (2, 8), (4, 8))})
    module = stepfold.load(plan, device="cpu")
    for rows in (3, 11):
        x = torch.randn(rows, 8)
        torch.testing.assert_close(module(x.double()), x.cumsum(1))
    assert len(events("scratch")) == 4
    with pytest.raises(stepfold.StepfoldError, match=r"\(2, 9\), but the plan was built for \(1, 8\) to \(4, 8\)"):
        module(torch.ones(2, 9))
    plan.write_bytes(plan.read_bytes().replace(b"11.0", b"10.3"))
    with pytest.raises(stepfold.StepfoldError, match=r"another TensorRT version.*Version tag"):
        stepfold.load(plan, device="cpu")


def test_results_whose_size_depends_on_the_data(events, tmp_path):
    plan = foreign_plan(tmp_path, lambda m, x: x.nonzero(), torch.ones(4), {"x": ((1,), (4,), (8,))})
    module = stepfold.load(plan, device="cpu")
    inputs = [torch.tensor(values) for values in ([1.0, 0, 2], [0.0, 0], [3.0] * 8)]
    for result, x in zip([module(x) for x in inputs], inputs, strict=True):
        assert torch.equal(result, x.nonzero())


def test_a_plugin_library_that_is_missing_or_broken(events, tmp_path):
    with pytest.raises(stepfold.StepfoldError, match="does not exist"):
        stepfold.accelerate(nn.Linear(2, 2), backend="tensorrt", plugins=[tmp_path / "plugin.so"])
    (tmp_path / "plugin.so").write_text("not a library")
    fast, _ = pair(nn.Linear(2, 2), backend="tensorrt", plugins=[tmp_path / "plugin.so"])
    with pytest.raises(stepfold.StepfoldError, match="does not load"):
        fast(torch.ones(2))


def test_both_ends_of_a_profile_satisfy_the_guards():
    guards = (("eq", ("mod", "a", 4), 0), ("eq", "a", "b"), ("le", "c", 12))
    profile = Profile.around({"a": 12, "b": 12, "c": 9}, guards)
    assert (profile.least, profile.most) == ({"a": 8, "b": 8, "c": 4}, {"a": 24, "b": 24, "c": 12})
