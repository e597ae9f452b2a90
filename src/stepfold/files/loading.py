"""Open one file, or put an exported folder into its pipeline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stepfold.base.libraries import execution_device
from stepfold.base.options import Options
from stepfold.errors import UsageError
from stepfold.files import manifest
from stepfold.files.manifest import Entry
from stepfold.files.methods import find_method
from stepfold.files.module import PLAN_SUFFIXES, FileModule, open_runner
from stepfold.files.standin import stand_in

# What optimum and diffusers call the file in each component's folder.
_COMPONENT_FILE = "model.onnx"


@dataclass
class Loader:
    device: torch.device | None
    backend: str
    options: Options
    renamed: Mapping[str, str]
    defaults: Mapping[str, Any]
    ignored: frozenset[str]
    compare: bool

    def file(self, path: Path, like: Any, method: str | None) -> nn.Module:
        if like is None:
            return self._open(path, _entries(path)[:1], None)[0]
        if not isinstance(like, nn.Module):
            raise UsageError(f"`like` is a {type(like).__name__}; for one file, give the module that it replaces")
        return self._in_place_of(like, path, method)[0]

    def folder(self, path: Path, target: Any, method: str | None) -> Any:
        listed = [(entries[0].module, path / entries[0].file) for entries in manifest.read(path).values()]
        components = sorted(path.glob(f"*/{_COMPONENT_FILE}"))
        if not (listed or components):
            raise UsageError(f"{path} has no {manifest.NAME}; give the path of one of the files in it")
        if target is None:
            raise UsageError(
                f"{path} is a folder; pass the pipeline or model to load it into as like=, or give one file"
            )
        if method:
            raise UsageError(f"{path} is a folder, and method= is for one file; leave it out, or give that file")
        listed = listed or [(_component(file.parent.name, target), file) for file in components]
        originals = {name: _module(target, name, path) for name, _ in listed}
        # Every file is opened before the target is touched.
        loaded, placed = dict(originals), dict[object, Path]()
        for name, file in listed:
            loaded[name], taken = self._in_place_of(loaded[name], file, None)
            if (earlier := placed.setdefault((name, taken), file)) != file:
                raise UsageError(f"{earlier} and {file} both stand for `{name}`; load the one that you want")
        for name in filter(None, loaded):
            parent, _, child = name.rpartition(".")
            setattr(attrgetter(parent)(target) if parent else target, child, loaded[name])
        _replace_elsewhere(target, {id(originals[name]): loaded[name] for name in filter(None, loaded)}, set())
        return loaded.get("", target)

    def _in_place_of(self, like: nn.Module, path: Path, method: str | None) -> tuple[nn.Module, str]:
        """Return the module and its method. A file comes with those for the other ways of calling its stage."""
        entries = _entries(path)
        named = method or (entries[0].method if entries else None)
        if named and not callable(getattr(like, named, None)):
            title = type(like).__name__
            raise UsageError(f"{title} has no method `{named}`; give the module that {path.name} replaces")
        files = self._open(path, entries, like)
        method = find_method(like, files[0], named)
        return stand_in(like, method, files, self.compare, not named, self.options), method

    def _open(self, path: Path, entries: Sequence[Entry], like: nn.Module | None) -> list[FileModule]:
        device = self.device or torch.device("cpu" if like is None else execution_device(like))
        if self.device is None and device.type == "cpu" and path.suffix.lower() in PLAN_SUFFIXES:
            device = torch.device("cuda")
        if device.type == "cuda" and device.index is None and torch.cuda.is_available():
            device = torch.device("cuda", torch.cuda.current_device())
        ways: list[tuple[Path, Entry | None]] = [(path.with_name(item.file), item) for item in entries]
        paths = [_require_file(item) for item in dict(ways or [(path, None)])]
        runners = {item: open_runner(item, device, self.backend, self.options.runtime) for item in paths}
        files = [
            FileModule(runners[item], item, device, entry, self.renamed, self.defaults, self.ignored)
            for item, entry in ways or [(path, None)]
        ]
        mentioned = {*self.renamed.values(), *(self.renamed.get(name, name) for name in self.defaults)}
        for name in mentioned - {port.name for file in files for port in file.inputs}:
            raise files[0].refusal(f"`names` or `defaults` mentions `{name}`, which is not an input")
        return files


def _require_file(path: Path) -> Path:
    if not path.is_file():
        raise UsageError(f"there is no file {path}; give the path of an .onnx file, a plan, or an exported folder")
    return path


def _entries(path: Path) -> list[Entry]:
    """Return those of the stage that a file was exported for, with its own first."""
    stages = manifest.read(_require_file(path).parent).values()
    entries = next((listed for listed in stages if any(item.file == path.name for item in listed)), [])
    return sorted(entries, key=lambda item: item.file != path.name)


def _replace_elsewhere(holder: Any, twins: Mapping[int, nn.Module], seen: set[int]) -> None:
    """A module may be held in several places, and a call through any of them must reach its file."""
    children = vars(holder)["_modules"] if isinstance(holder, nn.Module) else getattr(holder, "__dict__", {})
    for name, child in list(children.items()):
        if id(child) in twins:
            setattr(holder, name, twins[id(child)])
        if isinstance(child, nn.Module) and id(child) not in seen:
            seen.add(id(child))
            _replace_elsewhere(child, twins, seen)


def _component(folder: str, target: Any) -> str:
    """`vae_decoder` is a part of `vae`, but `text_encoder_2` is not one of `text_encoder`."""
    owner, _, part = folder.rpartition("_")
    return owner if owner and not (hasattr(target, folder) or part.isdigit()) else folder


def _module(target: Any, name: str, folder: Path) -> nn.Module:
    try:
        found = attrgetter(name)(target) if name else target
    except AttributeError:
        found = None
    if not isinstance(found, nn.Module):
        lack = f"has no `{name}`" if name else "is not a module"
        raise UsageError(
            f"{type(target).__name__} {lack}; load {folder} into the model that it came from, or its files one by one"
        )
    return found
