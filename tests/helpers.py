"""Small models, and the comparison that every engine test makes."""

import copy
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import stepfold

ROOT = Path(__file__).parents[1]
UNUSUAL = (math.nan, math.inf, -math.inf, -9999.0, 1e6, -1e9, 1e30)


class Denoiser(nn.Module):
    """Has work for each part: a time embedding, keys and values of a prompt, and the step."""

    def __init__(self, width=16):
        super().__init__()
        self.time = nn.Linear(width, width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.register_buffer("frequencies", torch.rand(width), persistent=False)

    def forward(self, x, t, prompt, scale=1.0):
        hidden = x + self.time(torch.sin(t * self.frequencies))
        attended = F.scaled_dot_product_attention(self.query(hidden), self.key(prompt), self.value(prompt))
        return x + self.out(attended) * scale


class Function(nn.Module):
    """A linear layer, and whatever `body(self, ...)` does with it."""

    def __init__(self, body, **attributes):
        super().__init__()
        self.layer, self.body = nn.Linear(8, 8), body
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


def slow(*values):
    """Mark one case of a test as left out by default."""
    return pytest.param(*values, marks=pytest.mark.slow)


def pair(module, **options):
    """Return the module accelerated, and an untouched copy."""
    reference = copy.deepcopy(module.eval())
    return stepfold.accelerate(module, **{"strict": True, "progress": False} | options), reference


def sample(model, seed, steps=4, tokens=5, rows=6, device="cpu", dtype=torch.float32):
    """One request to a Denoiser."""
    generator = torch.Generator().manual_seed(seed)
    x, prompt = (torch.randn(2, n, 16, generator=generator).to(device, dtype) for n in (rows, tokens))
    for t in range(steps):
        x = model(x, torch.tensor(t, device=device), prompt)
    return x


def only(target):
    (stage,) = stepfold.report(target).stages
    return stage


def stages(target):
    return {stage.name: stage for stage in stepfold.report(target).stages}


def error(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return float((actual.double() - expected.double()).norm() / expected.double().norm().clamp_min(1e-30))


def same(actual, expected, size=0.0, limit=3e-4):
    """NaNs and infinities must match, and the rest be within the rounding of terms of this size."""
    finite = expected.isfinite()
    torch.testing.assert_close(actual[~finite], expected[~finite], equal_nan=True)
    assert torch.where(finite, (actual - expected).abs() / (1 + expected.abs() + size), 0).max() <= limit


def agree(fast, reference, request, limit=1e-4):
    """Assert that a request gives the reference's result, and that engines answered all of its calls."""
    before = stages(fast)
    actual = request(fast)
    assert error(actual, request(reference)) <= limit
    after = stages(fast)
    assert sum(s.engine_calls for s in after.values()) > sum(s.engine_calls for s in before.values())
    for name, stage in after.items():
        assert stage.eager_calls == (before[name].eager_calls if name in before else 0), (name, stage.reason)
    return actual


def python(code, **environment):
    """Run code in a new process that can import the tests' modules, and return what it prints."""
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")} | environment
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
