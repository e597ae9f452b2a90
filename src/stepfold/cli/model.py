"""Load the pipeline that a command names, and perform its requests."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image, ImageOps

from stepfold.cli.effects import SIDES, Effects, refusal
from stepfold.cli.loading import is_modular, keywords, load_pipeline
from stepfold.cli.masks import THRESHOLD
from stepfold.cli.output import say
from stepfold.cli.photos import size_for
from stepfold.cli.recipe import Recipe, flag
from stepfold.cli.rehearsal import Options, Rehearsal
from stepfold.cli.watching import Watch
from stepfold.errors import StepfoldError, UsageError, summarise

# Where a pipeline's keyword is not the option's name.
_KEYWORDS = {
    "steps": "num_inference_steps",
    "guidance": "guidance_scale",
    "true_cfg": "true_cfg_scale",
    "mask": "mask_image",
    "control_scale": "controlnet_conditioning_scale",
}
# Where a safety checker says which pictures it has blacked out.
_VERDICTS = ("nsfw_content_detected", "nsfw_detected", "unsafe_images")


class Model:
    def __init__(self, recipe: Recipe, tell: Callable[[str], None] = say) -> None:
        """`tell` takes the notes for the user, each of them once."""
        self._name, device = recipe.model.name, find_device(recipe.device)
        self._tell, self._told, self._prompts = tell, set[str](), set(recipe.prompts)
        self._asked = {side: recipe.settings[side] for side in SIDES if side in recipe.settings}
        self.pipe = load_pipeline(recipe).to(device, silence_dtype_warnings=True)
        self._accepted, self._watch = keywords(self.pipe), Watch(self.pipe, self._name, recipe.dtype)
        if (recipe.prompts[0] is not None) != ("prompt" in self._accepted):
            if "prompt" in self._accepted:
                raise UsageError(f"{self._name} needs a prompt; give one with --prompt, or a file with --prompts")
            raise UsageError(f"{self._name} takes no prompt; leave out --prompt and --prompts")
        options = recipe.settings | self._fit_photos(recipe)
        if is_modular(self.pipe):
            # It logs each exception on its way out.
            logging.getLogger("diffusers.modular_pipelines.modular_pipeline").setLevel(logging.CRITICAL)
        self._configure(options)
        if getattr(self.pipe, "controlnet", None) is None:
            has_place = "control_image" in self._accepted and not hasattr(self.pipe, "controlnet")
            if "control_image" in options and not has_place:
                raise UsageError(f"{self._name} has no ControlNet to take --control-image; give one with --controlnet")
        elif "control_image" not in options and not is_modular(self.pipe):
            raise UsageError(f"{self._name} has a ControlNet; give its picture with --control-image")

        prompt = recipe.prompts[0]
        rehearsal = Rehearsal(self.pipe, self._watch, lambda tried: self._call(self._configure(tried), prompt, 0))
        if rehearsal.is_possible:
            effects = Effects(self.pipe, self._name, self._accepted, rehearsal)
            options = effects.check(options, {*recipe.settings, *recipe.photos})
        self._settings = self._configure(options)

    def request(self, prompt: str | None, seed: int) -> Any:
        try:
            output = self._call(self._settings, prompt, seed)
        except StepfoldError:
            raise
        except Exception as error:  # Pipelines refuse settings with errors of every kind.
            raise refusal(self._name, error, []) from error
        if prompt in self._prompts:  # `bench` makes up others.
            for cuts in self._watch.cuts.values():
                self._note(f"a prompt is too long, and is cut off: {', '.join(cuts.values())}; shorten it")
        return output

    def pictures(self, prompt: str | None, seed: int) -> list[Image.Image]:
        return self.judged_pictures(prompt, seed)[0]

    def judged_pictures(self, prompt: str | None, seed: int) -> tuple[list[Image.Image], bool]:
        """Return the pictures, and whether the model's safety checker has blacked any out."""
        output = self.request(prompt, seed)
        pictures = output.get("images") if is_modular(self.pipe) else getattr(output, "images", None)
        if not isinstance(pictures, list) or not all(isinstance(item, Image.Image) for item in pictures):
            raise UsageError(f"{self._name} does not make pictures; use stepfold.accelerate on it from Python")
        if any(getattr(pictures[0], side) != length for side, length in self._asked.items()):
            size = " x ".join(map(str, pictures[0].size))
            self._note(f"{self._name} makes {size} pixels from this --width and --height; scale or crop the result")
        verdicts = [getattr(output, name, None) for name in _VERDICTS]
        return pictures, any(any(verdict) for verdict in verdicts if verdict is not None)

    def _call(self, settings: dict[str, Any], prompt: str | None, seed: int) -> Any:
        text = {} if prompt is None else {"prompt": prompt}
        self._watch.start()
        torch.manual_seed(seed)  # Some pipelines draw without the generator that they are given.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # They are for the libraries' authors.
            return self.pipe(**text, **settings, generator=torch.Generator().manual_seed(seed))

    def _note(self, note: str) -> None:
        if note not in self._told:
            self._told.add(note)
            self._tell(note)

    def _fit_photos(self, recipe: Recipe) -> Options:
        """Return the photos, scaled and cropped to one size, and that size."""
        if not recipe.photos:
            return {}
        # Transformers cut the latent picture into patches of two.
        multiple = max(8, getattr(self.pipe, "vae_scale_factor", 1) * (2 if hasattr(self.pipe, "transformer") else 1))
        first = next(iter(recipe.photos.values()))
        size = size_for(first, recipe.settings.get("width"), recipe.settings.get("height"), multiple)
        fitted = {name: ImageOps.fit(photo, size, Image.Resampling.LANCZOS) for name, photo in recipe.photos.items()}
        if "mask" in fitted and not any(fitted["mask"].convert("L").histogram()[THRESHOLD:]):
            remedy = "paint a larger part, or change --width and --height"
            raise UsageError(f"--mask selects nothing once it is cropped and scaled to {size[0]} x {size[1]}; {remedy}")
        return fitted | dict(zip(SIDES, size, strict=True))

    def _configure(self, options: Options) -> dict[str, Any]:
        """Give a modular pipeline's guider its scale, and return the other options as the pipeline's keywords."""
        options = dict(options)
        if "image" in options or "control_image" in options:  # Some pipelines take their size from the picture alone.
            options = {name: value for name, value in options.items() if name in self._accepted or name not in SIDES}
        if "guidance" in options and is_modular(self.pipe) and "guider" in self.pipe.component_names:
            self.pipe.update_components(guider=self.pipe.guider.new(guidance_scale=options.pop("guidance")))
        settings = {self._keyword(option): value for option, value in options.items()}
        if {"guidance", "true_cfg"} <= options.keys() and "guidance_scale" not in settings:
            raise UsageError(f"--guidance and --true-cfg are the same setting for {self._name}; leave one out")
        return settings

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
