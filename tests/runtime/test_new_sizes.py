"""A new size of a large stage costs a recording with no arithmetic, and spot checks."""

import time

import pytest
import torch
from helpers import Denoiser, Function, agree, only, pair, sample, stages
from more_pipelines import PIPELINES
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from torch.nn import functional as F

import stepfold
from stepfold.backends.cpu import kernels
from stepfold.backends.cpu.kernels import buffers, launch, linear
from stepfold.base import machine
from stepfold.capture.tape import Tape
from stepfold.runtime.check import Checker

needs_kernels = pytest.mark.skipif(not kernels.supported(), reason="this processor has neither AVX2 nor AVX-512")


@pytest.fixture(autouse=True)
def every_stage_is_large(monkeypatch):
    monkeypatch.setattr("stepfold.runtime.sizes.MIN_WORK_TO_SPARE", 0)


@pytest.fixture
def every_stage_is_long(monkeypatch):
    for module in ("check", "roles"):
        monkeypatch.setattr(f"stepfold.runtime.{module}.LONG", 0)


class Block(nn.Module):
    """Has work for every kernel, and for each thing that a kernel can absorb."""

    def __init__(self):
        super().__init__()
        self.norm, self.rows = nn.GroupNorm(4, 64), nn.LayerNorm(64)
        self.same, self.down, self.up = (nn.Conv2d(64, 64, 3, stride, 1) for stride in (1, 2, 1))
        self.query, self.wide, self.narrow = nn.Linear(64, 64), nn.Linear(64, 256), nn.Linear(256, 64)

    def forward(self, x):
        x = x + self.same(F.silu(self.norm(x)))
        x = self.up(F.interpolate(self.down(x), scale_factor=2.0)).flatten(2).transpose(1, 2)
        heads = [item.unflatten(2, (2, 32)).transpose(1, 2) for item in (self.query(self.rows(x)), x, x)]
        x = x + F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        return x + self.narrow(F.gelu(self.wide(x)))


def on(*shape):
    x = torch.randn(shape)
    return lambda model: model(x)


def test_the_original_does_no_arithmetic_at_a_new_size(monkeypatch):
    fast, reference = pair(Block(), backend="torch")
    agree(fast, reference, on(2, 64, 24, 24))
    caught_up, catch_up = [], Tape.catch_up
    monkeypatch.setattr(Tape, "catch_up", lambda tape: caught_up.append(bool(tape.following)) or catch_up(tape))
    for size in ((2, 64, 20, 36), (3, 64, 33, 17), (2, 64, 24, 24), (2, 64, 20, 36)):
        agree(fast, reference, on(*size))
    assert (only(fast).checks, only(fast).spot_checks) == (3, 2) and not any(caught_up)


@needs_kernels
@pytest.mark.parametrize("name", ["_convolve", "_linear", "_attend", "_layer_norm", "_combine_runs"])
def test_a_kernel_that_is_wrong_at_a_new_size_never_answers(name, monkeypatch):
    fast, reference = pair(Block(), backend="torch", strict=False)
    agree(fast, reference, on(2, 64, 24, 24))
    start, empty = launch.Kernel.__call__, buffers.empty

    def idle(kernel, *arguments):
        return None if kernel._function.__name__ == name else start(kernel, *arguments)

    monkeypatch.setattr(launch.Kernel, "__call__", idle)
    monkeypatch.setattr(buffers, "empty", lambda *args: empty(*args).fill_(0.5))
    monkeypatch.setattr("stepfold.runtime.check.Checker._retreat", lambda *_: "")
    request = on(2, 64, 20, 36)
    with pytest.warns(stepfold.FallbackWarning, match="differs from the original"):
        torch.testing.assert_close(request(fast), request(reference))
    assert only(fast).spot_checks == 0


def test_other_weights_or_other_operations_get_the_full_check():
    def body(m, x):
        return m.layer(x).tanh() if len(x) < 10 else m.layer(x).sin()

    fast, reference = pair(Function(body), backend="torch")
    for rows, spot_checks in ((3, 0), (4, 1), (12, 1), (13, 2), (1, 2)):
        agree(fast, reference, on(rows, 8))
        assert only(fast).spot_checks == spot_checks
    for model in (fast, reference):
        model.layer.weight.data.mul_(2)
    agree(fast, reference, on(5, 8))
    assert only(fast).spot_checks == 2


def test_values_that_the_code_reads_and_tensors_that_it_keeps_are_real():
    def body(m, x, mask):
        m.kept = m.layer(x[: int(mask.sum())])
        m.kept[0] += x.shape[0] ** -0.5
        return m.kept.t().contiguous() * float(x.max())

    fast, reference = pair(Function(body), backend="torch")
    for rows in (6, 9, 12, 15, 18):
        x, mask = torch.randn(rows, 8), torch.arange(rows) % 3 > 0
        agree(fast, reference, lambda model, x=x, mask=mask: model(x, mask))
        torch.testing.assert_close(fast.kept, reference.kept)
    assert only(fast).spot_checks > 0


@pytest.mark.parametrize(
    ("layer", "good", "bad"),
    [
        (nn.Linear(8, 8), (3, 8), (4, 9)),
        (nn.Conv2d(64, 64, 3), (2, 64, 16, 16), (2, 80, 16, 16)),
        (nn.Conv2d(60, 64, 3), (2, 60, 16, 16), (2, 62, 16, 16)),
    ],
)
def test_a_size_that_the_original_rejects_gives_its_error(layer, good, bad):
    fast, reference = pair(layer, backend="torch")
    agree(fast, reference, on(*good))
    with pytest.raises(RuntimeError) as expected:
        on(*bad)(reference)
    with pytest.raises(RuntimeError) as actual:
        on(*bad)(fast)
    assert str(actual.value) == str(expected.value)


@needs_kernels
def test_a_new_size_rearranges_no_weight_again(monkeypatch):
    monkeypatch.setattr(buffers, "_blocks", [])  # A kept result counts the whole block that it has taken.
    monkeypatch.setitem(machine.FLOORS, "default", 2**21)
    fast, reference = pair(Block(), backend="torch")
    agree(fast, reference, on(2, 64, 24, 24))
    for side in (8, 64, 16):
        agree(fast, reference, on(2, 64, side, side))
    loads = only(fast).loads
    for side in (24, 8, 64, 16):
        agree(fast, reference, on(2, 64, side, side))
    assert only(fast).loads == loads == 4 and 0 < only(fast).extra_bytes < 2**22


def test_one_engine_serves_a_deep_and_narrow_model_at_every_length(every_stage_is_long):
    fast, reference = pair(Denoiser(256), backend="torch")

    def request(model):
        generator = torch.Generator().manual_seed(tokens)
        x, prompt = (torch.randn(2, 1, n, 256, generator=generator) for n in (rows, tokens))
        for t in range(4):
            x = model(x, torch.tensor(t), prompt)
        return x

    for rows, tokens in ((40, 21), (56, 34), (48, 12), (70, 47), (33, 33), (2, 2)):  # noqa: B007
        agree(fast, reference, request)
    report = only(fast)
    assert (report.loads, report.checks, report.spot_checks) == (2, 6, 4)
    assert set(report.parts) == {"conditioning", "timestep", "step"}
    assert not kernels.supported() or {"linear", "attention"} <= report.passes.keys()


def test_a_wrong_guess_of_the_roles_is_revised(every_stage_is_long):
    inner = Denoiser()
    fast, reference = pair(Function(lambda m, prompt, t, x: m.inner(x, t, prompt), inner=inner), backend="torch")
    for seed in range(3):
        agree(fast, reference, lambda m, seed=seed: sample(lambda x, t, prompt: m(prompt, t, x), seed))
    assert only(fast).checks == 2 and fast.forward.router.latest.plan.roles.keys() == {"input_0", "input_1"}


@pytest.mark.parametrize("family", ["sd15", "sdxl", "flux", "pixart", "sd3"])
def test_pipelines_at_new_sizes(family, every_stage_is_long):
    (fast, call), (plain, _) = PIPELINES[family](), PIPELINES[family]()
    stepfold.accelerate(fast, backend="torch", strict=True, progress=False)
    for seed, (height, width) in enumerate([(32, 32), (48, 40), (40, 56), (56, 48)]):
        agree(fast, plain, lambda pipe, s=seed, h=height, w=width: call(pipe, s, height=h, width=w))
    assert stages(fast)["vae.decode"].spot_checks == 3


@pytest.mark.parametrize("backend", ["torch", "onnxruntime"])
def test_a_stage_that_is_called_in_two_ways_keeps_both_sets_of_engines(backend, monkeypatch):
    monkeypatch.setitem(machine.FLOORS, "default", 0)
    halves = {name: nn.Sequential(*(nn.Linear(512, 512) for _ in range(8))) for name in ("prefix", "expert")}
    fast, reference = pair(Function(lambda m, x, way: getattr(m, way)(x), **halves), backend=backend)
    for way in ["prefix", "expert"] * 3:
        x = torch.randn(16, 512)
        agree(fast, reference, lambda model, x=x, way=way: model(x, way))
    assert only(fast).loads == 2


@needs_kernels
def test_the_default_keeps_a_third_of_a_large_models_size(monkeypatch):
    for memory, least, most in (("default", 0.28, 0.34), ("high", 0.8, 0.91)):
        monkeypatch.setitem(machine.FLOORS, memory, 0)
        fast, reference = pair(nn.Sequential(*(nn.Linear(512, 512) for _ in range(20))), backend="torch", memory=memory)
        agree(fast, reference, on(8, 512))
        assert least < only(fast).extra_bytes / (20 * 2**20) < most


@pytest.mark.parametrize(("patience", "lines"), [(60, 0), (1e-4, 2)])
def test_only_a_long_preparation_is_announced(patience, lines, monkeypatch, capsys):
    monkeypatch.setattr("stepfold.runtime.check._QUIET_SECONDS", patience)
    plan = Checker._plan  # The timer's thread needs a turn.
    monkeypatch.setattr(Checker, "_plan", lambda *args: time.sleep(0.1) or plan(*args))
    fast, reference = pair(Block(), backend="torch", progress=True)
    agree(fast, reference, on(2, 64, 24, 24))
    assert capsys.readouterr().err.count("Block: preparing its engines") == lines


@needs_kernels
def test_another_lora_refolds_only_the_weights_that_it_touches(monkeypatch):
    packed, pack = [], linear.pack
    monkeypatch.setattr("stepfold.backends.cpu.lowering.linear.pack", lambda x: packed.append(x.shape) or pack(x))
    layers = nn.Sequential(nn.Linear(512, 256), *(nn.Linear(256 if i == 0 else 512, 512) for i in range(4)))
    fast, reference = pair(layers, backend="torch")
    for seed, rank in enumerate((2, 2, 4)):
        for model in (fast, reference):
            torch.manual_seed(seed)
            model[0] = model[0].get_base_layer() if seed else model[0]
            vars(model).pop("peft_config", None)
            inject_adapter_in_model(LoraConfig(r=rank, target_modules="0", init_lora_weights=False), model, f"n{seed}")
        packed.clear()
        agree(fast.eval(), reference.eval(), on(16, 512))
        assert packed == [(256, 512)] if seed else len(packed) == 5
