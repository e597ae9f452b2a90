"""Assemble the pipeline that a recipe names."""

import contextlib
import inspect
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import diffusers
import torch

from stepfold.cli.recipe import Recipe
from stepfold.cli.sources import Source
from stepfold.cli.weights.adapter import Adapter
from stepfold.cli.weights.checkpoint import Checkpoint
from stepfold.cli.weights.folder import checking_parts
from stepfold.cli.weights.ledger import Ledger
from stepfold.cli.weights.lora import Loras
from stepfold.cli.weights.sampling import obey
from stepfold.errors import StepfoldError, UsageError, require, summarise

_FOLDER_REMEDY = "download the model again"
_LORA_REMEDY = "check that it was trained for this kind of model"


def load_pipeline(recipe: Recipe) -> Any:
    dtype, adapters = getattr(torch, recipe.dtype), []
    for source, strength in recipe.loras:
        with _loading(source):
            adapters.append((Adapter.read(Ledger(source, recipe.skip_unused, _LORA_REMEDY)), strength))
    controlnet = recipe.controlnet and _load_controlnet(recipe.controlnet, dtype, recipe.skip_unused)
    with _loading(recipe.model):
        if recipe.model.is_file:
            pipe = _from_checkpoint(recipe, dtype)
        else:
            pipe = _from_pretrained(recipe.model, dtype, recipe.skip_unused)
        if controlnet is not None:
            pipe = _with_controlnet(pipe, controlnet, recipe.model, dtype)
        pipe = _for_photos(pipe, recipe)
    if getattr(getattr(getattr(pipe, "transformer", None), "config", None), "concat_padding_mask", False):
        require("torchvision")  # diffusers resizes that mask with it, and would fail with a NameError.
    if adapters:
        loras = Loras(pipe, recipe.device)
        for adapter, strength in adapters:
            with _loading(adapter.ledger.source, _LORA_REMEDY):
                loras.add(adapter, strength)
    return pipe


def is_modular(pipe: Any) -> bool:
    return not isinstance(pipe, diffusers.DiffusionPipeline)


def keywords(pipe: Any) -> set[str]:
    """Return what a call of the pipeline takes."""
    if is_modular(pipe):
        return {item.name for item in pipe.blocks.inputs}
    return set(inspect.signature(pipe.__call__).parameters)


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


def _from_pretrained(source: Source, dtype: torch.dtype, skip_unused: bool, **parts: Any) -> Any:
    with checking_parts(Ledger(source, skip_unused, _FOLDER_REMEDY)):
        index, modular = _index(source)
        if not modular:  # diffusers wants to be told again of a part that was saved as absent, such as SD 3's T5.
            parts = {name: None for name, entry in index.items() if entry == [None, None]} | parts
            return diffusers.DiffusionPipeline.from_pretrained(source.location, dtype=dtype, **parts)
        pipe = diffusers.ModularPipeline.from_pretrained(source.location)
        # `load_components` would only log a part that fails.
        for name in pipe.pretrained_component_names:
            spec = pipe.get_component_spec(name)
            if name not in parts and spec.pretrained_model_name_or_path:
                parts[name] = spec.load(dtype=dtype)
    pipe.update_components(**parts)
    return pipe


def _from_checkpoint(recipe: Recipe, dtype: torch.dtype) -> Any:
    source, checkpoint = recipe.model, Checkpoint(recipe.model, dtype)
    base = recipe.base or Source("base model (guessed, since there is no --base)", checkpoint.likely_base, None)
    with _loading(base):
        index, _ = _index(base)
    classes = {name: entry[1] for name, entry in index.items() if isinstance(entry, list) and entry[1:] and entry[1]}
    ledger = Ledger(source, recipe.skip_unused, f"check that it is built like {base}")
    with _loading(source, ledger.remedy):
        parts = checkpoint.parts(base.location, classes, ledger)
    # As in diffusers: a whole checkpoint needs only configs.
    if "safety_checker" in classes and "text_encoder" in parts:
        parts["safety_checker"] = None
    with _loading(base, f"{source} is not a whole model, so give a --base that has the other parts"):
        pipe = _from_pretrained(base, dtype, recipe.skip_unused, **parts)
    scheduler = obey(pipe.scheduler, checkpoint.sampling, source)
    (pipe.update_components if is_modular(pipe) else pipe.register_modules)(scheduler=scheduler)
    return pipe


def _load_controlnet(source: Source, dtype: torch.dtype, skip_unused: bool) -> Any:
    with _loading(source):
        if source.is_file:
            return Checkpoint(source, dtype).controlnet(Ledger(source, skip_unused, "give an SD or SDXL ControlNet"))
        with checking_parts(Ledger(source, skip_unused, _FOLDER_REMEDY)):
            return diffusers.AutoModel.from_pretrained(source.location, dtype=dtype)


def _with_controlnet(pipe: Any, controlnet: Any, source: Source, dtype: torch.dtype) -> Any:
    if is_modular(pipe) and "controlnet" in pipe.component_names:
        pipe.update_components(controlnet=controlnet)
        return pipe
    # diffusers' own table of these leaves some out, HunyuanDiT's among them.
    name = type(pipe).__name__
    kind = getattr(diffusers, name if "ControlNet" in name else name.replace("Pipeline", "ControlNetPipeline"), None)
    if kind is None:
        raise UsageError(f"{source.name} takes no ControlNet; leave out --controlnet")
    return kind.from_pipe(pipe, controlnet=controlnet, dtype=dtype)


def _for_photos(pipe: Any, recipe: Recipe) -> Any:
    """Return the pipeline of the same family that starts from a picture, if this one does not."""
    if "image" not in recipe.photos or is_modular(pipe):
        return pipe
    accepted = keywords(pipe)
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
