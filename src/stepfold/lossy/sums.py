"""Make a step's result from those of earlier steps, by a recipe's weights."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from stepfold.lossy.bands import Spectrum, spectrum_of
from stepfold.lossy.recipe import DEPTH, SKIP, Recipe
from stepfold.lossy.traces import overlap
from stepfold.lossy.tracks import Track

# The sums for the steps up to the next full one are made together, as far as they fit in so many values.
_AHEAD_VALUES = 2**18


class Sums:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._bands = recipe, dict[Spectrum, Tensor]()
        self.remembers = SKIP in recipe.modes
        self._corrections = [np.array(item, np.float32) for item in recipe.corrections]
        self._skips = [
            np.add(*pair, dtype=np.float32) for pair in zip(recipe.forecasts, recipe.corrections, strict=True)
        ]

    def take(self, track: Track, compute: Callable[[], Sequence[Tensor]], traced: bool) -> Sequence[Tensor]:
        """Return the results for a track's step. Unless that is skipped, `compute` gives the model's."""
        computed = None
        if self._recipe.skips(track.step):
            track.outputs = outputs = self._forecast(track)
        else:
            track.outputs = computed = compute()
            if self.remembers:
                self._remember(track, computed)
            outputs = self.corrected(track, computed)
        if traced and track.trace.step < track.step:
            track.trace.add_sample(track.step, track.sample, outputs)
        if traced:
            track.trace.add_result(track.sample, outputs, computed)
        return outputs

    def _remember(self, track: Track, outputs: Sequence[Tensor]) -> None:
        if self._recipe.bands and (pair := overlap(track.sample, outputs)):
            sample, result = map(spectrum_of(pair[0]).forward, pair)
            track.spectra, track.ahead = [(result, sample), *track.spectra][: DEPTH[SKIP]], {}
        track.keep(SKIP, outputs, 1 if track.spectra else DEPTH[SKIP])

    def _forecast(self, track: Track) -> Sequence[Tensor]:
        """Return a skipped step's results, with their correction."""
        if not track.spectra:
            return combine(self._recipe.coefficients[track.step], track.past[SKIP])
        step, latest = track.step, track.past[SKIP][0]
        sample, _ = _pair(track, latest)
        if step not in track.ahead:
            modes = self._recipe.modes[step : step + max(1, _AHEAD_VALUES // sample.numel())]
            stop = step + len(modes) - len(modes.lstrip(SKIP))
            track.ahead = dict(enumerate(self._in_bands(track, sample, self._skips[step:stop]), step))
        return self._results(track, track.ahead.pop(step).add(sample, alpha=self._recipe.shares[step]), latest)

    def corrected(self, track: Track, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Take the model's results, even at a step that was to be skipped."""
        if not (track.spectra and (weights := self._corrections[track.step]).any()):
            return outputs
        sample, result = _pair(track, outputs)
        return self._results(track, self._in_bands(track, sample, [weights])[0] + result, outputs)

    def _in_bands(self, track: Track, sample: Tensor, sums: Sequence[np.ndarray]) -> Sequence[Tensor]:
        spectrum = spectrum_of(sample)
        if (bands := self._bands.get(spectrum)) is None:
            bands = torch.tensor(self._recipe.bands, dtype=torch.int32, device="cpu")[spectrum.cells].to(sample.device)
            self._bands = {spectrum: bands}
        results, samples = zip(*track.spectra, strict=True)
        weights = torch.from_numpy(np.stack(sums, 1)).to(sample.device)
        total = results[0].new_zeros(len(sums), *results[0].shape)
        for weight, term in zip(weights, (*results, *samples), strict=True):
            total.addcmul_(weight.index_select(1, bands)[:, None], term)
        return spectrum.inverse(total.flatten(0, 1)).split(len(sample))

    def _results(self, track: Track, total: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
        """Channels that the sample lacks, such as a variance, stay as they were."""
        if self._recipe.bounds:  # A sampler that clips a forecast moves the sample the wrong way.
            sample, (slope, width) = _pair(track, like)[0], self._recipe.bounds[track.step]
            total = total.sub_(sample, alpha=slope).clamp_(-width, width).add_(sample, alpha=slope)
        if total.shape == like[0].shape:
            return [total.to(like[0].dtype)] * len(like)
        outputs = [like[0].clone()] * len(like)
        _pair(track, outputs)[1].copy_(total)
        return outputs


def _pair(track: Track, outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return overlap(track.sample, outputs) or (track.sample, outputs[0])


def combine(weights: Sequence[float], terms: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Sum the first terms, as many as have a weight. Extrapolation cancels digits, so half types are widened."""
    sums = {}
    for place, first in enumerate(terms[0]):
        if id(first) not in sums:
            total = first.to(torch.promote_types(first.dtype, torch.float32)) * weights[0]
            for weight, term in list(zip(weights, terms, strict=False))[1:]:
                total.add_(term[place], alpha=weight)
            sums[id(first)] = total.to(first.dtype)
    return [sums[id(first)] for first in terms[0]]
