"""Record an operation whose size depends on values as a look at those values, then operations of fixed size.

A guard on what the look gave is then all that a graph needs in order to keep its shapes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stepfold.capture.operations import facts
from stepfold.graph import aten

_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)
_FEW = 256

Operate = Callable[[Any, Any, Any], Any]


def without_masks(op: Any, args: Any, kwargs: Any, operate: Operate, look: Callable[[Tensor], Any]) -> Tensor | None:
    """Return the result, or None if the operation is to be recorded as it is."""

    def run(function: Any, *given: Any, **settings: Any) -> Any:
        return operate(function, given, settings)

    if op is aten.nonzero.default and args[0].ndim:
        return run(aten.nonzero_static.default, args[0], size=look(run(aten.count_nonzero.default, args[0])))  # type: ignore[no-any-return]
    if op is aten.masked_select.default and args[0].shape == args[1].shape and args[0].ndim:
        return run(aten.index.Tensor, args[0], [args[1]])  # type: ignore[no-any-return]
    if op in _INDEXING and any(map(_is_mask, args[1])):
        if _fills(op, args, kwargs) or not _masks_fit(args[0], args[1]):
            return None
        indices: list[Any] = []
        for item in args[1]:
            indices += run(aten.unbind.int, run(aten.nonzero.default, item), 1) if _is_mask(item) else [item]
        return operate(op, (args[0], indices, *args[2:]), kwargs)  # type: ignore[no-any-return]
    if torch.Tag.dynamic_output_shape in op.tags and facts(op).name != "index":
        for item in args:  # Once they are known, so is the result.
            if isinstance(item, Tensor) and item.numel() <= _FEW and not item.is_floating_point():
                look(item)
    return None


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _fills(op: Any, args: Any, kwargs: Any) -> bool:
    """Tell one value that is written wherever one mask says. How often does not matter."""
    *before, last = args[1]
    plain = op is not aten.index.Tensor and not (any(args[3:]) or kwargs.get("accumulate"))
    return (
        plain
        and args[2].numel() == 1
        and last is not None
        and last.dtype is torch.bool
        and not any(map(torch.is_tensor, before))
    )


def _masks_fit(tensor: Tensor, indices: Any) -> bool:
    """Otherwise the operation raises its own error."""
    axis = 0
    for item in indices:
        if _is_mask(item) and (not item.ndim or item.shape != tensor.shape[axis : axis + item.ndim]):
            return False
        axis += item.ndim if _is_mask(item) else 1
    return True
