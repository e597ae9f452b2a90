"""Open picture files, and read a photo as a person sees it."""

import contextlib
import io
import math
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from stepfold.cli import levels
from stepfold.cli.output import say
from stepfold.errors import UsageError, summarise

# With no size given, a photo is scaled down to this. Models are not trained on a camera's sizes.
USUAL_PIXELS = 1024 * 1024
# Their further frames are previews or layers of the first.
_ONE_PICTURE = ("MPO", "PSD")
# Where a photo's `info` has the EXIF orientation that it was stored in, and those that swap its sides.
_TURN, _QUARTER_TURNS = "stored orientation", (5, 6, 7, 8)
# A deep photo whose brightest level is below this share of its range would show as black.
_DARKEST_PHOTO = 1 / 8


@dataclass(frozen=True)
class Picture:
    """The first frame of a file, upright, with its numbers as they were stored."""

    name: str  # the option and the path, for messages
    image: Image.Image
    orientation: int  # the EXIF turn that made it upright
    format: str | None
    has_frames: bool
    is_unsigned: bool  # Pillow takes every 32-bit integer as signed.
    lost_bits: bool  # Pillow keeps the upper half of 16-bit colour.

    @property
    def is_deep(self) -> bool:
        return self.image.mode[0] in "IF"

    def numbers(self) -> np.ndarray:
        """Return a deep picture's levels, with NaN where it is transparent."""
        stored = np.asarray(self.image)
        values = (stored.view(np.uint32) if self.is_unsigned else stored).astype(np.float64)
        return np.where(values == self.image.info.get("transparency", np.nan), np.nan, values)

    def layers(self) -> tuple[np.ndarray, np.ndarray]:
        """Return an 8-bit picture's colours and its opacity. A colour profile would bend data, so none is applied."""
        pixels = np.asarray(self.image.convert("RGBA"))
        return pixels[..., :3], pixels[..., 3]


def _open(path: Path, option: str) -> Picture:
    name = f"{option} {path}"
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as file:
            layout, size = str([tile[3] for tile in file.tile]), file.size  # Decoding clears the tiles.
            orientation = file.getexif().get(ExifTags.Base.Orientation)
            image = ImageOps.exif_transpose(file)
            is_signed = 2 in getattr(file, "tag_v2", {}).get(ExifTags.Base.SampleFormat, ())
            is_inverted = getattr(file, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
            if is_inverted and image.mode.startswith("I;16"):  # Pillow obeys that only up to 8 bits.
                image = Image.fromarray(~np.asarray(image, np.uint16))
            is_unsigned = file.format == "TIFF" and image.mode == "I" and not is_signed
            if has_frames := getattr(file, "is_animated", False) and file.format not in _ONE_PICTURE:
                file.seek(1)
                has_frames = math.prod(file.size) >= math.prod(size)  # A smaller page is a thumbnail.
    except UnidentifiedImageError as error:
        raise UsageError(f"{name} is not a picture in a known format; save it as PNG or JPEG") from error
    except Image.DecompressionBombError as error:
        raise UsageError(f"{name} is too large ({error}); scale it down") from error
    except (OSError, ValueError, SyntaxError, EOFError, TypeError) as error:  # Pillow's decoders raise them all.
        reason = getattr(error, "strerror", None) or summarise(error)
        raise UsageError(f"cannot read {name} ({reason}); check the file") from error
    turn = orientation if isinstance(orientation, int) else 1
    lost_bits = image.mode.startswith("RGB") and ";16" in layout
    return Picture(name, image, turn, file.format, has_frames, is_unsigned, lost_bits)


def open_guide(path: Path, option: str, photo: Image.Image | None) -> Picture:
    """Open a mask or a control image. A tool that ignores EXIF makes one that lies sideways to its photo."""
    guide = _open(path, option)
    if guide.has_frames:
        raise UsageError(f"{guide.name} has several frames or pages; save the one that you mean as its own file")
    if photo is None or photo.info.get(_TURN) not in _QUARTER_TURNS or guide.orientation != 1:
        return guide
    if same_shape(guide.image.size, photo.size) or not same_shape(guide.image.size[::-1], photo.size):
        return guide
    say(f"{guide.name} lies sideways to --image, so it gets that photo's EXIF turn")
    guide.image.getexif()[ExifTags.Base.Orientation] = photo.info[_TURN]
    return replace(guide, image=ImageOps.exif_transpose(guide.image))


def read_photo(path: Path, option: str) -> Image.Image:
    """Return it upright, in 8-bit sRGB, and on white where it is transparent."""
    picture = _open(path, option)
    if picture.has_frames:
        say(f"{picture.name} has several frames or pages, and the first is used")
    photo, alpha = _in_8_bits(picture) if picture.is_deep else picture.image, None
    if photo.has_transparency_data:
        photo = photo.convert("LA" if photo.mode in ("L", "LA") else "RGBA")
        alpha = photo.getchannel("A")
    photo = photo.convert({"L": "L", "LA": "L", "CMYK": "CMYK"}.get(photo.mode, "RGB"))
    if profile := picture.image.info.get("icc_profile"):
        with contextlib.suppress(ImageCms.PyCMSError):  # Viewers ignore a broken profile too.
            srgb = ImageCms.createProfile("sRGB")
            photo = ImageCms.profileToProfile(photo, io.BytesIO(profile), srgb, outputMode="RGB") or photo
    seen = Image.new("RGB", photo.size, "white")
    seen.paste(photo, mask=alpha)
    seen.info[_TURN] = picture.orientation
    return seen


def _in_8_bits(picture: Picture) -> Image.Image:
    values = picture.numbers()
    known = np.isfinite(values)
    if not (white := levels.white_of(values[known], _DARKEST_PHOTO)):
        remedy = "save it with 8 bits, or give a depth map with --control-image"
        raise UsageError(f"{picture.name} has {levels.describe(values[known])}, so its white is unknown; {remedy}")
    return Image.fromarray(levels.to_bytes(np.where(known, values, white), white))


def same_shape(one: tuple[int, int], other: tuple[int, int]) -> bool:
    """Tell whether one size is the other scaled, but for rounding."""
    return abs(math.log(one[0] * other[1] / (one[1] * other[0]))) <= max(0.02, 1 / min(*one, *other))


def size_for(
    photo: Image.Image, width: int | None, height: int | None, multiple: int, pixels: int = USUAL_PIXELS
) -> tuple[int, int]:
    """Return the size to work at. A side that is not given follows the photo's shape."""
    usual = min(1.0, math.sqrt(pixels / (photo.width * photo.height)))
    scale = width / photo.width if width else height / photo.height if height else usual
    across, down = (max(1, round(side * scale) // multiple) * multiple for side in photo.size)
    return width or across, height or down
