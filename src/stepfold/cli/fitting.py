"""Bring a request's photos to a size that the pipeline takes."""

from collections.abc import Callable
from typing import Any

from PIL import Image, ImageOps

from stepfold.cli.masks import THRESHOLD
from stepfold.cli.media import compression, is_video
from stepfold.cli.photos import USUAL_PIXELS, size_for
from stepfold.cli.recipe import Recipe
from stepfold.errors import UsageError

_FILTER = Image.Resampling.LANCZOS
_VIDEO_MULTIPLE = 32  # LTX's pipelines ask for it, whatever their autoencoder.


def fit_photos(pipe: Any, recipe: Recipe, usual: dict[str, Any], note: Callable[[str], None]) -> dict[str, Any]:
    """Return the photos and the result's size, as options. `usual` has the pipeline's keywords and their defaults."""
    if not recipe.photos:
        return {}
    size = _size(pipe, recipe, usual)
    fitted: dict[str, Any] = {name: ImageOps.fit(photo, size, _FILTER) for name, photo in recipe.photos.items()}
    if "mask" in fitted and not any(fitted["mask"].convert("L").histogram()[THRESHOLD:]):
        remedy = "paint a larger part, or change --width and --height"
        raise UsageError(f"--mask selects nothing once it is cropped and scaled to {size[0]} x {size[1]}; {remedy}")
    if recipe.references:  # Each keeps its own shape.
        photos = fitted["image"] = [_shrink(photo) for photo in (recipe.photos["image"], *recipe.references)]
        if type(pipe).__name__ == "FluxKontextPipeline":
            note(f"{recipe.model.name} sees one picture, so it gets the {len(photos)} side by side, from the left")
            fitted |= {"image": _shrink(_side_by_side(photos)), "_auto_resize": False}  # That would stretch them.
    return fitted | {"width": size[0], "height": size[1]}


def _size(pipe: Any, recipe: Recipe, usual: dict[str, Any]) -> tuple[int, int]:
    photo, scale = next(iter(recipe.photos.values())), compression(pipe)
    width, height = recipe.settings.get("width"), recipe.settings.get("height")
    # Transformers cut the latent picture into patches of two.
    multiple = max(8, scale * (2 if hasattr(pipe, "transformer") else 1))
    if not is_video(usual):
        return size_for(photo, width, height, multiple)
    config = getattr(getattr(pipe, "transformer", None), "config", {})
    if config.get("use_learned_positional_embeddings"):  # Such a model, like CogVideoX-5b-I2V, has one size.
        return width or config["sample_width"] * scale, height or config["sample_height"] * scale
    pixels = (usual.get("width") or 0) * (usual.get("height") or 0) or USUAL_PIXELS
    return size_for(
        photo, width, height, max(scale, _VIDEO_MULTIPLE) if "LTX" in type(pipe).__name__ else multiple, pixels
    )


def _shrink(photo: Image.Image) -> Image.Image:
    return photo.resize(size_for(photo, None, None, 1), _FILTER)


def _side_by_side(photos: list[Image.Image]) -> Image.Image:
    scaled = [photo.resize(size_for(photo, None, photos[0].height, 1), _FILTER) for photo in photos]
    row, left = Image.new("RGB", (sum(photo.width for photo in scaled), photos[0].height)), 0
    for photo in scaled:
        row.paste(photo, (left, 0))
        left += photo.width
    return row
