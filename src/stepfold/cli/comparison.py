"""Draw accelerated pictures beside the original model's."""

import io
import math
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from stepfold.cli.output import prepare_folder, write_new
from stepfold.errors import UsageError

ROWS = 4
_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_LEAST_WIDTH = 256  # Smaller pictures are enlarged, so that their labels fit.


class Comparison:
    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in _FORMATS:
            raise UsageError(f"--compare {path} is not a picture's name; end it in {', '.join(_FORMATS)}")
        prepare_folder(path.parent, "--compare")
        self._path = path
        self.pairs: dict[int, tuple[Image.Image, Image.Image]] = {}  # the original and ours, by seed

    def write(self) -> str:
        """Write the picture, and return lines that say where it is and what it shows."""
        width, height = next(iter(self.pairs.values()))[0].size
        zoom = math.ceil(_LEAST_WIDTH / width)
        width, height = width * zoom, height * zoom
        gap = width // 32
        font, row = ImageFont.load_default(2 * gap), height + 4 * gap
        sheet = Image.new("RGB", (2 * width + 3 * gap, len(self.pairs) * row + gap), "white")
        lines = []
        for number, (seed, pair) in enumerate(sorted(self.pairs.items())):
            quality = describe_psnr(psnr_of([pair[1]], [pair[0]]))
            lines.append(f"Seed {seed} against the original: {quality}")
            labels = f"original, seed {seed}", f"stepfold, {quality}"
            for column, (picture, label) in enumerate(zip(pair, labels, strict=True)):
                left, top = gap + column * (width + gap), gap + number * row
                ImageDraw.Draw(sheet).text((left, top), label, "black", font)
                sheet.paste(picture.resize((width, height), Image.Resampling.NEAREST), (left, top + 3 * gap))
        encoded = io.BytesIO()
        sheet.save(encoded, _FORMATS[self._path.suffix.lower()], quality=95, lossless=True)
        return "\n".join([*lines, f"Side by side: {write_new(self._path, encoded.getvalue())}"])


def psnr_of(actual: list[Image.Image], expected: list[Image.Image]) -> float:
    import torch

    from stepfold.base.accuracy import numbers_in, psnr

    return psnr(torch.cat(numbers_in(actual)), torch.cat(numbers_in(expected)), 255.0)


def describe_psnr(psnr: float) -> str:
    return "identical" if psnr == math.inf else f"{psnr:.1f} dB PSNR"
