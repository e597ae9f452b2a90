"""Read which part of a photo a mask selects. The result is white there, and black elsewhere."""

from pathlib import Path

import numpy as np
from PIL import Image

from stepfold.cli import levels
from stepfold.cli.output import say
from stepfold.cli.photos import Picture, open_guide, same_shape
from stepfold.errors import UsageError

# Pipelines redraw from this level up.
THRESHOLD = 128
_BLACK, _WHITE = 48, 208  # Levels beyond these count as black and white.
_NOISE = 24  # what compression may add to a level
_MOST_TONES = 8  # of a drawing
_MOST_LABELS = 32


def read_mask(path: Path, photo: Image.Image, redraw: str | None, crop: tuple[int, int] | None) -> Image.Image:
    """`redraw` names the part that is meant. Without it, a mask that has two plausible readings is refused.

    It has the shape of the photo, or of the `crop` that the result will show.
    """
    mask = open_guide(path, "--mask", photo)
    if not any(same_shape(mask.image.size, shape) for shape in (photo.size, crop or photo.size)):
        sizes = f"{mask.image.width} x {mask.image.height} and --image is {photo.width} x {photo.height}"
        raise UsageError(f"{mask.name} is {sizes}, so they do not line up; save the mask at the photo's size")
    colours, alpha = _deep_layers(mask) if mask.is_deep else mask.layers()
    has_holes = np.ptp(alpha) > _NOISE
    if redraw in ("transparent", "opaque"):
        if alpha.min() > 255 - _NOISE:
            raise UsageError(f"{mask.name} has no transparent part; give --redraw light or --redraw dark")
        selected = _by_opacity(alpha, redraw)
    elif redraw:
        selected = _by_lightness(colours, alpha if has_holes else None, redraw)
    elif has_holes:
        selected = _read_layer(mask, colours, alpha, photo)
    elif alpha.max() <= _NOISE:
        raise UsageError(f"{mask.name} is transparent all over; paint on it, or redraw all with --redraw transparent")
    else:
        selected = _read_opaque(mask, colours, photo)
    if selected.max() < THRESHOLD:
        raise UsageError(f"{mask.name} selects nothing; paint the part to redraw in white on black")
    if mask.format == "JPEG":  # It rings around every edge.
        selected = np.where(selected < _BLACK, 0, np.where(selected > _WHITE, 255, selected)).astype(np.uint8)
    return Image.fromarray(selected).convert("RGB")


def _deep_layers(mask: Picture) -> tuple[np.ndarray, np.ndarray]:
    values = np.nan_to_num(mask.numbers(), posinf=0, neginf=0).clip(0)
    are_labels = values.max() <= 255 and not (values % 1).any()
    grey = levels.to_bytes(values, 255 if are_labels else levels.white_of(values, 0.5) or values.max())
    return np.dstack([grey] * 3), np.full_like(grey, 255)


def _by_opacity(alpha: np.ndarray, part: str) -> np.ndarray:
    """A brush or an eraser that is not at full strength selects as much as one that is."""
    low, high = (int(alpha.min()), int(alpha.max())) if np.ptp(alpha) else (0, 255)
    return levels.stretch(alpha, low, high) if part == "opaque" else levels.stretch(alpha, high, low)


def _by_lightness(colours: np.ndarray, alpha: np.ndarray | None, part: str) -> np.ndarray:
    grey = _grey(colours)
    shown = grey if alpha is None else grey[_solid(alpha)]
    low, high = int(shown.min()), int(shown.max())
    if high - low <= (0 if alpha is None else _NOISE):
        low, high = 0, 255
    selected = levels.stretch(grey, low, high) if part == "light" else levels.stretch(grey, high, low)
    return selected if alpha is None else np.minimum(selected, _by_opacity(alpha, "opaque"))


def _read_layer(mask: Picture, colours: np.ndarray, alpha: np.ndarray, photo: Image.Image) -> np.ndarray:
    """Tell a hole that was erased from a sheet, from strokes that were painted on a clear layer."""
    painted, hole = _by_opacity(alpha, "opaque"), _by_opacity(alpha, "transparent")
    solid, covered = _solid(alpha), painted >= THRESHOLD
    area, rim = covered.mean(), np.concatenate([covered[0], covered[-1], covered[:, 0], covered[:, -1]]).mean()
    is_sheet = rim >= 0.9 or (area >= 0.5 and rim >= 0.4)
    shown = colours[solid]
    is_flat = np.ptp(shown, axis=0).max() <= _NOISE
    if (is_sheet or not is_flat) and _matches(colours, photo)[solid].mean() > 0.9:
        return hole
    if levels.count_tones(shown) > _MOST_TONES:
        if is_sheet:  # another photo, or this one retouched
            return hole
    elif is_sheet and np.mean(_grey(colours)[solid] < THRESHOLD) > 0.02:
        # Here white still means what it does in any mask.
        return np.maximum(hole, np.where(colours.min(axis=-1) > _WHITE, painted, 0))
    # Black strokes may as well mark what is to be kept.
    elif area <= 0.5 and rim < 0.6 and np.mean(shown.max(axis=-1) < _BLACK) < 0.05:
        return painted
    remedy = "give --redraw opaque or --redraw transparent"
    raise UsageError(f"{mask.name} could mean its painted part or its transparent part; {remedy}")


def _read_opaque(mask: Picture, colours: np.ndarray, photo: Image.Image) -> np.ndarray:
    grey, strongest = _grey(colours), colours.max(axis=-1)
    between = (strongest >= _BLACK) & (colours.min(axis=-1) <= _WHITE)
    if between.mean() > 0.2 and _matches(colours, photo)[between].mean() > 0.6:
        remedy = "erase the part to redraw and save it as PNG, or paint that part in white on black"
        raise UsageError(f"{mask.name} is a copy of the photo with no transparent part; {remedy}")
    is_lossy = mask.format in ("JPEG", "WEBP", "AVIF")
    no_black = UsageError(f"{mask.name} has no black part to keep; give --redraw light or --redraw dark")
    if levels.is_grey(colours):
        if grey.min() >= THRESHOLD and np.ptp(grey) > _BLACK:
            raise no_black
        if grey.max() >= THRESHOLD and not is_lossy and (dim := _dark_labels(grey)):
            remedy = "paint all that is to be redrawn in white, or give --redraw light for the light parts alone"
            raise UsageError(f"{mask.name} has dark grey parts (level {dim[0]}) beside light ones; {remedy}")
        if grey.max() >= THRESHOLD or (is_lossy and np.ptp(grey) <= _NOISE):
            return grey
        # It is too dark for any pipeline to see.
        found = np.flatnonzero(np.bincount(strongest.ravel()))
        are_labels = not is_lossy and len(found) <= (_MOST_LABELS if found[-1] < _BLACK else _MOST_TONES)
        return levels.stretch(strongest, found[0], found[:2][-1] if are_labels else found[-1])
    if levels.count_tones(colours) > _MOST_TONES and np.mean(strongest < _BLACK) < 0.2:
        say(f"{mask.name} is not black and white, so its lighter parts are redrawn")
        return grey
    if np.mean(strongest < _BLACK) < 0.01:
        raise no_black
    # Colours on black. Each label of a palette counts in full, however dark. A brush keeps its soft edge.
    marks = strongest[strongest >= min(_BLACK, strongest.max())]
    most = _MOST_LABELS if mask.image.mode == "P" else _MOST_TONES
    are_labels = not is_lossy and Image.fromarray(colours).getcolors(most) is not None
    return levels.stretch(strongest, int(strongest.min()), int(np.percentile(marks, 0 if are_labels else 90)))


def _dark_labels(grey: np.ndarray) -> list[int]:
    """Return the dark levels, other than the darkest, that fill areas as no soft edge does."""
    found, corner = np.flatnonzero(np.bincount(grey.ravel())), grey[1:, 1:]
    areas = np.bincount(corner[(corner == grey[1:, :-1]) & (corner == grey[:-1, 1:])], minlength=256) / grey.size
    return [level for level in found[1:] if level < THRESHOLD and areas[level] > 0.005] * (len(found) <= _MOST_LABELS)


def _solid(alpha: np.ndarray) -> np.ndarray:
    """Return where a layer's colours can be trusted. Editors leave anything under its clear parts."""
    return alpha >= alpha.max() - 0.1 * np.ptp(alpha)


def _grey(colours: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(colours).convert("L"))


def _matches(colours: np.ndarray, photo: Image.Image) -> np.ndarray:
    scaled = np.asarray(photo.resize(colours.shape[1::-1]), np.int16)
    return np.abs(scaled - colours).max(axis=-1) <= _NOISE
