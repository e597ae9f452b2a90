"""Masks and control images, as editors, sensors and scripts save them."""

import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageFilter

from stepfold.cli.parser import make_parser
from stepfold.cli.recipe import Recipe
from stepfold.errors import UsageError

SPOT = np.zeros((48, 64), np.uint8)
SPOT[9:27, 13:37] = 255
SOFT = np.asarray(Image.fromarray(SPOT).filter(ImageFilter.GaussianBlur(2)))
PHOTO = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
SLOPE = np.tile(np.linspace(0, 1, 64), (48, 1))
HOLE = SPOT > 0


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PHOTO).save("photo.png")


def recipe(words):
    return Recipe.parse(make_parser().parse_args(["generate", "any/model", *words.split()]))


def save(picture, name, **options):
    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(name, **options)
    return name


def mask(picture, name="mask.png", words="", **options):
    photos = recipe(f"--image photo.png --mask {save(picture, name, **options)} {words}").photos
    return np.asarray(photos["mask"].convert("L"), int)


def control(picture, name="map.png", words="", **options):
    return np.asarray(recipe(f"--control-image {save(picture, name, **options)} {words}").photos["control_image"], int)


def paint(colour, behind=0, where=HOLE):
    return np.where(where[..., None], colour, behind).astype(np.uint8) * np.ones(3, np.uint8)


def layer(colour, alpha, hidden=0):
    return np.dstack([paint(colour, hidden, alpha > 0), alpha])


def palette(indices, *colours):
    picture = Image.frombytes("P", indices.shape[::-1], indices.astype(np.uint8).tobytes())
    picture.putpalette([level for colour in colours for level in colour])
    return picture


TWO_LABELS = HOLE * np.where(SLOPE < 0.4, 1, 2)
MASKS = {
    "white strokes": (layer(255, SPOT), "a.png"),
    "white strokes over hidden white": (layer(255, SPOT, 255), "a.png"),
    "white strokes over a hidden photo": (layer(255, SPOT, PHOTO), "a.png"),
    "faint red strokes": (layer((255, 0, 0), SPOT // 3), "a.png"),
    "blue strokes, compressed": (layer((0, 0, 200), SPOT), "a.webp"),
    "grey and alpha": (np.dstack([SPOT, SPOT]), "a.png"),
    "an erased photo": (layer(PHOTO, 255 - SPOT), "a.png"),
    "a photo whose hole keeps its colours": (np.dstack([PHOTO, 255 - SPOT]), "a.png"),
    "another photo, erased": (layer(PHOTO[::-1], 255 - SPOT), "a.png"),
    "an erased black sheet": (layer(0, 255 - SPOT), "a.png"),
    "opaque RGBA": (np.dstack([paint(255), np.full_like(SPOT, 255)]), "a.png"),
    "one bit": (HOLE, "a.png"),
    "a dark red label": (palette(HOLE, (0, 0, 0), (128, 0, 0)), "a.png"),
    "two labels": (palette(TWO_LABELS, (0, 0, 0), (64, 0, 0), (0, 192, 128)), "a.gif"),
    "two grey labels": (TWO_LABELS.astype(np.uint8), "a.png"),
    "ones": (HOLE.astype(np.uint8), "a.png"),
    "ones in 16 bits": (HOLE.astype(np.uint16), "a.png"),
    "ones in floats, on NaN": (np.where(HOLE, 1, np.nan).astype(np.float32), "a.tif"),
    "bytes in 16 bits": (SPOT.astype(np.uint16), "a.png"),
    "16 bits": (SPOT.astype(np.uint16) * 257, "a.pgm"),
    "32 bits": (HOLE.astype(np.int32) * 1000, "a.tif"),
    "red on black": (paint((255, 0, 0)), "a.png"),
    "red on dark grey": (paint((255, 0, 0), 30), "a.png"),
    "a JPEG": (SPOT, "a.jpg"),
}


@pytest.mark.parametrize("kind", MASKS)
def test_a_mask_selects_what_its_maker_marked(kind, capsys):
    assert np.array_equal(mask(*MASKS[kind]), SPOT) and not capsys.readouterr().err


def test_masks_with_a_clear_index_soft_edges_or_ringing():
    for name in ("a.png", "a.gif"):
        assert np.array_equal(mask(palette(HOLE, (9, 9, 9), (128, 0, 0)), name, transparency=0), SPOT)
        assert np.array_equal(mask(palette(HOLE, (0, 0, 0), (9, 9, 9)), name, transparency=1), SPOT)
    for soft in (SOFT, layer((0, 255, 0), SOFT), np.dstack([SOFT] * 4), layer(PHOTO, 255 - SOFT)):
        assert np.array_equal(mask(soft), SOFT)
    assert np.mean((mask(paint((255, 0, 0)), "a.jpg") > 127) != HOLE) < 0.01
    assert np.array_equal(mask(layer(PHOTO, SPOT)), 255 - SPOT)  # a subject cut out of its background
    assert mask(np.full_like(SPOT, 255)).all()


@pytest.mark.parametrize(
    ("picture", "spot", "rest"),
    [
        (layer(0, SPOT), "opaque", "transparent"),
        (layer(255, 255 - SPOT), "transparent", "opaque"),
        (paint((255, 0, 0), 255), "dark", "light"),
        (paint(255, 160), "light", "dark"),
        (paint((253, 231, 37), (68, 1, 84)), "light", "dark"),
    ],
    ids=["black strokes", "an erased white sheet", "red on white", "white on grey", "a plot's colours"],
)
def test_a_mask_with_two_readings_asks_which(picture, spot, rest):
    with pytest.raises(UsageError, match=f"--redraw {spot}"):
        mask(picture)
    assert np.array_equal(mask(picture, words=f"--redraw {spot}"), SPOT)
    assert np.array_equal(mask(picture, words=f"--redraw {rest}"), 255 - SPOT)
    one, other = (recipe(f"--image photo.png --mask mask.png --redraw {part}") for part in (spot, rest))
    assert one.identity() != other.identity()


@pytest.mark.parametrize(
    ("picture", "words", "message"),
    [
        (SPOT * 0, "", "selects nothing"),
        (SPOT.astype(np.uint16) * 0, "", "selects nothing"),
        (SPOT | 255, "--redraw dark", "selects nothing"),
        (layer(255, SPOT * 0), "", "transparent all over"),
        (paint(255, PHOTO), "", "copy of the photo"),
        (SPOT[:, :48], "", "48 x 48 and --image is 64 x 48"),
        (SPOT, "--redraw transparent", "no transparent part"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mask_that_cannot_be_meant_is_refused(picture, words, message):
    with pytest.raises(UsageError, match=message):
        mask(picture, words=words)


def test_a_mask_lines_up_with_its_photo(capsys):
    assert mask(SPOT[::2, ::2]).shape == (24, 32)
    assert mask(SPOT[:, :48], words="--width 32 --height 32").shape == (48, 48)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    assert np.array_equal(mask(np.rot90(SPOT), exif=exif), SPOT)
    save(np.rot90(PHOTO), "photo.png", exif=exif)
    assert np.array_equal(mask(SPOT), SPOT) and not capsys.readouterr().err
    assert np.array_equal(mask(np.rot90(SPOT)), SPOT) and "EXIF turn" in capsys.readouterr().err


def test_a_colour_profile_leaves_data_alone():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"gXYZ", b"rXYZ").replace(b"....", b"gXYZ")
    assert np.array_equal(control(PHOTO, icc_profile=swapped), PHOTO)


def test_only_a_photo_may_have_several_frames(capsys):
    for name in ("a.gif", "a.tif", "a.png"):
        with pytest.raises(UsageError, match="several frames"):
            mask(SPOT, name, save_all=True, append_images=[Image.fromarray(SOFT)])
        assert np.array_equal(recipe(f"--image {name}").photos["image"], paint(255))
        assert "the first is used" in capsys.readouterr().err
    assert np.array_equal(mask(SPOT, "b.tif", save_all=True, append_images=[Image.new("L", (8, 6))]), SPOT)


def test_a_drawing_on_a_clear_layer_goes_on_black():
    for colour in (255, (255, 85, 0)):
        assert np.array_equal(control(layer(colour, SPOT, 255)), paint(colour))
    assert np.array_equal(control(HOLE.astype(np.uint8)), paint(255))
    with pytest.raises(UsageError, match="--control-background black"):
        control(layer(0, SPOT))
    for colour in (0, 255):
        assert np.array_equal(control(layer(colour, SPOT), words="--control-background black"), paint(255))
        assert np.array_equal(control(layer(colour, SPOT), words="--control-background white"), paint(0, 255))
    assert np.array_equal(control(layer(PHOTO, 255 - SPOT)), paint(255, PHOTO))  # A photo stays on white.
    with pytest.raises(UsageError, match="leave out --control-background"):
        control(SPOT, words="--control-background black")


def is_slope(pixels, expected=SLOPE):
    return np.abs(pixels - 255 * expected[..., None]).max() <= 1


@pytest.mark.parametrize(
    ("white", "kind", "name"),
    [
        (65535, "<u2", "a.png"),
        (65535, "<u2", "a.pgm"),
        (65535, ">u2", "a.tif"),
        (255, "<u2", "a.png"),
        (65535, "<i4", "a.tif"),
        (2**31 - 1, "<i4", "a.tif"),
        (1, "<f4", "a.tif"),
        (1, "<f4", "a.pfm"),
        (255, "<f4", "a.tif"),
    ],
)
def test_a_deep_picture_that_fills_its_range(white, kind, name, capsys):
    stored = (SLOPE * white).astype(kind)
    assert is_slope(control(stored, name)) and not capsys.readouterr().err
    assert is_slope(control(stored, name, "--control-near low"), 1 - SLOPE)
    assert is_slope(np.asarray(recipe(f"--image {name}").photos["image"]))


@pytest.mark.parametrize(
    ("unit", "kind", "name", "no_data"),
    [
        (1000, "u2", "a.png", 0),
        (1000, "u2", "a.png", 65535),
        (1e5, "i4", "a.tif", -9999),
        *((1, "f4", "a.tif", value) for value in (0, np.nan, np.inf, 1e10)),
        (1000, "f4", "a.pfm", -np.inf),
    ],
)
def test_measured_depth_asks_which_end_is_near(unit, kind, name, no_data):
    stored = np.where(HOLE, no_data, (0.5 + 6 * SLOPE) * unit).astype(kind)
    with pytest.raises(UsageError, match=r"levels from .* --control-near low"):
        control(stored, name)
    assert is_slope(control(stored, name, "--control-near low"), (1 - SLOPE) * ~HOLE)
    assert is_slope(control(stored, name, "--control-near high"), SLOPE * ~HOLE)


def test_unsigned_32_bit_levels_do_not_wrap():
    signed, unsigned = (struct.pack("<HHIH", ExifTags.Base.SampleFormat, 3, 1, kind) for kind in (2, 1))
    path = Path(save((SLOPE * (2**32 - 1)).astype("u4").view("i4"), "a.tif"))
    path.write_bytes(path.read_bytes().replace(signed, unsigned))
    assert is_slope(np.asarray(recipe("--control-image a.tif").photos["control_image"]))


def test_other_deep_pictures(capsys):
    assert is_slope(control(np.where(HOLE, np.nan, SLOPE).astype("f4"), "a.tif"), SLOPE * ~HOLE)
    holed = np.where(HOLE, 0, 0.2 + 0.8 * SLOPE).astype("f4")
    assert is_slope(control(holed, "a.tif", "--control-near low"), 0.8 * (1 - SLOPE) * ~HOLE)
    assert is_slope(control((SLOPE * 255).astype("u1"), words="--control-near low"), 1 - SLOPE)
    assert is_slope(control((SLOPE * 0.8 * 65535).astype("u2")), SLOPE * 0.8)
    assert "--control-near" in capsys.readouterr().err
    with pytest.raises(UsageError, match="no level that is a number"):
        control((SLOPE * np.nan).astype("f4"), "a.tif")
    with pytest.raises(UsageError, match="in colour"):
        control(PHOTO, words="--control-near low")
    with pytest.raises(UsageError, match="levels from 0 to 4000, so its white is unknown"):
        recipe(f"--image {save((SLOPE * 4000).astype('u2'), 'a.png')}")


def test_dark_labels_beside_a_white_one_are_not_dropped():
    labels = np.where(HOLE & (SLOPE < 0.4), 15, SPOT).astype(np.uint8)
    with pytest.raises(UsageError, match=r"level 15.*--redraw light"):
        mask(labels)
    assert np.array_equal(mask(labels, words="--redraw light") > 127, labels == 255)


def test_a_deep_tiff_whose_zero_is_white():
    Image.fromarray((65535 * (1 - SLOPE)).astype(np.uint16)).save("map.tif")
    entry = struct.pack("<HHI", ExifTags.Base.PhotometricInterpretation, 3, 1)
    Path("map.tif").write_bytes(Path("map.tif").read_bytes().replace(entry + b"\1", entry + b"\0"))
    assert is_slope(np.asarray(recipe("--control-image map.tif").photos["control_image"], int))
