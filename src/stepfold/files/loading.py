"""Open one file, or put an exported folder back into its pipeline."""

from collections.abc import Mapping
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
from stepfold.files.module import PLAN_SUFFIXES, FileModule, open_runner
from stepfold.files.standin import stand_in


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
        if not path.is_file():
            raise UsageError(f"there is no file {path}; give the path of an .onnx file, a plan, or an exported folder")
        if like is not None and not isinstance(like, nn.Module):
            raise UsageError(f"`like` is a {type(like).__name__}; for one file, give the module that it replaces")
        entry = next((item for item in manifest.read(path.parent).values() if item.file == path.name), None)
        method = method or (entry.method if entry else "forward")
        if like is not None and not callable(getattr(like, method, None)):
            raise UsageError(
                f"{type(like).__name__} has no method `{method}`; give the module that {path.name} replaces"
            )
        device = self.device or torch.device("cpu" if like is None else execution_device(like))
        if self.device is None and device.type == "cpu" and path.suffix.lower() in PLAN_SUFFIXES:
            device = torch.device("cuda")
        if device.type == "cuda" and device.index is None and torch.cuda.is_available():
            device = torch.device("cuda", torch.cuda.current_device())
        runner = open_runner(path, device, self.backend, self.options.runtime)
        module = FileModule(runner, path, device, entry, self.renamed, self.defaults, self.ignored)
        return module if like is None else stand_in(like, method, module, self.compare, self.options)

    def folder(self, path: Path, target: Any) -> Any:
        entries = manifest.read(path)
        if not entries:
            raise UsageError(f"{path} has no {manifest.NAME}; give the path of one of the files in it")
        if target is None:
            raise UsageError(
                f"{path} is a folder; pass the pipeline or model to load it into as like=, or give one file"
            )
        # Every file is opened before the target is touched.
        loaded: dict[str, nn.Module] = {}
        for entry in entries.values():
            try:
                like = loaded.get(entry.module) or (attrgetter(entry.module)(target) if entry.module else target)
            except AttributeError:
                like = None
            if like is None:
                raise UsageError(
                    f"{type(target).__name__} has no `{entry.module}`; load {path} into the model that it came from"
                )
            loaded[entry.module] = self.file(path / entry.file, like, entry.method)
        for name in filter(None, loaded):
            parent, _, child = name.rpartition(".")
            setattr(attrgetter(parent)(target) if parent else target, child, loaded[name])
        return loaded.get("", target)
