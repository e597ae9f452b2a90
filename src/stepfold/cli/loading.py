"""Assemble the pipeline that a recipe names."""

import contextlib
import inspect
import logging
import sys
import warnings
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import diffusers
import torch

from stepfold.cli.media import check_options, is_video
from stepfold.cli.output import say
from stepfold.cli.recipe import SECOND_DENOISER, Recipe
from stepfold.cli.sources import Source
from stepfold.cli.weights.adapter import Adapter
from stepfold.cli.weights.checkpoint import Checkpoint
from stepfold.cli.weights.folder import checking_parts
from stepfold.cli.weights.ledger import Ledger
from stepfold.cli.weights.lora import Loras
from stepfold.cli.weights.sampling import obey
from stepfold.errors import StepfoldError, UnavailableError, UsageError, require, summarise

_FOLDER_REMEDY = "download the model again"
_LORA_REMEDY = "check that it was trained for this kind of model"


def load_pipeline(recipe: Recipe) -> Any:
    adapters: dict[str | None, list[tuple[Adapter, float]]] = {}  # by the one part that they are for, if any
    for only, given in ((None, recipe.loras), (SECOND_DENOISER, recipe.low_noise_loras)):
        for source, strength in given:
            with _loading(source):
                adapter = Adapter.read(Ledger(source, recipe.skip_unused, _LORA_REMEDY))
            adapters.setdefault(only, []).append((adapter, strength))
    controlnet = recipe.controlnet and _load_controlnet(recipe.controlnet, recipe)
    with _loading(recipe.model):
        pipe = _assemble(recipe)
        if controlnet is not None:
            pipe = _with_controlnet(pipe, controlnet, recipe.model)
        pipe = _for_photos(pipe, recipe)
    if getattr(getattr(getattr(pipe, "transformer", None), "config", None), "concat_padding_mask", False):
        require("torchvision")  # diffusers resizes that mask with it, and would fail with a NameError.
    _do_without_ftfy()
    if recipe.tile_vae:
        try:
            pipe.vae.enable_tiling()
        except (AttributeError, NotImplementedError) as error:
            raise UsageError(f"{recipe.model.name} has no VAE that works in tiles; leave out --tile-vae") from error
    for only, listed in adapters.items():
        loras = Loras(pipe, recipe.device, only)
        for adapter, strength in listed:
            with _loading(adapter.ledger.source, _LORA_REMEDY):
                loras.add(adapter, strength)
    return pipe


def _do_without_ftfy() -> None:
    """Wan's text-to-video pipeline repairs a prompt only if ftfy is installed. Its others fail with a NameError."""
    for name, module in [*sys.modules.items()]:
        if name.startswith("diffusers.") and "basic_clean" in vars(module):
            vars(module).setdefault("ftfy", SimpleNamespace(fix_text=str))


def is_modular(pipe: Any) -> bool:
    return not isinstance(pipe, diffusers.DiffusionPipeline)


def defaults(pipe: Any) -> dict[str, Any]:
    """Return what a call of the pipeline takes, with the value that each has if it is left out, or None."""
    if is_modular(pipe):
        return {item.name: item.default for item in pipe.blocks.inputs}
    taken = inspect.signature(pipe.__call__).parameters.values()
    return {item.name: None if item.default is item.empty else item.default for item in taken}


@contextlib.contextmanager
def _loading(source: Source, remedy: str | None = None) -> Iterator[None]:
    # The libraries log the same failure several times. What they would say of keys, a `Ledger` says.
    previous = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except StepfoldError:
        raise
    except Exception as error:  # The hub, the file formats and the model classes each have errors of their own.
        if isinstance(error.__context__, StepfoldError):  # A modular pipeline wraps whatever its parts raise.
            raise error.__context__ from None
        if isinstance(error, ImportError):
            problem = f"{source} needs a library that is not installed ({summarise(error)})"
            raise UnavailableError(f"{problem}; install it") from error
        if source.path is None:
            remedy = "it is no file or folder here, so check the id and the network"
        elif remedy is None:
            remedy = "check that it is a model of that kind" if source.is_file else "check the folder's files"
        raise UsageError(f"cannot load {source}: {remedy} ({summarise(error)})") from error
    finally:
        logging.disable(previous)


def _index(source: Source) -> tuple[dict[str, Any], bool]:
    """Return a pipeline's list of parts, and whether the pipeline is modular."""
    try:
        index = diffusers.DiffusionPipeline.load_config(source.location)
    except OSError as error:
        try:
            return diffusers.ModularPipeline.load_config(source.location), True
        except OSError:
            raise error from None
    return index, "_blocks_class_name" in index


def _pipeline_class(index: dict[str, Any]) -> Any:
    return getattr(diffusers, str(index.get("_class_name")), None)


def _from_pretrained(source: Source, dtype: torch.dtype, skip_unused: bool, **parts: Any) -> Any:
    with checking_parts(Ledger(source, skip_unused, _FOLDER_REMEDY)):
        index, modular = _index(source)
        if not modular:  # diffusers wants to be told again of a part that was saved as absent, such as SD 3's T5.
            absent = {name: None for name, entry in index.items() if entry == [None, None]}
            # The general class would load its own in the place of an optional part, as Wan's denoisers are.
            kind = (parts and _pipeline_class(index)) or diffusers.DiffusionPipeline
            pipe = kind.from_pretrained(source.location, dtype=dtype, **absent | parts)
            if lost := [name for name, part in parts.items() if getattr(pipe, name, None) is not part]:
                raise UsageError(f"{source} takes no {lost[0]} from a file; put that part into its folder")
            return pipe
        pipe = diffusers.ModularPipeline.from_pretrained(source.location)
        # `load_components` would only log a part that fails.
        for name in pipe.pretrained_component_names:
            spec = pipe.get_component_spec(name)
            if name not in parts and spec.pretrained_model_name_or_path:
                parts[name] = spec.load(dtype=dtype)
    pipe.update_components(**parts)
    return pipe


def _assemble(recipe: Recipe) -> Any:
    """Load the base, with the parts that files hold in the place of its own."""
    base, checkpoint, remedy = recipe.model, None, None
    if recipe.model.is_file:
        checkpoint = _read(recipe.model, recipe)
        base = recipe.base or Source("base model (guessed, since there is no --base)", checkpoint.likely_base, None)
        remedy = f"{recipe.model} is not a whole model, so give a --base that has the other parts"
    with _loading(base):
        index, modular = _index(base)
    classes, parts = _classes(index), dict[str, Any]()
    if not modular and (kind := _pipeline_class(index)):
        check_options(recipe, set(inspect.signature(kind.__call__).parameters))
    _check_second_denoiser(recipe, SECOND_DENOISER in classes)
    for part, source in recipe.files:
        free = {name: kind for name, kind in classes.items() if name.startswith(part) and name not in parts}
        parts |= _parts(_read(source, recipe), source, base, free, part, recipe)
    if checkpoint:
        held = _parts(checkpoint, recipe.model, base, classes, "unet" if "unet" in classes else "transformer", recipe)
        # As in diffusers: a whole checkpoint needs only configs.
        if "safety_checker" in classes and "text_encoder" in held:
            held["safety_checker"] = None
        parts = held | parts
    with _loading(base, remedy):
        pipe = _from_pretrained(base, getattr(torch, recipe.dtype), recipe.skip_unused, **parts)
    if checkpoint:
        scheduler = obey(pipe.scheduler, checkpoint.sampling, recipe.model)
        (pipe.update_components if is_modular(pipe) else pipe.register_modules)(scheduler=scheduler)
    return pipe


def _classes(index: dict[str, Any]) -> dict[str, str]:
    """Return each part's class. A modular pipeline's index may have it only in the entry's third item."""
    entries = {name: entry for name, entry in index.items() if isinstance(entry, list) and entry[1:]}
    specs = {name: entry[2] for name, entry in entries.items() if entry[2:] and isinstance(entry[2], dict)}
    hinted = {name: spec["type_hint"][1] for name, spec in specs.items() if spec.get("pretrained_model_name_or_path")}
    return hinted | {name: entry[1] for name, entry in entries.items() if entry[1]}


def _check_second_denoiser(recipe: Recipe, exists: bool) -> None:
    has_file, name = SECOND_DENOISER in dict(recipe.files), recipe.model.name
    if not exists and (has_file or recipe.low_noise_loras):
        option = "--low-noise" if has_file else "--low-noise-lora"
        raise UsageError(f"{(recipe.base or recipe.model).name} has no second denoiser; leave out {option}")
    if exists and recipe.model.is_file and not has_file:
        say(f"{name} is taken for the high-noise denoiser, and the other is the base's; --low-noise replaces that")
    if exists and recipe.loras and not recipe.low_noise_loras:
        say(f"{name} has two denoisers, and --lora is for the high-noise one; --low-noise-lora is for the other")


def _read(source: Source, recipe: Recipe) -> Checkpoint:
    with _loading(source):
        return Checkpoint(source, getattr(torch, recipe.dtype), recipe.keep_packed)


def _parts(
    checkpoint: Checkpoint, source: Source, base: Source, classes: dict[str, str], usual: str, recipe: Recipe
) -> dict[str, Any]:
    remedy = f"check that it is built like {base}"
    if checkpoint.architecture:
        remedy = f"it says that it is a {checkpoint.architecture!r} model, so {remedy}"
    with _loading(source, remedy):
        return checkpoint.parts(base.location, classes, Ledger(source, recipe.skip_unused, remedy), usual)


def _load_controlnet(source: Source, recipe: Recipe) -> Any:
    with _loading(source):
        if source.is_file:
            return _read(source, recipe).controlnet(Ledger(source, recipe.skip_unused, "give an SD or SDXL ControlNet"))
        with checking_parts(Ledger(source, recipe.skip_unused, _FOLDER_REMEDY)):
            return diffusers.AutoModel.from_pretrained(source.location, dtype=getattr(torch, recipe.dtype))


def _with_controlnet(pipe: Any, controlnet: Any, source: Source) -> Any:
    if is_modular(pipe) and "controlnet" in pipe.component_names:
        pipe.update_components(controlnet=controlnet)
        return pipe
    # diffusers' own table of these leaves some out, HunyuanDiT's among them.
    name = type(pipe).__name__
    kind = getattr(diffusers, name if "ControlNet" in name else name.replace("Pipeline", "ControlNetPipeline"), None)
    if kind is None:
        raise UsageError(f"{source.name} takes no ControlNet; leave out --controlnet")
    return _recast(pipe, kind, controlnet=controlnet)


def _recast(pipe: Any, kind: Any, **more: Any) -> Any:
    """Return another kind of pipeline with the same parts. `from_pipe` would give every weight one type."""
    held, taken = dict(pipe.config) | pipe.components | more, inspect.signature(kind).parameters
    absent = {name: None for name in kind._optional_components if name in taken}
    return kind(**absent | {name: held[name] for name in taken if name in held})


def _for_photos(pipe: Any, recipe: Recipe) -> Any:
    """Return the pipeline of the same family that starts from a picture, if this one does not."""
    if "image" not in recipe.photos or is_modular(pipe):
        return pipe
    accepted = set(defaults(pipe))
    if is_video(accepted):
        return pipe if "image" in accepted else _for_first_frame(pipe, recipe.model)
    if "mask" in recipe.photos:
        family, ready = diffusers.AutoPipelineForInpainting, "mask_image" in accepted
    else:
        # A ControlNet pipeline with one picture calls its control picture `image`.
        wanted = {"image", "control_image"} if hasattr(pipe, "controlnet") else {"image"}
        family, ready = diffusers.AutoPipelineForImage2Image, wanted <= accepted
    try:
        return pipe if ready else family.from_pipe(pipe)
    except ValueError as error:
        option = "mask" if "mask" in recipe.photos else "image"
        raise UsageError(f"{recipe.model.name} takes no {option}; leave out --{option}") from error


def _for_first_frame(pipe: Any, source: Source) -> Any:
    """Most families train a second model for this. In LTX's and in Wan 2.2's small one, the same weights do both."""
    name = type(pipe).__name__
    if name not in ("LTXPipeline", "LTX2Pipeline") and not pipe.config.get("expand_timesteps"):
        raise UsageError(f"{source.name} starts from no picture; leave out --image, or use an image-to-video model")
    return _recast(pipe, getattr(diffusers, name.replace("Pipeline", "ImageToVideoPipeline")))
