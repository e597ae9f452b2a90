"""Exported files in ComfyUI: write them with a note of what they hold, and use one only for calls that it holds for.

A file takes the data among a call's options as arguments, and holds the patches. It knows nothing of the other options.
"""

import contextlib
import json
import logging
from collections.abc import Collection, Hashable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor, nn

from stepfold import api
from stepfold.adapters.comfyui.fingerprint import Patches, WeightsDigest
from stepfold.adapters.comfyui.network import OPTIONS, Network, Request, forget_logs
from stepfold.adapters.comfyui.operations import traceable_operations
from stepfold.base.calls import CONSTANTS, Call
from stepfold.base.lru import LRU
from stepfold.base.options import Options
from stepfold.base.overriding import overriding
from stepfold.errors import StageError, StepfoldError, UsageError, summarise
from stepfold.files import manifest
from stepfold.reports import StageReport
from stepfold.runtime import install
from stepfold.runtime.router import Router
from stepfold.runtime.stage import Stage
from stepfold.runtime.ways import Ways

DENOISER, TEXT_ADAPTER, DECODER = "diffusion_model", "text_adapter", "vae_decode"
NOTE = "comfyui.json"
# A file serves any sampler and any batch, however guidance makes it up.
_NOT_ARGUMENTS = frozenset({"uuids", "wrappers", "callbacks", "sample_sigmas", "cond_or_uncond", "sigmas"})
_log = logging.getLogger(__name__)


class Export:
    """A call that is about to be made, kept to be written as a file."""

    def __init__(self, request: Request, attached: Collection[Any]) -> None:
        self._request, self._attached = _for_files(request), attached
        self._ways = Ways()
        self._ways.add(Call(self._request.args, self._request.kwargs))
        self._patches = _patches(self._request, attached)
        self._read: list[str] = []

    def prepare(self, name: str, options: Options, stack: contextlib.ExitStack) -> Network:
        """Return a module that `export` takes for one whose stage has answered this call, until the stack closes."""
        request, code = self._request, _code(self._request)
        forget_logs(request.module)
        if self._patches.obstacle or _patches(request, self._attached).digest != self._patches.digest:
            reason = self._patches.obstacle or "a model patch keeps state from call to call"
            raise StageError(f"{name} cannot be exported: {reason}")
        network = Network(request.module, request.method, code)
        install.mount(network, Stage, "forward", name, options)
        stage = install.stages_of(network)["forward"]
        stage.router = Router(network, options, stage.tally)
        stage.router.ways = self._ways
        unknown = {key: _Unknown(key, self._read) for key in request.aside}
        stack.enter_context(overriding(network.aside, "options", unknown | code))
        stack.enter_context(traceable_operations(request.module))
        stack.callback(self._refuse_reads, name)
        return network

    def contents(self) -> "_Contents":
        return _Contents(WeightsDigest(self._request.module, self._patches).text, self._patches.digest)

    def _refuse_reads(self, name: str) -> None:
        if self._read:
            raise StageError(f"{name} cannot be exported: {_reading(self._read[0])}")


def write_files(exports: Mapping[str, Export], folder: Path, format: str, options: Options) -> list[Path]:
    with contextlib.ExitStack() as stack:
        networks = nn.ModuleDict({name: item.prepare(name, options, stack) for name, item in exports.items()})
        paths = api.export(networks, folder, format=format, dynamic=True)
    note = {name: asdict(item.contents()) for name, item in exports.items()}
    (folder / NOTE).write_text(json.dumps(note, indent=1) + "\n", "utf-8")
    return paths


def open_files(path: Path) -> dict[str, "File"]:
    """Return the chosen file and those exported with it, by site. One from another tool is taken for a denoiser."""
    entries, note = manifest.read(path.parent), path.parent / NOTE
    if not any(entry.file == path.name for listed in entries.values() for entry in listed):
        return {DENOISER: File(DENOISER, path, None)}
    try:
        contents = json.loads(note.read_bytes())
        return {
            name: File(name, path.parent / first.file, _Contents(**contents[name]))
            for name, (first, *_) in entries.items()
        }
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"{note} is missing or damaged ({summarise(error)}); export the model again from ComfyUI"
        ) from error


@dataclass
class _Contents:
    weights: str
    patches: str


@dataclass
class _Open:
    network: Network
    weights: WeightsDigest
    refusals: LRU[Hashable, str] = field(default_factory=lambda: LRU(256))
    module: nn.Module | None = None


class File:
    """The comparison on a first call would let through a faint LoRA, or a patch that starts late. Digests do not."""

    def __init__(self, name: str, path: Path, contents: _Contents | None) -> None:
        self._path, self._contents = path, contents
        self._open: _Open | None = None
        self.tally = StageReport(f"{name} file", "file")
        self.has_lora = False
        self.obstacle: str | None = None

    @property
    def is_open(self) -> bool:
        return self._open is not None

    def close(self) -> None:
        self._open = None

    def answer(self, request: Request, attached: Collection[Any]) -> Any:
        """Return the result, or None if the file does not hold for this call."""
        if self.obstacle:
            return self._refuse(self.obstacle)
        request = _for_files(request)
        patches = _patches(request, attached)
        if patches.digest != (self._contents.patches if self._contents else ""):
            return self._refuse("it was exported with other model patches")
        if self._contents is None and self.has_lora:
            return self._refuse("it does not say which LoRAs it holds")
        state = self._opened(request, patches)
        if self._contents and state.weights.text != self._contents.weights:
            return self._refuse("it was exported from other weights, LoRAs or types")
        if state.module is None:  # A file that cannot be opened at all is an error.
            state.module = api.load(self._path, like=state.network, ignore=() if self._contents else OPTIONS)
        try:
            call = Call(request.args, request.kwargs)
        except StepfoldError as error:
            return self._refuse(summarise(error))
        key = call.skeleton, state.weights.text, *(tensor.shape for tensor in call.tensors)
        if reason := state.refusals.get(key):
            return self._refuse(reason)
        try:
            value = request.answer(state.network, state.module)
        except StepfoldError as error:
            return self._refuse(state.refusals.put(key, summarise(error)))
        served = install.stages_of(state.module)["forward"].tally
        self.tally.provider, self.tally.error, self.tally.reason = served.provider, served.error, None
        self.tally.engine_calls += 1
        return value

    def _opened(self, request: Request, patches: Patches) -> _Open:
        state, module = self._open, request.module
        if state is None or (state.network.module, state.network.method) != (module, request.method):
            state = self._open = _Open(Network(module, request.method), WeightsDigest(module, patches))
        elif not state.weights.is_current(patches):
            state.weights = WeightsDigest(module, patches)
        return state

    def _refuse(self, reason: str) -> None:
        if reason != self.tally.reason:
            _log.warning("stepfold: %s is not used, and engines are built in its place: %s", self._path, reason)
        self.tally.reason = reason


def _for_files(request: Request) -> Request:
    data = {key: item for key, item in request.options.items() if key not in _NOT_ARGUMENTS and _is_data(item)}
    return request.divided(data, {key: item for key, item in request.options.items() if key not in data})


def _code(request: Request) -> dict[str, Any]:
    return {key: item for key, item in request.aside.items() if key in ("patches", "patches_replace") or callable(item)}


def _patches(request: Request, attached: Collection[Any]) -> Patches:
    return Patches.of([item for item in (_code(request), attached) if item], request.module)


def _is_data(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_data, (*value, *value.values())))
    if type(value) in (list, tuple):
        return all(map(_is_data, value))
    return isinstance(value, (Tensor, *CONSTANTS))


class _Unknown:
    """Stands for an option during an export. No guard travels with a file, so a look at it would be frozen in."""

    def __init__(self, key: str, read: list[str]) -> None:
        self.entry = key, read

    def __getattribute__(self, name: str) -> NoReturn:
        _refuse(self)


def _refuse(value: _Unknown, *_: Any) -> NoReturn:
    key, read = object.__getattribute__(value, "entry")
    read.append(key)  # The code may catch the error.
    raise StageError(_reading(key))


def _reading(key: str) -> str:
    return f"it or a patch reads {OPTIONS}[{key!r}], which a file cannot hold"


for _name in "bool len iter contains getitem setitem call eq ne lt le gt ge hash repr float int index".split():
    setattr(_Unknown, f"__{_name}__", _refuse)
