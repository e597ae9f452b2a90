"""Whether a pipeline makes pictures, video or sound: the options that follow from that, and how to read its output."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from stepfold.cli.recipe import Recipe, flag
from stepfold.cli.work import Work
from stepfold.errors import StepfoldError, UsageError, require

# The pipelines' keywords for each option.
SPELLINGS = {
    "frames": ("num_frames", "video_length", "frames"),
    "fps": ("frame_rate", "fps"),
    "seconds": ("audio_end_in_s", "audio_length_in_s", "audio_duration_s", "audio_duration", "duration"),
}
# What models were trained at, where neither pipeline nor config says. The first match in a pipeline's name counts.
_RATES = {
    **dict.fromkeys(("Mochi", "Framepack", "WanAnimate"), 30),
    **dict.fromkeys(("Hunyuan", "SkyReels", "Kandinsky", "Helios", "Motif"), 24),
    **dict.fromkeys(("Wan", "Sana", "Cosmos2", "ChronoEdit", "AnyFlow"), 16),
    **dict.fromkeys(("CogVideoX", "ConsisID", "AnimateDiff", "EasyAnimate", "Latte"), 8),
    "Allegro": 15,
}
_USUAL_FPS = 16
# Where a safety checker says which pictures it has blacked out.
_VERDICTS = ("nsfw_content_detected", "nsfw_detected", "unsafe_images")


def is_video(accepted: Collection[str]) -> bool:
    return any(name in accepted for name in SPELLINGS["frames"])


def check_options(recipe: Recipe, accepted: Collection[str]) -> None:
    """Refuse the options of another medium. It needs only the pipeline's keywords, and no weights."""
    if is_video(accepted):
        made, own = "video, whose length is --frames", ["frames", "fps"]
    elif any(name in accepted for name in SPELLINGS["seconds"]):
        made, own = "sound, whose length is --seconds", ["seconds"]
    else:
        made, own = "neither video nor sound", []
    for option in SPELLINGS:
        if option in recipe.settings and option not in own:
            raise UsageError(f"{recipe.model.name} makes {made}; leave out {flag(option)}")
    if own and recipe.command == "generate":
        require("av")


def compression(pipe: Any) -> int:
    """Return how many pixels make one side of a latent."""
    return _first(pipe, "vae_scale_factor_spatial", "vae_spatial_compression_ratio", "vae_scale_factor") or 1


class Medium:
    def __init__(
        self,
        pipe: Any,
        recipe: Recipe,
        usual: dict[str, Any],
        check: Callable[[Any], None],
        note: Callable[[str], None],
    ) -> None:
        """`usual` has the pipeline's keywords with their defaults. `check` raises for numbers that are not finite."""
        check_options(recipe, usual)
        self._pipe, self._name, self._asked, self._usual = pipe, recipe.model.name, recipe.settings, usual
        self._check, self._note, self._writes = check, note, recipe.command == "generate"
        self.options = dict(recipe.settings)  # for the pipeline
        if "frames" in self._asked:
            self._check_frames(self._asked["frames"])
        # Some models are told the rate, and move accordingly.
        if (fps := self.options.pop("fps", None)) and any(name in usual for name in SPELLINGS["fps"]):
            self.options["fps"] = int(fps) if fps.is_integer() else fps
        elif fps and not self._writes:
            raise UsageError(f"--fps only sets how fast a file of {self._name} plays, and none is made; leave it out")
        if is_video(usual) and "output_type" in usual:
            self.options["output_type"] = "pil"

    def _check_frames(self, frames: int) -> None:
        """A causal autoencoder makes one frame from its first latent, and several from each of the others."""
        stride = _first(self._pipe, "vae_scale_factor_temporal", "vae_temporal_compression_ratio") or 1
        usual = _first(self._usual, *SPELLINGS["frames"]) or _first(self._pipe, "transformer.config.sample_frames") or 1
        if (usual - 1) % stride == 0 and (over := (frames - 1) % stride):
            cause = f"{self._name} makes one frame and then {stride} at a time, so it would not keep --frames {frames}"
            raise UsageError(f"{cause}; give --frames {frames - over} or {frames - over + stride}")

    def read(self, output: Any) -> Work:
        pictures, frames = _first(output, "images"), _first(output, "videos", "frames", "video")
        fps, sound = None, _first(output, "audios", "audio", "sound")
        if not _are_pictures(pictures):
            pictures = frames[0] if isinstance(frames, list) and not _are_pictures(frames) else frames
            if _are_pictures(pictures):
                fps = self._fps()
            elif frames is None and sound is not None:
                pictures = []
            else:
                made = "makes no pictures, video or sound that can be saved"
                raise UsageError(f"{self._name} {made}; use stepfold.accelerate on it from Python")
        if pictures:
            self._compare(pictures, is_video=fps is not None)
        if sound is not None:
            return Work(pictures, fps, self._levels(sound), self._sample_rate(output))
        verdicts = [getattr(output, name, None) for name in _VERDICTS]
        return Work(pictures, fps, is_blocked=any(any(verdict) for verdict in verdicts if verdict is not None))

    def _compare(self, pictures: list[Image.Image], is_video: bool) -> None:
        """Say where the result is not what was asked for."""
        width, height = pictures[0].size
        if (self._asked.get("width", width), self._asked.get("height", height)) != (width, height):
            size = f"{width} x {height} pixels"
            self._note(f"{self._name} makes {size} from this --width and --height; scale or crop the result")
        if is_video and self._asked.get("frames", len(pictures)) != len(pictures):
            self._note(f"{self._name} makes {len(pictures)} frames from --frames {self._asked['frames']}")
        if is_video and self._writes and (width % 2 or height % 2):
            self._note(f"players need even sides, so the edge of these {width} x {height} pixels is repeated")

    def _fps(self) -> float:
        if known := self._asked.get("fps") or _first(self._usual, *SPELLINGS["fps"]):
            return known
        kind = type(self._pipe).__name__
        if _first(self._pipe, "config.expand_timesteps"):  # Wan 2.2's small model
            return 24
        if "CogVideoX" in kind and self._pipe.transformer.config.patch_size_t:  # version 1.5
            return 16
        if not (known := next((rate for family, rate in _RATES.items() if family in kind), None)) and self._writes:
            self._note(f"the frame rate of {self._name} is not known, so it is {_USUAL_FPS}; --fps gives another")
        return known or _USUAL_FPS

    def _levels(self, sound: Any) -> np.ndarray:
        self._check(sound)
        levels = torch.as_tensor(sound).detach().float().cpu()
        if not levels.numel():
            raise UsageError(f"{self._name} makes no sound of that length; raise --seconds")
        if self._writes and levels.abs().max() > 1:
            self._note("a sound that goes beyond full scale is turned down to it, so that it does not clip")
        return levels.flatten(0, -2).numpy() if levels.ndim > 1 else levels[None].numpy()

    def _sample_rate(self, output: Any) -> int:
        names = ("output_sampling_rate", "sampling_rate", "sample_rate")
        holders = ("", *(f"{part}.config." for part in ("vocoder", "audio_vae", "sound_tokenizer", "vae")))
        if rate := _first(output, *names) or _first(self._pipe, *(start + name for start in holders for name in names)):
            return int(rate)
        raise StepfoldError(f"{self._name} does not say its sample rate; use stepfold.accelerate on it from Python")


def _are_pictures(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, Image.Image) for item in value)


def _first(holder: Any, *paths: str) -> Any:
    """Return the first of these keys or dotted attributes that is there and is not None."""
    for path in paths:
        value = holder
        for name in path.split("."):
            value = value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)
        if value is not None:
            return value
    return None
