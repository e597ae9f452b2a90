"""Follow Python numbers through a trace, so that a file can take them as inputs.

A `Number` stands in for an int or a float. Arithmetic on it builds an expression, a comparison leaves a guard, and
arithmetic with a tensor becomes part of the graph. Any other use has to ask for the value, which pins it. It is not a
subclass of float, because C code would then read the value unseen.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from stepfold.graph.expr import OPERATORS, Expr, evaluate

_ARITHMETIC = {
    form.format(name)
    for name in ("add", "sub", "mul", "div", "truediv")
    for form in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
}


class Numbers(TorchFunctionMode):
    """The numbers of one trace, and what the code has learnt about them."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self.tensors = tensors
        self.guards: dict[Expr, None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _mentions_number((args, tuple(kwargs.values()))):
            return func(*args, **kwargs)
        name, flags = getattr(func, "__name__", ""), [type(item) is Number for item in args]
        if not _mentions_number(tuple(kwargs.values())):
            if name in _ARITHMETIC and flags == [False, True] and isinstance(args[0], Tensor) and not kwargs:
                dtype = torch.result_type(args[0], args[1].value)
                if dtype.is_floating_point and args[0].ndim:  # Half kernels read a scalar in single precision.
                    dtype = torch.promote_types(dtype, torch.float32)
                return func(args[0], args[1].tensor().to(dtype))
            if name == "__setitem__" and flags == [False, False, True] and not _mentions_number(args[1]):
                return func(*args[:2], args[2].tensor().to(args[0].dtype))
            items = args[0] if type(args[0]) in (list, tuple) else args[:1]
            spelled = func in (torch.tensor, torch.as_tensor) and all(type(item) is Number for item in items)
            filled = func in (torch.full, torch.full_like) and flags == [False, True]
            if spelled or (filled and not _mentions_number(args[0])):
                like = func(*tree_map(lambda item: item.value if type(item) is Number else item, args), **kwargs)
                stacked = torch.stack([item.tensor() for item in items]).reshape(like.shape) if spelled else None
                return (args[1].tensor() if stacked is None else stacked).to(like.device, like.dtype).expand_as(
                    like
                ) + 0
        return func(*_pin_all(args), **{key: _pin_all(value) for key, value in kwargs.items()})


class Number:
    def __init__(self, value: Any, expr: Expr, trace: Numbers) -> None:
        self.value, self.expr, self.trace = value, expr, trace

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return type(self.value)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        # Its presence gets a Number past torch's argument parser, to the mode above.
        return NotImplemented

    def tensor(self) -> Tensor:
        return evaluate(self.expr, self.trace.tensors)

    def pin(self) -> Any:
        self.trace.guards["eq", self.expr, self.value] = None
        return self.value

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> "Number":
        return Number(-self.value, ("neg", self.expr), self.trace)

    def __getattr__(self, name: str) -> Any:
        getattr(self.value, name)
        return getattr(self.pin(), name)


def _binary(name: str, reflected: bool) -> Callable[[Number, Any], Any]:
    def method(self: Number, other: Any) -> Any:
        if isinstance(other, Tensor):
            return NotImplemented
        order = -1 if reflected else 1
        if not isinstance(other, (int, float)):
            return OPERATORS[name](*(self.pin(), other)[::order])
        value, expr = (other.value, other.expr) if type(other) is Number else (other, other)
        result, combined = OPERATORS[name](*(self.value, value)[::order]), (name, *(self.expr, expr)[::order])
        if name in _COMPARISONS:
            self.trace.guards[combined if result else ("not", combined)] = None
            return result
        return Number(result, combined, self.trace)

    return method


def _pinning(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.pin(), name)(*args)


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
for _name in _COMPARISONS:
    setattr(Number, f"__{_name}__", _binary(_name, False))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Number, f"__{_name}__", _binary(_name, False))
    setattr(Number, f"__r{_name}__", _binary(_name, True))
for _name in "float int index hash round trunc floor ceil abs pos str repr format".split():
    setattr(Number, f"__{_name}__", _pinning(f"__{_name}__"))


def _mentions_number(value: Any) -> bool:
    kind = type(value)
    if kind is slice:
        return _mentions_number((value.start, value.stop, value.step))
    return kind is Number or (kind in (list, tuple) and any(map(_mentions_number, value)))


def _pin_all(value: Any) -> Any:
    kind = type(value)
    if kind is slice:
        return slice(*_pin_all((value.start, value.stop, value.step)))
    return value.pin() if kind is Number else kind(map(_pin_all, value)) if kind in (list, tuple) else value
