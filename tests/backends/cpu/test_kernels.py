"""The CPU kernels against ATen, on seeded random shapes and any number of threads."""

import random

import pytest
import torch
from helpers import error
from torch.nn import functional as F

from stepfold.backends.cpu import kernels
from stepfold.backends.cpu.kernels import attention, buffers, convolution, group_norm, layer_norm, linear
from stepfold.backends.cpu.kernels.winograd import SCHEMES

pytestmark = pytest.mark.skipif(not kernels.supported(), reason="this processor has neither AVX2 nor AVX-512")


@pytest.fixture(params=range(12))
def rng(request, monkeypatch):
    """Also divides the work for one to five threads, and fills new memory with NaN, so that reading it shows."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1 + request.param % 5)
    empty = buffers.empty
    monkeypatch.setattr(buffers, "empty", lambda shape: empty(shape).fill_(torch.nan))
    torch.manual_seed(request.param)
    return random.Random(request.param)


@pytest.mark.parametrize("index", range(len(SCHEMES)))
def test_convolution(rng, index):
    scheme = SCHEMES[index]
    batch, channels, outputs = rng.randint(1, 3), 16 * rng.randint(1, 7), 16 * rng.randint(1, 9)
    x = torch.randn(batch, channels, *(rng.choice([3, 4, 5, 11, 37]) for _ in range(2)))
    stride, padding = rng.randint(1, 2) if index == 0 else 1, 1 if scheme.upsamples else rng.randint(0, 2)
    weight, bias = torch.randn(outputs, channels, 3, 3), torch.randn(outputs)
    source = F.silu(F.group_norm(x, 4))
    source = F.interpolate(source, scale_factor=2.0) if scheme.upsamples else source
    expected = F.conv2d(source, weight, bias, stride, padding)
    addend, norm = torch.randn_like(expected), group_norm.measure(group_norm.channels_last(x), 4, None, None, 1e-5)
    for stored, kernel in ((False, weight), (True, convolution.store_kernels(weight, index))):
        actual = convolution.convolve(
            x, kernel, bias, expected.shape, index, stored, stride, (padding,) * 2, norm, True, addend
        )
        assert error(actual, expected + addend) < 2e-5


def test_linear(rng):
    rows, depth, width = rng.choice([1, 5, 7, 64, 300, 1100]), 16 * rng.randint(1, 70), 16 * rng.randint(1, 13)
    x, weight, bias = torch.randn(2, rows, depth + 3)[..., 3:], torch.randn(width, depth) / 9, torch.randn(width)
    factor, addend = torch.randn(2, 1, width), torch.randn(2, width, rows).transpose(1, 2)
    activations = {
        "none": lambda y: y,
        "silu": F.silu,
        "gelu": F.gelu,
        "gelu_tanh": lambda y: F.gelu(y, approximate="tanh"),
    }
    for name, activation in activations.items():
        expected = activation(F.linear(x, weight, bias)) * factor + addend
        for kernel in (weight, linear.pack(weight)):
            assert error(linear.linear(x, kernel, bias, width, name, factor, addend), expected) < 2e-6


def test_strassen_keeps_every_row_accurate_beside_outliers(rng):
    rows, depth, width = rng.choice([192, 193, 333, 600, 1111]), 32 * rng.randint(16, 40), 128 * rng.randint(4, 6)
    x, weight = torch.randn(rows, depth), torch.randn(width, depth)
    x[rng.randrange(rows)] *= rng.choice([1, 1, 1e5, 1e-5])
    actual, expected = linear.linear(x, linear.pack(weight), None, width, halve=True), F.linear(x, weight)
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < 5e-6


@pytest.mark.parametrize("fill", [None, False, -torch.inf, -10000.0, torch.finfo(torch.float32).min])
def test_attention_with_masks_and_repeated_keys(rng, fill):
    queries, keys, depth, width = rng.randint(1, 150), rng.randint(2, 250), rng.choice([8, 40, 88]), rng.choice([5, 64])
    query, key, value = (
        torch.randn(2, queries, 4, depth),
        torch.randn(2, keys, 2, depth),
        torch.randn(2, keys, 2, width),
    )
    key[:, keys // 3 :] = key[:, -1:]
    query, key, value = (item.transpose(1, 2) for item in (query, key, value))
    mask = None
    if fill is not None:
        mask = torch.rand(2, 1, 1, keys) < 0.7
        mask[1] &= rng.random() < 0.5 or fill == -10000  # Sometimes nothing is left.
        mask = mask if fill is False else torch.zeros(mask.shape).masked_fill(~mask, fill)
    expected = F.scaled_dot_product_attention(query, key, value, mask, scale=0.3, enable_gqa=True)
    assert error(attention.attend(query, key, value, mask, 0.3, True), expected) < 5e-6


def test_a_large_score_outweighs_a_finite_mask():
    query, key, value = torch.full((1, 1, 4, 16), 40.0), torch.zeros(1, 1, 2, 16), torch.randn(1, 1, 2, 16)
    key[:, :, 1] = 40
    actual = attention.attend(query, key, value, torch.tensor([0.0, -10000.0]), 1.0, True)
    assert error(actual, value[:, :, 1:].expand(1, 1, 4, 16)) < 1e-6


def test_norms_far_from_zero(rng):
    x = torch.randn(2, 48, rng.randint(1, 40), rng.randint(2, 40)) + rng.choice([0, 100])
    weight, bias, last = torch.randn(48), torch.randn(48), group_norm.channels_last(x)
    expected = F.group_norm(x.double(), 6, weight.double(), bias.double()).float()
    assert error(group_norm.apply(last, group_norm.measure(last, 6, weight, bias, 1e-5)), expected) < 2e-5
    rows = x.transpose(1, 3)
    assert error(layer_norm.layer_norm(rows, weight, bias, 1e-5), F.layer_norm(rows, (48,), weight, bias)) < 3e-5


def test_a_buffer_is_reused_only_once_nothing_refers_to_it():
    buffers.trim(generous=False)
    view = buffers.empty((3, 2**20 + 1))[1:]
    start = view.untyped_storage().data_ptr()
    other = buffers.empty((3, 2**20 + 1))
    assert other.data_ptr() != start
    del view
    assert buffers.empty((3, 2**20 + 1)).data_ptr() == start
