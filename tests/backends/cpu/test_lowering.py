"""Models reach the CPU kernels through `accelerate`. Each test fails unless its kernels really ran."""

import math
import random

import pytest
import torch
from formulas import Formula, rewrite
from helpers import error, only, pair
from torch import nn
from torch.nn import functional as F

from stepfold.backends.cpu import kernels
from stepfold.backends.cpu.lowering import sharing
from stepfold.base import machine

SEEDS = range(6)
pytestmark = pytest.mark.skipif(not kernels.supported(), reason="this processor has neither AVX2 nor AVX-512")


def ran(launches, **expected):
    assert {name: launches[name] for name in expected} == expected
    launches.clear()


@pytest.mark.parametrize("seed", SEEDS)
def test_convolution_with_norm_upsampling_and_residual(seed, launches):
    rng = random.Random(seed)
    batch, channels, outputs = rng.randint(1, 3), 16 * rng.randint(2, 5), rng.choice([35, 48, 80])
    x = torch.randn(batch, channels, rng.randint(17, 30), rng.randint(17, 30)) + 30 * (seed % 2)

    def block(x, gamma, w, bias, skip, up, down, embedding):
        hidden = F.conv2d(F.silu(F.group_norm(x, 8, gamma, gamma)), w, bias, padding=1) + embedding
        hidden = F.conv2d(F.interpolate(hidden, scale_factor=2.0), up, padding=1)
        return F.conv2d(F.pad(hidden, (0, 1, 0, 1)), down, stride=2) + F.conv2d(x, skip) * 0.01

    square = (outputs, outputs, 3, 3)
    shapes = (
        (channels,),
        (outputs, channels, 3, 3),
        (outputs,),
        (outputs, channels, 1, 1),
        square,
        square,
        (batch, outputs, 1, 1),
    )
    passes = rewrite(Formula(block, *shapes), x, memory="low" if seed % 3 == 0 else "default")
    assert (passes["winograd"], passes["upsample"], passes["norms"]) == (2, 1, 1)
    ran(launches, convolve=3, winograd=2, upsample=1, combine_runs=1)


def test_near_misses_of_the_convolution_passes(launches):
    x, shape = torch.randn(1, 32, 24, 24), (32, 32, 3, 3)
    for function, absent in (
        (lambda x, w: F.conv2d(x, w, dilation=2), "convolution"),
        (lambda x, w: F.conv2d(x.repeat(1, 2, 1, 1), w, groups=2), "convolution"),
        (lambda x, w: F.conv2d(F.interpolate(x, scale_factor=2.0, mode="bilinear"), w, padding=1), "upsample"),
        (lambda x, w: F.conv2d(F.interpolate(x, scale_factor=2.03), w, padding=1), "upsample"),
        (lambda x, w: F.conv2d(F.pad(x, (1, 1, 1, 1), mode="circular"), w) + x[:, :, :1], "epilogue"),
    ):
        assert absent not in rewrite(Formula(function, shape), x)
        ran(launches, convolve=absent != "convolution", upsample=0)


@pytest.mark.parametrize("seed", SEEDS)
def test_transformer_block(seed, launches):
    rng = random.Random(seed)
    batch, tokens, width = rng.randint(1, 2), rng.choice([9, 13]) if seed % 2 else rng.randint(200, 260), 512

    def block(x, scale, q, k, v, gated, bias, out):
        hidden = F.layer_norm(x, (width,)) * (1 + scale) + scale
        heads = [F.linear(hidden, w).unflatten(-1, (4, -1)).transpose(1, 2) for w in (q, k, v)]
        hidden = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2) + hidden
        value, gate = F.linear(hidden, gated, bias).chunk(2, dim=-1)
        return x + scale * F.linear(value * F.gelu(gate, approximate="tanh" if seed % 3 else "none"), out)

    shapes = *[(width, width)] * 3, (2 * width, width), (2 * width,), (width, width)
    passes = rewrite(Formula(block, *shapes), torch.randn(batch, tokens, width), torch.randn(batch, 1, width))
    assert passes["epilogue"] == 7
    assert launches["strassen"] == passes.get("strassen", 0)
    assert seed % 2 or (passes["strassen"], passes["attention"]) == (4 if batch * tokens <= 512 else 6, 1)
    assert passes.get("fuse_projections") == (3 if batch * tokens <= 512 else None)
    ran(launches, layer_norm=1, linear=4 if batch * tokens <= 512 else 6, attend=1 - seed % 2)


@pytest.mark.parametrize("equal", [True, False])
def test_share_batch(equal, monkeypatch, launches):
    batches = []
    monkeypatch.setattr(
        sharing,
        "_once_if_equal",
        lambda run, *tensors, once=sharing._once_if_equal: once(
            lambda *t: batches.append(len(t[0])) or run(*t), *tensors
        ),
    )
    x = torch.randn(1, 8, 512, 32).repeat(2, 1, 1, 1)
    x[1, 7, 511, 31] += 0 if equal else 1
    assert rewrite(Formula(lambda x, w: F.scaled_dot_product_attention(x, x * w, x), (32,)), x)["share_batch"] == 1
    assert batches == [1 if equal else 2]
    ran(launches, attend=1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("read_again", [False, True])
def test_a_relu_joins_the_convolution_and_the_residual_before_it(seed, read_again, launches):
    def bottleneck(x, narrow, middle, widen):
        summed = F.conv2d(F.conv2d(F.conv2d(x, narrow).relu(), middle, padding=1).relu(), widen) + x
        return summed.relu() - summed if read_again else summed.relu()

    torch.manual_seed(seed)
    model = Formula(bottleneck, (64, 128, 1, 1), (64, 64, 3, 3), (128, 64, 1, 1))
    assert rewrite(model, torch.randn(1 + seed, 128, 13, 14 + seed))["epilogue"] == (2 if read_again else 4)
    ran(launches, winograd=1, linear=2)


def test_a_layer_that_runs_many_times_is_packed_once_within_the_budget(monkeypatch, launches):
    def loop(x, weight):
        for _ in range(6):
            x = F.linear(x, weight).tanh()
        return x

    module = Formula(loop, (512, 512))
    monkeypatch.setitem(machine.FLOORS, "high", 2**21)
    fast, reference = pair(module, backend="torch", memory="high")
    x = torch.randn(18, 512)
    assert error(fast(x), reference(x)) < 2e-5
    assert 2**20 <= only(fast).extra_bytes < 1.2 * 2**20
    assert only(fast).passes["linear"] == 6
    ran(launches, linear=6)


def agree_on(module, ordinary, unusual, launches, **expected):
    """Build on ordinary data, then have the kernels answer for the unusual."""
    fast, reference = pair(module, backend="torch")
    for _ in range(3):
        fast(ordinary)
    launches.clear()
    torch.testing.assert_close(fast(unusual), reference(unusual), rtol=1e-3, atol=1e-3, equal_nan=True)
    ran(launches, **expected)
    assert only(fast).eager_calls == 0


def in_range(y):
    """The runtime hands a call whose result is not finite to the original, which would hide the kernel's answer."""
    return torch.where(y.abs() < 100, y, 0)


@pytest.mark.parametrize("value", [math.nan, math.inf, -1e9])
def test_a_no_data_pixel_spoils_only_its_neighbours(value, launches):
    ordinary, unusual = torch.randn(2, 1, 64, 24, 24)
    unusual[..., 9, 9] = value
    module = Formula(lambda x, w: in_range(F.conv2d(x, w, padding=1)), (40, 64, 3, 3))
    agree_on(module, ordinary, unusual, launches, winograd=1)


def test_padded_channels_add_nothing_beside_an_infinity(launches):
    ordinary, unusual = torch.randn(2, 1, 35, 24, 24)
    unusual[0, 34, 9, 9] = math.inf
    module = Formula(lambda x, w: in_range(F.conv2d(x, w, padding=1).clamp(-9, 9)), (35, 35, 3, 3))
    agree_on(module, ordinary, unusual, launches, winograd=1)


def test_flat_rows_survive_layer_norm(launches):
    module, flat = nn.Sequential(nn.LayerNorm(768), nn.Linear(768, 768)), torch.linspace(900, 1100, 16)
    agree_on(module, torch.randn(16, 768), flat[:, None].repeat(1, 768), launches, layer_norm=1, linear=1)


def test_a_nan_stays_in_its_row_of_a_large_product(launches):
    ordinary, unusual = torch.randn(2, 256, 512)
    unusual[3, 5] = math.nan
    agree_on(Formula(lambda x, w: in_range(F.linear(x, w)), (512, 512)), ordinary, unusual, launches, strassen=1)
