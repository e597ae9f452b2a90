"""Attributes of a policy that change between the calls of its loop, such as a queue of actions or a counter.

Guards on them would never hold. One that the loop's code cannot read goes unwatched, and one that holds tensors is
watched by its form alone. See `state`.
"""

import dis
import sysconfig
from collections import deque
from collections.abc import Collection, Iterable
from functools import lru_cache
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stepfold.capture.state import Place, Snapshot

_MAX_DEPTH, _MAX_ITEMS = 3, 256
_STANDARD, _PACKAGES = sysconfig.get_path("stdlib"), Path(torch.__file__).parents[1]
# They know nothing of a policy's own attributes, unless its code names one to them.
_FRAMEWORKS = (
    "<frozen",
    *(str(_PACKAGES / name / "_")[:-1] for name in ("torch", "transformers", "diffusers", "numpy")),
)
_MODULES_OWN = frozenset(vars(nn.Module()))
_BY_NAME = ("getattr", "hasattr")
_WHOLESALE = frozenset("vars dir __dict__ __getattribute__ __getattr__ __getstate__ attrgetter getmembers".split())


class Glance:
    """A module's plain attributes at one moment, and what lies just inside them."""

    def __init__(self, module: nn.Module) -> None:
        table = dict.items(vars(module))
        self._seen = {name: _contents(value, 0) for name, value in list(table) if name not in _MODULES_OWN}

    def changed_since(self, earlier: "Glance") -> set[str]:
        return {name for name, now in self._seen.items() if _ids(now) != _ids(earlier._seen.get(name, ()))}

    def queued_since(self, earlier: "Glance") -> set[str]:
        """Name the attributes with a list or a deque that was there before, and has gained or lost items."""
        before = {id(items[0]): items for found in earlier._seen.values() for items in found}
        return {
            name
            for name, found in self._seen.items()
            for items in found
            if isinstance(items[0], (list, deque)) and _ids([items]) != _ids([before.get(id(items[0]), items)])
        }


def _contents(value: Any, depth: int) -> list[list[Any]]:
    """Return the value and each object inside it, each followed by its own items."""
    if depth == _MAX_DEPTH or callable(value) or isinstance(value, (Tensor, np.ndarray, type(torch))):
        return [[value]]
    table = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    items = list(value if isinstance(value, (list, deque, tuple)) else dict.values(table) if table else ())
    return [[value, *items], *(found for item in items[-_MAX_ITEMS:] for found in _contents(item, depth + 1))]


def _ids(contents: Iterable[list[Any]]) -> list[list[int]]:
    return [list(map(id, items)) for items in contents]


def unread(names: Collection[str], codes: Iterable[CodeType]) -> frozenset[str]:
    """Return the attributes that none of this code could read or write, whichever way it branches."""
    left = frozenset(names)
    for code in codes if left else ():
        named = _attributes(code)
        left = frozenset() if named is None else left - named
    return left


def places(module: nn.Module, names: Iterable[str]) -> list[Place]:
    table = vars(module)
    found = {name: Snapshot([table[name]]) for name in sorted(names) if name in table}
    return [Place(table, name) for name, value in found.items() if value.is_plain and value.tensors]


@lru_cache(maxsize=4096)
def _attributes(code: CodeType) -> frozenset[str] | None:
    """Return the names that some code has, or None if it may compute others."""
    file = code.co_filename
    if file.startswith(_FRAMEWORKS) or (file.startswith(_STANDARD) and "-packages" not in file):
        return frozenset()
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    lookups = [steps[i + 2 :] for i, step in enumerate(steps) if step.argval in _BY_NAME and step.opcode in dis.hasname]
    if not (_WHOLESALE.isdisjoint(code.co_names) and all(map(_spells_its_name, lookups))):
        return None
    constants = [item for value in code.co_consts for item in (value if type(value) in (tuple, frozenset) else [value])]
    return frozenset([*code.co_names, *(item for item in constants if type(item) is str)])


def _spells_its_name(steps: list[dis.Instruction]) -> bool:
    """Tell `getattr(x.y, "name")`, perhaps with a constant default, from the instructions that follow `x`."""
    kinds = [step.opname.replace("SMALL_INT", "CONST") for step in steps[:12]]
    while kinds[:1] == ["LOAD_ATTR"]:
        del kinds[0]
    return kinds[:2] == ["LOAD_CONST", "CALL"] or kinds[:3] == ["LOAD_CONST", "LOAD_CONST", "CALL"]
