"""Operations that a loop's graph cannot hold whole, as the parts that torch itself computes them from."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stepfold.base.torch_private import schema
from stepfold.capture.masks import Operate
from stepfold.graph import aten

_NORMALS = (aten.normal.Tensor_float, aten.normal.Tensor_Tensor, aten.normal.float_Tensor)


def in_parts(op: Any, args: Any, kwargs: Any, operate: Operate, look: Callable[[Tensor], Any]) -> Any:
    """Return the result, or None if the operation is to be recorded as it is."""

    def run(function: Any, *given: Any, **settings: Any) -> Any:
        return operate(function, given, settings)

    if op is aten.allclose.default:
        return look(run(aten.all.default, operate(aten.isclose.default, args, kwargs)))
    if op not in _NORMALS:
        return None
    mean, spread = (*args, schema(op).arguments[1].default_value)[:2]
    tensors = [item for item in (mean, spread) if isinstance(item, Tensor)]
    like, shape = tensors[0], torch.broadcast_shapes(*(item.shape for item in tensors))
    if not all(item.is_floating_point() and (item.dtype, item.device) == (like.dtype, like.device) for item in tensors):
        return None
    if not look(run(aten.all.default, run(aten.ge.Scalar, spread, 0))) if spread is tensors[-1] else spread < 0:
        return None  # The operation raises its own error.
    noise = run(aten.zeros.default, list(shape), dtype=like.dtype, device=like.device)
    run(aten.normal_.default, noise, 0.0, 1.0 if spread is tensors[-1] else spread, **kwargs)
    return run(aten.add.Tensor, run(aten.mul.Tensor, noise, spread) if spread is tensors[-1] else noise, mean)
