"""Load the pipeline that a command names, and perform its requests."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

import torch

from stepfold.cli.effects import SIDES, Effects, refusal, too_many_photos
from stepfold.cli.fitting import fit_photos
from stepfold.cli.loading import defaults, is_modular, load_pipeline
from stepfold.cli.media import SPELLINGS, Medium
from stepfold.cli.offload import place
from stepfold.cli.output import say
from stepfold.cli.recipe import Recipe, flag
from stepfold.cli.rehearsal import Options, Rehearsal
from stepfold.cli.watching import Watch
from stepfold.cli.work import Work
from stepfold.errors import StepfoldError, UsageError, summarise

# Where a pipeline's keyword is not the option's name.
_KEYWORDS = {
    "steps": "num_inference_steps",
    "guidance": "guidance_scale",
    "true_cfg": "true_cfg_scale",
    "mask": "mask_image",
    "control_scale": "controlnet_conditioning_scale",
}


class Model:
    def __init__(self, recipe: Recipe, tell: Callable[[str], None] = say) -> None:
        """`tell` takes the notes for the user, each of them once."""
        self._name, device = recipe.model.name, find_device(recipe.device)
        self._tell, self._told, self._prompts = tell, set[str](), set(recipe.prompts)
        self.pipe = load_pipeline(recipe)
        usual = defaults(self.pipe)
        self._accepted, self._watch = set(usual), Watch(self.pipe, self._name, recipe.dtype)
        self._medium = Medium(self.pipe, recipe, usual, self._watch.check, self._note)
        if (recipe.prompts[0] is not None) != ("prompt" in self._accepted):
            if "prompt" in self._accepted:
                raise UsageError(f"{self._name} needs a prompt; give one with --prompt, or a file with --prompts")
            raise UsageError(f"{self._name} takes no prompt; leave out --prompt and --prompts")
        options = self._medium.options | fit_photos(self.pipe, recipe, usual, self._note)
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

        place(self.pipe, device, recipe.offload, self._name)
        prompt = recipe.prompts[0]
        rehearsal = Rehearsal(self.pipe, self._watch, lambda tried: self._call(self._configure(tried), prompt, 0))
        if rehearsal.is_possible:
            effects = Effects(self.pipe, self._name, self._accepted, rehearsal)
            options = effects.check(options, {*recipe.settings, *recipe.photos})
            if recipe.offload == "model" and not is_modular(self.pipe):
                self.pipe.maybe_free_model_hooks()  # as at the end of a request that is not stopped
        elif isinstance(options.get("image"), list):
            raise too_many_photos(self._name, len(options["image"]))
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

    def make(self, prompt: str | None, seed: int) -> Work:
        return self._medium.read(self.request(prompt, seed))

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
        keyword = next((name for name in SPELLINGS.get(option, ()) if name in self._accepted), None)
        keyword = keyword or _KEYWORDS.get(option, option)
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
