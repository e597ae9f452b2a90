"""Make a pipeline's parts from one checkpoint file, with diffusers' converters."""

import re
from collections.abc import Callable
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights
from diffusers.loaders import single_file_utils
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from diffusers.models.model_loading_utils import load_model_dict_into_meta
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from stepfold.cli.sources import Source
from stepfold.cli.weights.gguf_file import encoder_names, read_gguf, restore_axes
from stepfold.cli.weights.ledger import INERT, Ledger
from stepfold.cli.weights.packed import settle
from stepfold.cli.weights.sampling import take_statement
from stepfold.cli.weights.scales import apply_scales
from stepfold.errors import UsageError

State = dict[str, Tensor]

_DENOISER = re.compile(r"^(model\.)?diffusion_model\.")
_CONDITIONER = re.compile(r"^((model|net)\.)?(diffusion_model\.)?llm_adapter\.")  # Anima's
_AUTOENCODER = re.compile(r"^(first_stage_model|vae)\.")
# Its weights are under `transformer` in transformers' names, and under `model` in OpenCLIP's.
_TEXT_ENCODER = re.compile(
    r"(cond_stage_model(\.qwen\w+)?|conditioner\.embedders\.\d+|text_encoders\.\w+)\.(transformer|model)\."
)
_FLUX_NORM = re.compile(r"(\.norm\.(query|key)_norm)\.weight$")  # as ComfyUI saves it
_SECOND_CLIP = (".embedders.1.", ".clip_g.")
_STABLE_DIFFUSION = re.compile(r"\b(input_blocks|down_blocks|first_stage_model|cond_stage_model)\.")
_ANIMA = "circlestone-labs/Anima-Base-v1.0-Diffusers"  # diffusers would take its files for Cosmos's.
_BUILT_LIKE = {"AutoencoderKLQwenImage": "AutoencoderKLWan"}  # Their files have the same names.


class Checkpoint:
    def __init__(self, source: Source, dtype: torch.dtype, keep_packed: bool) -> None:
        self._source, self._dtype, self._keep_packed = source, dtype, keep_packed
        if source.is_gguf:
            (self._state, self.architecture), header = read_gguf(source, dtype), {}
        else:
            content = single_file_utils.load_single_file_checkpoint(source.location)
            self._state = {key: value for key, value in content.items() if isinstance(value, Tensor)}
            self.architecture, header = None, content.metadata
            del content
        self.sampling = take_statement(self._state, header, source)
        apply_scales(self._state, header, source, dtype)
        self._unused = set(self._state)

    @cached_property
    def likely_base(self) -> str:
        if any(map(_CONDITIONER.match, self._state)):
            return _ANIMA
        guess = single_file_utils.fetch_diffusers_config(self._state)["pretrained_model_name_or_path"]
        # diffusers takes whatever it does not know for SD 1.5.
        if "stable-diffusion-v1-5" in guess and not any(map(_STABLE_DIFFUSION.search, self._state)):
            remedy = "give --base, the id or folder of a diffusers model that is built like it"
            raise UsageError(f"the kind of {self._source} cannot be guessed; {remedy}")
        return guess

    def parts(self, base: str, classes: dict[str, str], ledger: Ledger, usual: str) -> dict[str, Any]:
        """Return those of the base's parts that the file holds. `classes` names the class of each that it may hold.

        Keys that do not name their part belong to the `usual` one.
        """
        groups, parts = dict[str, State](), {}
        for key, tensor in self._state.items():
            name = "vae" if _AUTOENCODER.match(key) else "text_conditioner" if _CONDITIONER.match(key) else usual
            groups.setdefault(match[0] if (match := _TEXT_ENCODER.match(key)) else name, {})[key] = tensor
        groups = {name: state for name, state in groups.items() if not all(map(INERT.search, state))}
        encoders = {prefix: state for prefix, state in groups.items() if _TEXT_ENCODER.match(prefix)}
        if "text_encoder" in groups:
            encoders[""] = groups.pop("text_encoder")
        for name in [name for name in groups if name in classes]:
            parts[name] = self._model(getattr(diffusers, classes[name]), base, name, groups[name], ledger)
        kinds = {name: getattr(transformers, kind, None) for name, kind in classes.items() if "text_encoder" in name}
        free = {name: kind.config_class.from_pretrained(base, subfolder=name) for name, kind in kinds.items() if kind}
        for prefix, state in encoders.items():
            is_second = any(mark in prefix for mark in _SECOND_CLIP)
            if fitting := [name for name, config in free.items() if _fits(config, state)]:
                name = max(fitting) if is_second else min(fitting)
                parts[name] = self._text_encoder(kinds[name], free.pop(name), name, prefix, state, ledger)
        if not (parts := {name: part for name, part in parts.items() if part is not None}):
            raise UsageError(f"{self._source} holds no part of the model; {ledger.remedy}")
        ledger.unused(self._unused)
        return parts

    def controlnet(self, ledger: Ledger) -> Any:
        if (model := self._model(diffusers.ControlNetModel, self.likely_base, None, self._state, ledger)) is None:
            raise UsageError(f"{self._source} holds no ControlNet; {ledger.remedy}")
        ledger.unused(self._unused)
        return model

    def _model(self, kind: Any, base: str, name: str | None, state: State, ledger: Ledger) -> Any:
        """Return None if the file has nothing of it."""
        config, part = kind.load_config(base, subfolder=name), name or kind.__name__
        with init_empty_weights():
            wanted = (model := kind.from_config(config)).state_dict()
        with _Origins(state) as origins:
            found = {_bare(key): tensor for key, tensor in state.items()}
            if not wanted.keys() <= found.keys() and (convert := _converter(type(model))):
                # Only this converter needs the prefix, which a file that holds just a UNet may lack.
                prefix = "model.diffusion_model." if convert is single_file_utils.convert_ldm_unet_checkpoint else ""
                spelt = {prefix + _FLUX_NORM.sub(r"\1.scale", key): tensor for key, tensor in found.items()}
                try:
                    converted = convert(checkpoint=spelt, config=config)
                except KeyError as error:
                    ledger.missing(part, [str(error.args[0])])
                found = max(converted, found, key=lambda names: len(names.keys() & wanted.keys()))
        if not (found := {key: tensor for key, tensor in found.items() if key in wanted and tensor is not None}):
            return None
        used = origins.of(found)
        if self._source.is_gguf:
            found = {key: restore_axes(tensor, wanted[key].shape) for key, tensor in found.items()}
        shapes = {key: (tensor.shape, wanted[key].shape) for key, tensor in found.items()}
        ledger.misshapen(part, {key: pair for key, pair in shapes.items() if pair[0] != pair[1]})
        ledger.missing(part, wanted.keys() - found.keys())
        self._unused -= used
        load_model_dict_into_meta(model, found, self._dtype, keep_in_fp32_modules=model._keep_in_fp32_modules)
        settle(model, self._keep_packed)
        return model.eval()

    def _text_encoder(self, kind: Any, config: Any, name: str, prefix: str, state: State, ledger: Ledger) -> Any:
        with _Origins(state) as origins:
            found = {key.removeprefix(prefix): tensor for key, tensor in state.items()}
            if prefix.endswith(".model."):
                found = single_file_utils.convert_open_clip_checkpoint(SimpleNamespace(config=config), state, prefix)
        self._unused -= origins.of(found)
        if "token_embd.weight" in found:
            with init_empty_weights():
                names = encoder_names(self._source, self.architecture, kind(config).state_dict())
            found = {names.get(key, key): tensor for key, tensor in found.items()}
        # SD 3 takes this one's output unprojected, so its files hold no matrix.
        if ".clip_l." in prefix or (not prefix and name == "text_encoder" and config.model_type.startswith("clip")):
            found.setdefault("text_projection.weight", torch.eye(config.hidden_size))
        load = partial(kind.from_pretrained, None, ignore_mismatched_sizes=True, output_loading_info=True)
        model, info = load(config=config, state_dict=found, dtype=self._dtype)
        self._unused.update(ledger.loaded(name, info))
        settle(model, self._keep_packed)
        return model


def _bare(key: str) -> str:
    return _AUTOENCODER.sub("", _DENOISER.sub("", _CONDITIONER.sub("", key)))


def _converter(kind: type) -> Callable[..., State] | None:
    entries = (SINGLE_FILE_LOADABLE_CLASSES.get(_BUILT_LIKE.get(item.__name__, item.__name__)) for item in kind.__mro__)
    return next((entry["checkpoint_mapping_fn"] for entry in entries if entry), None)


def _fits(config: Any, state: State) -> bool:
    """Tell a text encoder by its family and its width."""
    config = config.get_text_config()
    is_clip = any(re.search(r"\b(text_model|resblocks|encoder\.layers)\.", key) for key in state)
    widths = {tensor.shape[0] for key, tensor in state.items() if re.search(r"(norm|ln_\d)\w*\.weight$", key)}
    return is_clip == config.model_type.startswith("clip") and config.hidden_size in widths


class _Origins(TorchFunctionMode):
    """Follows a file's tensors through a converter, which splits and joins them, and drops what it does not know."""

    def __init__(self, state: State) -> None:
        super().__init__()
        self._keys = WeakIdKeyDictionary()
        for key, tensor in state.items():
            self._keys.setdefault(tensor, set()).add(key)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        keys = self.of((args, kwargs))
        for item in tree_leaves(result):
            if isinstance(item, Tensor):
                self._keys[item] = keys
        return result

    def of(self, tree: Any) -> set[str]:
        """Return the keys that went into some tensors."""
        return {key for item in tree_leaves(tree) if isinstance(item, Tensor) for key in self._keys.get(item, ())}
