"""What a checkpoint says about how it is to be sampled."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import diffusers
import yaml
from torch import Tensor

from stepfold.cli.output import say
from stepfold.cli.sources import Source
from stepfold.errors import UsageError

_HEADERS = ("modelspec.prediction_type", "modelspec.predict_key")
_CONFIG = re.compile(r" parameterization: (\w+)|\.denoiser_scaling\.(V|Eps)Scaling\b")  # as SD 2 and SDXL have it
_PREDICTIONS = {"v": "v_prediction", "eps": "epsilon", "x0": "sample"}
_ZERO_SNR = "rescale_betas_zero_snr"


def take_statement(state: dict[str, Tensor], header: Mapping[str, str], source: Source) -> dict[str, Any]:
    """Remove the marker keys, and return the scheduler's settings that the file asks for."""
    stated = [header[key] for key in _HEADERS if key in header]
    if source.path and (config := source.path.with_suffix(".yaml")).is_file():
        found = _CONFIG.search(yaml.safe_dump(yaml.safe_load(config.read_bytes())))
        stated[:0] = [found[1] or found[2]] if found else []
    settings: dict[str, Any] = {}
    for bound in ("sigma_min", "sigma_max"):
        if (value := state.pop(f"edm_vpred.{bound}", None)) is not None:
            settings[bound] = value.item()
    # Merging tools copy a header from one parent, so a marker counts for more.
    if state.pop("v_pred", None) is not None or settings:
        stated.insert(0, "v")
    if header.get("ss_v_parameterization", "").lower() == "true":
        stated.append("v")
    if stated:
        settings["prediction_type"] = _PREDICTIONS.get(stated[0].lower(), stated[0].lower())
    if [key for key in ("edm_mean", "edm_std") if state.pop(key, None) is not None]:
        settings["sigma_data"] = 0.5

    levels = state.get("alphas_cumprod")
    ends_in_noise = levels is not None and levels[0].item() > 0.9 and abs(levels[-1].item()) < 1e-6
    if (
        state.pop("ztsnr", None) is not None
        or ends_in_noise
        or header.get("ss_zero_terminal_snr", "").lower() == "true"
    ):
        settings[_ZERO_SNR] = True
    return settings


def obey(scheduler: Any, settings: dict[str, Any], source: Source) -> Any:
    """Return the base's scheduler with those settings."""
    kind, prediction = type(scheduler), scheduler.config.get("prediction_type")
    # A flow model has one way to be sampled, and trainers write their defaults into its header all the same.
    if not settings or "flow" in f"{kind.__name__} {prediction}".lower():
        return scheduler
    if settings.get("prediction_type", "sample") not in _PREDICTIONS.values():
        remedy = "give a --base whose scheduler is made for it"
        raise UsageError(f"{source} says that it predicts {settings['prediction_type']!r}; {remedy}")
    if any(name.startswith("sigma") for name in settings) and "sigma_data" not in scheduler.config:
        raise UsageError(f"{source} says that it has an EDM noise schedule; give a --base with an EDM scheduler")
    if _ZERO_SNR in settings and settings.get("prediction_type", prediction) != "epsilon":
        # Only the last timestep is pure noise, so sampling starts there (arXiv 2305.08891). Predicted noise would say
        # nothing at that one.
        settings = settings | {"timestep_spacing": "trailing"}
    if not settings.keys() <= inspect.signature(kind).parameters.keys():
        say(f"{source} is sampled with DDIMScheduler, since {kind.__name__} cannot follow its noise schedule")
        kind, settings = diffusers.DDIMScheduler, settings | {"clip_sample": scheduler.config.get("clip_sample", False)}
    return kind.from_config(scheduler.config, **settings)
