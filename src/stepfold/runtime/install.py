"""Put stages on a target's modules, find them, and take them off again.

Every module with weights gets a stage. The outermost one that a call reaches answers it and those inside stand aside,
so the stages that count are found from the calls that really happen.
"""

import copy
import types
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from stepfold.base.libraries import WRAPPED_FORWARD
from stepfold.base.options import Options
from stepfold.errors import UsageError
from stepfold.policies import nitrogen
from stepfold.policies.loop import Adapter, Loop
from stepfold.runtime.stage import Stage
from stepfold.watch.walk import STAGES_ATTRIBUTE

# Autoencoders are called through these, never through `forward`.
_CODEC_METHODS = ("encode", "decode")
ADAPTERS: tuple[Adapter, ...] = (nitrogen,)
# Other backends would keep a copy of a layer's weights for each step of a loop.
_LOOP_BACKENDS = ("auto", "torch", "inductor")


class _Stages(dict[str, Stage]):
    def __deepcopy__(self, memo: dict[int, Any]) -> "_Stages":
        return _Stages({method: copy.deepcopy(stage, memo) for method, stage in self.items()})

    def __reduce__(self) -> Any:
        return dict, ()


def roots(target: Any) -> dict[str, nn.Module]:
    """Return a pipeline's models by name, or a module under the empty name."""
    if isinstance(target, nn.Module):
        return {"": target}
    if isinstance(target, type) or not hasattr(type(target), "components"):
        raise UsageError(f"expected a diffusers pipeline or a torch.nn.Module, not {type(target).__name__}")
    return {name: value for name, value in vars(target).items() if isinstance(value, nn.Module)}


def sites(target: Any) -> Iterator[tuple[str, tuple[nn.Module, str]]]:
    """Yield the name, module and method of everything that can be a stage."""
    outermost = roots(target).values()
    for name, module in modules(target):
        if module in outermost or _has_matrix(module):
            is_codec = all(callable(getattr(type(module), method, None)) for method in _CODEC_METHODS)
            has_forward = type(module).forward is not nn.Module.forward or "forward" in vars(module)
            for method in ("forward",) * has_forward + _CODEC_METHODS * is_codec + tuple(_loops(module)):
                yield title(name, module, method), (module, method)


def install(target: Any, options: Options) -> None:
    """Patch whatever has no stage yet."""
    for name, (module, method) in list(sites(target)):
        if method in _loops(module) and not _runs_whole(name, options):
            continue
        patched = vars(module).get(STAGES_ATTRIBUTE) or _Stages()
        if method not in patched and not hasattr(vars(module).get(method), "tally"):
            patched[method] = _patch(module, method, name, options)
            vars(module)[STAGES_ATTRIBUTE] = patched
    if not isinstance(target, nn.Module):
        follow = _Follower(target, options)
        for module in roots(target).values():
            for stage in vars(module).get(STAGES_ATTRIBUTE, {}).values():
                stage.on_call = follow


def stages(target: Any) -> Iterator[tuple[str, Stage]]:
    for name, module in modules(target):
        for method, stage in vars(module).get(STAGES_ATTRIBUTE, {}).items():
            yield title(name, module, method), stage


def uninstall(target: Any) -> None:
    for _, stage in list(stages(target)):
        state = vars(stage.module)
        state.pop(STAGES_ATTRIBUTE, None)
        # A wrapper put on later may still call the stage, which then only passes the call on.
        stage.enabled, stage.tuner, stage.on_call, stage.shortcut = False, None, None, None
        if state.get(WRAPPED_FORWARD) is stage:
            state[WRAPPED_FORWARD] = stage.original
        if state.get(stage.method) is stage:
            del state[stage.method]
            if stage.replaced:
                state[stage.method] = stage.replaced


class _Follower:
    """Patches a model that joins the pipeline later, as an IP-Adapter's image encoder does."""

    def __init__(self, pipeline: Any, options: Options) -> None:
        self._pipeline, self._options = weakref.ref(pipeline), options
        self._known = self._models(pipeline)

    def __call__(self) -> None:
        pipeline = self._pipeline()
        if pipeline is not None and self._models(pipeline) != self._known:
            install(pipeline, self._options)

    @staticmethod
    def _models(pipeline: Any) -> list[weakref.ref[nn.Module]]:
        return list(map(weakref.ref, roots(pipeline).values()))


def modules(target: Any) -> Iterator[tuple[str, nn.Module]]:
    seen: set[nn.Module] = set()
    for prefix, root in roots(target).items():
        for name, module in root.named_modules(seen, prefix):
            if not isinstance(module, torch.jit.ScriptModule):
                yield name, module


def title(name: str, module: nn.Module, method: str) -> str:
    name = name or type(module).__name__
    return name if method == "forward" else f"{name}.{method}"


def _has_matrix(module: nn.Module) -> bool:
    return not isinstance(module, nn.Embedding) and any(parameter.ndim > 1 for parameter in module.parameters())


def _loops(module: nn.Module) -> dict[str, Adapter]:
    return {method: adapter for adapter in ADAPTERS for method in adapter.methods(module)}


def _runs_whole(loop: str, options: Options) -> bool:
    """Tell whether a loop may be one program. A backend that is named for a submodule needs that to be a stage."""
    backend = options.backend_for(loop)
    chosen = {kind for name, kind in options.by_stage.items() if not f"{loop}.".startswith(f"{name}.")}
    return "whole_loop" not in options.skip and backend in _LOOP_BACKENDS and chosen <= {backend}


def _patch(module: nn.Module, method: str, name: str, options: Options) -> Stage:
    state = vars(module)
    # An offloading hook must stay outside, to move the weights before the engine needs them.
    slot = WRAPPED_FORWARD if method == "forward" and "_hf_hook" in state and WRAPPED_FORWARD in state else method
    replaced = state.get(slot)
    if replaced == types.MethodType(getattr(type(module), method), module):
        replaced = None
    kind = partial(Loop, adapter) if (adapter := _loops(module).get(method)) else Stage
    state[slot] = kind(module, method, name, options, replaced)
    return state[slot]
