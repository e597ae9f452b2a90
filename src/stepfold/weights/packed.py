"""Quantisers present a weight as a subclass of Tensor. Graphs read only the ordinary tensors inside it.

A *wrapper*, as torchao's and quanto's are, has no memory of its own and names the tensors that it holds. Any other
subclass, as GGUF's and bitsandbytes' are, is an ordinary tensor of packed bytes with some attributes.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stepfold.base.torch_private import as_class, without_subclasses

Rebuild = Callable[[Iterator[Tensor]], Tensor]


def is_subclass(tensor: Tensor) -> bool:
    return type(tensor) not in (Tensor, nn.Parameter)


def is_wrapper(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def leaves(tensor: Any) -> list[Tensor]:
    """Return the tensors that hold a weight's memory."""
    if not is_wrapper(tensor):
        return [tensor]
    return [leaf for name in tensor.__tensor_flatten__()[0] for leaf in leaves(getattr(tensor, name))]


def rebuilder(tensor: Any) -> Rebuild:
    """Return a function that makes a weight like this one from other leaves. It keeps none of this one's alive."""
    kind = type(tensor)
    if is_wrapper(tensor):
        (names, context), geometry = tensor.__tensor_flatten__(), (tensor.shape, tensor.stride())
        inner = {name: rebuilder(getattr(tensor, name)) for name in names}
        return lambda given: kind.__tensor_unflatten__({key: inner[key](given) for key in inner}, context, *geometry)
    attributes = dict(vars(tensor))

    def rebuild(given: Iterator[Tensor]) -> Tensor:
        vars(result := as_class(kind, next(given))).update(attributes)
        return result

    return rebuild


def contents_swap(weight: Tensor, value: Tensor) -> Callable[[], None]:
    """Return a call that gives a weight other contents as offloaders do, and the old ones when it is called again."""
    if is_wrapper(weight):
        vars(value).setdefault("_is_param", isinstance(weight, nn.Parameter))
        return partial(torch.utils.swap_tensors, weight, value)
    other = as_class(Tensor, value)

    def swap() -> None:
        with without_subclasses():
            weight.data, other.data = as_class(Tensor, other), as_class(Tensor, weight)

    return swap


def parts(value: Any, depth: int = 4) -> Iterator[Tensor]:
    """Yield the tensors in a weight and in its attributes, such as its scales."""
    if isinstance(value, Tensor):
        yield value
    if depth and not isinstance(value, (type, nn.Module)):
        for item in getattr(value, "__dict__", {}).values():
            yield from parts(item, depth - 1)
