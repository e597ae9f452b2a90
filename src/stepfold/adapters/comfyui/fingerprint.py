"""Digests of a network's weights and patches, for `comfyui.json`. Engines have guards, and do not use them.

Users' files hold these digests, so what is visited, its order and each token are part of the file format.
"""

import dis
import functools
import logging
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from itertools import chain
from numbers import Number
from operator import is_
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stepfold.base.calls import is_plain
from stepfold.base.tensors import text_digest
from stepfold.weights.dense import Weights

_MAX_TOKENS = 2_000_000
_CONSTANTS = (type(None), str, bytes, Number, Enum, type, range, torch.dtype, torch.device, torch.Size)
_LIBRARIES = ("<frozen", *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_IGNORED = frozenset(
    """_name_or_path name_or_path _commit_hash _class_name _use_default_values architectures _diffusers_version
    transformers_version _non_persistent_buffers_set _backward_hooks _backward_pre_hooks _is_full_backward_hook
    _is_hf_initialized _state_dict_hooks _state_dict_pre_hooks _load_state_dict_pre_hooks _load_state_dict_post_hooks
    _forward_hooks_with_kwargs _forward_hooks_always_called _forward_pre_hooks_with_kwargs current_weight_patches_uuid
    model_loaded_weight_memory model_offload_buffer_memory lowvram_patch_counter comfy_patched_weights _stepfold
    _hf_hook _diffusers_hook _old_forward""".split()
)


@dataclass(frozen=True)
class Patches:
    digest: str = ""  # empty if there are none; the same in every process
    tensors: list[Tensor] = field(default_factory=list)
    obstacle: str = ""  # why the digest cannot vouch for them

    @classmethod
    def of(cls, patches: Collection[Any], network: nn.Module) -> "Patches":
        if not patches:
            return cls()
        vars(root := nn.Module())["patches"] = (patches,)
        walk = _PatchWalk(network)
        try:
            walk.visit(root)
        except RecursionError:
            return cls("unknown", obstacle="a model patch refers to more values than a file's digest can cover")
        obstacle = "a model patch holds something that a file's digest cannot cover" if walk.hidden else ""
        return cls(text_digest(walk.tokens, walk.floats, walk.arrays), walk.tensors, obstacle)


class WeightsDigest:
    """Covers the tensors of a network, and then those of its patches."""

    def __init__(self, network: nn.Module, patches: Patches) -> None:
        walk = _Walk()
        walk.visit((network, *patches.tensors))
        self._views, self._members = walk.views, [*chain(*walk.views), *patches.tensors]
        self._weights = Weights(walk.tensors)
        self.text = text_digest(self._weights.digests)

    def is_current(self, patches: Patches) -> bool:
        members = [*chain(*self._views), *patches.tensors]
        same = len(members) == len(self._members) and all(map(is_, members, self._members))
        return same and self._weights.unchanged()


class _Walk:
    """Lists attributes, classes' code, and the globals and closure cells that look like settings."""

    def __init__(self) -> None:
        self.tokens: list[object] = []
        self.floats: list[float] = []  # those in a module's own lists and dicts
        self.arrays: list[bytes] = []
        self.tensors: list[Tensor] = []
        self.views: list[Iterable[Any]] = []
        self.hidden = False
        self._classes: set[type] = {object, nn.Module}
        self._seen: dict[int, tuple[int, Any]] = {}

    def visit(self, value: Any, owned: bool = False) -> None:
        if isinstance(value, _CONSTANTS) or id(value) in self._seen:
            self.tokens.append(value if isinstance(value, _CONSTANTS) else ("again", self._seen[id(value)][0]))
            return
        if len(self.tokens) > _MAX_TOKENS:
            raise RecursionError
        if not isinstance(value, (tuple, frozenset, types.MethodType)):
            self._seen[id(value)] = len(self._seen), value
        self.tokens.append(type(value).__qualname__)
        if isinstance(value, Tensor):
            self.tokens.append((value.shape, value.dtype, value.device))
            self.tensors += [value] if is_plain(value) else []
            self.hidden |= not is_plain(value)
        elif isinstance(value, dict):
            self.views.append(value.values())
            self._items(value.items(), owned and type(value) is dict)
        elif isinstance(value, (list, deque, tuple)):
            self.views += [] if isinstance(value, tuple) else [value]
            self._items(enumerate(value), owned and not isinstance(value, tuple))
        elif isinstance(value, (set, frozenset)):
            self.tokens.append(sorted(map(repr, value)))
        elif isinstance(value, np.ndarray):
            self.arrays.append(value.tobytes())
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, types.MethodType):
            self.visit((value.__func__, value.__self__))
        elif isinstance(value, functools.partial):
            self.visit((value.func, value.args, value.keywords))
        elif hasattr(value, "__dict__") and not isinstance(value, (types.ModuleType, logging.Logger)):
            self._object(value)
        else:
            self.tokens.append(getattr(value, "__name__", None))
            self.hidden |= isinstance(value, Iterator)
            for name in getattr(value, "__slots__", ()):
                self._items([(name, getattr(value, name))] if hasattr(value, name) else [])

    def _items(self, items: Iterable[tuple[Any, Any]], owned: bool = False, of_module: bool = False) -> None:
        for key, value in items:
            if key not in _IGNORED:
                self.tokens.append(_key_token(key))
                if owned and type(value) is float:
                    self.floats.append(value)
                    self.tokens.append(float)
                else:
                    self.visit(value, owned or of_module)

    def _object(self, value: Any) -> None:
        self._class(type(value))
        state, is_module = vars(value), isinstance(value, nn.Module)
        self.views.append(state.values())
        hooks = [hook for name in _HOOKS * is_module for hook in state[name].values()]
        self.tokens += [getattr(hook, "__qualname__", type(hook)) for hook in hooks]
        self.hidden |= not all(_module_name(hook).startswith(("torch.", "transformers.")) for hook in hooks)
        self._items([item for item in state.items() if item[0] not in _HOOKS * is_module], of_module=is_module)

    def _class(self, kind: type) -> None:
        self.tokens.append(kind.__module__)
        for base in kind.__mro__:
            if base in self._classes:
                continue
            self._classes.add(base)
            functions = {name: f for name, f in vars(base).items() if isinstance(f, types.FunctionType)}
            self.tokens += [_source_digest(base.__module__), *(_code_digest(f.__code__) for f in functions.values())]
            if base.__module__.partition(".")[0] in ("torch", "diffusers", "transformers", "peft"):
                foreign = {name: f for name, f in functions.items() if f.__module__ != base.__module__}
                functions = {name: f for name, f in foreign.items() if name in ("forward", "__call__")}
            else:  # A class attribute that the methods assign to is a tally, not a setting.
                written = {n for k, f in functions.items() if k != "__init__" for n in _names_used(f.__code__)[1]}
                members = vars(base).items()
                self._items([(k, v) for k, v in members if k not in written and _is_setting(v) and k[:2] != "__"])
            for name, function in functions.items():
                if name[:2] != "__" or name == "__call__":
                    self.visit(function)

    def _function(self, function: types.FunctionType) -> None:
        code, (read, written) = function.__code__, _names_used(function.__code__)
        self.tokens.append(_code_digest(code))
        self.visit((function.__defaults__, function.__kwdefaults__, getattr(function, "__wrapped__", None)))
        cells = [item for item in zip(code.co_freevars, _cells(function), strict=True) if item[0] not in written]
        outside = [*((name, function.__globals__.get(name)) for name in read), *cells]
        self._items([item for item in outside if _is_setting(item[1])])


class _PatchWalk(_Walk):
    """Enters every closure and global, where nodes keep their settings, and stops at the network."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self._layers = {id(module): name for name, module in network.named_modules()}

    def visit(self, value: Any, owned: bool = False) -> None:
        if id(value) in self._layers:
            self.tokens.append(("layer", self._layers[id(value)]))
        elif not _module_name(value).startswith("stepfold."):
            super().visit(value, owned)

    def _items(self, items: Iterable[tuple[Any, Any]], owned: bool = False, of_module: bool = False) -> None:
        items = list(items)
        for key, _ in items:  # Replacement patches are filed under tuples such as ("middle", 0).
            if not isinstance(key, _CONSTANTS):
                self.visit(key)
        super()._items(items, owned, of_module)

    def _function(self, function: types.FunctionType) -> None:
        super()._function(function)
        values = [vars(function), *_cells(function)]
        names = [name for name in _all_names(function.__code__) if name[:2] != "__"]
        scopes = [] if function.__code__.co_filename.startswith(_LIBRARIES) else [function.__globals__]
        scopes += [vars(item) for item in values if _is_custom_module(item)]
        for scope in scopes:  # It grows, for state that is read as `module.name`.
            for value in (scope[name] for name in names if name in scope):
                values.append(value)
                if _is_custom_module(value) and not any(vars(value) is known for known in scopes):
                    scopes.append(vars(value))
        self.visit(tuple(values))
        for kind in values:
            if isinstance(kind, type) and kind.__module__ == function.__module__:
                self.visit(tuple(item for name, item in vars(kind).items() if name[:2] != "__"))


@functools.cache
def _source_digest(module: str) -> str:
    path = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    text = path.read_bytes() if module != "__main__" and path.is_file() else b""
    return text_digest(getattr(sys.modules.get(module.partition(".")[0]), "__version__", None), text)


@functools.lru_cache(maxsize=4096)
def _code_digest(code: types.CodeType) -> str:
    constants = [sorted(map(repr, item)) if type(item) is frozenset else item for item in code.co_consts]
    constants = [_code_digest(item) if isinstance(item, types.CodeType) else item for item in constants]
    return text_digest(code.co_code, code.co_names, constants)


@functools.lru_cache(maxsize=4096)
def _names_used(code: types.CodeType) -> tuple[list[str], set[str]]:
    """Return the globals that the code only reads, and every name that it assigns to."""
    steps = list(dis.get_instructions(code))
    written = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")}
    return sorted({step.argval for step in steps if step.opname == "LOAD_GLOBAL"} - written), written


def _all_names(code: types.CodeType) -> list[str]:
    inner = [name for item in code.co_consts if isinstance(item, types.CodeType) for name in _all_names(item)]
    return [*code.co_names, *inner]


def _cells(function: types.FunctionType) -> list[Any]:
    return [None if cell == types.CellType() else cell.cell_contents for cell in function.__closure__ or ()]


def _key_token(key: Any) -> object:
    if isinstance(key, _CONSTANTS):
        return key
    return tuple(map(_key_token, key)) if isinstance(key, tuple) else type(key)


def _is_setting(value: Any) -> bool:
    if isinstance(value, types.FunctionType):
        return "site-packages" not in value.__code__.co_filename
    if isinstance(value, types.MethodType):
        return isinstance(value.__self__, nn.Module)
    if type(value) is dict:  # A dict of integers is taken for a tally.
        return any(isinstance(item, (float, Tensor)) for item in value.values())
    return isinstance(value, (int, float, str, tuple, Tensor, nn.Module))


def _is_custom_module(value: Any) -> bool:
    if not isinstance(value, types.ModuleType) or value.__name__.partition(".")[0] in ("comfy", "torch"):
        return False
    return not str(vars(value).get("__file__")).startswith(_LIBRARIES)


def _module_name(value: Any) -> str:
    return (value if isinstance(value, types.FunctionType) else type(value)).__module__ or ""
