"""A sample's spectrum loses nothing, and weights for each band forecast what one set cannot."""

import numpy as np
import pytest
import torch
from helpers import only, pair
from torch import nn

import stepfold
from stepfold.base.accuracy import psnr
from stepfold.lossy import planning
from stepfold.lossy.bands import Probe, find_bands, spectrum_of

SHAPES = [(2,), (2, 7), (1, 3, 8, 12), (2, 1, 600, 4), (1, 263, 2), (1, 4, 3, 10, 6), (1, 2 * 263)]


@pytest.mark.parametrize("shape", SHAPES)
def test_the_transform_keeps_lengths_and_can_be_undone(shape):
    tensor = torch.randn(shape)
    spectrum = spectrum_of(tensor)
    rows = spectrum.forward(tensor)
    torch.testing.assert_close(rows.norm(dim=1), tensor.reshape(len(tensor), -1).norm(dim=1))
    torch.testing.assert_close(spectrum.inverse(rows), tensor)
    assert spectrum.cells.shape == rows.shape[1:]


def test_a_probe_stands_for_a_large_sample_and_its_smooth_part_is_the_first_band():
    tensor = torch.randn(2, 16, 9, 60, 104) + 5
    spectrum = spectrum_of(tensor)
    probe = Probe(spectrum, 2, 2048)
    values = probe.read(tensor)
    assert len(values) <= 2048 and set(probe.cells) == set(spectrum.cells.tolist())
    assert np.linalg.norm(values) == pytest.approx(float(tensor.norm()), rel=0.02)
    bands = find_bands(probe.cells, values, probe.scales)
    assert bands[0] == 0 and bands[1:].all()


class Gaussian(nn.Module):
    """The exact flow to signals whose power falls with their frequency."""

    def __init__(self, size=64):
        super().__init__()
        self.register_buffer("cosines", spectrum_of(torch.eye(size)).forward(torch.eye(size)))
        self.power = nn.Parameter(100 / torch.arange(1.0, size + 1) ** 3)

    def forward(self, x, t):
        gains = (t - (1 - t) * self.power) / (t * t + (1 - t) ** 2 * self.power)
        return (x @ self.cosines * gains) @ self.cosines.T


def test_bands_take_fewer_full_steps_than_one_set_of_weights(monkeypatch):
    def ask(model, seed):
        x = torch.randn(1, 16, 64, generator=torch.Generator().manual_seed(seed))
        for step in range(20):
            x = x - model(x, torch.tensor(1 - step / 20)) / 20
        return x

    def full_steps(seconds):
        report = stepfold.warmup(fast, lambda s: ask(fast, s), min_psnr=35, methods="steps", search_seconds=seconds)
        before = only(fast).lossy_calls
        assert psnr(ask(fast, 50), ask(reference, 50)) > 32 and only(fast).lossy_calls == before + 20
        return report.lossy.schedules["Gaussian"].count("F")

    for name, value in (("_SAMPLES", 4), ("_MORE", 1), ("_LEAST_SPEEDUP", 0)):
        monkeypatch.setattr(planning, name, value)
    monkeypatch.setattr("stepfold.lossy.search._LEAST_SHARE", 0)
    fast, reference = pair(Gaussian(), backend="torch")
    in_bands = full_steps(600)
    monkeypatch.setattr("stepfold.lossy.bands._MOST_BANDS", 1)
    assert in_bands < full_steps(500)
