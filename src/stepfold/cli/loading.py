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
from stepfold.errors import StepfoldError, UsageError, require, summarise

# How the keys of a checkpoint's parts start. Any other key is the denoiser's.
_TEXT_ENCODERS = ("cond_stage_model.", "conditioner.", "text_encoders.")
_AUTOENCODER = ("first_stage_model.", "vae.")
# A checkpoint may hold a few values that the model computes for itself.
_SPARE_WEIGHTS = 1.01


def load_pipeline(recipe: Recipe) -> Any:
    dtype, controlnet = getattr(torch, recipe.dtype), None
    if source := recipe.controlnet:
        with _loading(source):
            load = diffusers.ControlNetModel.from_single_file if source.is_file else diffusers.AutoModel.from_pretrained
            controlnet = load(source.location, dtype=dtype)
    with _loading(recipe.model):
        if recipe.model.is_file:
            pipe = _from_checkpoint(recipe.model, recipe.base, dtype)
        else:
            pipe = _from_pretrained(recipe.model, dtype)
        if controlnet is not None:
            pipe = _with_controlnet(pipe, controlnet, recipe.model, dtype)
        pipe = _for_photos(pipe, recipe)
    if getattr(getattr(getattr(pipe, "transformer", None), "config", None), "concat_padding_mask", False):
        require("torchvision")  # diffusers resizes that mask with it, and would fail with a NameError.
    _add_loras(pipe, recipe.loras)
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
    # The libraries log the same failure several times, and much else besides.
    previous = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except StepfoldError:
        raise
    except Exception as error:  # The hub, the file formats and the model classes each have errors of their own.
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


def _from_pretrained(source: Source, dtype: torch.dtype, **parts: Any) -> Any:
    if not _index(source)[1]:
        return diffusers.DiffusionPipeline.from_pretrained(source.location, dtype=dtype, **parts)
    pipe = diffusers.ModularPipeline.from_pretrained(source.location)
    # `load_components` would only log a part that fails.
    for name in pipe.pretrained_component_names:
        spec = pipe.get_component_spec(name)
        if name not in parts and spec.pretrained_model_name_or_path:
            parts[name] = spec.load(dtype=dtype)
    pipe.update_components(**parts)
    return pipe


def _from_checkpoint(source: Source, base: Source | None, dtype: torch.dtype) -> Any:
    from diffusers.loaders.single_file_utils import fetch_diffusers_config, load_single_file_checkpoint

    checkpoint = load_single_file_checkpoint(source.location)
    if base is None:
        name = fetch_diffusers_config(checkpoint)["pretrained_model_name_or_path"]
        base = Source("base model (guessed, since there is no --base)", name, None)
    with _loading(base):
        index, _ = _index(base)
    with _loading(source, f"check that it is built like {base}"):
        if any(key.startswith(_TEXT_ENCODERS) for key in checkpoint):
            del checkpoint
            kind = getattr(diffusers, index["_class_name"])
            return kind.from_single_file(source.location, config=base.location, dtype=dtype)

        denoiser = "unet" if "unet" in index else "transformer"
        weights: dict[str, dict[str, torch.Tensor]] = {}
        for key, tensor in checkpoint.items():
            weights.setdefault("vae" if key.startswith(_AUTOENCODER) else denoiser, {})[key] = tensor
        parts = {}
        for name, state in weights.items():
            kind, given = getattr(diffusers, index[name][1]), _count(state)
            parts[name] = kind.from_single_file(state, config=base.location, subfolder=name, dtype=dtype)
            # diffusers drops what it has no place for, such as a text adapter, and leaves what it lacks unfilled.
            loaded = parts[name].state_dict()
            if given > _SPARE_WEIGHTS * _count(loaded) or any(tensor.is_meta for tensor in loaded.values()):
                raise UsageError(f"{source} is not just a {kind.__name__}; convert it to a diffusers folder")
    with _loading(base):
        return _from_pretrained(base, dtype, **parts)


def _count(state: dict[str, Any]) -> int:
    return sum(item.numel() for item in state.values() if isinstance(item, torch.Tensor))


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


def _add_loras(pipe: Any, loras: list[tuple[Source, float]]) -> None:
    if not loras:
        return
    if not hasattr(pipe, "load_lora_weights"):
        raise UsageError(f"a {type(pipe).__name__} takes no LoRA; leave out --lora")
    names = [f"lora_{number}" for number in range(len(loras))]
    remedy = "check that it was trained for this kind of model"
    for name, (source, _) in zip(names, loras, strict=True):
        with _loading(source, remedy):
            if source.path and source.is_file:
                pipe.load_lora_weights(str(source.path.parent), weight_name=source.path.name, adapter_name=name)
            else:
                pipe.load_lora_weights(source.location, adapter_name=name)
        if not any(name in loaded for loaded in pipe.get_list_adapters().values()):  # diffusers only logs this.
            raise UsageError(f"{source} fits no layer of the model; {remedy}")
    pipe.set_adapters(names, [strength for _, strength in loras])
