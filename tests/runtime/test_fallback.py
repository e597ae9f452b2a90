"""What a graph cannot stand for runs the original code, visibly."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from helpers import Denoiser, Function, agree, error, only, pair, sample, stages
from torch import nn

import stepfold
from stepfold import backends
from stepfold.backends import aten
from stepfold.backends.cpu.kernels import tiles
from stepfold.base import machine, timing
from stepfold.runtime import trials


def in_a_thread(m, x):
    with ThreadPoolExecutor(1) as pool:
        return m.layer(pool.submit(torch.sin, x).result())


def catches(m, x):
    try:
        return m.layer(x) + torch.linalg.cholesky(x[:, :2] - 100).sum()
    except RuntimeError:
        return m.layer(x)


UNFIT = {
    "depends on the values": lambda m, x: y if (y := m.layer(x)).sum() > 0 else -x,
    "edits an input": lambda m, x: m.layer(x.mul_(2)),
    "its own tensors in place": lambda m, x: m.layer(x) * m.calls.add_(1),
    "through numpy": lambda m, x: torch.from_numpy(m.layer(x).numpy() * 2),
    "from the values in a tensor": lambda m, x: torch.bernoulli(m.layer(x).sigmoid()),
    "another thread": in_a_thread,
    "an operation raised": catches,
}


@pytest.mark.parametrize("reason", UNFIT)
def test_an_unfit_stage_warns_once_and_gives_the_original_result(reason):
    fast, reference = pair(Function(UNFIT[reason], calls=torch.zeros(())), strict=False)
    with pytest.warns(stepfold.FallbackWarning, match=reason) as caught:
        for seed, x in enumerate(torch.randn(6, 2, 8)):
            outcomes = []
            for model in (fast, reference):
                torch.manual_seed(seed)
                outcomes.append((model(given := x.clone()), given))
            torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert len(caught) == 1
    assert (only(fast).backend, only(fast).engine_calls, only(fast).eager_calls) == ("eager", 0, 6)
    assert reason in only(fast).reason and reason in str(stepfold.report(fast))


@pytest.mark.parametrize("reason", UNFIT)
def test_strict_raises(reason):
    fast, _ = pair(Function(UNFIT[reason], calls=torch.zeros(())))
    with pytest.raises(stepfold.StepfoldError, match=reason):
        for x in torch.randn(3, 2, 8):
            fast(x)


def spoil(monkeypatch, damage):
    load = aten.load

    def spoilt(*args):
        engine = load(*args)
        return lambda *inputs: [damage(output, inputs) for output in engine(*inputs)]

    monkeypatch.setattr(aten, "load", spoilt)


def test_a_wrong_engine_is_never_used(monkeypatch):
    spoil(monkeypatch, lambda output, _: output * 1.001)
    fast, reference = pair(nn.Linear(8, 8), strict=False)
    with pytest.warns(stepfold.FallbackWarning, match="differs from the original by 1.0e-03"):
        for x in torch.randn(3, 2, 8):
            assert torch.equal(fast(x), reference(x))
    assert only(fast).engine_calls == 0


def test_an_engine_that_overflows_later_is_overruled(monkeypatch):
    spoil(monkeypatch, lambda output, _: output.half().float() if output.abs().max() > 65504 else output)
    fast, reference = pair(nn.Linear(8, 8))
    x = torch.randn(2, 8)
    agree(fast, reference, lambda model: model(x))
    assert torch.equal(fast(x * 1e6), reference(x * 1e6))
    assert "infinities" in only(fast).reason


def test_warmup_finds_an_engine_that_is_wrong_only_at_the_end_of_the_loop(monkeypatch):
    spoil(monkeypatch, lambda output, inputs: output + float(any(x.ndim == 0 and x == 7 for x in inputs)))
    fast, reference = pair(Denoiser(), strict=False)
    with pytest.warns(stepfold.FallbackWarning, match="differs"):
        report = stepfold.warmup(fast, lambda seed: sample(fast, seed, steps=8))
    assert report.error < 1e-5
    assert torch.equal(sample(fast, 9, steps=8), sample(reference, 9, steps=8))


@pytest.mark.retreats
def test_fast_convolution_is_dropped_if_it_rounds_too_much(monkeypatch):
    store = tiles.store_kernels
    monkeypatch.setattr(
        "stepfold.backends.cpu.lowering.convolution.store_kernels", lambda w, i: store(w, i) * (1.01 if i else 1)
    )
    fast, reference = pair(nn.Conv2d(64, 64, 3, padding=1))
    x = torch.randn(1, 64, 32, 32)
    agree(fast, reference, lambda model: model(x))
    assert only(fast).checks == 2
    assert "gave up winograd: the engine differs" in str(stepfold.report(fast))


def test_large_submodules_keep_their_engines_while_the_stage_cannot():
    fast, reference = pair(nn.Sequential(nn.Linear(8, 600), nn.Linear(600, 600), nn.Tanh()), strict=False)
    x, seen = torch.randn(2, 8), []
    agree(fast, reference, lambda model: model(x))
    handle = fast[2].register_forward_hook(lambda _, __, y: seen.append(y.numpy().max()))
    with pytest.warns(stepfold.FallbackWarning, match="through numpy"):
        assert max(error(fast(x), reference(x)) for _ in range(12)) < 1e-5
    assert seen == pytest.approx([reference(x).max().item()] * 12) and stages(fast)["1"].engine_calls >= 8
    handle.remove()
    for _ in range(4):
        fast(x)
    agree(fast, reference, lambda model: model(x))


def test_gradients_flow():
    fast, reference = pair(nn.Linear(8, 8))
    x = torch.randn(2, 8)
    agree(fast, reference, lambda model: model(x))
    with torch.enable_grad():
        for model in (fast, reference):
            model(x).square().sum().backward()
    assert torch.equal(fast.weight.grad, reference.weight.grad)
    assert "gradients" in only(fast).reason


def test_a_bad_input_gets_the_original_error_and_spoils_nothing():
    fast, reference = pair(nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 8)))
    for _ in range(2):
        with pytest.raises(IndexError):
            fast(torch.tensor([[1, 9]]))
        agree(fast, reference, lambda model: model(torch.tensor([[1, 2]])))


def test_an_interrupted_build_spoils_nothing(monkeypatch):
    fast, reference = pair(Denoiser(), backend="onnxruntime")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch.export, "export", lambda *_, **__: (_ for _ in ()).throw(KeyboardInterrupt))
        sample(fast, 0)
    agree(fast, reference, lambda model: sample(model, 1, steps=3, rows=9))


@pytest.mark.parametrize("backend", ["torch", "onnxruntime"])
def test_no_second_copy_is_made_where_it_would_not_fit(monkeypatch, backend):
    monkeypatch.setattr(machine, "available", lambda _: 2**20)
    fast, reference = pair(nn.Linear(1024, 1024), backend=backend)
    x = torch.randn(4, 1024)
    agree(fast, reference, lambda model: model(x))
    assert only(fast).extra_bytes < 2**20


@pytest.mark.retreats
def test_a_failed_allocation_falls_back_to_the_low_memory_form(monkeypatch):
    def refuse(_):
        raise MemoryError

    monkeypatch.setattr("stepfold.backends.cpu.lowering.linear.pack", refuse)
    fast, reference = pair(nn.Linear(1024, 1024))
    x = torch.randn(4, 1024)
    agree(fast, reference, lambda model: model(x))
    assert only(fast).retreats == ["changed to memory='low': MemoryError: "]


def test_auto_keeps_the_winner_of_a_trial_and_remembers_it(monkeypatch):
    monkeypatch.setattr(backends, "BUILD_SECONDS", dict.fromkeys(backends.NAMES, (1e9, 0)) | {"onnxruntime": (0, 0)})
    monkeypatch.setattr(trials, "race", lambda *_: [2.0, 1.0])
    for builds in (1, 0):
        fast, reference = pair(nn.Linear(8, 8))
        stepfold.warmup(fast, lambda seed, fast=fast: fast(torch.randn(2, 8)))
        agree(fast, reference, lambda model: model(torch.ones(2, 8)))
        assert (only(fast).backend, only(fast).builds) == ("onnxruntime", builds)
        assert only(fast).trials["step: onnxruntime"] == "1000.00 ms"


def test_a_race_does_not_charge_a_runtime_for_the_last_ones_spinning_threads(monkeypatch):
    now, ran = [0.0], [None]

    def runtime(seconds):
        def call():
            now[0] += seconds + 0.005 * (ran[0] is not call)
            ran[0] = call

        return call

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    assert timing.race([runtime(0.012), runtime(0.009)], []) == pytest.approx([0.012, 0.009])


def test_auto_keeps_the_original_where_that_is_faster(monkeypatch):
    monkeypatch.setattr("stepfold.runtime.check.EAGER_MARGIN", (0, 0))
    fast, reference = pair(nn.Linear(8, 8))
    for x in torch.randn(2, 2, 8):
        assert torch.equal(fast(x), reference(x))
    assert (only(fast).eager_calls, only(fast).backend) == (2, "eager")
    assert "and the engine" in only(fast).reason


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda m: stepfold.accelerate("google/ddpm-cifar10-32"), "pipeline or a torch.nn.Module"),
        (lambda m: stepfold.accelerate(m, backend="onnx"), "choose from auto, torch, onnxruntime"),
        (lambda m: stepfold.accelerate(m, memory="tiny"), "choose from default, low"),
        (lambda m: stepfold.accelerate(m, skip="magic"), "no pass 'magic'"),
        (lambda m: stepfold.warmup(m, print), "call stepfold.accelerate"),
        (lambda m: stepfold.warmup(stepfold.accelerate(m), lambda seed: None), "returned NoneType"),
        (lambda m: stepfold.warmup(stepfold.accelerate(m), print, min_psnr=-3), "positive number"),
    ],
)
def test_bad_arguments_name_the_remedy(action, message):
    with pytest.raises(stepfold.StepfoldError, match=message):
        action(nn.Linear(2, 2))


def test_the_report_is_json_and_warmup_leaves_the_random_stream_alone():
    fast, _ = pair(nn.Linear(8, 8))
    state = torch.get_rng_state()
    report = stepfold.warmup(fast, lambda seed: {"out": [fast(torch.randn(2, 8)).numpy()]})
    assert torch.equal(state, torch.get_rng_state())
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["stages"][0]["engine_calls"] == 2
