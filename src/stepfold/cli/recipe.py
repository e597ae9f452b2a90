"""What the arguments ask of a model, with every file that they name checked. Making one does not import torch."""

import argparse
import hashlib
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image

from stepfold.cli.controls import read_control
from stepfold.cli.masks import read_mask
from stepfold.cli.photos import read_photo
from stepfold.cli.prompts import read_prompts
from stepfold.cli.sources import Source, find, find_file, find_lora, find_pipeline
from stepfold.errors import UsageError

SECOND_DENOISER = "transformer_2"
_SETTINGS: tuple[str, ...] = (
    "negative_prompt",
    "steps",
    "guidance",
    "true_cfg",
    "width",
    "height",
    "strength",
    "control_scale",
)
_SETTINGS += ("frames", "fps", "seconds")
_NEEDS = {
    "strength": "image",
    "mask": "image",
    "last_image": "image",
    "redraw": "mask",
    "true_cfg": "negative_prompt",
    "controlnet": "control_image",
    "control_near": "control_image",
    "control_background": "control_image",
    "control_scale": "control_image",
    "search_seconds": "min_psnr",
}


@dataclass(frozen=True)
class Recipe:
    command: str
    model: Source
    base: Source | None
    files: list[tuple[str, Source]]  # that replace a part of the model, with that part's name
    controlnet: Source | None
    loras: list[tuple[Source, float]]
    low_noise_loras: list[tuple[Source, float]]
    skip_unused: bool
    device: str
    dtype: str
    offload: str | None
    tile_vae: bool
    keep_packed: bool  # whether GGUF and fp8 weights stay so
    prompts: list[str | None]
    settings: dict[str, Any]  # those that were given, by option
    photos: dict[str, Image]  # likewise, as the options that say how to read them have made them
    references: list[Image]  # each --image after the first

    @classmethod
    def parse(cls, arguments: argparse.Namespace) -> "Recipe":
        given = {option: value for option, value in vars(arguments).items() if value is not None}
        for option, needed in _NEEDS.items():
            if option in given and needed not in given:
                raise UsageError(f"{flag(option)} needs {flag(needed)}; give that too")
        if len(arguments.image or ()) > 1 and arguments.mask:
            raise UsageError("--mask is for one --image, and there are several; leave out the others")
        model = find_pipeline(arguments.model)
        if arguments.base and not model.is_file:
            raise UsageError(f"--base is for a checkpoint file, which {model.name} is not; leave it out")
        return cls(
            arguments.command,
            model,
            find_pipeline(arguments.base, "base model") if arguments.base else None,
            _find_files(arguments),
            find(arguments.controlnet, "ControlNet") if arguments.controlnet else None,
            [find_lora(text) for text in arguments.lora],
            [find_lora(text) for text in arguments.low_noise_lora],
            arguments.skip_unused,
            arguments.device,
            arguments.dtype,
            given.get("offload"),
            arguments.tile_vae,
            _can_keep_packed(arguments),
            [*read_prompts(arguments.prompts)] if arguments.prompts else [arguments.prompt],
            {option: given[option] for option in _SETTINGS if option in given},
            _read_photos(arguments),
            [read_photo(path, "--image") for path in (arguments.image or [])[1:]],
        )

    def identity(self) -> object:
        """Return all that decides a result, besides its prompt and seed."""
        sources = [source and source.identity() for source in (self.model, self.base, self.controlnet)]
        loras = [(source.identity(), strength) for source, strength in self.loras]
        sources += [(part, source.identity()) for part, source in self.files]
        loras += [((SECOND_DENOISER, source.identity()), strength) for source, strength in self.low_noise_loras]
        pictures = [*self.photos.items(), *enumerate(self.references)]
        photos = {name: (item.size, hashlib.sha256(item.tobytes()).digest()) for name, item in pictures}
        return sources, loras, self.dtype, self.settings | ({"tile_vae": True} if self.tile_vae else {}), photos


def _can_keep_packed(arguments: argparse.Namespace) -> bool:
    """Only the torch backend runs packed weights, and an exported file holds ordinary ones."""
    if arguments.command == "export":
        return False
    named = [arguments.backend] if arguments.command == "generate" else arguments.backend or ["auto"]
    return not {"auto", "torch"}.isdisjoint(named)


def _find_files(arguments: argparse.Namespace) -> list[tuple[str, Source]]:
    named = [(SECOND_DENOISER, arguments.low_noise, "low-noise denoiser"), ("vae", arguments.vae, "VAE")]
    named += [("text_encoder", name, "text encoder") for name in arguments.text_encoder]
    return [(part, find_file(name, role)) for part, name, role in named if name]


def _read_photos(arguments: argparse.Namespace) -> dict[str, Image]:
    photos = {"image": read_photo(arguments.image[0], "--image")} if arguments.image else {}
    if arguments.last_image:
        photos["last_image"] = read_photo(arguments.last_image, "--last-image")
    if arguments.mask:
        crop = (arguments.width, arguments.height) if arguments.width and arguments.height else None
        photos["mask"] = read_mask(arguments.mask, photos["image"], arguments.redraw, crop)
    if path := arguments.control_image:
        reading = arguments.control_near, arguments.control_background
        photos["control_image"] = read_control(path, photos.get("image"), *reading)
    return photos


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")
