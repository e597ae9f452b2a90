"""One method of a shared network, answered by engines while an accelerated branch of a workflow is calling it."""

import contextlib
import copy
import logging
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from stepfold.adapters.comfyui.borrowing import Borrowing
from stepfold.adapters.comfyui.files import Export, File
from stepfold.adapters.comfyui.lenders import awaits_rounding
from stepfold.adapters.comfyui.network import Network, Request, forget_logs
from stepfold.adapters.comfyui.operations import StandardOperations
from stepfold.adapters.comfyui.options import Bystanders
from stepfold.adapters.comfyui.reloads import Reloads, keeping_patch_lists
from stepfold.base.lru import LRU
from stepfold.base.options import Options
from stepfold.base.overriding import overriding
from stepfold.capture.recorder import Recorder
from stepfold.reports import StageReport
from stepfold.runtime import install
from stepfold.runtime.refusals import Refusal
from stepfold.runtime.router import Attempt, Router
from stepfold.runtime.stage import Stage

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Occasion:
    """What a network's arguments do not say about its call."""

    attached: Collection[Any]  # the patches that sit on its layers
    streamed: bool
    schedule: Callable[[], object] | None  # gives the request's timesteps


class _Stage(Stage):
    """Other branches share the network, so its layers have stages, and standard operations, only during a call."""

    __slots__ = ("_borrowing", "_bystanders", "_layers", "_network", "_on_cpu", "_reloads", "_standard", "_unrounded")

    def __init__(
        self, request: Request, options: Options, on_cpu: bool, tally: StageReport, layer_tally: StageReport
    ) -> None:
        module, self._on_cpu = request.module, on_cpu
        # On a GPU, torch's own backends gain from ComfyUI's fused kernels.
        fused = not on_cpu and options.backend in ("auto", "torch")
        self._standard, self._borrowing = StandardOperations(module, tally.retreats, fused=fused), Borrowing(module)
        self._network = Network(module, request.method, (self._standard, self._borrowing))
        self._bystanders, self._unrounded = Bystanders(), set[nn.Module]()
        self._reloads: Reloads | None = None
        super().__init__(self._network, "forward", tally.name, options)
        self.tally, self._layers = tally, list[Stage]()
        modest = replace(options, backend="torch", memory="low", skip=options.skip | {"reuse"})
        for name, (layer, method) in install.sites(module):
            if method == "forward" and layer is not module:
                self._layers.append(stage := Stage(layer, method, name, modest))
                stage.tally = layer_tally

    def serve(self, request: Request, occasion: Occasion) -> Any:
        self.schedule = occasion.schedule
        if occasion.streamed:
            self._reloads = self._reloads or Reloads(request.module)
            self._reloads.undo()
        return self._bystanders.set_aside(request).answer(self._network, self)

    def record(self, router: Router, attempt: Attempt) -> Any:
        """A call in which ComfyUI merges LoRAs into narrow weights cannot be repeated, so nothing is learnt from it."""
        call = attempt.call
        dtype = call.tensors[0].dtype if call.tensors else torch.float32
        if not any(layer not in self._unrounded and awaits_rounding(layer, dtype) for layer in self.module.modules()):
            return super().record(router, attempt)
        value = self._run_original(Refusal(), call.args, call.kwargs)
        # What is left was not called, or has lost its pages again. To wait for those would be to wait for ever.
        self._unrounded = {layer for layer in self.module.modules() if awaits_rounding(layer, dtype)}
        return value

    def _run_recorded(self, recorder: Recorder) -> Any:
        assert self.router
        standard, borrowing = self._standard.applied(recorder), self._borrowing.applied(recorder, self.router.tickets)
        watched = self._bystanders.watched(self._network.aside.options, recorder.profile)
        # The layers count their calls, which tells a loop over frames. A call that follows a recording is none.
        layers = self._with_layers(not recorder.has_known_shapes)
        with standard, borrowing, watched, layers, keeping_patch_lists(self.module):
            return super()._run_recorded(recorder)

    def _run_original(self, refusal: Refusal, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._with_layers(refusal.delegate and self._on_cpu):  # On a GPU they would gain nothing.
            return super()._run_original(refusal, args, kwargs)

    @contextlib.contextmanager
    def _with_layers(self, wanted: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in self._layers if wanted else ():
                layer.replaced = vars(layer.module).get("forward")
                stack.enter_context(overriding(layer.module, "forward", layer))
            yield


class Site:
    def __init__(
        self, name: str, options: Options, device: torch.device, file: File | None, *, exporting: bool
    ) -> None:
        self.name, self._options, self._file, self._exporting = name, options, file, exporting
        self._on_cpu = device.type == "cpu"
        self._tally, self._layer_tally = StageReport(name), StageReport(f"{name} layers")
        # A branch that patches `forward` is served there, and the others inside it.
        self._stages = LRU[tuple[nn.Module, str], _Stage](2)
        self.export: Export | None = None

    @contextlib.contextmanager
    def serving(self, module: nn.Module, method: str, occasion: Occasion) -> Iterator[None]:
        def hook(*args: Any, **kwargs: Any) -> Any:
            with overriding(module, method, previous):
                forget_logs(module)
                return self._answer(Request.of(module, method, args, kwargs), occasion)

        # A wrapper may call the model again from inside a call.
        if getattr(vars(module).get(method), "__code__", None) is hook.__code__:
            yield
            return
        with overriding(module, method, hook) as previous:
            yield

    def decline(self, reason: str) -> None:
        if reason != self._tally.reason:
            _log.warning("stepfold: %s runs ComfyUI's own code: %s", self.name, reason)
        self._tally.backend, self._tally.reason = "eager", reason
        self._tally.eager_calls += 1

    def release(self, options: Options) -> bool:
        """Drop the engines and every reference to weights. Tell whether there were any."""
        held = bool(self._stages or self.export or (self._file and self._file.is_open))
        self._stages.clear()
        self.export, self._options = None, options
        if self._file:
            self._file.close()
        return held

    def rows(self) -> list[StageReport]:
        rows = [self._file.tally] if self._file else []
        rows.append(self._stages.values()[-1].report() if self._stages else self._tally)
        if self._layer_tally.engine_calls:  # Layers that hold the obstacle always decline, which tells nothing new.
            rows.append(replace(self._layer_tally, backend="torch", eager_calls=0, reason=None, engine_ms=None))
        return copy.deepcopy([row for row in rows if row.engine_calls or row.eager_calls or row.reason])

    def _answer(self, request: Request, occasion: Occasion) -> Any:
        if self._exporting:
            self.export = Export(request, occasion.attached)
            return getattr(request.module, request.method)(*request.args, **request.kwargs)
        if self._file and (answer := self._file.answer(request, occasion.attached)) is not None:
            return answer
        key = request.module, request.method
        if (stage := self._stages.get(key)) is None:
            stage = self._stages.put(key, _Stage(request, self._options, self._on_cpu, self._tally, self._layer_tally))
        return stage.serve(request, occasion)
