"""Check each part that the libraries load from a folder, and find the variant that its files are in."""

import contextlib
import re
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from diffusers import ModelMixin
from diffusers.quantizers.bitsandbytes import BnB4BitDiffusersQuantizer, BnB8BitDiffusersQuantizer
from transformers import PretrainedConfig, PreTrainedModel

from stepfold.cli.weights.ledger import Ledger
from stepfold.errors import UnavailableError, UsageError

_FILE = re.compile(r"(?:diffusion_pytorch_model|pytorch_model|model)(?:\.([\w-]+))?\.(?:safetensors|bin)")
_SHARD = re.compile(r"-\d+-of-\d+")
_MOST_PRECISE_FIRST = ("fp32", "fp16", "bf16")
# By `quant_method`: the module that reads such weights, and its package.
_QUANTISERS = {
    "bitsandbytes": ("bitsandbytes", "bitsandbytes"),
    "quanto": ("optimum.quanto", "optimum-quanto"),
    "torchao": ("torchao", "torchao"),
}


@contextlib.contextmanager
def checking_parts(ledger: Ledger) -> Iterator[None]:
    """A pipeline's loader takes one variant for all of its parts, and gives no account of their keys."""
    with contextlib.ExitStack() as stack:
        for kind in (ModelMixin, PreTrainedModel):
            checked = _checked(vars(kind)["from_pretrained"].__func__, ledger)
            stack.enter_context(patch.object(kind, "from_pretrained", classmethod(checked)))
        stack.enter_context(bitsandbytes_anywhere())
        yield


@contextlib.contextmanager
def bitsandbytes_anywhere() -> Iterator[None]:
    """bitsandbytes runs on a CPU too, but diffusers still asks for a GPU before it loads such weights."""
    with contextlib.ExitStack() as stack:
        for kind in () if torch.accelerator.is_available() else (BnB4BitDiffusersQuantizer, BnB8BitDiffusersQuantizer):
            on_cpu: Any = {"validate_environment": lambda *_, **__: None, "update_device_map": lambda *_: {"": "cpu"}}
            stack.enter_context(patch.multiple(kind, **on_cpu))
        yield


def _checked(load: Callable[..., Any], ledger: Ledger) -> Callable[..., Any]:
    def from_pretrained(kind: type, location: Any, *args: Any, **options: Any) -> Any:
        folder = Path(location, options.get("subfolder") or "")
        config, _ = PretrainedConfig.get_config_dict(location, subfolder=options.get("subfolder") or "")
        if quantisation := config.get("quantization_config"):
            _require_quantiser(quantisation.get("quant_method"), folder, ledger)
        options["variant"] = options.get("variant") or _variant(folder, ledger)
        # The libraries' own errors for a wrong shape point to the log, or advise random weights. But packed
        # weights have other shapes by design, and would be dropped.
        options |= {"output_loading_info": True, "ignore_mismatched_sizes": not quantisation}
        model, info = load(kind, location, *args, **options)
        part = kind.__name__ if folder.name == Path(ledger.source.location).name else folder.name
        ledger.unused(ledger.loaded(part, info))
        return model

    return from_pretrained


def _require_quantiser(method: str, folder: Path, ledger: Ledger) -> None:
    if found := _QUANTISERS.get(method):
        module, package = found
        if not (find_spec(module.partition(".")[0]) and find_spec(module)):
            problem = f"{ledger.source} has its {folder.name} quantised with {package}, which is not installed"
            raise UnavailableError(f"{problem}; run `pip install {package}`")


def _variant(folder: Path, ledger: Ledger) -> str | None:
    found = {match[1] for path in folder.glob("*") if (match := _FILE.fullmatch(_SHARD.sub("", path.name)))}
    if not found or None in found:
        return None
    if precise := next((name for name in _MOST_PRECISE_FIRST if name in found), None):
        return precise
    if len(found) > 1:
        raise UsageError(f"{ledger.source} has {folder.name} as {' and as '.join(sorted(found))}; keep only one there")
    return found.pop()
