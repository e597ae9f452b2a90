"""Video layers reach their kernels through `accelerate`, whichever way a model pads, caches or normalises."""

import random

import pytest
import torch
from causal import PADDINGS
from formulas import Formula, rewrite
from torch.nn import functional as F

from stepfold.backends.cpu import kernels
from stepfold.backends.cpu.kernels import video
from stepfold.backends.cpu.lowering import video_norms

pytestmark = pytest.mark.skipif(not kernels.supported(), reason="this processor has neither AVX2 nor AVX-512")
KERNEL = (32, 32, 3, 3, 3)


@pytest.fixture
def read(monkeypatch):
    """The tensors that the video kernel has been given."""
    found, dense = [], video.dense_frames
    monkeypatch.setattr(video, "dense_frames", lambda x: found.append(x) or dense(x))
    return found


@pytest.mark.parametrize("name", PADDINGS)
def test_frames_are_read_where_they_lie(name, launches, read):
    rng = random.Random(name)
    x = torch.randn(rng.randint(1, 2), 32, rng.randint(4, 6), rng.randint(12, 17), rng.randint(12, 17))

    def layer(x, weight, bias, shift):
        return F.conv3d(PADDINGS[name](x), weight, bias, 2 if name == "one side" else 1) + shift

    passes = rewrite(Formula(layer, KERNEL, (32,), (1, 32, 1, 1, 1)), x)
    assert (launches["convolve_frames"], passes["epilogue"]) == (1, 1)
    assert ("winograd" in passes, "upsample" in passes) == (name != "one side", name.startswith("inter"))
    assert [item.untyped_storage().data_ptr() for item in read] == [x.untyped_storage().data_ptr()]


@pytest.mark.parametrize(
    ("layer", "lowered"),
    [
        (lambda x, w: F.conv3d(F.pad(x, (1, 1, 1, 1, 2, 0), value=1.0), w), 1),
        (lambda x, w: F.conv3d(F.pad(x, (1, 1, 1, 1, 1, 1), "circular"), w), 1),
        (lambda x, w: F.conv3d(F.pad(x, (1, 1, 1, 1, 1, 1), "replicate"), w, padding=1), 1),
        (lambda x, w: F.conv3d(F.pad(x, (1, -1, 0, 0, -1, 2)), w), 1),
        (lambda x, w: F.conv3d(torch.cat([F.pad(x[..., 2:], (1, 1)), x], 2), w), 1),
        (lambda x, w: F.conv3d(F.interpolate(x, scale_factor=(1.5, 2.0, 2.0)), w, padding=1), 1),
        (lambda x, w: F.conv3d(F.interpolate(x, scale_factor=2.0), w), 1),
        (lambda x, w: F.conv3d(x.repeat_interleave(2, 3), w, padding=1), 1),
        (lambda x, w: F.conv3d(x[:, :19], w[:3, :19], padding=1), 1),
        (lambda x, w: F.conv3d(x, w, padding=2, dilation=2), 0),
        (lambda x, w: F.conv3d(x, w, padding=1, stride=(1, 1, 2)), 0),
    ],
)
def test_near_misses_keep_their_meaning(layer, lowered, launches):
    assert "upsample" not in rewrite(Formula(layer, KERNEL), torch.randn(1, 32, 4, 14, 15))
    assert launches["convolve_frames"] == lowered


def per_frame(x, gamma):
    pictures = torch.cat([F.group_norm(part, 4, gamma) for part in x.transpose(1, 2).flatten(0, 1).split(3)])
    return pictures.unflatten(0, (len(x), -1)).permute(0, 2, 1, 3, 4)


def channels_last(x, gamma):
    rows = x.movedim(1, -1)
    return (rows * torch.rsqrt(rows.pow(2).mean(-1, keepdim=True) + 1e-8) * gamma).movedim(-1, 1)


NORMS = {
    "length": lambda x, gamma: F.normalize(x, dim=1) * 32**0.5 * gamma[:, None, None, None] + 0.5,
    "rms": lambda x, gamma: (x / (x**2).mean(1, keepdim=True).add(1e-6).sqrt() + 1) * x[:, :, :1, :1, :1],
    "channels last": channels_last,
    "group": lambda x, gamma: F.group_norm(x, 4, gamma, gamma) * x.tanh() + x.cos(),
    "per frame": per_frame,
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_and_its_activation_are_one_pass(name, launches, monkeypatch):
    def block(x, gamma, weight):
        return F.conv3d(F.silu(NORMS[name](x, gamma)), weight, padding=1) + x

    calls, normalise = [], video_norms.normalise
    monkeypatch.setattr(video_norms, "normalise", lambda *a, **k: calls.append(k) or normalise(*a, **k))
    rewrite(Formula(block, (32,), KERNEL), torch.randn(2, 32, 4, 9, 10))
    assert [settings.get("activate") for settings in calls] == [True]
    assert launches["normalise"] == launches["convolve_frames"] == 1


@pytest.mark.parametrize(
    "norm",
    [
        lambda x: F.normalize(x, p=1, dim=1),
        lambda x: F.normalize(x, dim=2),
        lambda x: x / (x**4).mean(1, keepdim=True).add(1e-6).sqrt(),
        lambda x: x * (x**2).mean(1, keepdim=True).add(1e-6).sqrt(),
        lambda x: x / (x**2).mean((1, 2), keepdim=True).add(1e-6).sqrt(),
    ],
)
def test_near_misses_of_the_norms(norm):
    module = Formula(lambda x, weight: F.conv3d(norm(x), weight), KERNEL)
    assert "norms" not in rewrite(module, torch.randn(1, 32, 4, 9, 10))


@pytest.mark.parametrize("norm", ["length", "group"])
def test_cached_frames_do_not_keep_their_whole_chunk_alive(norm, read):
    def chunks(x, gamma, weight):
        cache, results = torch.zeros_like(x[:, :, :2]), []
        for chunk in x.split(5, 2):
            hidden = F.silu(NORMS[norm](chunk, gamma))
            results.append(F.conv3d(torch.cat([cache, hidden], 2), weight, padding=(0, 1, 1)))
            cache = hidden[:, :, -2:].clone()
        return torch.cat(results, 2)

    rewrite(Formula(chunks, (32,), KERNEL), torch.randn(1, 32, 10, 9, 10))
    cached = [item for item in read if item.shape[2] == 2]
    assert cached and all(item.untyped_storage().nbytes() == item.nbytes for item in cached)


def shuffled(x):
    x = x.reshape(len(x), -1, 2, 2, 2, *x.shape[2:]).permute(0, 1, 5, 2, 6, 3, 7, 4)
    return x.flatten(6, 7).flatten(4, 5).flatten(2, 3)


def interleaved(x):
    halves = x[:, :64].reshape(len(x), 2, 32, *x.shape[2:])
    return torch.stack((halves[:, 0], halves[:, 1]), 3).flatten(2, 3)


@pytest.mark.parametrize(
    "shuffle",
    [shuffled, interleaved, lambda x: x[:, :16].repeat(1, 2, 1, 1, 1), lambda x: x[:, :8].repeat_interleave(4, 1)],
)
def test_shuffles_keep_the_channels_innermost(shuffle, read):
    module = Formula(lambda x, wide, weight: F.conv3d(shuffle(F.conv3d(x, wide)), weight), (256, 32, 3, 1, 1), KERNEL)
    rewrite(module, torch.randn(2, 32, 5, 9, 10))
    assert read[-1].is_contiguous(memory_format=torch.channels_last_3d)
