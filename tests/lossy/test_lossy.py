"""Lossy plans: found only with a floor, kept above it, private to each request, and dropped on a mismatch."""

import copy
import itertools
import json
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import diffusers
import numpy as np
import pytest
import torch
from diffusers.hooks import apply_layerwise_casting
from flows import FLOOR, STEPS, Flow, keep_searches_brief
from helpers import agree, error, only, pair, slow, stages
from PIL import Image
from pipelines import PIPELINES

import stepfold
from stepfold.base.accuracy import psnr
from stepfold.base.libraries import unclipped_results
from stepfold.lossy import planning, quality
from stepfold.lossy.forecast import Forecaster, Series
from stepfold.lossy.judge import Judge
from stepfold.lossy.sampler import identify, moments, mostly_within
from stepfold.lossy.traces import Trace


@pytest.fixture(autouse=True)
def brief_search(monkeypatch):
    keep_searches_brief(monkeypatch)


def steps_of(model, seed, steps=STEPS, rows=6, guidance=None, start=0, churn=0.0, scale=2.0, history=0.0, device="cpu"):
    """Yield the sample after each step."""
    generator = torch.Generator().manual_seed(seed)
    x, prompt = (torch.randn(1, rows, 32, generator=generator).to(device) for _ in range(2))
    empty = last = torch.zeros_like(prompt)
    for step in range(start, steps):
        t = torch.tensor(1 - step / steps, device=device)
        if guidance == "batch":
            velocity = torch.lerp(*model(torch.cat([x, x]), t, torch.cat([empty, prompt])).chunk(2), scale)
        elif guidance == "calls":
            velocity = torch.lerp(model(x, t, empty), model(x, t, prompt), scale)
        else:
            velocity = model(x, t, prompt)
        slope, last = velocity + history * (velocity - last if step > start else 0), velocity
        x = x - slope / steps + churn * torch.randn(x.shape, generator=generator).to(device)
        yield x


def request(model, seed, **settings):
    return list(steps_of(model, seed, **settings))[-1]


def planned(floor=FLOOR, methods=("steps",), model=None, search_seconds=None, backend="torch", **settings):
    fast, reference = pair(model or Flow().to(settings.get("device", "cpu")), backend=backend)
    report = stepfold.warmup(
        fast,
        lambda seed: request(fast, seed, **settings),
        min_psnr=floor,
        methods=methods,
        search_seconds=search_seconds,
    )
    return fast, reference, report


def lossy_calls(model, action):
    before = only(model).lossy_calls
    result = action()
    return only(model).lossy_calls - before, result


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("steps", {}),
        ("steps", {"guidance": "calls"}),
        ("steps", {"churn": 0.1}),
        ("features", {"guidance": "batch"}),
        ("guidance", {"guidance": "batch"}),
        ("guidance", {"guidance": "calls"}),
    ],
)
def test_each_method_saves_work_and_keeps_unseen_requests_above_the_floor(method, settings, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    settings = settings | {"device": device}
    fast, reference, report = planned(methods=[method], **settings)
    assert list(report.lossy.methods["Flow"]) == [method]
    assert FLOOR <= report.lossy.worst_psnr == report.psnr <= report.lossy.median_psnr
    stage = fast.forward
    work, skipped = stage._work, stage._skipped_work
    scores = sorted(psnr(request(fast, s, **settings), request(reference, s, **settings)) for s in range(1000, 1010))
    assert scores[1] >= FLOOR and scores[-1] < 100
    assert (stage._skipped_work - skipped) / (stage._work - work) > 0.2
    assert only(fast).eager_calls == 0 and stepfold.report(fast).lossy.reason is None


def test_a_lower_floor_skips_more_and_the_report_says_what_was_chosen():
    low, high = (planned(floor)[2] for floor in (35, 60))
    assert low.lossy.methods["Flow"]["steps"] > high.lossy.methods["Flow"]["steps"]
    assert low.lossy.schedules["Flow"].count("s") == low.lossy.methods["Flow"]["steps"]
    assert 0 < low.lossy.held_back < low.lossy.samples
    assert f"worst {low.lossy.worst_psnr:.1f} dB" in str(low) and low.lossy.schedules["Flow"] in str(low)
    assert json.loads(json.dumps(low.to_dict(), allow_nan=False))["lossy"]["min_psnr"] == 35


def test_nothing_is_lossy_without_a_floor_even_with_a_stored_plan():
    fast, reference, _ = planned()
    assert stepfold.warmup(fast, lambda seed: request(fast, seed)).lossy is None
    assert lossy_calls(fast, lambda: agree(fast, reference, lambda model: request(model, 50)))[0] == 0


def test_the_exact_plan_stays_if_nothing_meets_the_floor_or_time_runs_out():
    for options, reason in (({"floor": 200}, "no lossy method"), ({"search_seconds": 1e-3}, "search_seconds=")):
        fast, reference, report = planned(**options)
        assert not report.lossy.methods and reason in report.lossy.reason and "The exact plan stays" in str(report)
        agree(fast, reference, lambda model: request(model, 50))
        assert reason in str(stepfold.report(fast))


def test_a_search_that_finds_nothing_is_stored_for_the_same_requests_only():
    _, reference, first = planned(200)
    again, other = (planned(200, model=copy.deepcopy(reference), churn=churn)[2].lossy for churn in (0, 0.1))
    assert (again.from_store, again.reason) == (True, first.lossy.reason)
    assert not (first.lossy.from_store or other.from_store)


@pytest.mark.parametrize("guidance", ["batch", "calls"])
def test_other_guidance_or_another_sampler_runs_exactly(guidance):
    fast, reference, _ = planned(guidance=guidance)
    first = request(fast, 50, guidance=guidance)
    for change, reason in (({"scale": 2.5}, "guidance"), ({"scale": 1.0}, "guidance"), ({"churn": 0.003}, "sampler")):
        agree(fast, reference, partial(request, seed=50, guidance=guidance, **change))
        assert reason in stepfold.report(fast).lossy.reason
    # A sampler of the second order starts as Euler's does, so one step may have been forecast by then.
    count, actual = lossy_calls(fast, partial(request, fast, 50, guidance=guidance, history=0.5))
    assert psnr(actual, request(reference, 50, guidance=guidance, history=0.5)) >= FLOOR
    assert count <= 4 and "sampler" in stepfold.report(fast).lossy.reason
    assert torch.equal(request(fast, 50, guidance=guidance), first) and stepfold.report(fast).lossy.reason is None


@pytest.mark.parametrize("settings", [{"churn": 0.05}, {"history": 0.5}], ids=["noisy", "second order"])
def test_one_plan_serves_the_range_of_guidance_that_the_search_saw(settings):
    fast, reference = pair(Flow(), backend="torch")
    ask = partial(request, guidance="batch", rows=64, **settings)
    stepfold.warmup(fast, lambda seed: ask(fast, seed, scale=[2, 5][seed % 2]), min_psnr=FLOOR, methods="steps")
    for scale, fits in ((2, True), (3.3, True), (5, True), (8, False)):
        count, actual = lossy_calls(fast, partial(ask, fast, 50, scale=scale))
        assert count == STEPS if fits else count <= 2
        assert psnr(actual, ask(reference, 50, scale=scale)) >= FLOOR - 1
    assert lossy_calls(fast, partial(request, fast, 50, guidance="batch", rows=64))[0] <= 2


def test_a_guidance_scale_that_the_model_takes_is_watched_too():
    class Distilled(Flow):
        def forward(self, x, t, prompt, scale):
            return super().forward(x, t, prompt * scale)

    def ask(model, seed, scale):
        return request(partial(model, scale=torch.tensor([scale])), seed)

    fast, reference = pair(Distilled(), backend="torch")
    stepfold.warmup(fast, lambda seed: ask(fast, seed, 1.0 + seed % 2), min_psnr=FLOOR, methods="steps")
    assert lossy_calls(fast, partial(ask, fast, 50, 1.5))[0] == STEPS
    agree(fast, reference, partial(ask, seed=50, scale=3.0))
    assert "guidance scale" in stepfold.report(fast).lossy.reason


def test_a_request_whose_results_are_hard_to_forecast_gets_more_full_steps():
    class Restless(Flow):
        def forward(self, x, t, prompt):
            return super().forward(x, t, prompt) + (prompt[..., :1] - 8).relu() * torch.sin(9 * t + 3 * prompt)

    fast, _, report = planned(model=Restless())
    assert lossy_calls(fast, partial(request, fast, 50))[0] == STEPS
    count, _ = lossy_calls(fast, partial(request, lambda x, t, prompt: fast(x, t, prompt + 9), 50))
    assert count == report.lossy.schedules["Restless"].index("F", 1) + 1 < STEPS
    assert "strayed from its forecast" in str(stepfold.report(fast))


@pytest.mark.parametrize("change", [slow("attribute"), "list", "weight", slow("new weight"), "closure", "guidance"])
def test_a_change_between_full_steps_stops_the_plan(change):
    class Adjustable(Flow):
        gain, gains = 1.0, None

        def forward(self, x, t, prompt):
            return super().forward(x, t, prompt) * self.gain * self.gains[0] * level

    level, model = 1.0, Adjustable()
    model.gains = [1.0]
    fast, reference, report = planned(model=model, steps=24, guidance="batch")
    modes = report.lossy.schedules["Adjustable"]
    step = modes.index("sssF", 5)
    scales, results = [2.0], []

    def guided(model, *arguments):
        plain, prompted = model(*arguments).chunk(2)
        return torch.cat([plain, torch.lerp(plain, prompted, scales[0] / 2)])

    for model in (reference, fast):
        level, scales[0], before = 1.0, 2.0, only(fast).lossy_calls
        samples = steps_of(partial(guided, model), 50, 24, guidance="batch")
        for _ in range(step):
            next(samples)
        level, scales[0] = 1.5 if change == "closure" else 1.0, 4.0 if change == "guidance" else 2.0
        if change == "attribute":
            model.gain = 1.5
        elif change == "list":
            model.gains[0] = 1.5
        elif change == "weight":
            model.leave.weight.data.mul_(1.5)
        elif change == "new weight":
            model.leave.weight.data = 1.5 * model.leave.weight
        results.append(list(samples)[-1])
    # The last two show at the next full step.
    late = change in ("closure", "guidance")
    assert only(fast).lossy_calls - before == step + 3 * late and stepfold.report(fast).lossy.reason
    assert late or psnr(*results) >= FLOOR - 6


def test_channels_that_the_sample_lacks_keep_their_latest_values():
    class WithVariance(Flow):
        def forward(self, x, t, prompt):
            return torch.cat([velocity := super().forward(x, t, prompt), velocity.sigmoid()], -1)

    def ask(model, seed):
        def velocity(*arguments):
            variances.append((result := model(*arguments))[..., 32:])
            return result[..., :32]

        variances.clear()
        return request(velocity, seed)

    variances, (fast, reference) = [], pair(WithVariance(), backend="torch")
    modes = stepfold.warmup(fast, partial(ask, fast), min_psnr=FLOOR, methods="steps").lossy.schedules["WithVariance"]
    assert FLOOR - 3 < psnr(ask(reference, 50), ask(fast, 50)) < 100
    assert [torch.equal(*pair) for pair in itertools.pairwise(variances)] == [mode == "s" for mode in modes[1:]]


def test_an_outlier_among_the_held_back_seeds_is_fitted_with_no_more_full_steps(monkeypatch):
    _, reference, first = planned()
    score, unlucky = Judge.score, []

    def with_an_outlier(self, shortcuts, seeds, floor):
        trial = score(self, shortcuts, seeds, floor)
        if 111 in trial.scores and not unlucky:
            unlucky.append(111)
            trial.scores[111] = [FLOOR - 1]
        return trial

    monkeypatch.setattr(Judge, "score", with_an_outlier)
    second = planned(model=copy.deepcopy(reference), search_seconds=500)[2].lossy
    assert second.schedules == first.lossy.schedules and second.worst_psnr >= FLOOR
    assert (second.samples, second.held_back) == (first.lossy.samples, first.lossy.held_back - 1)


def test_corrections_take_fewer_full_steps_than_forecasts_alone(monkeypatch):
    _, reference, steered = planned(55, steps=24)
    monkeypatch.setattr("stepfold.lossy.reuse.is_regular", lambda *_: False)
    plain = planned(55, model=copy.deepcopy(reference), steps=24, search_seconds=500)[2]
    assert steered.lossy.methods["Flow"]["steps"] > plain.lossy.methods["Flow"]["steps"]


def test_the_report_says_when_fewer_steps_would_do():
    class Pipeline:
        components = None

        def __init__(self):
            self.flow, self.scheduler = Flow(), diffusers.FlowMatchEulerDiscreteScheduler()

        def __call__(self, seed):
            x, prompt = torch.randn(2, 1, 6, 32, generator=torch.Generator().manual_seed(seed))
            self.scheduler.set_timesteps(40)
            for t in self.scheduler.timesteps:
                x = self.scheduler.step(self.flow(x, t / 1000, prompt), t, x).prev_sample
            return x

    pipe = stepfold.accelerate(Pipeline(), backend="torch", progress=False)
    own = pipe.scheduler
    low, high = (stepfold.warmup(pipe, pipe, min_psnr=floor, methods="guidance") for floor in (30, 150))
    assert "FlowMatchEulerDiscreteScheduler with 36 steps" in low.lossy.advice in str(low)
    assert high.lossy.advice is None and pipe.scheduler is own and len(own.timesteps) == 40


@pytest.mark.parametrize("kind", ["epsilon", "v_prediction", "sample"])
def test_results_within_the_bounds_are_those_that_the_scheduler_does_not_clip(kind):
    scheduler = diffusers.DDIMScheduler(prediction_type=kind, clip_sample_range=0.8)
    scheduler.set_timesteps(5)
    sample, result = 2 * torch.randn(2, 1000)
    for t, (slope, width) in zip(scheduler.timesteps, unclipped_results(scheduler), strict=True):
        picture = scheduler.step(result, t, sample).pred_original_sample
        assert torch.equal(picture.abs() < 0.8, (result - slope * sample).abs() < width)
    assert not unclipped_results(diffusers.DDIMScheduler(clip_sample=False)) and not unclipped_results(None)


@pytest.mark.parametrize("seed", range(3))
def test_the_samplers_weights_and_guidance_are_read_from_the_samples(seed):
    random, traces = np.random.default_rng(seed), [Trace(5, 1, True) for _ in range(3)]
    keep, push, scales = random.uniform(0.8, 1.2, 5), random.uniform(-0.3, -0.1, 5), random.uniform(1, 8, 3)
    for trace, scale in zip(traces, scales, strict=True):
        sample = random.normal(size=300)
        for step in range(5):
            plain = sample + 0.3 * random.normal(size=300)
            trace.samples[step], trace.given[step] = sample, [plain, plain + 0.1 * random.normal(size=300)]
            sample = keep[step] * sample + push[step] * (plain + scale * (trace.given[step][1] - plain))
    weights, guidance = identify(np.array([[moments(x, step, (), 1) for step in range(4)] for x in traces]), 2)
    assert weights == pytest.approx(np.stack([keep, push], 1)[:4], rel=1e-3)
    assert guidance[:, 0] == pytest.approx(scales, rel=1e-3)


def test_a_plan_is_found_and_followed_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        fast, reference, report = planned(30)
        count, actual = lossy_calls(fast, partial(request, fast, 50))
        assert report.lossy.methods["Flow"]["steps"] and count == STEPS and psnr(actual, request(reference, 50)) > 27
    assert only(fast).eager_calls == 0


def test_packed_weights_take_a_plan():
    fast = Flow()
    reference = copy.deepcopy(fast)
    for model in (fast, reference):
        apply_layerwise_casting(model, torch.float8_e4m3fn, torch.float32, None)
    report = stepfold.warmup(stepfold.accelerate(fast, strict=True), partial(request, fast), min_psnr=FLOOR)
    assert report.lossy.methods and fast.leave.weight.dtype is torch.float8_e4m3fn and only(fast).passes["unpack"]
    count, actual = lossy_calls(fast, partial(request, fast, 50))
    assert count == STEPS and FLOOR - 3 < psnr(actual, request(reference, 50)) < 100


def test_a_run_that_ignores_its_seed_gets_no_plan():
    fast, _ = pair(Flow())
    assert "use its seed" in stepfold.warmup(fast, lambda seed: request(fast, 0), min_psnr=FLOOR).lossy.reason


@pytest.mark.parametrize(
    ("options", "message"),
    [({"min_psnr": -1}, "min_psnr"), ({"search_seconds": math.nan}, "search_seconds"), ({"methods": "int4"}, "int4")],
)
def test_bad_goals_are_refused(options, message):
    fast, _ = pair(Flow())
    with pytest.raises(stepfold.StepfoldError, match=message):
        stepfold.warmup(fast, lambda seed: request(fast, seed), **{"min_psnr": 30} | options)


def test_an_interrupted_search_leaves_the_exact_plan():
    fast, reference = pair(Flow())

    def run(seed):
        if seed >= 100 and only(fast).lossy_calls > 30:
            raise KeyboardInterrupt
        return request(fast, seed)

    with pytest.raises(KeyboardInterrupt):
        stepfold.warmup(fast, run, min_psnr=FLOOR)
    agree(fast, reference, lambda model: request(model, 50))


@pytest.mark.parametrize("methods", [["steps"], ["features", "guidance"]])
def test_state_belongs_to_one_request(methods):
    fast, reference, report = planned(methods=methods, guidance="calls")
    assert report.lossy.methods
    alone = {seed: request(fast, seed, guidance="calls") for seed in range(50, 54)}

    for stop in (1, 5):  # Interrupted, and then a whole request, or one that starts where the other stopped.
        interrupted = steps_of(fast, 60, guidance="calls")
        for _ in range(stop):
            next(interrupted)
        agree(fast, reference, lambda model, stop=stop: request(model, 61, guidance="calls", start=stop))
        assert torch.equal(request(fast, 50, guidance="calls"), alone[50])

    *_, together = zip(*(steps_of(fast, seed, guidance="calls") for seed in (50, 51)), strict=True)
    assert all(map(torch.equal, together, (alone[50], alone[51])))

    with ThreadPoolExecutor(4) as pool:
        results = pool.map(torch.no_grad()(lambda seed: request(fast, seed, guidance="calls")), [*alone] * 3)
    assert all(map(torch.equal, results, [*alone.values()] * 3))


def test_the_plan_is_idle_for_other_sizes_schedules_and_weights():
    fast, reference, _ = planned()
    first = request(fast, 50)
    for settings, reason in (({"rows": 8}, "size"), ({"steps": 24}, "schedule"), ({"steps": 7}, "schedule")):
        agree(fast, reference, lambda model, settings=settings: request(model, 50, **settings))
        assert reason in stepfold.report(fast).lossy.reason
        assert torch.equal(request(fast, 50), first) and stepfold.report(fast).lossy.reason is None
    for model in (fast, reference):
        model.blocks[3][0].weight.data.mul_(1.5)
    agree(fast, reference, lambda model: request(model, 50))
    assert "not in use: Flow: the weights" in str(stepfold.report(fast))
    assert error(request(stepfold.restore(fast), 50), request(reference, 50)) == 0


def test_a_stored_plan_serves_only_the_same_weights_schedule_size_and_floor():
    fast, reference, report = planned()
    twin, _, again = planned(model=copy.deepcopy(reference))
    assert again.lossy.from_store and not report.lossy.from_store
    assert torch.equal(request(twin, 50), request(fast, 50))
    for change in ({"steps": 10}, {"rows": 4}, {"floor": 45}):
        assert not planned(model=copy.deepcopy(reference), **change)[2].lossy.from_store
    assert not planned(model=Flow())[2].lossy.from_store


def test_reuse_runs_on_another_runtime():
    fast, reference, report = planned(methods=["features"], backend="onnxruntime")
    assert report.lossy.methods and only(fast).backend == "onnxruntime"
    assert FLOOR - 3 < psnr(request(fast, 50), request(reference, 50)) < 100


def test_a_pipeline_with_a_controlnet_skips_the_same_steps_in_both(monkeypatch):
    monkeypatch.setattr(planning, "_SAMPLES", 3)
    (pipe, call), (plain, _) = PIPELINES["sd15_controlnet"](), PIPELINES["sd15_controlnet"]()
    stepfold.accelerate(pipe, backend="torch", strict=True, progress=False)
    report = stepfold.warmup(pipe, lambda seed: call(pipe, seed, num_inference_steps=6), min_psnr=15, methods="steps")
    assert "FF" + report.lossy.schedules["unet"][2:] == report.lossy.schedules["controlnet"] != "F" * 6
    before = stages(pipe)["unet"].lossy_calls
    assert 15 < psnr(call(pipe, 7, num_inference_steps=6), call(plain, 7, num_inference_steps=6)) < 90
    assert stages(pipe)["unet"].lossy_calls == before + 6
    for change in ({"guidance_scale": 1.5}, {"eta": 1.0}):  # The ControlNet stops with the UNet, and in time.
        agree(pipe, plain, lambda item, change=change: call(item, 7, num_inference_steps=6, **change))
    for item in (pipe, plain):  # A change in one stage stops the others too.
        next(item.text_encoder.parameters()).mul_(1.1)
    agree(pipe, plain, lambda item: call(item, 7, num_inference_steps=6))


def test_pictures_are_scored_one_by_one_and_other_arrays_by_their_range():
    def scores(actual, expected):
        return quality.compare(quality.items_in(actual), quality.items_in(expected))[0]

    grey = [Image.new("RGB", (4, 4), (level,) * 3) for level in (100, 101, 110)]
    assert scores(grey[1:], [grey[0]] * 2) == pytest.approx([48.13, 28.13], abs=0.01)
    pictures = np.full((2, 4, 4, 3), 0.5)
    assert scores(pictures + np.array([0.1, 0.01])[:, None, None, None], pictures) == pytest.approx([20, 40], abs=0.01)
    actions = {"stick": torch.linspace(-1, 1, 9), "trigger": torch.linspace(0, 0.2, 9)}
    assert scores({name: x + 0.02 for name, x in actions.items()}, actions) == pytest.approx([20], abs=0.01)
    assert scores(torch.full((3,), math.nan), torch.rand(3)) == [-math.inf]


def test_few_or_scattered_samples_need_a_wider_margin():
    assert quality.holds([32, 36] * 8, 30) and not quality.holds([32, 36], 30)
    assert not quality.holds([31, 45] * 8, 30) and not quality.holds([29.9, *[50] * 50], 30)


@pytest.mark.parametrize("seed", range(3))
def test_forecasts_extrapolate_and_schedules_compute_where_the_series_turns(seed):
    torch.manual_seed(seed)
    time, series = torch.arange(16.0), Series(16)
    start, slope, turn = torch.randn(3, 500)
    series.add(list(start + time[:, None] * slope + (time[:, None] >= 9) * 5 * turn))
    forecaster = Forecaster(series, 3)
    weights, residual = forecaster.fit(6, [4, 2])
    assert weights == pytest.approx([2, -1], abs=0.05) and residual < 0.01
    schedules = forecaster.schedules(np.ones(16))
    assert [sum(item) for item in schedules] == list(range(2, 16))
    assert all(item[0] and item[9] for item in schedules[3:])


def test_bounds_hold_forecasts_only_if_the_models_own_results_keep_to_them():
    trace = Trace(1, 1, True)
    trace.samples[0], trace.given[0] = np.ones(100), [2 + np.linspace(-1, 1, 100)]
    assert mostly_within([trace], [(2, 0.97)]) and not mostly_within([trace], [(2, 0.5)])
    assert not mostly_within([trace], ())
