"""Prompt files and photos, as people really save them."""

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from stepfold import StepfoldError
from stepfold.cli.photos import read_photo, size_for
from stepfold.cli.prompts import read_prompts

PROMPTS = ["a café, 35mm", "雪の中の狐 🦊", "ثعلب في الثلج", '# "{tag}" $(ls) ../x', "a café, 35mm"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", " \t\r\n\r\n\u3000\n", "\n\ufeff"])
def test_a_prompt_file_reads_the_same_however_it_was_saved(tmp_path, encoding, ending):
    (tmp_path / "prompts").write_bytes(ending.join(PROMPTS).encode(encoding))
    assert read_prompts(tmp_path / "prompts") == PROMPTS


def test_text_that_looks_the_same_reads_the_same(tmp_path):
    (tmp_path / "prompts").write_bytes("a\xa0cafe\u0301".encode())
    assert read_prompts(tmp_path / "prompts") == ["a caf\xe9"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"fox\ncaf\xe9\n", "line 2 .* is not UTF-8"),
        ("a.txt", b"\xef\xbb\xbf \r\n\r\n", "is empty"),
        ("a.txt", b"", "is empty"),
        ("a.txt", b"fox\n" + b"x" * 100_001, "line 2 .* over 100,000 characters"),
        ("a.docx", b"PK\x03\x04\x14\x00", "control characters"),
        ("a.CSV", b'prompt\n"a fox, red"', "as a .txt file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unclear_prompt_file_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(StepfoldError, match=message):
        read_prompts(tmp_path / name)


@pytest.fixture
def seen(tmp_path):
    def save_and_read(picture, name="photo.png", **options):
        picture.save(tmp_path / name, **options)
        return np.asarray(read_photo(tmp_path / name, "--image")).tolist()

    return save_and_read


def test_transparency_shows_white(seen):
    white, red = [255, 255, 255], [255, 0, 0]
    pixels = np.array([[[0, 9, 0, 0], [255, 0, 0, 255], [0, 0, 0, 128]]], np.uint8)
    assert seen(Image.fromarray(pixels)) == [[white, red, [127] * 3]]
    assert seen(Image.new("LA", (1, 1), (0, 0))) == [[white]]
    palette = Image.frombytes("P", (2, 1), b"\0\1")
    palette.putpalette([0, 0, 255, *red])
    assert seen(palette) == [[[0, 0, 255], red]]
    assert seen(palette, transparency=0) == seen(palette, "photo.gif", transparency=0) == [[white, red]]


@pytest.mark.parametrize("name", ["photo.jpg", "photo.png", "photo.tif", "photo.webp"])
def test_a_photo_taken_sideways_is_upright(seen, name):
    upright = Image.linear_gradient("L").resize((8, 16)).convert("RGB")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    actual = seen(upright.rotate(90, expand=True), name, exif=exif, **({} if ".tif" in name else {"quality": 98}))
    assert np.abs(np.subtract(actual, upright)).max() < 6


def test_other_depths_and_colour_spaces(seen):
    assert seen(Image.fromarray(np.array([[0x8080, 0xFFFF]], np.uint16))) == [[[128] * 3, [255] * 3]]
    assert seen(Image.new("CMYK", (1, 1), (0, 255, 255, 0)), "photo.tif") == [[[255, 0, 0]]]
    red = Image.new("RGB", (1, 1), "red")
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    assert seen(red, icc_profile=swapped) == [[[0, 0, 255]]]
    assert seen(red, icc_profile=b"broken") == [[[255, 0, 0]]]


def test_a_photo_that_was_cut_short_is_refused(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "photo.jpg")
    (tmp_path / "photo.jpg").write_bytes((tmp_path / "photo.jpg").read_bytes()[:900])
    with pytest.raises(StepfoldError, match="truncated"):
        read_photo(tmp_path / "photo.jpg", "--image")


def test_sizes_follow_the_photo():
    camera, small = Image.new("1", (4032, 3024)), Image.new("1", (515, 389))
    assert size_for(camera, None, None, 16) == (1168, 880)
    assert size_for(camera, None, 384, 8) == (512, 384)
    assert size_for(small, None, None, 8) == (512, 384)
    assert size_for(small, 64, 128, 8) == (64, 128)
