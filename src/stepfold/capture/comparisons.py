"""Tell when code takes a number from a tensor only to compare it, as in `if error.item() < self.tolerance`.

A guard on the number itself would never hold again. One on the outcome holds for as long as the branch is the same.
"""

import dis
import inspect
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from types import CodeType, FrameType
from typing import Any, NamedTuple

# With the number on the left, and on the right.
_OPERATIONS = {"<": ("lt", "gt"), "<=": ("le", "ge"), ">": ("gt", "lt"), ">=": ("ge", "le")}
_OPERATIONS |= {"==": ("eq", "eq"), "!=": ("ne", "ne")}
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_LOADS, _FLOAT = (*_CONSTANTS, "LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL"), ("LOAD_GLOBAL", "float")
_ABSENT = object()


class _Step(NamedTuple):
    name: str
    value: Any
    offset: int
    effect: int  # on the depth of the stack
    is_target: bool  # of a jump


class _Site(NamedTuple):
    operation: str
    operand: Sequence[_Step]  # a constant or a variable, then attributes


def comparisons(frame: FrameType, method: str) -> list[tuple[str, float]] | None:
    """Take the frame that is calling `item` or `__float__`. Return all that it does with the result, or None."""
    sites = _sites(frame.f_code, frame.f_lasti, method)
    if sites is None or (method != "item" and "float" in frame.f_globals):
        return None
    found = [(site.operation, _evaluate(site.operand, frame)) for site in sites]
    return (
        found
        if all(type(value) is float or (type(value) is int and abs(value) < 2**53) for _, value in found)
        else None
    )


@lru_cache(maxsize=1024)
def _sites(code: CodeType, offset: int, method: str) -> list[_Site] | None:
    steps = _steps(code)
    place = max(i for i, step in enumerate(steps) if step.offset <= offset)  # It may point into the inline cache.
    if (first := _call_start(steps, place, method)) is None:
        return None
    uses, after = [(first, place)], steps[place + 1]
    if after.name == "STORE_FAST" and not {"locals", "vars", "eval", "exec"}.intersection(code.co_names):
        uses = [(i, i) for i, step in enumerate(steps) if step.name == "LOAD_FAST" and step.value == after.value]
    sites = [_site(steps, *use) for use in uses]
    # The operands are read now, so nothing that can run later may assign to them.
    start = min([offset, *(step.value for step in steps[place:] if "BACKWARD" in step.name)])
    stored = {step.value for step in steps if step.name.startswith("STORE") and step.offset >= start}
    names = [step.value for site in sites if site for step in site.operand if step.name not in _CONSTANTS]
    if None in sites or (after.name == "STORE_FAST" and not stored.isdisjoint(names)):
        return None
    return [site for site in sites if site]


def _steps(code: CodeType) -> list[_Step]:
    """Spell an instruction on two variables as two."""
    steps = []
    for item in dis.get_instructions(code):
        name = item.opname.replace("_BORROW", "").replace("_CHECK", "").replace("_AND_CLEAR", "")
        if name.count("_FAST") == 2:
            first, second = name.split("_FAST")[:2]
            halves = zip((first, second[1:]), item.argval, (item.is_jump_target, False), strict=True)
            steps += [
                _Step(f"{kind}_FAST", x, item.offset, 1 if kind == "LOAD" else -1, target) for kind, x, target in halves
            ]
        else:
            effect = dis.stack_effect(item.opcode, item.arg)
            steps.append(_Step(name, item.argval, item.offset, effect, item.is_jump_target))
    return [step for step in steps if step.name != "EXTENDED_ARG" or step.is_target]


def _call_start(steps: Sequence[_Step], place: int, method: str) -> int | None:
    """Return where `x.item()` or `float(x)` begins; or None for a function in C that reads the tensor for itself."""
    depth = 0
    for i in reversed(range(place + 1)):
        depth += steps[i].effect
        if depth == 1 and steps[i].name in _LOADS:
            named = (
                steps[place - 1][:2] == ("LOAD_ATTR", "item")
                if method == "item"
                else steps[i][:2] == _FLOAT and steps[i].effect == 2
            )
            is_call = steps[place][:2] == ("CALL", int(method != "item"))
            return i if named and is_call and (method == "item" or _is_one_value(steps[i + 1 : place])) else None
        if steps[i].is_target or "JUMP" in steps[i].name:
            break
    return None


def _is_one_value(steps: Sequence[_Step]) -> bool:
    """Tell an argument, which never takes anything from the stack below it, as the call in `float(y)(x)` would."""
    return min(accumulate(step.effect for step in steps), default=0) > 0


def _site(steps: Sequence[_Step], first: int, last: int) -> _Site | None:
    """Take the instructions that give the number."""
    if steps[last + 1].name == "COMPARE_OP":  # It is on the right.
        start = next(i for i in reversed(range(first)) if steps[i].name != "LOAD_ATTR")
        straight = steps[start].name in _LOADS and not any(step.is_target for step in steps[start + 1 : last + 2])
        return _Site(_OPERATIONS[steps[last + 1].value][1], steps[start:first]) if straight else None
    stop = next((i for i in range(last + 2, len(steps)) if steps[i].name != "LOAD_ATTR"), last + 1)
    if steps[last + 1].name in _LOADS and steps[stop].name == "COMPARE_OP":
        return _Site(_OPERATIONS[steps[stop].value][0], steps[last + 1 : stop])
    return None


def _evaluate(operand: Sequence[_Step], frame: FrameType) -> Any:
    """It runs no code, so a property gives something that is no number."""
    first, *attributes = operand
    scope = frame.f_globals if first.name == "LOAD_GLOBAL" else frame.f_locals
    value = first.value if first.name in _CONSTANTS else scope.get(first.value, _ABSENT)
    for step in attributes:
        is_plain = not inspect.isfunction(type(value).__getattribute__) and not hasattr(type(value), "__get__")
        value = inspect.getattr_static(value, step.value, _ABSENT) if is_plain else _ABSENT
    return value
