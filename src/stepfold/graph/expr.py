"""Arithmetic on named sizes and numbers, as plain data that can be stored and evaluated without `eval`.

An expression is a constant, a name, or a tuple of an operator's name and its operands.
"""

import math
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import torch

type Expr = int | float | str | tuple[Any, ...]

_PYTHON = "add sub mul truediv floordiv mod pow neg abs eq ne lt le gt ge and_ or_".split()
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _PYTHON},
    "not": torch.sym_not,
    "max": torch.sym_max,
    "min": torch.sym_min,
    "float": torch.sym_float,
    "trunc": math.trunc,
    "floor": math.floor,
    "ceil": math.ceil,
    "round": round,
    "sqrt": torch.sym_sqrt,
}

_SYMPY = {
    "Add": "add",
    "Mul": "mul",
    "FloorDiv": "floordiv",
    "CleanDiv": "floordiv",
    "Mod": "mod",
    "PythonMod": "mod",
    "Pow": "pow",
    "PowByNatural": "pow",
    "FloatPow": "pow",
    "IntTrueDiv": "truediv",
    "FloatTrueDiv": "truediv",
    "Equality": "eq",
    "Unequality": "ne",
    "StrictLessThan": "lt",
    "LessThan": "le",
    "StrictGreaterThan": "gt",
    "GreaterThan": "ge",
    "And": "and_",
    "Or": "or_",
    "Not": "not",
    "Max": "max",
    "Min": "min",
    "Abs": "abs",
    "ToFloat": "float",
    "TruncToInt": "trunc",
    "FloorToInt": "floor",
    "CeilToInt": "ceil",
    "RoundToInt": "round",
    "OpaqueUnaryFn_sqrt": "sqrt",
}


def evaluate(expr: Expr, values: Mapping[str, Any]) -> Any:
    """Compute an expression. The values may be numbers, symbolic sizes or 0-d tensors."""
    if isinstance(expr, str):
        return values[expr]
    if not isinstance(expr, tuple):
        return expr
    function = OPERATORS[expr[0]]
    operands = [evaluate(operand, values) for operand in expr[1:]]
    return function(operands[0]) if len(operands) == 1 else reduce(function, operands)


def holds(guards: tuple[Expr, ...], values: Mapping[str, Any]) -> bool:
    """Tell whether every guard is true. One that divides by zero is not."""
    try:
        return all(evaluate(guard, values) for guard in guards)
    except ArithmeticError:
        return False


def names(expr: Expr) -> set[str]:
    """Return the names that an expression reads."""
    if isinstance(expr, tuple):
        return {name for operand in expr[1:] for name in names(operand)}
    return {expr} if isinstance(expr, str) else set()


def from_sympy(expr: Any, symbols: Mapping[Any, str]) -> Expr:
    """Convert one of torch's size expressions. Raises KeyError for an unknown symbol or function."""
    if expr.is_Symbol:
        return symbols[expr]
    if expr.is_Number:
        return int(expr) if expr.is_Integer else float(expr)
    if not expr.args:
        return bool(expr)
    return (_SYMPY[type(expr).__name__], *(from_sympy(operand, symbols) for operand in expr.args))
