"""Load the pipeline that a command names, and perform its requests."""

import logging
from typing import Any

import torch
from PIL import Image, ImageOps

from stepfold.cli.loading import is_modular, keywords, load_pipeline
from stepfold.cli.photos import size_for
from stepfold.cli.recipe import Recipe, flag
from stepfold.errors import StepfoldError, UsageError, summarise

_SIZE = ("width", "height")
# Where a pipeline's keyword is not the option's name.
_KEYWORDS = {
    "steps": "num_inference_steps",
    "guidance": "guidance_scale",
    "mask": "mask_image",
    "control_scale": "controlnet_conditioning_scale",
}


class Model:
    def __init__(self, recipe: Recipe) -> None:
        self._name, device = recipe.model.name, find_device(recipe.device)
        self.pipe = load_pipeline(recipe).to(device)
        self._accepted = keywords(self.pipe)
        if (recipe.prompts[0] is not None) != ("prompt" in self._accepted):
            if "prompt" in self._accepted:
                raise UsageError(f"{self._name} needs a prompt; give one with --prompt, or a file with --prompts")
            raise UsageError(f"{self._name} takes no prompt; leave out --prompt and --prompts")
        given = recipe.settings | self._fit_photos(recipe)
        if recipe.photos:  # Some pipelines take their size from the picture alone.
            given = {name: value for name, value in given.items() if name in self._accepted or name not in _SIZE}
        if is_modular(self.pipe):
            # It logs each exception on its way out.
            logging.getLogger("diffusers.modular_pipelines.modular_pipeline").setLevel(logging.CRITICAL)
            if "guidance" in given and "guider" in self.pipe.component_names:
                self.pipe.update_components(guider=self.pipe.guider.new(guidance_scale=given.pop("guidance")))
        self._settings = {self._keyword(option): value for option, value in given.items()}
        if getattr(self.pipe, "controlnet", None) is None:
            if "control_image" in given and ("control_image" not in self._accepted or hasattr(self.pipe, "controlnet")):
                raise UsageError(f"{self._name} has no ControlNet to take --control-image; give one with --controlnet")
        elif "control_image" not in given and not is_modular(self.pipe):
            raise UsageError(f"{self._name} has a ControlNet; give its picture with --control-image")

    def request(self, prompt: str | None, seed: int) -> Any:
        text = {} if prompt is None else {"prompt": prompt}
        torch.manual_seed(seed)  # Some pipelines draw without the generator that they are given.
        try:
            return self.pipe(**text, **self._settings, generator=torch.Generator().manual_seed(seed))
        except StepfoldError:
            raise
        except Exception as error:  # Pipelines refuse settings with errors of every kind.
            raise StepfoldError(f"{self._name} could not run with these options: {summarise(error)}") from error

    def pictures(self, prompt: str | None, seed: int) -> list[Image.Image]:
        output = self.request(prompt, seed)
        pictures = output.get("images") if is_modular(self.pipe) else getattr(output, "images", None)
        if not isinstance(pictures, list) or not all(isinstance(item, Image.Image) for item in pictures):
            raise UsageError(f"{self._name} does not make pictures; use stepfold.accelerate on it from Python")
        return pictures

    def _fit_photos(self, recipe: Recipe) -> dict[str, Any]:
        """Return the photos, scaled and cropped to one size, and that size."""
        if not recipe.photos:
            return {}
        # Transformers cut the latent picture into patches of two.
        multiple = max(8, getattr(self.pipe, "vae_scale_factor", 1) * (2 if hasattr(self.pipe, "transformer") else 1))
        first = next(iter(recipe.photos.values()))
        size = size_for(first, recipe.settings.get("width"), recipe.settings.get("height"), multiple)
        fitted = {name: ImageOps.fit(photo, size, Image.Resampling.LANCZOS) for name, photo in recipe.photos.items()}
        return fitted | dict(zip(_SIZE, size, strict=True))

    def _keyword(self, option: str) -> str:
        keyword = _KEYWORDS.get(option, option)
        if option == "control_image":
            return keyword if keyword in self._accepted else "image"
        # Where both exist, `guidance_scale` feeds a distilled model's embedding, and any other model ignores it.
        real_guidance = option == "guidance" and "true_cfg_scale" in self._accepted
        if real_guidance and not self.pipe.transformer.config.get("guidance_embeds", True):
            return "true_cfg_scale"
        if keyword not in self._accepted:
            raise UsageError(f"{self._name} takes no {option.replace('_', ' ')}; leave out {flag(option)}")
        return keyword


def find_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"torch cannot use the device {name!r} ({summarise(error)}); try --device cpu") from error
