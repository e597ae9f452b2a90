"""Encode a result as PNG, MP4 or WAV, and tell whether a file is a whole one from a given request."""

import io
import itertools
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from stepfold.cli.work import Work
from stepfold.errors import StepfoldError, require, summarise

KINDS = {".png": "pictures", ".mp4": "videos", ".wav": "sounds"}
_BT709, _LIMITED_RANGE = 1, 1  # FFmpeg's numbers for them
_AAC_RATES = (8000, 16000, 22050, 24000, 32000, 44100, 48000)


def encode(work: Work, prompt: str | None, seed: int, stamp: str) -> Iterator[tuple[str, bytes]]:
    """Yield each file's suffix and content."""
    if work.fps or work.sound is not None:
        tags = {"comment": f"seed {seed}, stepfold {stamp}"} | ({"title": prompt} if prompt else {})
        yield ".mp4" if work.fps else ".wav", _encode_streams(work, tags)
        return
    notes = PngInfo()
    for name, text in (("prompt", prompt), ("seed", str(seed)), ("stepfold", stamp)):
        if text is not None:
            notes.add_text(name, text)
    for picture in work.pictures:
        encoded = io.BytesIO()
        picture.save(encoded, "PNG", pnginfo=notes)
        yield ".png", encoded.getvalue()


def _encode_streams(work: Work, tags: dict[str, str]) -> bytes:
    av, encoded = require("av"), io.BytesIO()
    try:
        with av.open(encoded, "w", format="mp4" if work.fps else "wav") as file:
            file.metadata.update(tags)
            # Every stream is declared before the first packet is written.
            tracks = [_video(av, file, work.pictures, work.fps)] if work.fps else []
            if work.sound is not None:
                tracks.append(_sound(av, file, work.sound, work.sample_rate, is_alone=not work.fps))
            for stream, frames in tracks:
                for frame in itertools.chain(frames, [None]):
                    file.mux(stream.encode(frame))
    except (av.FFmpegError, ValueError) as error:
        raise StepfoldError(f"cannot encode the result ({summarise(error)}); run `pip install -U av`") from error
    return encoded.getvalue()


def _video(av: Any, file: Any, pictures: list[Image.Image], fps: float) -> tuple[Any, Iterator[Any]]:
    """Every player shows H.264 with colour at half the resolution, which needs even sides."""
    stream = file.add_stream("h264", rate=Fraction(fps).limit_denominator(1001), options={"crf": "17"})
    across, down = (side % 2 for side in pictures[0].size)
    context = stream.codec_context
    context.width, context.height, context.pix_fmt = pictures[0].width + across, pictures[0].height + down, "yuv420p"
    # Without these, a player guesses the colours from the size.
    context.colorspace = context.color_primaries = context.color_trc = _BT709
    context.color_range = _LIMITED_RANGE

    def convert(picture: Image.Image) -> Any:
        pixels = np.pad(np.asarray(picture.convert("RGB")), [(0, down), (0, across), (0, 0)], "edge")
        return av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(format="yuv420p", dst_colorspace="ITU709")

    return stream, map(convert, pictures)


def _sound(av: Any, file: Any, sound: np.ndarray, rate: int, is_alone: bool) -> tuple[Any, Iterator[Any]]:
    layout = {1: "mono", 2: "stereo"}.get(len(sound), f"{len(sound)}c")
    if is_alone:
        stream = file.add_stream("pcm_s16le", rate=rate, layout=layout)
    else:
        stream = file.add_stream("aac", rate=rate if rate in _AAC_RATES else _AAC_RATES[-1], layout=layout)
        stream.codec_context.bit_rate = 96_000 * len(sound)
    levels = np.ascontiguousarray(sound / max(1, np.abs(sound).max()), np.float32)
    frame = av.AudioFrame.from_ndarray(levels, "fltp", layout)
    frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), 0
    return stream, iter([frame])


def is_finished(path: Path, stamp: str) -> bool:
    try:
        return _is_finished_picture(path, stamp) if path.suffix == ".png" else _is_finished_stream(path, stamp)
    except (OSError, SyntaxError, ValueError):
        return False


def _is_finished_picture(path: Path, stamp: str) -> bool:
    with Image.open(path, formats=["PNG"]) as file:
        if is_ours := file.info.get("stepfold") == stamp:
            file.verify()
        return is_ours


def _is_finished_stream(path: Path, stamp: str) -> bool:
    av = require("av")
    with path.open("rb") as content:
        # A WAV file starts with its length. An MP4 file ends with its index, and then its tags.
        if path.suffix == ".wav" and int.from_bytes(content.read(8)[4:], "little") + 8 != path.stat().st_size:
            return False
        content.seek(0)
        try:
            with av.open(content, "r", format=path.suffix[1:]) as file:
                return file.metadata.get("comment", "").endswith(stamp) and sum(1 for _ in file.decode()) > 0
        except av.FFmpegError:
            return False
