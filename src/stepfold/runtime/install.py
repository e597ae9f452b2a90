"""Put stages on a target's modules, find them, and take them off again.

Every module with weights gets a stage. The outermost one that a call reaches answers it and those inside stand aside,
so the stages that count are found from the calls that really happen.
"""

import copy
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from stepfold.base.libraries import WRAPPED_FORWARD
from stepfold.base.options import Options
from stepfold.capture.walk import Wrapper
from stepfold.errors import UsageError
from stepfold.runtime.stage import Entrance, Stage
from stepfold.weights.dense import release
from stepfold.weights.inventory import Inventory

# Autoencoders are called through these, never through `forward`.
_CODEC_METHODS = ("encode", "decode")

# Given a module's name, the module and the options: the methods that may run a sampling loop, and the class of each.
Loops = Callable[[str, nn.Module, Options], Mapping[str, type[Stage]]]


class Attributes(dict[str, Any]):
    """The `__dict__` of a module with stages.

    A stage answers for its own module. Shallow copies, DataParallel's replicas and pickles are all made by
    copying a `__dict__` or listing its keys, and here those leave the stages out.
    """

    __slots__ = ("stages",)
    stages: dict[str, Stage]

    def copy(self) -> dict[str, Any]:
        state = {
            name: value for name, value in dict.items(self) if not isinstance(value, (_DeepCopier, _Mover, Entrance))
        }
        for name, stage in super().items():
            if isinstance(stage, Stage) and stage.module.__dict__ is self and not stage.permanent:
                state[name] = stage.original if name == WRAPPED_FORWARD else stage.replaced
                state.pop(name) if state[name] is None else None
        return state

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def keys(self) -> Any:
        return self.copy().keys()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (), None, None, iter(self.copy().items())


class _DeepCopier(Wrapper):
    """A module's `__deepcopy__`, which gives the copy stages of its own."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def wrapped(self) -> None:
        return None

    def __call__(self, memo: dict[int, Any]) -> nn.Module:
        module = self._module
        if hasattr(type(module), "__deepcopy__"):
            twin = type(module).__deepcopy__(module, memo)  # type: ignore[attr-defined]
        else:
            twin = copy._reconstruct(module, memo, *module.__reduce_ex__(4))  # type: ignore[attr-defined]
        for stage in stages_of(module).values():
            if stage.permanent:
                _attributes(twin).stages[stage.method] = copy.deepcopy(stage, memo)
            else:
                mount(twin, type(stage), stage.method, stage.tally.name, stage.options)
        return twin


class _Mover(Wrapper):
    """A model's `_apply`, which is behind `to`. A quantised weight that moves leaves old tensors behind."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def wrapped(self) -> None:
        return None

    def __call__(self, *args: Any, **kwargs: Any) -> nn.Module:
        module = self._module
        routers = [stage.router for stage in stages_of(module).values() if stage.router]
        before = Inventory(module).inside if routers else set()
        result = type(module)._apply(module, *args, **kwargs)
        if gone := before and before - Inventory(module).inside:
            for router in routers:
                router.let_go(gone)
        return result


def roots(target: Any) -> dict[str, nn.Module]:
    """Return a pipeline's models by name, or a module under the empty name."""
    if isinstance(target, nn.Module):
        return {"": target}
    if isinstance(target, type) or not hasattr(type(target), "components"):
        raise UsageError(f"expected a diffusers pipeline or a torch.nn.Module, not {type(target).__name__}")
    return {name: value for name, value in vars(target).items() if isinstance(value, nn.Module)}


def modules(target: Any) -> Iterator[tuple[str, nn.Module]]:
    seen: set[nn.Module] = set()
    for prefix, root in roots(target).items():
        for name, module in root.named_modules(seen, prefix):
            if not isinstance(module, torch.jit.ScriptModule):
                yield name, module


def sites(target: Any) -> Iterator[tuple[str, tuple[nn.Module, str]]]:
    """Yield the name, module and method of everything that can be an ordinary stage."""
    outermost = roots(target).values()
    for name, module in modules(target):
        has_matrix = not isinstance(module, nn.Embedding) and any(item.ndim > 1 for item in module.parameters())
        if module in outermost or has_matrix:
            is_codec = all(callable(getattr(type(module), method, None)) for method in _CODEC_METHODS)
            has_forward = type(module).forward is not nn.Module.forward or "forward" in vars(module)
            for method in ("forward",) * has_forward + _CODEC_METHODS * is_codec:
                yield title(name, module, method), (module, method)


def title(name: str, module: nn.Module, method: str) -> str:
    name = name or type(module).__name__
    return name if method == "forward" else f"{name}.{method}"


def stages_of(module: nn.Module) -> dict[str, Stage]:
    return getattr(module.__dict__, "stages", {})


def stages(target: Any, permanent: bool = False) -> Iterator[tuple[str, Stage]]:
    """Yield the stages that `accelerate` has put on, and the `permanent` ones too if asked."""
    for name, module in modules(target):
        for method, stage in stages_of(module).items():
            if permanent or not stage.permanent:
                yield title(name, module, method), stage


def install(target: Any, options: Options, loops: Loops) -> None:
    """Put a stage on whatever has none yet."""
    wanted = {(module, method): (name, Stage) for name, (module, method) in sites(target)}
    for name, module in modules(target) if isinstance(target, nn.Module) else ():  # A pipeline runs its own loop.
        wanted |= {
            (module, key): (title(name, module, key), kind) for key, kind in loops(name, module, options).items()
        }
    follower = _Follower(target, options, loops)
    for (module, method), (name, kind) in wanted.items():
        if not hasattr(vars(module).get(method), "tally") and method not in stages_of(module):
            mount(module, kind, method, name, options)
        if (stage := stages_of(module).get(method)) and module is not target:
            stage.on_call, stage.schedule = follower, follower.timesteps
    for module in filter(stages_of, roots(target).values()):
        vars(module).setdefault("_apply", _Mover(module))
        if stage := stages_of(module).get("forward"):
            stage.step_outside()


def _attributes(module: nn.Module) -> Attributes:
    if not isinstance(attributes := module.__dict__, Attributes):
        attributes = Attributes(vars(module), __deepcopy__=_DeepCopier(module))
        attributes.stages = {}
        object.__setattr__(module, "__dict__", attributes)
    return attributes


def mount(module: nn.Module, kind: Callable[..., Stage], method: str, name: str, options: Options) -> None:
    state = _attributes(module)
    # An offloading hook must stay outside, to move the weights before the engine needs them.
    slot = WRAPPED_FORWARD if method == "forward" and "_hf_hook" in state and WRAPPED_FORWARD in state else method
    replaced = None if _is_plain(module, method, state.get(slot)) else state[slot]
    state[slot] = stages_of(module)[method] = kind(module, method, name, options, replaced)


def uninstall(target: Any) -> None:
    for _, module in list(modules(target)):
        for stage in stages_of(module).values():
            # A wrapper put on later may still call the stage, which then only passes the call on.
            stage.enabled, stage.router, stage.on_call, stage.shortcut = False, None, None, None
        if mounted := stages_of(module):
            release([*module.parameters(), *module.buffers()])
            object.__setattr__(module, "__dict__", module.__dict__.copy())
            if kept := {method: stage for method, stage in mounted.items() if stage.permanent}:
                _attributes(module).stages = kept


def _is_plain(module: nn.Module, method: str, attribute: Any) -> bool:
    return attribute is None or attribute == types.MethodType(getattr(type(module), method), module)


class _Follower:
    """Notices a model that joins a pipeline, and a stage that is lost when an earlier hook puts back what it found."""

    def __init__(self, target: Any, options: Options, loops: Loops) -> None:
        self._target, self._options, self._loops = weakref.ref(target), options, loops
        self._known = list(map(weakref.ref, roots(target).values()))

    def timesteps(self) -> object:
        return getattr(getattr(self._target(), "scheduler", None), "timesteps", None)

    def __call__(self) -> None:
        if (target := self._target()) is None:
            return
        models = list(roots(target).values())
        if list(map(weakref.ref, models)) != self._known:
            install(target, self._options, self._loops)
        for module in models:
            for method, stage in stages_of(module).items():
                found = module.__dict__.get(method)
                if found is not stage and WRAPPED_FORWARD not in module.__dict__ and _is_plain(module, method, found):
                    stage.replaced, module.__dict__[method] = None, stage
