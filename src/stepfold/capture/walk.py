"""Find everything that the code of a call could read.

The walk starts from the module, the arguments, and the globals and closures of the functions that really ran. It must
come across each of those functions. If it does not, or if it meets an object whose state is hidden in C, the guards are
`opaque`: they cannot stand in for running the Python.
"""

import contextlib
import contextvars
import dis
import gc
import importlib.util
import logging
import os
import sys
import sysconfig
import threading
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache, lru_cache, partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from stepfold.base.libraries import INERT_ATTRIBUTES, PAGING_ATTRIBUTES
from stepfold.capture import volatile
from stepfold.capture.profile import DYNAMO, TRANSPARENT, Profile, is_pure, native
from stepfold.capture.state import Place, State
from stepfold.errors import summarise

MAX_OBJECTS, _MAX_ARRAY_BYTES = 200_000, 2**20
ABSENT = object()
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size, object})
_DESCRIPTORS = (types.FunctionType, property, staticmethod, classmethod, type)
# They lead to every logger in the process, so only the attributes that the code names are followed.
_BY_NAME = (logging.Logger, logging.Manager)
_STANDARD = sysconfig.get_path("stdlib")
_STATELESS = ("torch", "numpy", "typing", "types", "_abc", "builtins.code", "builtins.ellipsis", "builtins.NotImpl")
_USES = {"__next__", "__getitem__", "__call__", "__float__", "__index__", "__bool__", "__len__"}
_HIGHER_ORDER = {"map", "filter", "iter", "partial", "starmap", "defaultdict"}
# torch itself uses contextlib to call a mode, and NumPy's functions lie behind dispatchers that are written in C.
_UNFOLLOWED = contextlib.__file__, os.path.join(os.path.dirname(np.__file__), "")
_CACHED = type(cache(len))


class Wrapper:
    """An object of stepfold's that stands in a module for something else. Guards follow only that."""

    __slots__ = ()

    def wrapped(self) -> object:
        raise NotImplementedError


class Walk:
    def __init__(self, roots: Iterable[Any], profile: "Profile | Walk", places: Sequence[Place] = ()) -> None:
        self.state = State(places)  # These are not followed, and only their form is watched.
        self.code: dict[int, types.CodeType] = dict(profile.code)
        self.getters: set[Any] = set(profile.getters)
        self.opaque = ""
        self.volatile: frozenset[str] = profile.volatile
        self.unwatched = volatile.unread(self.volatile, self.code.values())  # attributes of the first root
        self.seen: dict[int, Any] = {}
        self._names = {name for code in self.code.values() for name in _read(code)[0]}
        # A slice of a ModuleList makes a new module, and that names every table.
        readers = [_read(code)[0] for code in self.code.values() if code.co_qualname != "Module.__init__"]
        self._unread = INERT_ATTRIBUTES.difference(*readers)
        self._strings = {item for code in self.code.values() for item in code.co_consts if type(item) is str}
        self._unreached = {key: code for key, code in self.code.items() if not code.co_filename.startswith(_UNFOLLOWED)}
        self._pending, self._modules = [*roots, Tensor], list[Any]()
        self._owner: Any = vars(self._pending[0]) if self.unwatched else {}
        self._tables: list[dict[Any, Any]] = []  # by their keys and values
        self._containers: list[Collection[Any]] = []  # by their members
        self._sized: list[Collection[Any]] = []  # by their length alone
        self._packages: list[Collection[Any]] = []  # by the names that they gain, since any import may add one
        self._objects: list[Any] = []  # by what they refer to: class, attributes, slots, code, contents
        self._variables: list[contextvars.ContextVar[Any]] = []  # by their values
        self._classes: list[type] = []  # by their bases
        self._lookups: dict[tuple[int, str], dict[str, Any]] = {}  # names in a namespace
        self._probes: list[Callable[[], object]] = list(filter(self._can_probe, self.getters))
        self._probes += [self.state.has_its_form] if places else []
        self.generators: list[torch.Generator] = []
        self.tensors: list[Tensor] = []  # by their kinds; a route watches the values of those that it reads
        try:
            self._walk()
        except Exception as error:  # Objects can answer in any way, and another thread can change one meanwhile.
            self.opaque, self._unreached = f"looking at what it reads gave {summarise(error)}", {}
        if self._unreached:
            self.opaque = (
                f"it reaches {next(iter(self._unreached.values())).co_qualname} by a way that cannot be followed"
            )

    def copy_tables(self) -> list[tuple[dict[Any, Any], dict[Any, Any]]]:
        """Return each dict that is watched, other than those of classes, with a copy."""
        tables = {
            id(table): table for table in (*self._tables, self._owner, *(place.table for place in self.state.places))
        }
        return [(table, dict(dict.items(table))) for key, table in tables.items() if key in self.seen]

    def _can_probe(self, getter: Callable[[], object]) -> bool:
        try:
            getter()
        except torch.AcceleratorError:  # A CUDA build with no driver fails in the same way at every call.
            return False
        except (TypeError, RuntimeError):
            self.opaque = f"it calls torch's {getter.__name__}"
        return not self.opaque

    def _walk(self) -> None:
        while self._pending:
            while self._pending and len(self.seen) < MAX_OBJECTS:
                value = self._pending.pop()
                if type(value) is str:
                    self._names.add(value)  # It may be given to getattr.
                    self._strings.add(value)
                elif type(value) is int:
                    self.seen.setdefault(value, ABSENT)  # It may be the id of an argument.
                elif type(value) not in _ATOMS and self.seen.get(id(value), ABSENT) is ABSENT:
                    self.seen[id(value)] = value
                    self._visit(value)
            if self._pending:
                self.opaque = f"it refers to more than {MAX_OBJECTS:,} objects"
                return
            for module in self._modules:
                self._namespace(module)

    def _visit(self, value: Any) -> None:
        kind, base = type(value), native(type(value))
        if issubclass(kind, Tensor):
            self.tensors.append(value)
            self._mapping(vars(value))
            self._pending.append(kind)
        elif issubclass(kind, Wrapper):
            self._pending.append(value.wrapped())
        elif kind is types.FunctionType:
            self._function(value)
        elif issubclass(kind, type):
            self._class(value)
        elif issubclass(kind, (types.ModuleType, *_BY_NAME)):
            self._modules.append(value)
            is_package = isinstance(value, types.ModuleType) and is_library(vars(value))
            (self._packages if is_package else self._sized).append(vars(value))
            self._pending.append(kind)
        elif value is sys.modules:
            self.opaque = "it holds sys.modules"
        elif base in TRANSPARENT:
            self._plain(value, base)
        else:
            self._special(value, base)

    def _plain(self, value: Any, base: type) -> None:
        kind = type(value)
        if issubclass(base, dict):
            self._mapping(value)
        elif base in (list, deque, set):
            self._containers.append(value)
            self._pending += value
        elif base in (tuple, frozenset):
            self._pending += value
        if kind not in (dict, OrderedDict, list, deque, set, tuple, frozenset):
            state = (
                object.__getattribute__(value, "__dict__")
                if kind.__dictoffset__ and hasattr(value, "__dict__")
                else None
            )
            self._objects.append(value)
            self._pending += [kind, *(item for item in gc.get_referents(value) if item is not state)]
            if isinstance(value, nn.Module) and state and "_pin_state" in state:
                self._paged(state)
            elif state is not None:  # A static method has its module's name, which must not lead to the module.
                self._mapping(state, self._unread if isinstance(value, nn.Module) else ("__module__",))

    def _paged(self, state: dict[str, Any]) -> None:
        """Follow the attributes of a layer that ComfyUI pages, other than those which every fetch may change."""
        self.seen[id(state)], names = state, state.keys() - PAGING_ATTRIBUTES
        self._probes.append(partial((names | PAGING_ATTRIBUTES).issuperset, state))
        found = {name: self._look_up(state, name) for name in names}
        self._pending += [item for name, item in found.items() if name not in self._unread]

    def _mapping(self, table: dict[Any, Any], unread: Collection[str] = ()) -> None:
        self.seen[id(table)] = table
        written = {key for other, key in self.state.places if other is table}
        if written := written.union(self.unwatched if table is self._owner else ()):
            self._probes.append(partial(list, dict.keys(table)))
            found = {key: self._look_up(table, key) for key in dict.keys(table) if key not in written}
            self._pending += [item for key, item in found.items() if key not in unread]
            return
        self._tables.append(table)
        self._pending += [key for key in dict.keys(table) if type(key) is not str]
        self._pending += [item for key, item in dict.items(table) if key not in unread]
        if isinstance(table, OrderedDict) and dict.__len__(table) > 1:  # Its order is kept apart from its entries.
            self._containers.append(OrderedDict.keys(table))

    def _special(self, value: Any, base: type) -> None:
        """Follow what is written in C and keeps its state to itself."""
        readers: dict[type, Callable[[], list[Any]]] = {
            threading.local: lambda: [*vars(value), *vars(value).values(), type(value)],
            weakref.ref: lambda: [value()],
            _CACHED: lambda: sorted(gc.get_referents(value), key=id),
        }
        if base in readers:
            self._pending += (members := readers[base]())
            self._probes.append(partial(_are_same, readers[base], members))
        elif base is contextvars.ContextVar:
            self._variables.append(value)
            self._pending += [value.get(ABSENT), *gc.get_referents(value)]
        elif isinstance(value, torch.Generator):
            self.generators.append(value)
        elif base is types.BuiltinFunctionType:
            if not isinstance(value.__self__, types.ModuleType):
                self._pending.append(value.__self__)
            elif not is_pure(value) and not (value.__module__ or "").startswith("torch"):
                self.opaque = f"it holds {value.__qualname__}"
        elif base is np.ndarray and value.nbytes <= _MAX_ARRAY_BYTES and not value.dtype.hasobject:
            self._probes.append(lambda: (value.shape, value.dtype, value.tobytes()))
        elif not (_is_stateless(base) or base.__module__ == "_thread") and not (self._names | _USES).isdisjoint(
            _members(base)
        ):
            self.opaque = f"it holds a {type(value).__qualname__}, whose state cannot be watched"
        elif type(value).__dictoffset__:
            self._plain(value, object)

    def _class(self, kind: type) -> None:
        if not kind.__flags__ & 1 << 8:  # It is not immutable.
            members = vars(kind)
            # A handle's class counts the hooks that were ever added, only to give each a key of its own.
            self._tables += gc.get_referents(members) if kind is not RemovableHandle else ()
            self._classes += [kind] if kind.__bases__ != (object,) else []
            self._pending += [*kind.__bases__, type(kind)]
            by_name = str(kind.__module__).startswith("tqdm")  # It lists the bars, which move at every step.
            for name, item in members.items():
                special, code = name.startswith("__"), by_name or isinstance(item, _DESCRIPTORS)
                if (code and name != "__class__") if special else (name in self._names or not code):
                    self._pending.append(item)

    def _function(self, function: Any) -> None:
        self._mapping(vars(function))
        if id(function.__code__) not in self.code:
            # Dynamo wraps `nn.Module.__init__`, for a registry that no model reads.
            self._pending += [function.__closure__] if function.__code__.co_filename.startswith(DYNAMO) else []
            return
        self._objects.append(function)
        self._pending += function.__defaults__, function.__kwdefaults__, function.__closure__
        codes, scope = [function.__code__], function.__globals__
        for code in codes:
            self._unreached.pop(id(code), None)
            codes += [item for item in code.co_consts if id(item) in self.code]
            _, paths, imports = _read(code)
            for name, *attributes in paths:
                value = self._look_up(scope, name)
                value = self._look_up(function.__builtins__, name) if value is ABSENT else value
                while attributes and isinstance(value, types.ModuleType) and attributes[0] in vars(value):
                    value = self._look_up(vars(value), attributes.pop(0))
                # A C function that is handed to another is called where the profile cannot see.
                handed = not (_HIGHER_ORDER.isdisjoint(code.co_names) or is_library(scope))
                self._pending.append(value) if handed and callable(value) else self._global(value, scope)
            for name in imports:
                name = importlib.util.resolve_name(name, scope.get("__package__"))
                self._pending += sys.modules.get(name), sys.modules.get(name.partition(".")[0])

    def _namespace(self, module: Any) -> None:
        """Follow a module that the code passes around. In a library's, only the names that the code has."""
        scope = vars(module)
        whole = isinstance(module, types.ModuleType) and not is_library(scope)
        for name in [
            name for name in scope if name == "__getattr__" or (name[:2] != "__" and (whole or name in self._names))
        ]:
            value = self._look_up(scope, name)
            if name == "_modules" and not whole:  # The name is nn.Module's. Here it lists what could be imported.
                continue
            foreign = isinstance(value, types.ModuleType) and is_library(vars(value))
            if not foreign or value.__name__.startswith(str(scope.get("__name__"))):
                self._global(value, scope)

    def _global(self, value: Any, scope: dict[str, Any]) -> None:
        if type(value) is str:
            self._names.add(value)
            self._strings.add(value)
        elif value is sys.modules:  # Libraries look there for classes, not for settings.
            names = {scope.get("__name__"), *self._strings}  # `comfy.ops.x` in some code must not lead to all of comfy.
            found = [module for module in map(sys.modules.get, names) if module and not is_library(vars(module))]
            self._pending += [module for module in found if id(module) not in self.seen]
        # The profile judges a C function if it is called.
        elif type(value) is not types.BuiltinFunctionType or not isinstance(value.__self__, types.ModuleType):
            known = self.seen.get(id(value), ABSENT) is value or (
                value in self.seen if type(value) is int else type(value) in _ATOMS
            )
            self._pending += [] if known else [value]

    def _look_up(self, scope: dict[str, Any], name: str) -> Any:
        self._lookups[id(scope), name] = scope
        return scope.get(name, ABSENT)


@lru_cache(maxsize=4096)
def _read(code: types.CodeType) -> tuple[frozenset[str], list[list[str]], list[str]]:
    """Return the names and strings in some code, each global with the attributes taken from it, and its imports."""
    paths: list[list[str]] = []
    imports, path = [], None
    steps = [item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG"]
    for i, item in enumerate(steps):
        if item.opname.endswith(("_GLOBAL", "_NAME")) and item.opname != "IMPORT_NAME":
            paths.append(path := [item.argval])
        elif path and item.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append(item.argval)
        else:
            path = None
            imports += ["." * steps[i - 2].argval + item.argval] if item.opname == "IMPORT_NAME" else []
    constants = chain.from_iterable(item if type(item) in (tuple, frozenset) else [item] for item in code.co_consts)
    return frozenset([*code.co_names, *(item for item in constants if type(item) is str)]), paths, imports


def _members(kind: type) -> set[str]:
    return {name for name in dir(kind) if not name.startswith("__") or name in _USES}


def is_library(scope: dict[str, Any]) -> bool:
    built_in = scope.get("__name__") in sys.builtin_module_names or str(scope.get("__name__")).startswith("torch")
    return built_in or (file := str(scope.get("__file__"))).startswith(_STANDARD) or "-packages" in file


def _is_stateless(kind: type) -> bool:
    name = f"{kind.__module__}.{kind.__name__}"
    stateful = "random" in name or "Storage" in name or kind is np.ndarray or hasattr(kind, "__next__")
    return (name.startswith(_STATELESS) and not stateful) or (hasattr(kind, "__get__") and "cython" not in name)


def is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(is_same, a, b))
    return type(a) in _ATOMS and repr(a) == repr(b)


def _are_same(read: Callable[[], list[Any]], members: list[Any]) -> bool:
    return is_same(tuple(read()), tuple(members))
