"""NitroGen's loops as one program: on a stand-in, and on upstream itself where NITROGEN_PATH names a checkout."""

# ruff: noqa: B023 - `agree` calls each lambda at once

import copy
import inspect
import os
import pickle

import fake_cuda
import pytest
import torch
from fake_nitrogen import HORIZON, SIZE, WIDTH, Mixer, NitroGen, inputs
from helpers import agree, error, only, pair, stages

import stepfold
from stepfold.runtime import readback

LOOP = "NitroGen.get_action"
GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
UPSTREAM = pytest.mark.skipif("NITROGEN_PATH" not in os.environ, reason="NITROGEN_PATH names no checkout")


@pytest.fixture(params=["stand-in", pytest.param("upstream", marks=UPSTREAM)])
def model(request):
    if request.param == "stand-in":
        return NitroGen()
    from benchmarks.workloads.nitrogen import create

    games = {None: 0, "chess": 1, "go": 2}
    built = create(SIZE, WIDTH, (1, 1, 2), games, num_inference_timesteps=3, max_num_embodiments=2)
    for parameter in (*built.action_encoder.parameters(), *built.action_decoder.parameters()):
        parameter.normal_(0, 0.3)  # As they start out, the actions would be little but their noise.
    return built


def frame(model, seed, scale=None, **layout):
    """Return a frame's actions, followed by the next numbers of the random stream."""
    data = inputs(seed, **layout)
    torch.manual_seed(seed)
    if scale is None:
        result = model.get_action(data, old_layout=False)
    else:
        plain = inputs(seed, **layout | {"shown": 1, "game": 0}) | {"images": data["images"][:]}
        result = model.get_action_with_cfg(data, plain, cfg_scale=scale)
    assert list(result) == ["action_tensor"]
    return torch.cat([result["action_tensor"].flatten(), 10 * torch.randn(8, device=data["images"].device)])


def falls_back(fast, reference, reason):
    for seed in range(3):
        assert error(frame(fast, seed), frame(reference, seed)) < 1e-5
    rows = stages(fast)
    (loop,) = (row for name, row in rows.items() if name.endswith("get_action"))
    assert reason in loop.reason
    assert rows["vision_encoder"].engine_calls and rows["model"].engine_calls


def test_one_program_serves_every_layout_game_and_embodiment(model):
    fast, reference = pair(model)
    layouts = [{}, {"shown": 1}, {"shown": 0}, {"game": 2}, {"embodiment": 1}, {"game": 0, "shown": 1}]
    with torch.enable_grad():
        for seed, layout in enumerate(layouts):
            agree(fast, reference, lambda m: frame(m, seed, **layout), 1e-5)
    assert (only(fast).name, only(fast).engine_calls, only(fast).checks) == (LOOP, len(layouts), 1)


def test_batches(model):
    fast, reference = pair(model)
    for batch in (2, 3):
        agree(fast, reference, lambda m: frame(m, 0, batch=batch, shown=1), 1e-5)


def test_guidance_takes_any_scale_and_sees_shared_frames_once(model):
    fast, reference = pair(model)
    for seed, scale in enumerate((1.5, 3.0, 0.5)):
        agree(fast, reference, lambda m: frame(m, seed, scale), 1e-5)
    assert (only(fast).name, only(fast).eager_calls) == (f"{LOOP}_with_cfg", 0)
    graph = fast.get_action_with_cfg.router.latest.plan.step.graph
    assert sum("conv2d" in str(node.target) for node in graph.nodes) == 1

    def other_frames(m):
        torch.manual_seed(0)
        return m.get_action_with_cfg(data_cond=inputs(0), data_uncond=inputs(1), cfg_scale=2.0)["action_tensor"]

    agree(fast, reference, other_frames, 1e-5)


@pytest.mark.parametrize("scale", [None, 2.0])
def test_under_autocast(model, scale):
    fast, reference = pair(model)
    for seed in range(2):
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
            agree(fast, reference, lambda m: frame(m, seed, scale), 2e-2)


def test_edits_to_weights_steps_and_code_take_effect(model, monkeypatch):
    fast, reference = pair(model)
    agree(fast, reference, lambda m: frame(m, 0))
    for m in (fast, reference):
        m.position_embedding.weight.data.add_(torch.arange(WIDTH) / 4)
    agree(fast, reference, lambda m: frame(m, 0))
    fast.num_inference_timesteps = reference.num_inference_timesteps = 2
    before = agree(fast, reference, lambda m: frame(m, 0))

    written = type(model).get_action

    @torch.inference_mode()
    def get_action(self, data, old_layout=False):
        return {"action_tensor": written(self, data)["action_tensor"].clamp(-1, 1)}

    monkeypatch.setattr(type(model), "get_action", get_action)
    assert error(agree(fast, reference, lambda m: frame(m, 0)), before) > 0.01


def test_a_hook_is_called_at_every_step_until_it_is_removed(model):
    fast, reference = pair(model, backend="torch")
    frame(fast, 0)
    seen = {fast: [], reference: []}
    hooks = [m.model.register_forward_hook(lambda _, __, y, m=m: seen[m].append(y) or 2 * y) for m in seen]
    for seed in range(3):
        agree(fast, reference, lambda m: frame(m, seed))
    torch.testing.assert_close(seen[fast], seen[reference], atol=1e-4, rtol=1e-4)
    for hook in hooks:
        hook.remove()
    agree(fast, reference, lambda m: frame(m, 5))
    assert stages(fast)[LOOP].reason is None


def test_ids_that_do_not_add_up_raise_the_models_own_error(model):
    fast, reference = pair(model)
    for _ in range(2):  # before there is a program, and with one
        with pytest.raises(AssertionError):
            fast.get_action(inputs(0) | {"dropped_images": torch.tensor([[True, False]])})
        with pytest.raises(KeyError, match="embodiment_id"):
            fast.get_action({key: value for key, value in inputs(0).items() if key != "embodiment_id"})
        agree(fast, reference, lambda m: frame(m, 1))
    assert only(fast).name == LOOP


class OtherLayout(NitroGen):
    """Differs only for a game that the first call does not name."""

    def prepare_input_embs(self, *args, game_ids=None):
        return super().prepare_input_embs(*args, game_ids=game_ids.clamp(max=1))


class OtherNoise(NitroGen):
    def noise(self, images):
        return torch.rand(len(images), HORIZON, 5)


class EarlierDraw(NitroGen):
    def noise(self, images):
        return torch.rand(1) * super().noise(images)


class ReadsMore(NitroGen):
    def see(self, data):
        return super().see(data) * len(data.get("game", "many"))


class AsksTheHost(NitroGen):
    def see(self, data):
        return super().see(data) * (2 if data["images"].mean() > 0 else 1)


class Editing(Mixer):
    def forward(self, x, source):
        return super().forward(x.mul_(2), source)


class EditsContext(NitroGen):
    def __init__(self):
        super().__init__()
        self.vl_self_attention_model = Editing()


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (OtherLayout, "has been replaced"),
    ],
)
def test_a_subclass_that_the_program_cannot_follow_runs_by_submodule(kind, reason):
    falls_back(*pair(kind(), backend="torch"), reason)


@pytest.mark.parametrize("kind", [OtherNoise, EarlierDraw, ReadsMore, AsksTheHost, EditsContext])
def test_a_subclass_with_other_habits_stays_one_program(kind):
    fast, reference = pair(kind(), backend="torch")
    assert error(frame(fast, 9), frame(reference, 9)) < 1e-5
    for seed in range(6):
        agree(fast, reference, lambda m: frame(m, seed), 1e-5)
    assert only(fast).name.endswith("get_action")


def test_an_edit_to_the_layout_that_the_first_call_would_not_show(monkeypatch):
    written = NitroGen.prepare_input_embs

    def edited(self, ids, action_ids, vision, action, dropped, game_ids=None):
        return written(self, ids, action_ids, vision + dropped.any() * 1e-3, action, dropped, game_ids)

    edited.__qualname__ = written.__qualname__
    monkeypatch.setattr(NitroGen, "prepare_input_embs", edited)
    falls_back(*pair(NitroGen(), backend="torch"), "has changed")


class Steered(Mixer):
    gain = 1.0

    def forward(self, x, source):
        return super().forward(x, source) * self.gain + torch.rand(WIDTH)


class Steering(NitroGen):
    """Its denoiser draws noise of its own, and is told of the last step by an attribute."""

    def __init__(self):
        super().__init__()
        self.model = Steered()
        self.model.gain = 1.0

    def velocity(self, x, step, *args):
        self.model.gain = 0.5 if step == 2 else 1.0
        value = super().velocity(x, step, *args)
        self.model.gain = 1.0
        return value


def test_steps_that_draw_noise_or_differ_in_an_attribute_stay_one_program():
    fast, reference = pair(Steering())
    for seed in range(2):
        agree(fast, reference, lambda m: frame(m, seed), 1e-5)


def test_the_python_of_a_loop_runs_for_two_frames_only(model):
    fast, reference = pair(model)
    for seed in range(6):
        agree(fast, reference, lambda m: frame(m, seed, shown=seed % 3, game=seed % 2))
    assert (only(fast).checks, only(fast).dry_calls, only(fast).dry_reason) == (1, 1, None)


def test_an_override_that_turns_gradients_off_only_inside_is_one_program():
    class Plain(NitroGen):
        def get_action(self, data, old_layout=False):
            return super().get_action(data)

    fast, reference = pair(Plain(), backend="torch")
    with torch.enable_grad():
        for seed in range(3):
            agree(fast, reference, lambda m: frame(m, seed), 1e-5)
    assert only(fast).name == "Plain.get_action"


def test_on_a_stand_in_gpu_a_frame_is_one_replay_and_no_value_is_read(model, graphs, monkeypatch):
    monkeypatch.setattr(readback, "is_remote", lambda tensor: True)
    monkeypatch.setattr(
        "stepfold.backends.cpu.kernels.supported", lambda: False
    )  # The stand-in replays only torch's operations.
    fast, reference = pair(model, backend="torch")
    agree(fast, reference, lambda m: frame(m, 0, 2.0), 1e-5)
    replays, replay = [], fake_cuda.CUDAGraph.replay
    monkeypatch.setattr(fake_cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    for name in (
        "stepfold.base.calls.digest",
        "stepfold.runtime.readback.digest",
        "stepfold.runtime.stage.all_finite",
        "torch.equal",
    ):
        monkeypatch.setattr(name, None)
    for seed in range(4):
        agree(fast, reference, lambda m: frame(m, seed, 1.0 + seed, shown=1 + seed % 2), 1e-5)
    assert (len(replays), only(fast).provider, list(only(fast).parts)) == (4, "CUDA graph", ["step"])

    invalid = inputs(0) | {"dropped_images": torch.tensor([[True, False]])}
    plain = inputs(0, shown=1) | {"images": invalid["images"]}
    assert fast.get_action_with_cfg(invalid, plain, cfg_scale=2.0)["action_tensor"].isnan().all()


@pytest.mark.parametrize("options", [{"skip": "whole_loop"}, {"backend": {"vision_encoder": "torch"}}])
def test_options_that_ask_for_submodules(options):
    fast, reference = pair(NitroGen(), **options)
    agree(fast, reference, lambda m: frame(m, 0))
    assert LOOP not in stages(fast) and "model" in stages(fast)


def test_warmup_copies_and_restore(model):
    fast, reference = pair(model)
    assert inspect.signature(fast.get_action) == inspect.signature(reference.get_action)
    assert stepfold.warmup(fast, lambda seed: frame(fast, seed)).error < 1e-5
    twin = copy.deepcopy(fast)
    agree(twin, reference, lambda m: frame(m, 0))
    assert (only(twin).name, only(twin).builds) == (LOOP, 0)
    for plain in (pickle.loads(pickle.dumps(fast)), stepfold.restore(fast)):
        assert torch.equal(frame(plain, 0), frame(reference, 0)) and not stepfold.report(plain).stages
    assert "get_action" not in vars(fast)


@pytest.mark.slow
def test_export_writes_the_submodules_and_they_load_back(model, tmp_path):
    fast, reference = pair(model)
    frame(fast, 0)
    stream = torch.get_rng_state()
    names = {path.stem for path in stepfold.export(fast, tmp_path / "files")}
    assert names == {"vision_encoder", "vl_self_attention_model", "action_encoder", "model", "action_decoder"}
    assert torch.equal(stream, torch.get_rng_state())
    agree(fast, reference, lambda m: frame(m, 1))
    assert only(fast).name == LOOP
    loaded = stepfold.load(tmp_path / "files", like=fast)
    assert error(frame(loaded, 2), frame(reference, 2)) < 1e-4
    assert error(frame(loaded, 3), frame(reference, 3)) < 1e-4
    assert stages(loaded)["model"].backend == "file"


@pytest.mark.parametrize("guided", [pytest.param(flag, marks=GPU) for flag in (False, True)])
def test_on_a_gpu_a_frame_is_one_graph_and_the_host_never_waits(model, guided, monkeypatch):
    fast, reference = pair(model.cuda())
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))

    def act(m, seed, strict="default", **layout):
        data, plain = inputs(seed, device="cuda", **layout), inputs(seed, shown=1, game=0, device="cuda")
        torch.manual_seed(seed)
        torch.cuda.set_sync_debug_mode(strict)
        try:
            with torch.inference_mode(), torch.autocast("cuda", torch.bfloat16):
                plain["images"] = data["images"][:]
                result = m.get_action_with_cfg(data, plain, 1.0 + seed / 4) if guided else m.get_action(data)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return result["action_tensor"], torch.randn(4, device="cuda")

    act(fast, 0)
    replays.clear()
    layouts = [{}, {"shown": 1}, {"game": 2}, {"embodiment": 1}] * 3
    results = [act(fast, seed, "error", **layout) for seed, layout in enumerate(layouts)]
    assert len(replays) == len(layouts)
    for seed, (layout, (actions, later)) in enumerate(zip(layouts, results, strict=True)):
        expected, expected_later = act(reference, seed, **layout)
        assert error(actions, expected) < 2e-2 and torch.equal(later, expected_later)
    row = only(fast)
    assert (row.provider, list(row.parts), row.checks, row.eager_calls) == ("CUDA graph", ["step"], 1, 0)
