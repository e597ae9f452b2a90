"""Load the pipeline that a command names, and perform its requests."""

import argparse
import inspect
import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from stepfold.errors import StepfoldError, UnavailableError, UsageError, summarise

_OPTIONS = {"prompt": "prompt", "steps": "num_inference_steps", "width": "width", "height": "height"}


class Model:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._name, device = arguments.model, _device(arguments.device)
        self.pipe = _load(self._name, getattr(torch, arguments.dtype)).to(device)
        given = {option: value for option in _OPTIONS if (value := getattr(arguments, option)) is not None}
        accepted = inspect.signature(self.pipe.__call__).parameters
        for option in given:
            if _OPTIONS[option] not in accepted:
                raise UsageError(f"{self._name} takes no {option}; leave out --{option}")
        if "prompt" in accepted and "prompt" not in given:
            raise UsageError(f"{self._name} needs a prompt; give one with --prompt")
        self._settings = {_OPTIONS[option]: value for option, value in given.items()}

    def request(self, seed: int) -> Any:
        try:
            return self.pipe(**self._settings, generator=torch.Generator().manual_seed(seed))
        except (ValueError, TypeError, RuntimeError) as error:
            raise StepfoldError(f"{self._name} could not run with these options: {summarise(error)}") from error


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"torch cannot use the device {name!r} ({summarise(error)}); try --device cpu") from error


def _load(name: str, dtype: torch.dtype) -> Any:
    if not (find_spec("diffusers") and find_spec("transformers")):
        raise UnavailableError(
            "this command needs the diffusers extra: `pip install '.[diffusers]'` in stepfold's folder"
        )
    path = Path(name).expanduser()
    if path.exists() and not (path / "model_index.json").is_file():
        raise UsageError(f"{name} is not a folder with a model_index.json; give the folder that save_pretrained wrote")
    # The libraries log the same failure several times, and much else besides.
    logging.disable(logging.WARNING)
    try:
        from diffusers import DiffusionPipeline

        return DiffusionPipeline.from_pretrained(str(path) if path.exists() else name, dtype=dtype)
    except Exception as error:  # The hub, the file formats and the model classes each have errors of their own.
        remedy = (
            "check the folder's files" if path.exists() else "it is no folder here, so check the id and the network"
        )
        raise UsageError(f"cannot load the model {name}: {remedy} ({summarise(error)})") from error
    finally:
        logging.disable(logging.NOTSET)
