"""The kernels for videos against ATen, on seeded random shapes and any number of threads."""

import pytest
import torch
from helpers import UNUSUAL, error, same
from torch.nn import functional as F

from stepfold.backends.cpu import kernels
from stepfold.backends.cpu.kernels import clips, layout, tiles, video
from stepfold.backends.cpu.kernels.pixel_norm import DIVISORS, normalise, normalise_directly
from stepfold.backends.cpu.kernels.reader import FLOATS
from stepfold.backends.cpu.kernels.winograd import IN_SPACE, IN_TIME

pytestmark = pytest.mark.skipif(not kernels.supported(), reason="this processor has neither AVX2 nor AVX-512")


@pytest.fixture
def boxes(monkeypatch):
    """The ranges of frames, rows and columns that were left to ATen."""
    found, directly = [], video.convolve_directly
    monkeypatch.setattr(video, "convolve_directly", lambda *args: found.append(args[-3:]) or directly(*args))
    return found


def every_way(pieces, frames, weight, index, time, stride=(1, 1), padding=1, edges="zeros"):
    """Yield the kernel's result, ATen's, and the size of its terms, for each way of holding the weight."""
    x = torch.stack(
        [
            pieces[item[0]][:, :, item[1]] if item else pieces[0].new_zeros(()).expand_as(pieces[0][:, :, 0])
            for item in frames
        ],
        2,
    )
    x = F.interpolate(x, scale_factor=(1.0, 2.0, 2.0)) if IN_SPACE[index].upsamples else x
    x, bias = F.pad(x, (*[padding] * 4, 0, 0), "constant" if edges == "zeros" else edges), torch.randn(len(weight))
    expected = F.conv3d(x, weight, bias, (*stride, stride[1]))
    size = F.conv3d(x.abs(), weight.abs() + 1e-3 * (weight != 0), None, (*stride, stride[1]))
    addend, geometry = torch.randn_like(expected), (expected.shape, tuple(frames), stride, (padding, padding), edges)
    for stored, at_once in ((False, False), (False, True), (True, False)):
        kernel = tiles.store_kernels(weight, index, time) if stored else weight
        actual = video.convolve_frames(pieces, kernel, bias, *geometry, index, time, stored, at_once, addend)
        yield actual, expected + addend, size


def random_weight(rng, channels, index, time):
    size = IN_SPACE[index].size
    return torch.randn(16 * rng.randint(1, 6), channels, IN_TIME[time].size, size, size) / (27 * channels) ** 0.5


@pytest.mark.parametrize("time", range(len(IN_TIME)))
def test_convolution_of_frames_from_anywhere(rng, time, boxes):
    index, batch, channels = rng.randrange(len(IN_SPACE)), rng.randint(1, 2), 16 * rng.randint(1, 3)
    scheme, sides = IN_SPACE[index], [rng.choice([3, 4, 5, 11, 30]) for _ in range(2)]
    pieces = [torch.randn(batch, channels, rng.randint(1, 4), *sides) for _ in range(2)]
    pieces[1] = layout.copy(pieces[1], 1)[:, :, rng.randint(0, 1) - pieces[1].shape[2] :]
    frames = [(i, t) for i, piece in enumerate(pieces) for t in range(piece.shape[2]) for _ in range(rng.randint(1, 2))]
    frames = [rng.choice([None, frames[0]])] * 2 + frames
    stride = [rng.randint(1, 2) if item.tile == 1 else 1 for item in (IN_TIME[time], scheme)]
    padding, edges = 1 if scheme.upsamples else rng.randint(0, 2), rng.choice(video.EDGES[: 3 - scheme.upsamples])
    weight = random_weight(rng, channels, index, time)
    for actual, expected, _ in every_way(pieces, frames, weight, index, time, tuple(stride), padding, edges):
        assert error(actual, expected) < 2e-5
    assert not boxes


@pytest.mark.parametrize("value", UNUSUAL)
def test_no_data_spoils_only_the_windows_that_read_it(rng, value, boxes):
    index, time = rng.choice([1, 2, 4, 6]), rng.randrange(len(IN_TIME))
    x, weight = torch.randn(2, 16, 6, 9, 10) * rng.choice([1, 1, 0]), random_weight(rng, 16, index, time)
    weight[:, :, rng.randrange(weight.shape[2])] *= rng.randrange(2)  # as when a model of pictures is inflated
    pixels = rng.choice([(rng.randrange(9), rng.randrange(10)), ()])
    x[1, rng.choice([slice(None), 3]), rng.randrange(6), *pixels] = value
    for actual, expected, size in every_way([x], [None, *((0, t) for t in range(6))], weight, index, time):
        same(actual, expected, size)
    assert not pixels or all(len(rows) <= 8 for _, rows, _ in boxes)


@pytest.mark.parametrize("index", [2, 6])
def test_ordinary_videos_have_no_direct_tiles(index, boxes):
    x, frames = torch.randn(1, 16, 5, 12, 13), [None, None, *((0, t) for t in range(5))]
    still, fading = x[:, :, :1].repeat(1, 1, 5, 1, 1), x * torch.tensor([0, 1 / 255, 0.1, 0.5, 1])[:, None, None]
    still[:, :, 3, 5, 5] += 1
    weight = torch.randn(16, 16, 3, *[IN_SPACE[index].size] * 2)
    for clip in (x, 1e4 * x, 1e-6 * x, x + 100, 0 * x, still, fading):
        assert list(every_way([clip], frames, weight, index, 4, padding=int(index == 2))) and not boxes


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_half_weights_are_read_in_place(dtype):
    x, weight = torch.randn(1, 48, 4, 6, 7), torch.randn(32, 48, 3, 3, 3).to(dtype)
    x[0, 0, 0, 0, 0], frames = 1e9, tuple((0, t) for t in range(4))
    expected = F.conv3d(x, weight.float(), padding=(0, 1, 1))
    for kernel, stored in ((weight, False), (tiles.store_kernels(weight, 1, 2), True)):
        actual = video.convolve_frames([x], kernel, None, expected.shape, frames, (1, 1), (1, 1), "zeros", 1, 2, stored)
        same(actual, expected, limit=1e-3)


def test_planes_that_meet_only_zeros_or_repeats_vanish():
    def planes(frames, time=4):
        return sum(clip.planes.bit_count() for clip in clips.cut_clips(tuple(frames), 1, time))

    assert planes([(0, 0), (0, 0), *((0, t) for t in range(9))]) == 13
    assert planes([None, None, (0, 0)]) == 1
    assert planes([(0, t // 2) for t in range(1, 11)], 5) == 10


def test_norms_of_pixels(rng):
    batch, channels, axis = rng.randint(1, 2), 16 * rng.randint(1, 7), rng.choice([1, 4])
    x = torch.randn(batch, channels, 3, rng.randint(1, 20), rng.randint(2, 20)).movedim(1, axis)
    x = rng.choice([x, layout.copy(x, axis)]).movedim(axis, 1)[:, :, 1:].movedim(1, axis)
    x.movedim(axis, 1)[0, :, 0, 0, 0], x.movedim(axis, 1)[-1, 3, 1, 0, 1] = 0, rng.choice(UNUSUAL[:-1])
    operands = {"scale": torch.randn(1, channels), "shift": torch.randn(batch, channels), "activate": True}
    operands |= {"factor": torch.randn_like(x), "addend": torch.randn(x.shape)}
    for divisor in DIVISORS:
        given = {name: value for name, value in operands.items() if rng.random() < 0.6}
        actual = normalise(x, axis, divisor, 1e-6, **given)
        same(actual, normalise_directly(x, axis, divisor, 1e-6, **given), limit=2e-6)
        assert actual.movedim(axis, -1).is_contiguous()
