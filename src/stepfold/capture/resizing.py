"""Follow a recording at other sizes: tell whether a step is the same one, and what shapes it would give."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from stepfold.base.torch_private import schema
from stepfold.capture.recording import Layout, Step

_META = torch.device("meta")


def resembles(known: Step, step: Step, whole: bool) -> bool:
    """Tell whether two steps read the same tensors in the same way. If `whole`, both have their outputs."""
    if known.op != step.op or list(known.reads) != list(step.reads):
        return False
    return not whole or (known[6:] == step[6:] and _kinds(known) == _kinds(step))


def infer(known: Step, args: Any, kwargs: dict[str, Any]) -> tuple[Layout, ...] | None:
    """Return the outputs that a known step has for these arguments, or None if only running it can tell."""
    if None in known.outputs or known.op.namespace != "aten":  # Another library's Python might run.
        return None
    return _infer(known.op, _describe(args), _describe(tuple(kwargs.items())), known.outputs)


class _Number(tuple[type, Any]):
    """1, 1.0 and True are equal as keys, and promote differently."""


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        return Layout.of(value)
    if isinstance(value, (list, tuple)):
        return tuple([_describe(item) for item in value])
    return _Number((type(value), value)) if type(value) in (float, bool) else value


def _without_values(value: Any) -> Any:
    if type(value) is Layout:
        return value._replace(device=_META).empty()
    if type(value) is tuple:
        return [_without_values(item) for item in value]
    return value[1] if type(value) is _Number else _META if type(value) is torch.device else value


@lru_cache(maxsize=4096)  # A repeated block is worked out once.
def _infer(op: Any, args: Any, kwargs: Any, known: tuple[Layout, ...]) -> tuple[Layout, ...] | None:
    settings = dict(_without_values(kwargs))
    if any(item.name == "device" and item.kwarg_only for item in schema(op).arguments):
        settings["device"] = _META
    try:
        value = op(*_without_values(args), **settings)
    except Exception:  # It has no rule for shapes, or these are wrong. The real operation then says which.
        return None
    shapes = [tensor.shape for tensor in (value if isinstance(value, (list, tuple)) else [value])]
    if list(map(len, shapes)) != [len(layout.shape) for layout in known]:
        return None
    return tuple(map(_laid_out_as, known, shapes))


def _laid_out_as(known: Layout, shape: torch.Size) -> Layout:
    """A meta kernel's strides need not be the real one's, so the known order of dimensions is kept."""
    order = sorted(range(len(shape)), key=lambda i: (known.strides[i], known.shape[i]), reverse=True)
    strides = torch.empty_permuted(shape, order, device=_META).stride()
    return Layout(tuple(shape), strides, known.dtype, known.device)


def _kinds(step: Step) -> list[Any]:
    return [layout and (len(layout.shape), layout.dtype, layout.device) for layout in step.outputs]
