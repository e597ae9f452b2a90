"""One method of a shared network, answered by engines while an accelerated branch of a workflow is calling it."""

import contextlib
import copy
import logging
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from stepfold.adapters.comfyui.files import Export, File
from stepfold.adapters.comfyui.network import Network, Request, forget_logs
from stepfold.adapters.comfyui.operations import StandardOperations
from stepfold.adapters.comfyui.options import Bystanders
from stepfold.base.libraries import execution_device
from stepfold.base.lru import LRU
from stepfold.base.options import Options
from stepfold.base.overriding import overriding
from stepfold.capture.recorder import Recorder
from stepfold.reports import StageReport
from stepfold.runtime import install
from stepfold.runtime.refusals import Refusal
from stepfold.runtime.stage import Stage

_log = logging.getLogger(__name__)


class _Stage(Stage):
    """Other branches share the network, so its layers have stages, and standard operations, only during a call."""

    __slots__ = ("_bystanders", "_layers", "_network", "_on_cpu", "_standard")

    def __init__(self, request: Request, options: Options, tally: StageReport, layer_tally: StageReport) -> None:
        module = request.module
        self._on_cpu = execution_device(module).type == "cpu"
        # On a GPU, torch's own backends gain from ComfyUI's fused kernels.
        wanted = self._on_cpu or options.backend not in ("auto", "torch")
        self._standard = StandardOperations(module, tally.retreats) if wanted else None
        self._network, self._bystanders = Network(module, request.method, self._standard), Bystanders()
        super().__init__(self._network, "forward", tally.name, options)
        self.tally, self._layers = tally, list[Stage]()
        modest = replace(options, backend="torch", memory="low", skip=options.skip | {"reuse"})
        for name, (layer, method) in install.sites(module):
            if method == "forward" and layer is not module:
                self._layers.append(stage := Stage(layer, method, name, modest))
                stage.tally = layer_tally

    def serve(self, request: Request) -> Any:
        return self._bystanders.set_aside(request).answer(self._network, self)

    def _run_recorded(self, recorder: Recorder) -> Any:
        standard = self._standard.applied(recorder) if self._standard else contextlib.nullcontext()
        watched = self._bystanders.watched(self._network.aside.options, recorder.profile)
        # The layers count their calls, which tells a loop over frames. A call that follows a recording is none.
        with standard, watched, self._with_layers(not recorder.has_known_shapes):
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
    def __init__(self, name: str, options: Options, file: File | None = None, *, exporting: bool = False) -> None:
        self.name, self._options, self._file, self._exporting = name, options, file, exporting
        self._tally, self._layer_tally = StageReport(name), StageReport(f"{name} layers")
        # A branch that patches `forward` is served there, and the others inside it.
        self._stages = LRU[tuple[nn.Module, str], _Stage](2)
        self.export: Export | None = None

    @contextlib.contextmanager
    def serving(self, module: nn.Module, method: str, attached: Collection[Any] = ()) -> Iterator[None]:
        """`attached` are the patches that sit on the module's layers."""

        def hook(*args: Any, **kwargs: Any) -> Any:
            with overriding(module, method, previous):
                forget_logs(module)
                return self._answer(Request.of(module, method, args, kwargs), attached)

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

    def _answer(self, request: Request, attached: Collection[Any]) -> Any:
        if self._exporting:
            self.export = Export(request, attached)
            return getattr(request.module, request.method)(*request.args, **request.kwargs)
        if self._file and (answer := self._file.answer(request, attached)) is not None:
            return answer
        key = request.module, request.method
        stage = self._stages.get(key)
        stage = stage or self._stages.put(key, _Stage(request, self._options, self._tally, self._layer_tally))
        return stage.serve(request)
