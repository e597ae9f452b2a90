"""Where weights come from: a Hugging Face id, a folder or a checkpoint file. Each is checked without loading it."""

import contextlib
import math
import os
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from stepfold.errors import UsageError, require, summarise

CLASSIC_INDEX, MODULAR_INDEX = "model_index.json", "modular_model_index.json"
WEIGHT_SUFFIXES = (".safetensors", ".ckpt", ".pt", ".pth", ".bin")
GGUF = ".gguf"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_LORA_KEY = re.compile(r"lora|lokr_|hada_|\.diff(_b)?$|\.oft_")


@dataclass(frozen=True)
class Source:
    role: str  # such as "model" or "LoRA"
    name: str  # as it was typed
    path: Path | None  # absolute; None for an id

    def __str__(self) -> str:
        return f"the {self.role} {self.name}"

    @property
    def location(self) -> str:
        return str(self.path or self.name)

    @property
    def is_file(self) -> bool:
        return self.path is not None and self.path.is_file()

    @property
    def is_gguf(self) -> bool:
        return self.is_file and self.location.lower().endswith(GGUF)

    def identity(self) -> object:
        """Return something that changes when the weights are replaced."""
        if self.path is None:
            return self.name
        weights = (path for path in self.path.glob("**/*") if path.suffix in WEIGHT_SUFFIXES and path.is_file())
        configs = (path for path in self.path.glob("**/*config.json") if path.is_file())
        own = [path for path in (self.path, self.path.with_suffix(".yaml")) if path.is_file()] if self.is_file else []
        files = own or sorted([*weights, *configs])
        return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]


def find_pipeline(name: str, role: str = "model") -> Source:
    source = find(name, role)
    if source.path and not source.is_file:
        if not any((source.path / index).is_file() for index in (CLASSIC_INDEX, MODULAR_INDEX)):
            raise UsageError(f"{name} is not a folder with a {CLASSIC_INDEX}; give the one that save_pretrained wrote")
    elif source.is_file and role != "model":
        raise UsageError(f"{source} is a file; give a Hugging Face id, or a folder with a {CLASSIC_INDEX}")
    return source


def find_file(name: str, role: str) -> Source:
    if not (source := find(name, role)).is_file:
        problem = "is a folder" if source.path else "is no file here"
        raise UsageError(f"{source} {problem}; give the path of a .safetensors or .gguf file")
    return source


def find_lora(text: str) -> tuple[Source, float]:
    """Read `FILE` or `FILE:STRENGTH`."""
    name, _, ending = text.rpartition(":")
    strength = math.nan
    with contextlib.suppress(ValueError):
        strength = float(ending)
    if name and not os.path.exists(text):
        if math.isfinite(strength):
            return find(name, "LoRA"), strength
        if os.path.isfile(os.path.expanduser(name)):
            raise UsageError(f"the LoRA strength {ending!r} is not a number; write it like {name}:0.8")
    return find(text, "LoRA"), 1.0


def find(name: str, role: str) -> Source:
    path = Path(os.path.expanduser(name)).absolute()
    if not name or not os.path.exists(path):
        if not _HUB_ID.fullmatch(name) or path.suffix.lower() in (*WEIGHT_SUFFIXES, GGUF):
            raise UsageError(f"cannot load the {role} {name}: there is no such file or folder; check the name")
        return Source(role, name, None)
    source = Source(role, name, path)
    if source.is_gguf:
        _check_gguf(source)
    elif source.is_file:
        _check_file(source, path)
    return source


def open_gguf(source: Source) -> Any:
    gguf = require("gguf")
    try:
        reader = gguf.GGUFReader(source.location)
    except (OSError, ValueError, LookupError, OverflowError) as error:  # A file that is cut short trips it anywhere.
        problem = f"{source} is cut short or damaged, or is no GGUF file ({summarise(error)})"
        raise UsageError(f"{problem}; download it again") from error
    if reader.byte_order != "I":
        raise UsageError(f"{source} is for processors with the other byte order; give the usual file")
    return reader


def _check_gguf(source: Source) -> None:
    if source.role == "LoRA":
        raise UsageError(f"{source} is a GGUF file; give the LoRA's .safetensors file, which suits GGUF models too")
    reader = open_gguf(source)
    if (count := reader.get_field("split.count")) and count.contents() > 1:
        raise UsageError(f"{source} is one of {count.contents()} pieces; join them with `llama-gguf-split --merge`")
    names = [tensor.name for tensor in reader.tensors]
    if source.role != "text encoder" and any(re.match(r"token_embd\.|(\w+\.)?blk\.", name) for name in names):
        remedy = "if it is a diffusion model's text encoder, give it with --text-encoder"
        raise UsageError(f"{source.name} is a language model, not a {source.role}; {remedy}")
    _check_role(source, names)


def _check_file(source: Source, path: Path) -> None:
    if path.suffix not in WEIGHT_SUFFIXES:
        raise UsageError(f"{source} is not a checkpoint; give a .safetensors, .gguf or .ckpt file, a folder or an id")
    try:
        if path.suffix != ".safetensors":
            with path.open("rb") as file:  # torch writes a zip archive, and used to write a bare pickle.
                if file.read(1) != b"\x80" and not zipfile.is_zipfile(file):
                    raise UsageError(f"{source} is damaged, or is no checkpoint; download it again")
            return
        with safe_open(path, "numpy") as tensors:
            keys = tensors.keys()
    except (OSError, SafetensorError) as error:
        raise UsageError(f"{source} cannot be read ({summarise(error)}); download it again") from error
    _check_role(source, keys)


def _check_role(source: Source, keys: list[str]) -> None:
    adapting = sum(bool(_LORA_KEY.search(key.lower())) for key in keys)
    if source.role == "LoRA" and not adapting:
        raise UsageError(f"{source.name} holds no LoRA weights; if it is a checkpoint, give it as MODEL")
    if source.role != "LoRA" and 2 * adapting > len(keys):
        raise UsageError(f"{source.name} is a LoRA, not a {source.role}; give it with --lora")
