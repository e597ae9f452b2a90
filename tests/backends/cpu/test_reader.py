"""Products that read their weights in place give the library's own values, bit for bit."""

import random

import pytest
import torch
from helpers import error
from packing import packed
from torch.nn import functional as F

from stepfold.backends.cpu import kernels
from stepfold.backends.cpu.kernels.epilogue import aligned
from stepfold.backends.cpu.kernels.linear import linear, to_pairs
from stepfold.backends.cpu.kernels.simd import MULTIPLIES_PAIRS
from stepfold.graph.layouts import LAYOUTS
from stepfold.graph.packed import unpack

pytestmark = pytest.mark.skipif(not kernels.supported(), reason="this processor has neither AVX2 nor AVX-512")


def as_read(given, pairs):
    """Multiply the identity matrix by a packed weight."""
    data, scale, *packing = given
    outputs, inputs = packing[1]
    x = torch.eye(inputs, dtype=torch.bfloat16 if pairs else torch.float32)
    return linear(x, data, None, -(-outputs // 16) * 16, packing=tuple(packing), scale=scale).t()[:outputs]


@pytest.mark.parametrize("kind", LAYOUTS)
def test_every_layout(kind):
    given = packed(kind, 83, 768)
    assert torch.equal(as_read(given, False), unpack(*given))


@pytest.mark.parametrize(
    ("kind", "compute", "dtype", "scales"),
    [
        ("Q4_K", torch.float16, torch.bfloat16, None),
        ("Q5_1", torch.bfloat16, torch.float32, None),
        ("int8", torch.float32, torch.float16, "one"),
        ("float8_e4m3fn", torch.bfloat16, torch.bfloat16, None),
        ("nf4", torch.bfloat16, torch.bfloat16, 64),
    ],
)
def test_other_roundings(kind, compute, dtype, scales):
    given = packed(kind, 96, 256, dtype, compute=compute, scales=scales)
    assert torch.equal(as_read(given, MULTIPLIES_PAIRS and dtype is torch.bfloat16), unpack(*given).float())


def test_a_nan_in_fp8_stays_one():
    data, *rest = packed("float8_e4m3fn", 16, 32)
    data.view(torch.uint8)[3, 5] = 0xFF
    assert as_read((data, *rest), False).isnan().any(1).tolist() == [i == 3 for i in range(16)]


@pytest.mark.parametrize("seed", range(6))
def test_half_weights_with_any_strides(seed, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1 + seed % 3)
    rng, dtype = random.Random(seed), (torch.bfloat16, torch.float16)[seed % 2]
    rows, depth, width = rng.choice([1, 7, 70, 1100]), 32 * rng.randint(1, 40), 16 * rng.randint(1, 13)
    x, bias = torch.randn(rows, depth).bfloat16().float(), torch.randn(width)
    wider = torch.randn(width, depth + 3).to(dtype)
    inputs = [x] + [to_pairs(x), F.pad(x.bfloat16(), (1, 0))[:, 1:]] * (MULTIPLIES_PAIRS and dtype is torch.bfloat16)
    for weight in (wider[:, 3:], wider[:, 3:].contiguous(), wider.t().contiguous().t()[:, 3:]):
        for given in inputs:
            assert error(linear(given, weight, bias, width), F.linear(x, weight.float(), bias)) < 2e-6


@pytest.mark.parametrize("rows", [193, 600])
def test_strassen_on_a_packed_weight(rows):
    x, (data, _, *packing) = torch.randn(rows, 1536), (given := packed("Q4_K", 512, 1536))
    actual, plain = (linear(x, data, None, 512, halve=halve, packing=tuple(packing)) for halve in (True, False))
    assert error(actual, F.linear(x, unpack(*given))) < 2e-6
    assert (actual != plain).any(0).all()


def test_a_weight_and_a_bias_that_start_between_floats():
    x, weight, bias = torch.randn(5, 64), torch.randn(32, 64), torch.randn(32)
    odd = [
        torch.frombuffer(bytearray(2) + item.numpy().tobytes(), dtype=item.dtype, offset=2) for item in (weight, bias)
    ]
    assert error(linear(x, odd[0].view(32, 64), aligned(odd[1]), 32), F.linear(x, weight, bias)) < 2e-6
