"""Read a picture as a person sees it."""

import contextlib
import io
import math
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from stepfold.errors import UsageError, summarise

# With no size given, a photo is scaled down to this. Models are not trained on a camera's sizes.
USUAL_PIXELS = 1024 * 1024


def read_photo(path: Path, option: str) -> Image.Image:
    """Return it upright, in 8-bit sRGB, and on white where it is transparent."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as file:
            photo = ImageOps.exif_transpose(file)
    except UnidentifiedImageError as error:
        raise UsageError(f"{option} {path} is not a picture in a known format; save it as PNG or JPEG") from error
    except Image.DecompressionBombError as error:
        raise UsageError(f"{option} {path} is too large ({error}); scale it down") from error
    except (OSError, ValueError, SyntaxError) as error:  # Pillow's decoders raise all three.
        reason = getattr(error, "strerror", None) or summarise(error)
        raise UsageError(f"cannot read {option} {path} ({reason}); check the file") from error

    profile = photo.info.get("icc_profile")
    if photo.mode.startswith("I;16"):  # `convert` would clip these levels at 255.
        photo = Image.fromarray((np.asarray(photo) >> 8).astype(np.uint8))
    alpha = None
    if photo.has_transparency_data:
        photo = photo.convert("LA" if photo.mode in ("L", "LA") else "RGBA")
        alpha = photo.getchannel("A")
    photo = photo.convert({"L": "L", "LA": "L", "CMYK": "CMYK"}.get(photo.mode, "RGB"))
    if profile:
        with contextlib.suppress(ImageCms.PyCMSError):  # Viewers ignore a broken profile too.
            srgb = ImageCms.createProfile("sRGB")
            photo = ImageCms.profileToProfile(photo, io.BytesIO(profile), srgb, outputMode="RGB") or photo
    seen = Image.new("RGB", photo.size, "white")
    seen.paste(photo, mask=alpha)
    return seen


def size_for(photo: Image.Image, width: int | None, height: int | None, multiple: int) -> tuple[int, int]:
    """Return the size to work at. A side that is not given follows the photo's shape."""
    usual = min(1.0, math.sqrt(USUAL_PIXELS / (photo.width * photo.height)))
    scale = width / photo.width if width else height / photo.height if height else usual
    across, down = (max(1, round(side * scale) // multiple) * multiple for side in photo.size)
    return width or across, height or down
