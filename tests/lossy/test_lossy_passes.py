"""The graph passes behind lossy plans: deep features and narrow layers."""

import random

import pytest
import torch
from flows import keep_searches_brief
from helpers import agree, error, only, pair, slow
from pipelines import PIPELINES
from torch import nn
from torch.nn import functional as F

import stepfold
from stepfold.backends.cpu.kernels import convolution
from stepfold.backends.cpu.kernels.tiles import describe_kernels
from stepfold.base.accuracy import psnr
from stepfold.lossy import planning, search
from stepfold.lossy.precision import find_layers, formats, half_kernels, to_quarter_octaves
from stepfold.lossy.recording import Recorder
from stepfold.lossy.sensitivity import narrowings
from stepfold.lossy.variants import Variants, step_graph
from stepfold.passes.deep import find_cut

KINDS = formats(torch.device("cpu"))
needs_int8 = pytest.mark.skipif("int8" not in KINDS, reason="this processor has no fast int8")


def record(stage, action):
    recorder = stage.shortcut = Recorder(stage)
    recorder.requests.append([])
    action()
    stage.shortcut = None
    return recorder.examples


@pytest.mark.parametrize(("family", "name", "residual"), [("sd15", "unet", False), ("pixart", "transformer", True)])
def test_a_shallow_step_on_fresh_features_is_the_whole_step(family, name, residual):
    pipe, call = PIPELINES[family]()
    stage = getattr(stepfold.accelerate(pipe, backend="torch", progress=False), name).forward
    call(pipe, 1)
    (first, _), *_, (last, _) = record(stage, lambda: call(pipe, 0))
    cut, variants = find_cut(step_graph(last), 0.4), Variants(stage, {})
    assert 0.13 < cut.share <= 0.4 and any(cut.anchors.values()) == residual
    (exact,), (features,) = variants.with_features(last, (0.4,))
    assert error(exact, last.outputs()[0]) < 1e-6
    assert error(variants.from_features(last, 0.4, features)[0], exact) < 1e-5
    _, (stale,) = variants.with_features(first, (0.4,))
    assert error(variants.from_features(last, 0.4, stale)[0], exact) > 1e-3


def test_one_layer_has_no_deep_features():
    fast, _ = pair(nn.Linear(8, 8))
    ((run, _),) = record(fast.forward, lambda: fast(torch.randn(2, 8)))
    assert find_cut(step_graph(run), 0.3) is None


class Gated(nn.Module):
    def __init__(self, inputs, outputs, bias):
        super().__init__()
        self.value, self.gate, self.odd = (
            nn.Linear(inputs, outputs, bias),
            nn.Linear(inputs, outputs),
            nn.Linear(outputs, 7),
        )

    def forward(self, x):
        return self.odd(F.gelu(self.value(x)) * self.gate(x))


def narrowed(fast, x, kind, calibration=None):
    fast(x + 1)
    ((run, _),) = record(fast.forward, lambda: fast(x))
    peaks = to_quarter_octaves((x if calibration is None else calibration).abs().flatten(0, -2).amax(0))
    layers = find_layers(step_graph(run))
    assert len(layers) == 2  # The third's width is no multiple of 16.
    return Variants(fast.forward, dict.fromkeys(layers, (kind, peaks))).outputs(run)[0]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("kind", "limit"), [("int8", 0.04), ("bf16", 0.01), ("fp8", 0.09)])
def test_narrow_layers_round_as_much_as_their_type_and_no_more(kind, limit, seed):
    if kind not in (*KINDS, "fp8"):
        pytest.skip(f"this processor has no fast {kind}")
    rng = random.Random(seed)
    inputs, outputs, rows = 16 * rng.randint(1, 12), 16 * rng.randint(1, 12), rng.randint(1, 150)
    fast, reference = pair(Gated(inputs, outputs, bool(seed % 2)), backend="torch")
    x = torch.randn(rows, 2, inputs).transpose(0, 1) * torch.rand(rows, 1) * 10 ** rng.uniform(-1, 2)
    assert limit / 100 < error(narrowed(fast, x, kind), reference(x)) < limit


@needs_int8
def test_a_small_engine_whose_launches_would_be_replayed_runs_in_int8(monkeypatch):
    monkeypatch.setattr("stepfold.backends.aten.suits_replay", lambda graph: True)
    (fast, reference), x = pair(Gated(64, 64, True), backend="torch"), torch.randn(40, 64)
    assert 1e-4 < error(narrowed(fast, x, "int8"), reference(x)) < 0.04


@needs_int8
def test_calibration_evens_out_a_loud_channel_and_a_nan_is_not_hidden():
    model, x = Gated(64, 64, True), torch.randn(40, 64)
    x[:, 5] *= 100
    for layer in (model.value, model.gate):
        layer.weight[:, 5] /= 100
    fast, reference = pair(model, backend="torch", skip="reuse")
    calibrated, plain = (error(narrowed(fast, x, "int8", seen), reference(x)) for seen in (x, torch.ones_like(x)))
    assert calibrated < plain / 4
    spoilt = x.clone()
    spoilt[3, 20] = torch.nan
    assert narrowed(fast, spoilt, "int8", x).isnan().any(1).nonzero().tolist() == [[3]]


class Branches(nn.Module):
    """Four layers that round alike. The third's errors matter a hundred times more."""

    def __init__(self, width=512):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        return sum(layer(x) * gain for layer, gain in zip(self.layers, (0.01, 0.01, 1, 0.01), strict=True))


@needs_int8
def test_the_layer_whose_error_carries_furthest_leaves_int8_first():
    fast, _ = pair(Branches(), backend="torch")
    examples = record(fast.forward, lambda: [fast(torch.randn(128, 512)) for _ in range(3)])
    everything, most, *_ = narrowings(examples, ["int8"])
    assert len(everything) == 4 and everything.keys() - most.keys() == {"weight_4"}


@needs_int8
def test_a_search_keeps_the_sensitive_layer_exact_and_drops_the_plan_with_the_weights(monkeypatch):
    monkeypatch.setattr(planning, "_SAMPLES", 4)
    monkeypatch.setattr(planning, "_LEAST_SPEEDUP", 0)
    monkeypatch.setattr(search, "race", lambda *_: (2, 1))  # The choice must not depend on how busy the machine is.
    fast, reference = pair(Branches())
    report = stepfold.warmup(fast, lambda seed: fast(torch.randn(128, 512)), min_psnr=75, methods="int8")
    assert report.lossy.methods == {"Branches": {"int8": 3}}
    x, before = torch.randn(128, 512), only(fast).lossy_calls
    assert 75 < psnr(fast(x), reference(x)) < 110 and only(fast).lossy_calls == before + 1
    for model in (fast, reference):
        model.layers[0].weight.data.neg_()
    for _ in range(2):
        agree(fast, reference, lambda model: model(x), 1e-5)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available() or not formats(torch.device("cuda")), reason="no GPU with fp8")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fp8_on_a_gpu(dtype):
    fast, reference = pair(Branches(2048).to("cuda", dtype))
    x = torch.randn(4096, 2048, device="cuda", dtype=dtype)
    examples = record(fast.forward, lambda: [fast(item) for item in (x + 1, x - 1, x)])
    everything, most, *_ = narrowings(examples, ["fp8"])
    assert everything.keys() - most.keys() == {"weight_4"}
    assert 0.01 < error(Variants(fast.forward, everything).outputs(examples[-1][0])[0], reference(x)) < 0.06


@needs_int8
def test_narrow_layers_and_skipped_steps_go_into_one_plan(monkeypatch):
    class Timed(Branches):
        def forward(self, x, t):
            return super().forward(x * (1 + t))

    def ask(model, seed):
        x = torch.randn(1, 128, 512, generator=torch.Generator().manual_seed(seed))
        for t in torch.linspace(1, 0, 8):
            x = x - model(x, t) / 8
        return x

    for name, value in (("_SAMPLES", 3), ("_MORE", 1), ("_LEAST_SPEEDUP", 0)):
        monkeypatch.setattr(planning, name, value)
    monkeypatch.setattr(search, "race", lambda *_: (2, 1))
    fast, reference = pair(Timed())
    report = stepfold.warmup(fast, lambda seed: ask(fast, seed), min_psnr=50, methods=["int8", "steps"])
    assert report.lossy.methods["Timed"].keys() == {"int8", "steps"}
    before = only(fast).lossy_calls
    assert 48 < psnr(ask(fast, 50), ask(reference, 50)) < 100 and only(fast).lossy_calls == before + 8


class Pictures(nn.Module):
    def __init__(self, widths, stride=1, scale=1.0):
        super().__init__()
        self.first, self.second = nn.Conv2d(*widths[:2], 3, stride, 1), nn.Conv2d(*widths[1:], 3, 1, 1)
        self.first.weight.data *= scale
        self.second.weight.data /= scale

    def forward(self, x, t=0):
        return self.second(F.interpolate(F.silu(self.first(x * (1 + t))), scale_factor=self.first.stride[0]))


@needs_int8
@pytest.mark.parametrize("seed", range(4))
def test_kernels_in_fp16_round_a_little(seed, monkeypatch):
    rng, launched = random.Random(seed), []
    monkeypatch.setattr(
        convolution, "describe_kernels", lambda *args: launched.append(args[-1]) or describe_kernels(*args)
    )
    widths = [rng.randint(60, 140) for _ in range(3)]
    fast, reference = pair(Pictures(widths, 1 + seed % 2, 10 ** rng.uniform(-1, 1)), backend="torch")
    x = torch.randn(rng.randint(1, 2), widths[0], rng.randint(8, 30), rng.randint(8, 30))
    fast(x + 1)
    ((run, _),) = record(fast.forward, lambda: fast(x))
    assert launched and not any(launched)
    actual = Variants(fast.forward, half_kernels(step_graph(run))).outputs(run)[0]
    assert launched[-2:] == [True, True] and 2e-5 < error(actual, reference(x)) < 1e-2


@needs_int8
@pytest.mark.parametrize(
    ("methods", "floor", "chosen"),
    [(["fp16", "steps"], 30, {"fp16", "steps"}), slow(["fp16"], 30, {"fp16"}), slow(["fp16"], 80, set())],
)
def test_a_search_takes_kernels_in_fp16_if_the_floor_leaves_room(methods, floor, chosen, monkeypatch):
    def ask(model, seed):
        x = torch.randn(1, 64, 8, 8, generator=torch.Generator().manual_seed(seed))
        for t in torch.linspace(1, 0, 8):
            x = x - model(x, t) / 8
        return x

    keep_searches_brief(monkeypatch)
    monkeypatch.setattr(search, "race", lambda *_: (2, 1))
    fast, reference = pair(Pictures([64] * 3), backend="torch")
    report = stepfold.warmup(fast, lambda seed: ask(fast, seed), min_psnr=floor, methods=methods)
    assert set(report.lossy.methods.get("Pictures", ())) == chosen
    before = only(fast).lossy_calls
    assert floor < psnr(ask(fast, 50), ask(reference, 50)) < (110 if chosen else 999)
    assert only(fast).lossy_calls == before + 8 * bool(chosen)
