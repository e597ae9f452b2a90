"""Bring the levels of a 16-bit, 32-bit or float picture to 8 bits. The file does not say which level is white."""

import numpy as np

# Levels that reach this share of a usual range were scaled to it.
FULL = 0.97
_WHITES = (1, 2**8 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1)
_OVERSHOOT = 0.02  # from resampling


def white_of(values: np.ndarray, least: float = FULL) -> int | None:
    """Return the top of the usual range that holds these finite values, if they fill at least that share of it."""
    if not values.size:
        return None
    low, high = values.min(), values.max()
    for white in _WHITES:
        if low >= -_OVERSHOOT * white and high <= (1 + _OVERSHOOT) * white:
            return white if high >= least * white or high == 0 else None
    return None


def to_bytes(values: np.ndarray, white: float) -> np.ndarray:
    scaled = values // 256 if white == 2**16 - 1 else np.round(values * (255 / white))
    return scaled.clip(0, 255).astype(np.uint8)


def stretch(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Return bytes in which `low` is black and `high` is white. Either may be the larger."""
    return to_bytes((values.astype(np.float32) - low) / ((high - low) or 1), 1)


def describe(values: np.ndarray) -> str:
    return f"levels from {values.min():g} to {values.max():g}" if values.size else "no level that is a number"


def is_grey(colours: np.ndarray) -> bool:
    """Tell whether RGB pixels have no colour, beyond what compression leaves."""
    return bool(np.mean(np.ptp(colours, axis=-1) > 40) < 1e-4)


def count_tones(colours: np.ndarray) -> int:
    """Return how many clearly different colours make up most of these RGB pixels. A drawing has few, a photo many."""
    counts = np.sort(np.bincount((colours.reshape(-1, 3) >> 5) @ np.array([64, 8, 1], np.uint16)))[::-1]
    return int(np.searchsorted(counts.cumsum(), 0.95 * counts.sum())) + 1
