"""One method of a shared network, answered by engines while an accelerated branch of a workflow is calling it."""

import contextlib
import copy
import logging
from collections import Counter, OrderedDict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from stepfold.adapters.comfyui.files import FILE_WITHHELD, File
from stepfold.adapters.comfyui.network import WITHHELD, Network, Request, forget_logs
from stepfold.adapters.comfyui.overriding import overriding
from stepfold.adapters.comfyui.patches import Patches
from stepfold.base.libraries import execution_device
from stepfold.base.options import Options
from stepfold.reports import StageReport
from stepfold.runtime import install
from stepfold.runtime.stage import Stage
from stepfold.runtime.tune import Decline
from stepfold.watch.walk import STAGES_ATTRIBUTE

# Guidance methods such as PAG alternate between sets of patches, and each set has engines of its own.
_MAX_STAGES = 4
# Patches whose code comes in this many forms, with no engine call between, count steps or keep tensors.
_STRIKES = 4
_log = logging.getLogger(__name__)


class _Stage(Stage):
    """A stage whose calls can be declined from outside."""

    __slots__ = ("refusal",)
    refusal: Decline | None

    def _route(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.refusal or super()._route(args, kwargs)


class Site:
    def __init__(self, name: str, options: Options, file: File | None = None, *, exporting: bool = False) -> None:
        self.name, self._options, self._file, self._exporting = name, options, file, exporting
        self._tally, self._layer_tally = StageReport(name), StageReport(f"{name} layers")
        self._stages: OrderedDict[Hashable, _Stage] = OrderedDict()
        self._layers: list[_Stage] | None = None
        self._strikes: Counter[Hashable] = Counter()
        self.latest: Stage | None = None

    @contextlib.contextmanager
    def serving(self, module: nn.Module, method: str, attached: Collection[Any] = ()) -> Iterator[None]:
        def hook(*args: Any, **kwargs: Any) -> Any:
            with overriding(module, method, previous):
                forget_logs(module)
                return self._answer(module, method, args, kwargs, attached)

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
        held = bool(self._stages or (self._file and self._file.is_open))
        self._stages, self._layers, self.latest, self._options = OrderedDict(), None, None, options
        self._strikes.clear()
        if self._file:
            self._file.close()
        return held

    def rows(self) -> list[StageReport]:
        rows = [self._file.tally] if self._file else []
        rows.append(self.latest.report() if self.latest else self._tally)
        if self._layer_tally.engine_calls:  # Layers that take the options always decline, which tells nothing.
            rows.append(replace(self._layer_tally, backend="torch", eager_calls=0, reason=None, engine_ms=None))
        return copy.deepcopy([row for row in rows if row.engine_calls or row.eager_calls or row.reason])

    def _answer(self, module: nn.Module, method: str, args: Any, kwargs: Any, attached: Collection[Any]) -> Any:
        withhold = FILE_WITHHELD if self._exporting else WITHHELD
        request = Request.of(module, method, args, kwargs, attached, withhold)
        patches = request.patches()
        if self._file:
            for_file = Request.of(module, method, args, kwargs, attached, FILE_WITHHELD)
            if (answer := self._file.answer(for_file, method, patches)) is not None:
                return answer
        stage = self.latest = self._stage(request, method, patches)
        # After a call that one engine answered, the layers are left alone.
        whole = self._tally.backend != "eager" and not (stage.refusal or stage.is_loop)
        with contextlib.ExitStack() as stack:
            # A layer's stage would not notice the settings of a patch that sits on that layer.
            for layer in () if whole or attached or self._exporting else self._layer_stages(module):
                layer.replaced = vars(layer.module).get("forward")
                stack.enter_context(overriding(layer.module, "forward", layer))
                stack.enter_context(overriding(layer.module, STAGES_ATTRIBUTE, {"forward": layer}))
            assert isinstance(stage.module, Network)
            answered = self._tally.engine_calls
            value = request.answer(stage.module, stage, keep=self._exporting)
        if self._tally.engine_calls > answered:
            del self._strikes[patches.code]
        return value

    def _stage(self, request: Request, method: str, patches: Patches) -> _Stage:
        """Return the stage for these patches, told whether to try an engine on this call."""
        key = (request.module, method, patches, *request.withheld)
        stage = self._stages.get(key)
        new = stage is None and bool(patches.digest) and not self._exporting
        self._strikes[patches.code] += new
        if stage is None:
            # On a GPU, torch's own backends gain from ComfyUI's fused kernels.
            on_cpu = execution_device(request.module).type == "cpu"
            standard = on_cpu or self._exporting or self._options.backend not in ("auto", "torch")
            network = Network(request.module, method, patches, tuple(request.withheld), standard)
            stage = self._stages[key] = _Stage(network, "forward", self.name, self._options)
            stage.tally = self._tally
            if len(self._stages) > _MAX_STAGES:  # Patches that never came back go first.
                older = list(self._stages.items())[:-1]
                del self._stages[min(older, key=lambda item: item[1].tuner is not None)[0]]
        self._stages.move_to_end(key)
        restless = patches.digest and self._strikes[patches.code] >= _STRIKES
        if patches.obstacle or restless:
            reason = patches.obstacle or "a model patch keeps state from call to call"
            stage.refusal = Decline(reason, fault=True, delegate=True)
        else:  # Patches are captured only once they have come through a call unchanged.
            stage.refusal = Decline() if new else None
        return stage

    def _layer_stages(self, module: nn.Module) -> list[_Stage]:
        """Return stages for the layers, which take over what they can when the whole network has no engine."""
        if self._layers is None:
            options = replace(self._options, backend="torch", memory="low", skip=self._options.skip | {"reuse"})
            # On a GPU they would gain nothing, and only count calls, to tell a loop over frames.
            refusal = None if execution_device(module).type == "cpu" else Decline()
            self._layers = []
            for name, (layer, method) in install.sites(module):
                if method == "forward" and layer is not module:
                    stage = _Stage(layer, method, name, options)
                    stage.tally, stage.refusal = self._layer_tally, refusal
                    self._layers.append(stage)
        return self._layers
