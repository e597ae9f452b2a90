"""An accelerated model gives what its untouched twin gives, whatever ordinary Python it is written in."""

import argparse
import contextlib
import contextvars
import copy
import dataclasses
import math
import os
import random
import subprocess
import sys
import threading
from collections import deque

import helpers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

import stepfold

pytestmark = pytest.mark.filterwarnings("ignore::stepfold.FallbackWarning")


def pair(model, backend="torch"):
    return helpers.pair(model, backend=backend, strict=False)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3, equal_nan=True)


def agree(fast, twin, *rest, shape=(2, 8), calls=6):
    for _ in range(calls):
        x = torch.randn(shape)
        same(fast(x, *rest), twin(x, *rest))


def engine_answers(fast, twin, **settings):
    """After a few calls to settle, most calls are answered without running the original."""

    def unaided():
        return sum(stage.engine_calls - stage.checks for stage in stepfold.report(fast).stages)

    agree(fast, twin, **settings)
    before = unaided()
    agree(fast, twin, calls=8, **settings)
    assert unaided() - before >= 5, stepfold.report(fast)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return self.linear(x) * self.gain()

    def gain(self):
        return 1.0


# State that forward writes


class Motion(Net):
    previous = None

    def forward(self, frame):
        change = frame - (frame if self.previous is None else self.previous)
        self.previous = frame
        return self.linear(change)


class History(Net):
    def __init__(self):
        super().__init__()
        self.frames = deque([torch.zeros(2, 8) for _ in range(3)], maxlen=3)

    def forward(self, frame):
        self.frames.append(frame.clone())
        return self.linear(sum(self.frames))


class Average(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(2, 8))

    def forward(self, frame):
        self.average = 0.5 * self.average + 0.5 * frame
        return self.linear(self.average)


@pytest.mark.parametrize("kind", [Motion, History, Average])
def test_state_moves_on_after_a_still_start(kind):
    """My model remembers earlier frames, and the video starts with a few black ones."""
    fast, twin = pair(kind())
    for frame in [*torch.zeros(3, 2, 8), *torch.randn(6, 2, 8)]:
        same(fast(frame.clone()), twin(frame.clone()))
    engine_answers(fast, twin)


class Controller:
    """Counts layers and steps, and from the third step on sharpens the attention maps and stores them."""

    def __init__(self):
        self.layer, self.step, self.maps = 0, 0, []

    def __call__(self, weights):
        if self.step >= 2:
            weights = (4 * weights).softmax(-1)
            self.maps.append(weights)
        self.step, self.layer = divmod(2 * self.step + self.layer + 1, 2)
        return weights


def control(model):
    controller = Controller()

    def patched(layer):
        return lambda x: controller((layer.linear(x) @ x.T).softmax(-1)) @ x

    for layer in model:
        layer.forward = patched(layer)
    return controller


def test_an_attention_controller_sees_every_step():
    """I patch the attention layers to call a controller, as prompt-to-prompt does."""
    fast, twin = pair(nn.Sequential(Net(), Net()))
    mine, reference = control(fast), control(twin)
    agree(fast, twin)
    assert mine.step == reference.step
    same(mine.maps, reference.maps)
    engine_answers(fast, twin)


# Settings that forward only reads


@dataclasses.dataclass
class Settings:
    gain: float = 1.0


class Options:
    def __init__(self):
        self.loud = False


STARTS_NONE, STARTS_EMPTY = None, {}
IN_COMPREHENSION = IN_PROPERTY = IN_STATICMETHOD = 1.0
SETTINGS, ARGUMENTS, OPTIONS = Settings(), argparse.Namespace(gain=1.0), Options()
LOCAL, CONTEXT = threading.local(), contextvars.ContextVar("gain", default=1.0)


class StartsNone(Net):
    def gain(self):
        return STARTS_NONE or 1.0


class StartsEmpty(Net):
    def gain(self):
        return STARTS_EMPTY.get("gain", 1.0)


class Comprehension(Net):
    def gain(self):
        return sum([IN_COMPREHENSION * share for share in (0.25, 0.75)])


class Property(Net):
    @property
    def level(self):
        return IN_PROPERTY

    def gain(self):
        return self.level


class Static(Net):
    @staticmethod
    def gain():
        return IN_STATICMETHOD


class Dataclass(Net):
    def gain(self):
        return SETTINGS.gain


class Namespace(Net):
    def gain(self):
        return ARGUMENTS.gain


class OptionsObject(Net):
    def gain(self):
        return 3.0 if OPTIONS.loud else 1.0


class ThreadLocal(Net):
    def gain(self):
        return getattr(LOCAL, "gain", 1.0)


class Environment(Net):
    def gain(self):
        return float(os.environ.get("MODEL_GAIN", "1"))


CHANGES = {
    StartsNone: lambda patch: patch.setitem(globals(), "STARTS_NONE", 3.0),
    StartsEmpty: lambda patch: patch.setitem(STARTS_EMPTY, "gain", 3.0),
    Comprehension: lambda patch: patch.setitem(globals(), "IN_COMPREHENSION", 3.0),
    Property: lambda patch: patch.setitem(globals(), "IN_PROPERTY", 3.0),
    Static: lambda patch: patch.setitem(globals(), "IN_STATICMETHOD", 3.0),
    Dataclass: lambda patch: patch.setattr(SETTINGS, "gain", 3.0),
    Namespace: lambda patch: patch.setattr(ARGUMENTS, "gain", 3.0),
    OptionsObject: lambda patch: patch.setattr(OPTIONS, "loud", True),
    ThreadLocal: lambda patch: patch.setattr(LOCAL, "gain", 3.0, raising=False),
    Environment: lambda patch: patch.setenv("MODEL_GAIN", "3"),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_a_setting_outside_the_model_takes_effect(kind, monkeypatch):
    """I change a global setting that my model reads, between two calls."""
    fast, twin = pair(kind())
    agree(fast, twin)
    CHANGES[kind](monkeypatch)
    engine_answers(fast, twin)


def test_a_context_variable_takes_effect():
    """Each request sets a context variable that my model reads."""

    class Contextual(Net):
        def gain(self):
            return CONTEXT.get()

    fast, twin = pair(Contextual())
    agree(fast, twin)
    request = contextvars.copy_context()
    request.run(CONTEXT.set, 3.0)
    request.run(engine_answers, fast, twin)
    agree(fast, twin)


def test_a_class_attribute_with_a_setter_takes_effect():
    """My model has a method that changes a setting for the whole class."""

    class Shared(Net):
        level = 1.0

        def set_level(self, level):
            type(self).level = level

        def gain(self):
            return self.level

    fast, twin = pair(Shared())
    agree(fast, twin)
    fast.set_level(3.0)
    engine_answers(fast, twin)


def test_a_patched_attention_function_takes_effect(monkeypatch):
    """I put my own function in place of torch's attention after the warm-up, as SageAttention's users do."""

    class Attention(Net):
        def forward(self, x):
            return F.scaled_dot_product_attention(self.linear(x), x, x)

    fast, twin = pair(Attention())
    agree(fast, twin, shape=(1, 2, 4, 8))
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda q, k, v: (q @ k.mT).softmax(-1) @ v)
    engine_answers(fast, twin, shape=(1, 2, 4, 8))


def test_reloaded_code_takes_effect():
    """My notebook's autoreload gives a method new code, in place."""

    class Edited(Net):
        def forward(self, x):
            return self.linear(x)

    fast, twin = pair(Edited())
    agree(fast, twin)
    Edited.forward.__code__ = (lambda self, x: self.linear(x).tanh()).__code__
    engine_answers(fast, twin)


SCRIPT = """
import argparse, copy, torch, stepfold

parser = argparse.ArgumentParser()
parser.add_argument("--limit", type=float)
args = parser.parse_args()

class Clipped(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.clamp(-args.limit, args.limit))

torch.set_grad_enabled(False)
twin = Clipped(8, 8)
fast = stepfold.accelerate(copy.deepcopy(twin), backend="torch")
for x in [torch.zeros(2, 8), *5 * torch.randn(5, 2, 8)]:
    torch.testing.assert_close(fast(x), twin(x), rtol=1e-3, atol=1e-3)
"""


def test_an_earlier_run_with_other_options_leaves_no_trace(tmp_path):
    """I run my script twice, with another command-line option the second time."""
    (script := tmp_path / "script.py").write_text(SCRIPT)
    for limit in ("100", "1"):
        done = subprocess.run([sys.executable, script, "--limit", limit], capture_output=True, text=True, timeout=90)
        assert done.returncode == 0, f"--limit {limit}: {done.stderr[-500:]}"


# Weights and copies


@contextlib.contextmanager
def interrupted(after):
    """Press Ctrl-C as stepfold enters its `after`th function."""
    left, package = after, os.path.dirname(stepfold.__file__)

    def count(frame, event, _):
        nonlocal left
        left -= event == "call" and frame.f_code.co_filename.startswith(package)
        if left == 0:
            sys.setprofile(None)
            raise KeyboardInterrupt

    sys.setprofile(count)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        sys.setprofile(None)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_edit_survives_ctrl_c():
    """I edit a weight, interrupt the next call, and call again."""

    class Bounded(Net):
        def forward(self, x):
            return x @ self.linear.weight.sin()

    fast, twin = pair(Bounded())
    agree(fast, twin)
    for moment in sorted({int(1.25**power) for power in range(36)}):
        for model in (fast, twin):
            model.linear.weight.add_(0.1)
        x = torch.randn(2, 8)
        with interrupted(moment):
            fast(x)
        agree(fast, twin, calls=2)


def test_a_parameter_replaced_by_an_equal_one():
    """I replace a parameter with a copy of itself, and later edit the old one, then the new one."""
    fast, twin = pair(Net())
    agree(fast, twin)
    old = fast.linear.weight
    fast.linear.weight = nn.Parameter(old.clone())
    for edited in ([], [old], [fast.linear.weight, twin.linear.weight]):
        for weight in edited:
            weight.mul_(2)
        agree(fast, twin)


@pytest.mark.parametrize("duplicate", [copy.copy, nn.Module._replicate_for_data_parallel], ids=["copy", "replica"])
def test_a_shallow_copy_runs_its_own_layers(duplicate):
    """I make a shallow copy, as DataParallel does too, and give it another layer."""
    fast, twin = pair(Net())
    agree(fast, twin)
    layer, copies = nn.Linear(8, 8), [duplicate(fast), duplicate(twin)]
    for model in copies:
        model._modules = {"linear": layer}
    agree(*copies)
    agree(fast, twin)


# Random numbers


@pytest.mark.parametrize("generator", [np.random.default_rng, random.Random], ids=["numpy", "random"])
def test_a_model_draws_from_its_own_generator(generator):
    """My model has a seeded generator of its own, and now and then flips a sign."""

    class Flipping(Net):
        def gain(self):
            return -1.0 if self.generator.random() < 0.25 else 1.0

    model = Flipping()
    model.generator = generator(0)
    fast, twin = pair(model)
    agree(fast, twin, calls=30)
    engine_answers(fast, twin)


def test_a_seed_gives_the_same_noise():
    """I seed torch, and my model adds noise to a tensor that it has transposed, from a level of 0 upwards."""

    class Noisy(Net):
        def forward(self, x, level):
            y = self.linear(x).T.contiguous()
            return y + level * torch.randn_like(y)

    def request(model):
        torch.manual_seed(1)
        return [model(torch.randn(4, 8), level) for level in torch.linspace(0, 1, 4)]

    same(*map(request, pair(Noisy())))


# Arguments and numerics


def test_a_branch_on_the_type_of_a_number():
    """My model asks `type(scale) == float`, and the first scale that it gets is 1.0."""

    class Scaled(Net):
        def forward(self, x, scale):
            return self.linear(x) * scale if type(scale) == float else self.linear(x)  # noqa: E721

    fast, twin = pair(Scaled())
    for scale in (1.0, 0.5, 2.0):
        agree(fast, twin, scale, calls=3)


def test_forward_mode_derivatives():
    """I take a directional derivative of my model with dual tensors."""
    fast, twin = pair(nn.Linear(256, 256))
    agree(fast, twin, shape=(64, 256))
    x, direction = torch.randn(2, 64, 256)
    with forward_ad.dual_level():
        same(*(forward_ad.unpack_dual(model(forward_ad.make_dual(x, direction))).tangent for model in (fast, twin)))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_with_a_padding_mask():
    """I give nn.TransformerEncoder a padding mask, and average over all positions."""
    fast, twin = pair(nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1))
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    for x in torch.randn(3, 2, 5, 8):
        same(*(model(x, src_key_padding_mask=padding).mean(1) for model in (fast, twin)))


def test_a_picture_with_a_nan_gives_the_same_twice():
    """I send the same picture, with one NaN in it, twice, with good ones in between."""
    fast, twin = pair(nn.Conv2d(64, 64, 3, padding=1))
    picture = torch.randn(1, 64, 24, 24)
    picture[..., 9, 9] = math.nan
    for _ in range(2):
        agree(fast, twin, shape=(1, 64, 24, 24), calls=2)
        same(fast(picture), twin(picture))


@pytest.mark.retreats
def test_a_backend_that_wins_a_trial_is_checked_on_every_size(monkeypatch):
    """`auto` moves to a runtime that is faster, but has a bug at a size that I used earlier."""
    runtime = stepfold.backends.get("onnxruntime")

    def load_faulty(job, artifact, load=runtime.load):
        engine = load(job, artifact)
        return lambda *inputs: [y + (len(y) == 3) for y in engine(*inputs)]

    monkeypatch.setattr(runtime, "load", load_faulty)
    fast, twin = pair(Net(), "auto")
    for rows in (2, 3, 4):
        agree(fast, twin, shape=(rows, 8), calls=2)
    monkeypatch.setitem(stepfold.backends.BUILD_SECONDS, "onnxruntime", (0, 0))  # The trial is free,
    monkeypatch.setattr("stepfold.runtime.trials._MARGIN", math.inf)  # and the challenger wins it.
    agree(fast, twin, shape=(4, 8), calls=30)
    agree(fast, twin, shape=(3, 8))
