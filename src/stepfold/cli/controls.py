"""Read the edges, pose or depth that a ControlNet follows. It expects light lines on black, and near things white."""

from pathlib import Path

import numpy as np
from PIL import Image

from stepfold.cli import levels
from stepfold.cli.output import say
from stepfold.cli.photos import Picture, open_guide
from stepfold.errors import UsageError

_DARK = 64
_NEAR = "give --control-near low if they are distances, or --control-near high if larger means nearer"
# What sensors and renderers write where nothing was hit: the largest 16-bit integer and float, or a huge float.
_LIMITS, _ENDLESS = (65535, 65504), 1e9


def read_control(path: Path, photo: Image.Image | None, near: str | None, background: str | None) -> Image.Image:
    control = open_guide(path, "--control-image", photo)
    if control.is_deep:
        alpha, values = np.array(255), control.numbers()
    else:
        colours, alpha = control.layers()
        if control.lost_bits and colours.max() < _DARK:
            raise UsageError(f"{control.name} is 16-bit colour and almost black; save it as 16-bit grey")
    if background and (near or alpha.min() == 255):
        raise UsageError(f"{control.name} has no clear layer to fill; leave out --control-background")
    if not alpha.any():
        raise UsageError(f"{control.name} is transparent all over; save the layer that has the drawing")
    if control.is_deep:
        pixels = _read_levels(control, values, near)
    elif near:
        if not levels.is_grey(colours[alpha > 0]):
            raise UsageError(f"{control.name} is in colour, and --control-near is for grey depth maps; save it as one")
        pixels = _read_levels(control, np.where(alpha > 0, colours[..., 1], np.nan), near)
    elif alpha.min() < 255:
        pixels = _flatten(control, colours, alpha, background)
    else:
        pixels = colours * 255 if colours.max() == 1 else colours
    if not np.ptp(pixels, axis=(0, 1)).any():
        say(f"{control.name} is blank, so it gives the ControlNet nothing to follow")
    return Image.fromarray(pixels).convert("RGB")


def _flatten(control: Picture, colours: np.ndarray, alpha: np.ndarray, background: str | None) -> np.ndarray:
    shown = colours[alpha >= 0.9 * alpha.max()]
    is_dark, is_light = np.mean(shown.max(axis=-1) < _DARK) > 0.95, np.mean(shown.min(axis=-1) > 255 - _DARK) > 0.95
    is_drawing = np.mean(alpha > alpha.max() / 2) < 0.9
    if background is None:
        if is_dark and is_drawing:
            remedy = "give --control-background black for white lines on black, as most ControlNets expect, or white"
            raise UsageError(f"{control.name} has dark lines on a transparent layer; {remedy}")
        is_photo = len(shown) > 0.2 * alpha.size and not levels.is_grey(shown) and levels.count_tones(shown) > 24
        background = "white" if is_photo else "black"
    if is_drawing and (is_dark if background == "black" else is_light):  # The lines would vanish.
        colours = 255 - colours
    flat = Image.new("RGB", control.image.size, background)
    flat.paste(Image.fromarray(colours), mask=Image.fromarray(alpha))
    return np.asarray(flat)


def _read_levels(control: Picture, values: np.ndarray, near: str | None) -> np.ndarray:
    """Return bytes in which near is white, and a pixel with no data is black."""
    known = np.isfinite(values)
    if control.image.mode == "F":
        known &= np.abs(values) < _ENDLESS
    at_limit = np.isin(values, _LIMITS)
    if 0 < values[known & ~at_limit].max(initial=0) < min(_LIMITS) / 2:
        known &= ~at_limit
    found = values[known]
    if not found.size:
        raise UsageError(f"{control.name} has no level that is a number; check what wrote it")
    values = np.where(known, values, 0)
    if white := levels.white_of(found) or (None if near else _likely_white(control, found)):
        pixels = levels.to_bytes(values, white)
        if control.is_deep and found[found > 0].min(initial=white) > 0.1 * white:  # Zero stands apart from the data.
            known &= values > 0
        return np.where(known, 255 - pixels if near == "low" else pixels, 0)
    if near is None:
        raise UsageError(f"{control.name} has {levels.describe(found)}, which could be near or far; {_NEAR}")
    # No measured distance is zero or less. Several negative levels are coordinates.
    if len(np.unique(found[found < 0])) <= 1 and found.max() > 0:
        known &= values > 0
    low, high = values[known].min(), values[known].max()
    return np.where(known, levels.stretch(values, *((high, low) if near == "low" else (low, high))), 0)


def _likely_white(control: Picture, found: np.ndarray) -> int | None:
    """Return the white of a map that does not reach it, where its levels are hardly metres or millimetres."""
    white, is_whole = levels.white_of(found, 0.25), not (found % 1).any()
    if white == 1 or (white == 255 and is_whole) or (white == 65535 and not (found % 257).any()):
        return white
    if white == 65535 and is_whole and found.max() >= white / 2:
        say(f"{control.name} has {levels.describe(found)}, and is used as a viewer shows it; otherwise {_NEAR}")
        return white
    return None
