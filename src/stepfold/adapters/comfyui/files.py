"""Exported files in ComfyUI: write them with a note of what they hold, and use one only for calls that it holds for."""

import contextlib
import json
import logging
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from stepfold import api
from stepfold.adapters.comfyui.network import OPTIONS, WITHHELD, Network, Request
from stepfold.adapters.comfyui.overriding import overriding
from stepfold.adapters.comfyui.patches import Patches
from stepfold.base.calls import Call
from stepfold.base.tensors import text_digest
from stepfold.errors import StepfoldError, UsageError, summarise
from stepfold.files import manifest
from stepfold.reports import StageReport
from stepfold.runtime.stage import Stage
from stepfold.runtime.tracker import Tracker
from stepfold.watch.walk import STAGES_ATTRIBUTE

DENOISER, TEXT_ADAPTER, DECODER = "diffusion_model", "text_adapter", "vae_decode"
NOTE = "comfyui.json"
# A file serves any batch, however guidance makes it up.
FILE_WITHHELD = WITHHELD | {"cond_or_uncond", "sigmas"}
_MAX_REFUSALS = 256
_log = logging.getLogger(__name__)


def write_files(stages: Mapping[str, Stage], folder: Path, format: str) -> list[Path]:
    networks = nn.ModuleDict({name: stage.module for name, stage in stages.items()})
    with contextlib.ExitStack() as stack:
        for stage in stages.values():
            stack.enter_context(overriding(stage.module, STAGES_ATTRIBUTE, {"forward": stage}))
        paths = api.export(networks, folder, format=format, dynamic=True)
    note = {
        name: {"weights": _weights(Tracker(network, "forward")), "patches": network.patch_digest}
        for name, network in networks.items()
    }
    (folder / NOTE).write_text(json.dumps(note, indent=1) + "\n", "utf-8")
    return paths


def open_files(path: Path) -> dict[str, "File"]:
    """Return the chosen file and those exported with it, by site. One from another tool is taken for a denoiser."""
    entries, note = manifest.read(path.parent), path.parent / NOTE
    if not any(entry.file == path.name for entry in entries.values()):
        return {DENOISER: File(DENOISER, path, None)}
    try:
        contents = json.loads(note.read_bytes())
        return {
            name: File(name, path.parent / item.file, _Contents(**contents[name])) for name, item in entries.items()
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
    tracker: Tracker
    refusals: dict[Hashable, str]
    module: nn.Module | None = None


class File:
    """The comparison on a first call would let through a faint LoRA, or a patch that starts late. Digests do not."""

    def __init__(self, name: str, path: Path, contents: _Contents | None) -> None:
        self._path, self._contents = path, contents
        self._open: _Open | None = None
        self.tally = StageReport(f"{name} file", "file")
        self.has_lora = False

    @property
    def is_open(self) -> bool:
        return self._open is not None

    def close(self) -> None:
        self._open = None

    def answer(self, request: Request, method: str, patches: Patches) -> Any:
        """Return the result, or None if the file does not hold for this call."""
        if patches.digest != (self._contents.patches if self._contents else ""):
            return self._refuse("it was exported with other model patches")
        if self._contents is None and self.has_lora:
            return self._refuse("it does not say which LoRAs it holds")
        state = self._opened(request, method, patches)
        weights = _weights(state.tracker)
        if self._contents and weights != self._contents.weights:
            return self._refuse("it was exported from other weights, LoRAs or types")
        if state.module is None:  # A file that cannot be opened at all is an error.
            state.module = api.load(self._path, like=state.network, ignore=() if self._contents else OPTIONS)
        try:
            call = Call(request.args, request.kwargs)
        except StepfoldError as error:
            return self._refuse(summarise(error))
        key = call.skeleton, weights, *(tensor.shape for tensor in call.tensors)
        if key not in state.refusals:
            try:
                value = request.answer(state.network, state.module)
            except StepfoldError as error:
                if len(state.refusals) >= _MAX_REFUSALS:
                    state.refusals.clear()
                state.refusals[key] = summarise(error)
            else:
                served = vars(state.module)["forward"].tally
                self.tally.provider, self.tally.error, self.tally.reason = served.provider, served.error, None
                self.tally.engine_calls += 1
                return value
        return self._refuse(state.refusals[key])

    def _opened(self, request: Request, method: str, patches: Patches) -> _Open:
        if self._open is None or self._open.network.module is not request.module:
            network = Network(request.module, method, patches, (), True)
            self._open = _Open(network, Tracker(network, "forward"), {})
        elif tuple(map(id, self._open.network.patch_tensors)) != patches.addresses:
            self._open.network.patch_tensors[:] = patches.tensors
        return self._open

    def _refuse(self, reason: str) -> None:
        if reason != self.tally.reason:
            _log.warning("stepfold: %s is not used, and engines are built in its place: %s", self._path, reason)
        self.tally.reason = reason


def _weights(tracker: Tracker) -> str:
    return text_digest(tracker.current().weights.digests)
