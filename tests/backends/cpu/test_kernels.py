"""The CPU kernels against ATen, on seeded random shapes and any number of threads."""

import math

import pytest
import torch
from helpers import UNUSUAL, error, same
from torch.nn import functional as F

from stepfold.backends.cpu import kernels
from stepfold.backends.cpu.kernels import attention, buffers, convolution, group_norm, layer_norm, linear, tiles
from stepfold.backends.cpu.kernels.winograd import SCHEMES

pytestmark = pytest.mark.skipif(not kernels.supported(), reason="this processor has neither AVX2 nor AVX-512")


def both_ways(x, weight, index, padding=1, **settings):
    """Convolve with the layer's own kernels and with stored ones. Yield each result, and its share of direct tiles."""
    scheme = SCHEMES[index]
    sides = [side * (1 + scheme.upsamples) + 2 * padding - 2 for side in x.shape[2:]]
    shape = (len(x), len(weight), *sides)
    for stored, kernel in ((False, weight), (True, tiles.store_kernels(weight, index))):
        direct = torch.empty(len(x), *(-(-side // scheme.tile) for side in sides))
        out = convolution.convolve(x, kernel, None, shape, index, stored, 1, (padding,) * 2, direct=direct, **settings)
        yield out, direct.mean()


@pytest.mark.parametrize("index", range(len(SCHEMES)))
def test_no_data_spoils_only_the_windows_that_read_it(rng, index):
    channels, outputs, upsamples = 16 * rng.randint(1, 6), 16 * rng.randint(1, 6), SCHEMES[index].upsamples
    padding, weight = 1 if upsamples else rng.randint(0, 2), torch.randn(outputs, channels, 3, 3) / 3 / channels**0.5
    weight[:, :, rng.randrange(3), rng.randrange(3)] *= rng.randrange(2)  # as in a masked convolution
    for value in UNUSUAL:
        x = torch.randn(2, channels, rng.randint(5, 14), rng.randint(5, 14)) * rng.choice([1, 1, 0])
        top, left, side = rng.randrange(x.shape[2]), rng.randrange(x.shape[3]), rng.choice([1, 1, 7])
        x[1, rng.choice([slice(None), rng.randrange(channels)]), top : top + side, left : left + side] = value
        norm, activate, source = rng.choice([None, torch.rand(2, 2, channels) + 0.5]), rng.random() < 0.5, x
        if norm is not None:
            source = x * norm[:, 0, :, None, None] + norm[:, 1, :, None, None]
        source = F.interpolate(F.silu(source) if activate else source, scale_factor=1.0 + upsamples)
        expected = F.conv2d(source.double(), weight.double(), padding=padding).float()
        # A tap that is restored from stored kernels has the rounding of its larger neighbours.
        size = F.conv2d(source.abs(), weight.abs() + 1e-3 * (weight != 0), padding=padding)
        addend = torch.randn_like(expected)
        for actual, direct in both_ways(x, weight, index, padding, norm=norm, activate=activate, addend=addend):
            same(actual, expected + addend, size)
            assert direct <= 0.5


@pytest.mark.parametrize("index", range(1, len(SCHEMES)))
def test_ordinary_pictures_have_no_direct_tiles(index):
    x, weight = torch.randn(1, 32, 20, 23), torch.randn(16, 32, 3, 3)
    dark = torch.where(torch.arange(23) < 9, x / 255, x)
    for picture in (x, 1e4 * x, 1e-6 * x, x + 100, 0 * x, (x - 1).relu(), F.pad(x, (7, 7, 7, 7)), dark):
        assert not any(direct for _, direct in both_ways(picture, weight, index))
    x[0, 0, 7, 7] = -9999
    assert all(0 < direct < 0.3 for _, direct in both_ways(x, weight, index))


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
    for stored, kernel in ((False, weight), (True, tiles.store_kernels(weight, index))):
        actual = convolution.convolve(
            x, kernel, bias, expected.shape, index, stored, stride, (padding,) * 2, norm, True, addend
        )
        assert error(actual, expected + addend) < 2e-5


def test_upsampled_tiles_need_fewer_products():
    assert [scheme.points for scheme in SCHEMES if scheme.upsamples] == [25, 49]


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


@pytest.mark.parametrize("value", UNUSUAL)
def test_strassen_keeps_unusual_values_in_their_rows_and_columns(rng, value):
    x, weight = torch.randn(rng.choice([192, 193]), 512), torch.randn(512, 512) / 23
    row, column, feature = rng.randrange(96), rng.randrange(512), rng.randrange(512)
    match rng.randrange(5):
        case 0:
            x[row, feature] = value
        case 1:  # These two rows are paired, and equally large.
            x[[row, row + 96], feature] = value
        case 2:
            x[:, feature], weight[::2, feature] = value, 0
        case 3:
            weight[column, feature] = value
        case 4:
            weight[column] *= value
    actual = linear.linear(x, linear.pack(weight), None, 512, halve=True)
    same(actual, F.linear(x, weight), F.linear(x.abs(), weight.abs()), 1e-4)


def test_strassen_does_ordinary_products_itself():
    x, weight = torch.randn(192, 512).relu(), linear.pack(torch.randn(512, 512) * torch.rand(512, 1).add(0.1))
    differs = linear.linear(x, weight, None, 512, halve=True) != linear.linear(x, weight, None, 512)
    assert differs.any(0).all()


@pytest.mark.parametrize("name", ["relu", "silu", "gelu", "gelu_tanh"])
def test_activations_of_any_size(name):
    sizes = torch.cat([torch.logspace(-3, 38, 200), torch.arange(70.0, 100)])
    x = torch.cat([sizes, -sizes, torch.tensor(UNUSUAL)])[:, None]
    expected = F.gelu(x, approximate="tanh") if name == "gelu_tanh" else getattr(F, name)(x)
    if name == "gelu":  # For infinity, ATen gives NaN or infinity according to the tensor's layout.
        expected[x == math.inf] = math.nan
    same(linear.linear(x, linear.pack(torch.ones(16, 1)), None, 16, name)[:, :1], expected, limit=1e-6)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e30])
@pytest.mark.parametrize("place", ["query", "key", "every key", "value", "mask"])
def test_attention_with_unusual_values(rng, place, value):
    keys, depth, width = rng.choice([20, 110]), rng.choice([8, 40]), rng.choice([5, 24])
    query, key, values = (torch.randn(2, 2, *shape) for shape in ((35, depth), (keys, depth), (keys, width)))
    key[:, :, keys // 2 :] = key[:, :, -1:]
    mask = torch.zeros(2, 1, 1, keys)
    mask[..., :: rng.choice([1, 2, 2, keys])] = rng.choice([-math.inf, -math.inf, -1e9])
    token = rng.choice([0, 1, keys - 2, keys - 1])
    tensor, where = {
        "query": (query, (1, 1, 3, -1)),
        "key": (key, (1, 1, token, -1)),
        "every key": (key, (1, 1, slice(None), 0)),
        "value": (values, (1, 1, token, -1)),
        "mask": (mask, (1, 0, 0, token)),
    }[place]
    tensor[where] = value
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = F.scaled_dot_product_attention(query, key, values, mask, scale=0.25)
    same(attention.attend(query, key, values, mask, 0.25, True), expected)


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


def test_flat_rows_and_groups_become_the_bias(rng):
    channels = 48 * rng.randint(1, 16)
    weight, bias, levels = torch.randn(channels), torch.randn(channels), torch.randn(8) * torch.logspace(0, 14, 8)
    x = group_norm.channels_last(levels.view(8, 1, 1, 1).repeat(1, channels, rng.randint(1, 20), 9))
    same(group_norm.apply(x, group_norm.measure(x, 6, weight, bias, 1e-6)), bias[:, None, None].expand_as(x), 0, 1e-6)
    same(layer_norm.layer_norm(x[:, :, 0, 0], weight, bias, 1e-6), bias.expand(8, -1), 0, 1e-6)


def test_norms_of_small_differences_on_a_large_offset(rng):
    x = group_norm.channels_last(torch.randn(2, 48, 15, 16) + rng.choice([-9999, 1e6]))
    rows, exact = x.permute(0, 2, 3, 1), F.group_norm(x.double().contiguous(), 6).float()
    same(layer_norm.layer_norm(rows, None, None, 1e-5), F.layer_norm(rows.double(), (48,)).float(), 0, 1e-5)
    assert error(group_norm.apply(x, group_norm.measure(x, 6, None, None, 1e-5)), exact) < 1e-7 * x.abs().max()


@pytest.mark.parametrize("value", UNUSUAL)
def test_an_unusual_value_stays_in_its_row_or_group(rng, value):
    x = torch.randn(2, 48, 12, 13)
    x[1, rng.choice([0, 13]), rng.choice([0, 11]), rng.choice([0, 5])] = value
    last, rows = group_norm.channels_last(x), x.transpose(1, 3)
    groups, layers = F.group_norm(x, 6), F.layer_norm(rows, (48,))
    if value == 1e30:  # Where squares overflow, ATen gives zeros or NaN according to the place of the outlier.
        groups, layers = groups.nan_to_num(), layers.nan_to_num()
    same(group_norm.apply(last, group_norm.measure(last, 6, None, None, 1e-5)), groups)
    same(layer_norm.layer_norm(rows, None, None, 1e-5), layers)


def test_a_buffer_is_reused_only_once_nothing_refers_to_it():
    buffers.trim(generous=False)
    view = buffers.empty((3, 2**20 + 1))[1:]
    start = view.untyped_storage().data_ptr()
    other = buffers.empty((3, 2**20 + 1))
    assert other.data_ptr() != start
    del view
    assert buffers.empty((3, 2**20 + 1)).data_ptr() == start
