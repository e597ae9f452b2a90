"""Describe a model's patches by all that they can reach, so that a graph is used only with the patches that it holds.

Nodes keep their settings and their state in closures, often in lists and objects that the usual watch does not enter.
"""

import sysconfig
import types
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from stepfold.base.calls import CONSTANTS
from stepfold.base.tensors import text_digest
from stepfold.errors import StageError
from stepfold.watch.walk import Walk, cell_value

_LIBRARIES = ("<frozen", *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


@dataclass(frozen=True)
class Patches:
    """Two are equal if they compute the same from the same tensors."""

    digest: str = ""  # empty if there are none; the same in every process
    addresses: tuple[int, ...] = ()
    tensors: list[Tensor] = field(default_factory=list, compare=False)
    code: frozenset[types.CodeType] = field(default=frozenset(), compare=False)  # whatever their settings and state
    use_network: bool = field(default=False, compare=False)
    obstacle: str = field(default="", compare=False)


def describe(patches: Collection[Any], network: nn.Module) -> Patches:
    if not patches:
        return Patches()
    try:
        reach = _Reach(patches, network)
    except (StageError, RecursionError):
        return Patches("unknown", obstacle="a model patch refers to more values than can be watched")
    digest = text_digest(reach.tokens, [dial.value for dial in reach.dials], [a.tobytes() for a in reach.arrays])
    hidden = reach.obstacle or any(isinstance(item, Iterator) for item in reach.shared)
    obstacle = "a model patch holds something that cannot be watched" if hidden else ""
    addresses = tuple(map(id, reach.tensors))
    return Patches(digest, addresses, reach.tensors, frozenset(reach.code), reach.use_network, obstacle)


class _Reach(Walk):
    """A walk that enters every closure and global, and stops at the network, which its stage watches."""

    def __init__(self, patches: Collection[Any], network: nn.Module) -> None:
        self._names = {id(module): name for name, module in network.named_modules()}
        self.use_network = False
        self.code: set[types.CodeType] = set()
        root = nn.Module()
        vars(root)["patches"] = (patches,)
        super().__init__(root, "forward", ())

    def _visit(self, value: Any, path: str, dials: bool) -> None:
        if id(value) in self._names:
            self.tokens.append(("layer", self._names[id(value)]))
            self.use_network = True
        elif not _module_name(value).startswith("stepfold."):
            super()._visit(value, path, dials)

    def _items(self, owner: Any, items: Iterable[tuple[Any, Any]], path: str, dials: bool) -> None:
        items = list(items)
        # Replacement patches are filed under tuples such as ("middle", 0).
        for key, _ in items:
            if not isinstance(key, CONSTANTS):
                self._visit(key, path, False)
        super()._items(owner, items, path, dials)

    def _function(self, function: types.FunctionType, path: str) -> None:
        super()._function(function, path)
        code = function.__code__
        self.code.add(code)
        values = [vars(function), *(cell_value(cell, "") for cell in function.__closure__ or ())]
        names = [name for name in _names(code) if name[:2] != "__"]
        scopes = [] if code.co_filename.startswith(_LIBRARIES) else [function.__globals__]
        scopes += [vars(item) for item in values if _is_custom_module(item)]
        for scope in scopes:  # It grows, for state that is read as `module.name`.
            for value in (scope[name] for name in names if name in scope):
                values.append(value)
                if _is_custom_module(value) and not any(vars(value) is known for known in scopes):
                    scopes.append(vars(value))
        self._visit(tuple(values), path, False)
        for kind in values:
            if isinstance(kind, type) and kind.__module__ == function.__module__:
                self._visit(tuple(item for name, item in vars(kind).items() if name[:2] != "__"), path, False)


def _is_custom_module(value: Any) -> bool:
    if not isinstance(value, types.ModuleType) or value.__name__.partition(".")[0] in ("comfy", "torch"):
        return False
    return not str(vars(value).get("__file__")).startswith(_LIBRARIES)


def _module_name(value: Any) -> str:
    return (value if isinstance(value, types.FunctionType) else type(value)).__module__ or ""


def _names(code: types.CodeType) -> list[str]:
    inner = [name for item in code.co_consts if isinstance(item, types.CodeType) for name in _names(item)]
    return [*code.co_names, *inner]
