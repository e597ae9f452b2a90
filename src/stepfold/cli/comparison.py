"""Draw accelerated results beside the original model's."""

import io
import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from stepfold.cli.output import prepare_folder, write_new
from stepfold.cli.work import Work
from stepfold.errors import UsageError

ROWS = 4
_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_LEAST_WIDTH = 256  # Smaller pictures are enlarged, so that their labels fit.
_WAVE_WIDTH, _WAVE_HEIGHT = 512, 128


class Comparison:
    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in _FORMATS:
            raise UsageError(f"--compare {path} is not a picture's name; end it in {', '.join(_FORMATS)}")
        prepare_folder(path.parent, "--compare")
        self._path = path
        self.pairs: dict[int, tuple[Work, Work]] = {}  # the original and ours, by seed

    def write(self) -> str:
        """Write the picture, and return lines that say where it is and what it shows."""
        shown = {seed: _show(*pair) for seed, pair in self.pairs.items()}
        width, height = next(iter(shown.values()))[0].size
        zoom = math.ceil(_LEAST_WIDTH / width)
        width, height = width * zoom, height * zoom
        gap = width // 32
        font, row = ImageFont.load_default(2 * gap), height + 4 * gap
        sheet = Image.new("RGB", (2 * width + 3 * gap, len(self.pairs) * row + gap), "white")
        lines = []
        for number, (seed, pair) in enumerate(sorted(self.pairs.items())):
            quality = describe_psnr(psnr_of(pair[1], pair[0]))
            lines.append(f"Seed {seed} against the original: {quality}")
            labels = f"original, seed {seed}", f"stepfold, {quality}"
            for column, (picture, label) in enumerate(zip(shown[seed], labels, strict=True)):
                left, top = gap + column * (width + gap), gap + number * row
                ImageDraw.Draw(sheet).text((left, top), label, "black", font)
                sheet.paste(picture.resize((width, height), Image.Resampling.NEAREST), (left, top + 3 * gap))
        encoded = io.BytesIO()
        sheet.save(encoded, _FORMATS[self._path.suffix.lower()], quality=95, lossless=True)
        return "\n".join([*lines, f"Side by side: {write_new(self._path, encoded.getvalue())}"])


def _show(original: Work, ours: Work) -> list[Image.Image]:
    """Of a video, that is the frame that differs most."""
    if original.sound is not None and ours.sound is not None and not original.pictures:
        return [_draw_wave(original.sound), _draw_wave(ours.sound)]
    pairs = zip(original.pictures, ours.pictures, strict=True)
    return [*max(pairs, key=lambda pair: _squared_error(*pair))]


def _draw_wave(sound: np.ndarray) -> Image.Image:
    picture, middle = Image.new("RGB", (_WAVE_WIDTH, _WAVE_HEIGHT), "#eeeeee"), (_WAVE_HEIGHT - 1) / 2
    pen, length = ImageDraw.Draw(picture), sound.shape[1]
    for x in range(_WAVE_WIDTH):
        levels = sound[:, x * length // _WAVE_WIDTH : (x + 1) * length // _WAVE_WIDTH + 1].clip(-1, 1)
        pen.line([(x, middle * (1 - float(level))) for level in (levels.max(), levels.min())], "#3b7dd8")
    return picture


def _squared_error(one: Image.Image | np.ndarray, other: Image.Image | np.ndarray) -> float:
    return float(np.mean(np.square(np.asarray(one, np.float64) - np.asarray(other))))


def psnr_of(actual: Work, expected: Work) -> float:
    """Return that of all the pictures or that of the sound, whichever is lower. A sound's peak is its own range."""
    ratios = []
    if expected.pictures:
        errors = [_squared_error(*pair) for pair in zip(actual.pictures, expected.pictures, strict=True)]
        ratios.append(sum(errors) / len(errors) / 255**2)
    if actual.sound is not None and expected.sound is not None:
        ratios.append(_squared_error(actual.sound, expected.sound) / (float(np.ptp(expected.sound)) or 1) ** 2)
    return -10 * math.log10(max(ratios)) if any(ratios) else math.inf


def describe_psnr(psnr: float) -> str:
    return "identical" if psnr == math.inf else f"{psnr:.1f} dB PSNR"
