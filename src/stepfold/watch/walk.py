"""Walk everything that a stage's code can read, and list it."""

import functools
import logging
import types
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stepfold.base import libraries
from stepfold.base.calls import CONSTANTS
from stepfold.errors import StageError
from stepfold.reports import StageReport
from stepfold.watch.code import code_digest, names_used, source_digest

STAGES_ATTRIBUTE = "_stepfold"
MAX_VALUES = 2_000_000
_GLOBAL_HOOKS = (nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks)
_OPAQUE = (types.ModuleType, logging.Logger)
_IGNORED = libraries.INERT_ATTRIBUTES | {STAGES_ATTRIBUTE, *libraries.HOOK_ATTRIBUTES, libraries.WRAPPED_FORWARD}


class Transparent:
    """A patched method, which stands for the instance attribute that it replaced, if there was one."""

    __slots__ = ("replaced",)
    replaced: Any


@dataclass(frozen=True)
class Dial:
    """A number that is an input of the graph, so that turning it needs no new capture."""

    owner: Any
    key: Any
    value: float


class Walk:
    """One pass over a module. `tokens` describe everything except the values of tensors and dials.

    Floats in a module's own lists and dicts (LoRA and IP-Adapter scales) are dials from the start. Any other number is
    one if its path is in `loose`.
    """

    def __init__(self, root: nn.Module, method: str, loose: Collection[str]) -> None:
        self.tokens: list[object] = []
        self.tensors: list[Tensor] = []
        self.dials: list[Dial] = []
        self.numbers: dict[str, float] = {}
        self.classes: dict[type, None] = {}
        self.views: list[Collection[Any]] = list(_GLOBAL_HOOKS)
        self.states: list[tuple[dict[str, Any], list[str]]] = []  # each module's attributes, and which ones matter
        self.cells: list[tuple[Any, Any]] = []
        self.arrays: list[np.ndarray] = []
        self.shared: list[Any] = []  # what a copy of the module may keep as it is
        self.library_hooks: list[Any] = []
        # A closure or global that holds a module leads past any copy, to the original's dials.
        self.reachable_from_outside = False
        self.obstacle = "a global forward hook is set" if any(_GLOBAL_HOOKS) else ""
        self.managed = libraries.streams_weights(root)
        self._root, self._method, self._loose = root, method, loose
        self._seen: dict[int, tuple[int, Any]] = {}
        self._visit(root, "", False)
        if self.managed:
            self.obstacle = "an offloading or caching hook has to run between its layers"

    def _visit(self, value: Any, path: str, dials: bool) -> None:
        if value is None or isinstance(value, CONSTANTS):
            self.tokens.append(value)
            return
        if id(value) in self._seen:
            self.tokens.append(("again", self._seen[id(value)][0]))
            return
        if len(self.tokens) > MAX_VALUES:
            raise StageError(f"its attributes hold over {MAX_VALUES:,} values; accelerate its submodules instead")
        if not isinstance(value, (tuple, frozenset, types.MethodType)):
            self._seen[id(value)] = len(self._seen), value
        self.tokens.append(type(value).__qualname__)
        if isinstance(value, Tensor):
            self._tensor(value, path)
        elif isinstance(value, nn.Module):
            self._module(value, path)
        elif isinstance(value, dict):
            self.views.append(value.values() if value else value)
            if value and type(value) is dict and not _is_registry(value):
                self.views.append(value.keys())
            self._items(value, value.items(), path, dials and type(value) is dict)
        elif isinstance(value, (list, deque)):
            self.views.append(value)
            self._items(value, enumerate(value), path, dials)
        elif isinstance(value, tuple):
            self._items(value, enumerate(value), path, False)
        elif isinstance(value, (set, frozenset)):
            self.views.append(value)
            self.tokens.append(sorted(map(repr, value)))
        elif isinstance(value, np.ndarray):
            self.arrays.append(value)
        elif isinstance(value, types.FunctionType):
            self._function(value, path)
        elif isinstance(value, types.MethodType):
            self._visit((value.__func__, value.__self__), path, False)
        elif isinstance(value, functools.partial):
            self._visit((value.func, value.args, value.keywords), path, False)
        elif callable(value) and isinstance(getattr(value, "__dict__", {}).get("tally"), StageReport):
            self.shared.append(value)
            self.obstacle = f"{path[1:]} runs from a file"
        elif hasattr(value, "__dict__") and not isinstance(value, _OPAQUE):
            self._class(type(value))
            self.views.append(vars(value).values())
            self._items(value, vars(value).items(), path, False)
        else:
            self.tokens.append(getattr(value, "__name__", None))
            self.shared.append(value)
            slots = [name for name in getattr(value, "__slots__", ()) if hasattr(value, name)]
            self._outside([(getattr, value, name) for name in slots], path)

    def _items(self, owner: Any, items: Iterable[tuple[Any, Any]], path: str, dials: bool) -> None:
        is_module = isinstance(owner, nn.Module)
        for key, value in items:
            if key in _IGNORED:
                continue
            self.tokens.append(_key_token(key))
            here = f"{path}.{key}" if key != "_modules" else path
            if type(value) is int or isinstance(value, float):
                if here in self._loose or (dials and type(value) is float):
                    self.dials.append(Dial(owner, key, value))
                    self.tokens.append(type(value))
                    continue
                self.numbers[here] = value
            self._visit(value, here, dials or is_module)

    def _tensor(self, tensor: Tensor, path: str) -> None:
        if type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_quantized:
            self.tokens.append((tensor.shape, tensor.dtype, tensor.device))
            if not tensor.is_meta:
                self.tensors.append(tensor)
                return
        self.shared.append(tensor)
        self.obstacle = f"{path[1:].replace('._parameters', '')} is not an ordinary dense tensor"

    def _module(self, module: nn.Module, path: str) -> None:
        self._class(type(module))
        state = vars(module)
        self.states.append((state, [name for name in state if name not in libraries.INERT_ATTRIBUTES]))
        self.library_hooks += [state[name] for name in libraries.HOOK_ATTRIBUTES if name in state]
        # Whatever is put round the stage itself runs before and after the engine.
        outer = module is self._root and self._method == "forward"
        if not outer:
            for hooks in (module._forward_hooks, module._forward_pre_hooks):
                self.views.append(hooks.values() if hooks else hooks)
                self.tokens += [getattr(hook, "__qualname__", type(hook)) for hook in hooks.values()]
                if module is not self._root and not all(map(libraries.is_traceable_hook, hooks.values())):
                    self.obstacle = f"{path[1:]} has a forward hook, which only the original code can call"
        self.managed |= module is not self._root and libraries.has_library_hook(module)
        own = {
            key: value.replaced if isinstance(value, Transparent) else value
            for key, value in state.items()
            if key not in ("_forward_hooks", "_forward_pre_hooks")
        }
        stages = state.get(STAGES_ATTRIBUTE, {})
        if module is self._root and "forward" in stages:
            own["forward"] = stages["forward"].replaced
        self._items(module, [(k, v) for k, v in own.items() if v is not None or k not in stages], path, False)

    def _class(self, kind: type) -> None:
        self.tokens.append(kind.__module__)
        for base in kind.__mro__:
            if base in self.classes or base in (object, nn.Module):
                continue
            self.classes[base] = None
            members = vars(base)
            self.tokens.append(source_digest(base.__module__))
            functions = {name: f for name, f in members.items() if isinstance(f, types.FunctionType)}
            self.tokens += [code_digest(function.__code__) for function in functions.values()]
            self.views.append(members.values())
            # A library's classes are identified by their files. Their settings live on instances.
            if base.__module__.partition(".")[0] in ("torch", "diffusers", "transformers", "peft"):
                functions = {name: f for name, f in functions.items() if f.__module__ != base.__module__}
                functions = {name: f for name, f in functions.items() if name in ("forward", "__call__")}
            else:
                # A class attribute that the methods assign to is a tally, not a setting.
                written = {n for k, f in functions.items() if k != "__init__" for n in names_used(f.__code__)[1]}
                settings = [(k, v) for k, v in members.items() if k not in written and _is_setting(v) and k[:2] != "__"]
                self._items(base, settings, base.__qualname__, False)
            for name, function in functions.items():
                if name[:2] != "__" or name == "__call__":
                    self._visit(function, f"{base.__qualname__}.{name}", False)

    def _function(self, function: types.FunctionType, path: str) -> None:
        code = function.__code__
        self.tokens.append(code_digest(code))
        decorated = getattr(function, "__wrapped__", None)
        self._visit((function.__defaults__, function.__kwdefaults__, decorated), path, False)
        read, written = names_used(code)
        scope = function.__globals__
        places: list[tuple[Any, ...]] = [(dict.get, scope, name) for name in read if _is_setting(scope.get(name))]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name not in written and _is_setting(cell_value(cell, name)):
                places.append((cell_value, cell, name))
        self._outside(places, path)

    def _outside(self, places: list[tuple[Any, ...]], path: str) -> None:
        """Follow values that are in no container of the module's: globals, closure cells and slots."""
        for get, owner, name in places:
            value = get(owner, name)
            self.cells.append((functools.partial(get, owner, name), value))
            self.reachable_from_outside |= isinstance(value, (nn.Module, types.MethodType))
            self._items(get, [(name, value)], path, False)


def _key_token(key: Any) -> object:
    if isinstance(key, CONSTANTS):
        return key
    return tuple(map(_key_token, key)) if isinstance(key, tuple) else type(key)


def _is_registry(table: dict[Any, Any]) -> bool:
    """Tell a module's table of parameters or submodules, whose keys never change while their values stay."""
    return isinstance(next(iter(table.values())), (nn.Module, nn.Parameter))


def cell_value(cell: types.CellType, _name: str) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def _is_setting(value: Any) -> bool:
    """Tell whether a value from outside the module may steer it."""
    if isinstance(value, types.FunctionType):
        return "site-packages" not in value.__code__.co_filename
    if isinstance(value, types.MethodType):
        return isinstance(value.__self__, nn.Module)
    if type(value) is dict:  # A dict of integers is taken for a tally.
        return any(isinstance(item, (float, Tensor)) for item in value.values())
    return isinstance(value, (int, float, str, tuple, Tensor, nn.Module))
