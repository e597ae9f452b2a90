"""Refuse an option that the pipeline accepts and would not act on, before its first step."""

import math
from typing import Any

from PIL import ImageOps

from stepfold.cli.loading import is_modular
from stepfold.cli.media import compression
from stepfold.cli.recipe import flag
from stepfold.cli.rehearsal import Options, Rehearsal, Run
from stepfold.errors import StepfoldError, UsageError, summarise

SIDES = ("width", "height")
_USUAL_GUIDANCE = 4


class Effects:
    def __init__(self, pipe: Any, name: str, accepted: set[str], rehearsal: Rehearsal) -> None:
        self._pipe, self._name, self._accepted, self._rehearsal = pipe, name, accepted, rehearsal

    def check(self, options: Options, given: set[str]) -> Options:
        """Return the options, with whatever the pipeline needs to keep the size. `given` are the user's own."""
        run = self._rehearsal.run(options)
        if isinstance(options.get("image"), list):
            self._check_references(run)
        self._check_steps(run)
        run = self._keep_size(run, {side: options[side] for side in SIDES if side in given})
        self._check_guidance(run)
        for option, other in _other_values(options).items():
            if option in given and not self._rehearsal.changes(run, [{option: other}]):
                raise UsageError(f"{self._name} does not use {flag(option)} in this kind of request; leave it out")
        return run.options

    def _check_references(self, run: Run) -> None:
        """Most pipelines take a list of pictures for a batch, and some look only at one of them."""
        rehearsal, options, photos = self._rehearsal, run.options, run.options["image"]
        alone = rehearsal.run(options | {"image": photos[0]})
        self._check_steps(alone)
        are_used = rehearsal.run(options | {"image": [photos[0]] * len(photos)}).batch == alone.batch
        if are_used:
            self._check_steps(run)
            others = ([*photos[:i], ImageOps.invert(photo), *photos[i + 1 :]] for i, photo in enumerate(photos))
            are_used = all(rehearsal.changes(run, [{"image": other}]) for other in others)
        if not are_used:
            raise too_many_photos(self._name, len(photos))

    def _check_steps(self, run: Run) -> None:
        if run.denoised:
            return
        options = run.options
        has_strength = "strength" in self._accepted and "image" in options
        if has_strength and self._rehearsal.run(options | {"strength": 1.0}).denoised:
            strength = options.get("strength")
            cause = "the model's default --strength" if strength is None else f"--strength {strength:g}"
            more = f", or give --steps {math.ceil(1 / strength)} or more" if strength else ""
            more = ", or --steps" if strength is None else more
            raise UsageError(f"{cause} leaves no step to take; raise --strength{more}")
        if run.error:
            raise refusal(self._name, run.error, self._missing(options)) from run.error

    def _missing(self, options: Options) -> list[str]:
        """Return the pictures that the pipeline takes and has not been given."""
        if is_modular(self._pipe):  # It lists those of every kind of request.
            return []
        taken = {"image": "image", "mask": "mask_image", "control_image": "control_image"}
        if "control_image" in options and "control_image" not in self._accepted:
            del taken["image"]
        return [
            flag(option) for option, keyword in taken.items() if keyword in self._accepted and option not in options
        ]

    def _keep_size(self, run: Run, asked: dict[str, int]) -> Run:
        if asked and self._size(run, asked) != asked:
            # Some pipelines drop a side that comes alone, choose from a list of sizes, or scale to an area.
            size = run.size | {side: run.options[side] for side in SIDES if side in run.options}
            exact = {"use_resolution_binning": False, "max_area": math.prod(size.values())}
            run = self._rehearsal.run(run.options | size | {key: exact[key] for key in exact.keys() & self._accepted})
            self._check_steps(run)
        if (made := self._size(run, asked)) != asked:
            wanted, nearest = (" ".join(f"{flag(side)} {size[side]}" for side in asked) for size in (asked, made))
            raise UsageError(f"{self._name} would not keep {wanted}; give {nearest}, which it would make instead")
        return run

    def _size(self, run: Run, asked: dict[str, int]) -> dict[str, int]:
        """Return what will become of these sides."""
        processor = getattr(self._pipe, "video_processor", None) or getattr(self._pipe, "image_processor", None)
        scale = compression(self._pipe)
        if hasattr(processor, "resize_and_crop_tensor") and "use_resolution_binning" in self._accepted:
            return asked  # It works at a size from its list, and scales the result.
        multiple = getattr(processor, "config", {}).get("vae_scale_factor", 1)
        prepared = {side: length for side, length in run.size.items() if length != run.options.get(side, 0) // scale}
        return {side: max(1, int(prepared.get(side, asked[side])) // multiple) * multiple for side in asked}

    def _check_guidance(self, run: Run) -> None:
        options, rehearsal = run.options, self._rehearsal
        if options.get("negative_prompt", "").strip() and not self._reads_negative(run):
            remedy = "it is distilled to run without one, so leave it out"
            if self._guidance_would_help(options):
                remedy = "give --guidance above 1, or leave the negative prompt out"
            elif "true_cfg_scale" in self._accepted:
                remedy = "give --true-cfg above 1, such as 4, which doubles each step's work, or leave it out"
            raise UsageError(f"{self._name} would not use --negative-prompt with these options; {remedy}")
        for option in ("guidance", "true_cfg"):
            # Either of these two means no guidance, which is what a model without any gives.
            if (scale := options.get(option, 1)) not in (0, 1) and not rehearsal.changes(
                run, [{option: 0}, {option: 1}]
            ):
                remedy = "it runs without guidance, so leave that out"
                if scale < 1:
                    remedy = "give 1 for no guidance, or more than 1"
                elif "true_cfg_scale" in self._accepted and "negative_prompt" not in options:
                    remedy = "leave it out, or give a --negative-prompt to steer away from, which may be ' '"
                raise UsageError(f"{self._name} would ignore {flag(option)} {scale:g}; {remedy}")

    def _guidance_would_help(self, options: Options) -> bool:
        is_open = "true_cfg" not in options and ("guidance" in options or "guidance_scale" in self._accepted)
        return is_open and self._reads_negative(self._rehearsal.run(options | {"guidance": _USUAL_GUIDANCE}))

    def _reads_negative(self, run: Run) -> bool:
        other = {"negative_prompt": f"not {run.options['negative_prompt']}"}
        return self._rehearsal.changes(run, [other], thorough=False)


def _other_values(options: Options) -> Options:
    """Return a value for each option that would give another picture."""
    others: Options = {name: options[name] + 1 for name in ("steps", "control_scale") if name in options}
    # What lies under a mask may rightly be forgotten.
    for name in ("mask" if "mask" in options else "image", "last_image", "control_image"):
        if name in options and not isinstance(options[name], list):
            others[name] = ImageOps.invert(options[name])
    return others | {"strength": 0.0 if options.get("strength") else 1.0}


def too_many_photos(name: str, count: int) -> UsageError:
    remedy = "give fewer, or use a model that takes references, such as Flux 2 or Qwen-Image-Edit-2509"
    return UsageError(f"{name} cannot use {count} pictures from --image in one result; {remedy}")


def refusal(name: str, error: Exception, missing: list[str]) -> StepfoldError:
    """Return the one line for a pipeline's own error. `missing` are the pictures that it may have wanted."""
    # Pipelines raise the first three for settings that they do not like, and trip over a picture that is None.
    if not isinstance(error, (ValueError, TypeError, AssertionError, *[AttributeError] * bool(missing))):
        remedy = "check them and the model's files"
        return StepfoldError(f"{name} could not run with these options ({summarise(error)}); {remedy}")
    remedy = f"change them, or give {' and '.join(missing)} if it needs that" if missing else "change them"
    return UsageError(f"{name} refuses these options ({summarise(error)}); {remedy}")
