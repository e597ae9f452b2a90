"""Make a step's result from those of earlier steps, by a recipe's weights."""

from collections.abc import Sequence
from itertools import repeat, zip_longest

import numpy as np
import torch
from torch import Tensor

from stepfold.lossy.bands import Spectrum, spectrum_of
from stepfold.lossy.recipe import DEPTH, SKIP, Recipe, Weights
from stepfold.lossy.traces import overlap
from stepfold.lossy.tracks import Track


class Sums:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._bands = recipe, dict[Spectrum, Tensor]()
        # A skipped step takes its forecast and its correction as one sum.
        pairs = zip(recipe.forecasts, recipe.corrections or repeat(()), strict=False)
        self._weights = [_added(*pair) for pair in pairs]

    def remember(self, track: Track, outputs: Sequence[Tensor]) -> None:
        """Take what the model has given."""
        if self._recipe.bands and (pair := overlap(track.sample, outputs)):
            sample, result = map(spectrum_of(pair[0]).forward, pair)
            track.spectra = [(result, sample), *track.spectra][: DEPTH[SKIP]]
        track.keep(SKIP, outputs, 1 if track.spectra else DEPTH[SKIP])

    def forecast(self, track: Track) -> Sequence[Tensor]:
        if not track.spectra:
            return combine(self._recipe.coefficients[track.step], track.past[SKIP])
        return self._in_bands(track, self._weights[track.step], track.past[SKIP][0], adds=False)

    def corrected(self, track: Track, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if not (track.spectra and (weights := self._recipe.corrections[track.step])):
            return outputs
        return self._in_bands(track, _added(weights, ()), outputs, adds=True)

    def _in_bands(self, track: Track, weights: Tensor, outputs: Sequence[Tensor], adds: bool) -> list[Tensor]:
        """Return the outputs with a sum added, or in their place. Channels that the sample lacks stay as they are."""
        outputs = [outputs[0].clone()] * len(outputs)
        sample, result = overlap(track.sample, outputs) or (track.sample, outputs[0])
        spectrum = spectrum_of(sample)
        if (bands := self._bands.get(spectrum)) is None:
            bands = torch.tensor(self._recipe.bands, dtype=torch.int32, device="cpu")[spectrum.cells].to(sample.device)
            self._bands = {spectrum: bands}
        results, samples = zip(*track.spectra, strict=True)
        terms = [*results, *samples, *([] if adds else [spectrum.forward(sample)])]
        total = torch.zeros_like(terms[0])
        for weight, term in zip(weights.to(sample.device, non_blocking=True), terms, strict=True):
            total.addcmul_(term, weight.index_select(0, bands))
        total = spectrum.inverse(total) + result if adds else spectrum.inverse(total)
        if self._recipe.bounds:  # A sampler that clips a forecast moves the sample the wrong way.
            slope, width = self._recipe.bounds[track.step]
            middle = slope * sample.float()
            total = total.sub_(middle).clamp_(-width, width).add_(middle)
        result.copy_(total)
        return outputs


def _added(first: Weights, second: Weights) -> Tensor:
    rows = [np.add(*pair) for pair in zip_longest(first, second, fillvalue=0.0)]  # type: ignore[var-annotated]
    return torch.from_numpy(np.array(rows, np.float32))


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
