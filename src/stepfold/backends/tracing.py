"""The one caller of torch.export."""

import contextlib
import io
import logging
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

# Export and the compilers built on it change global state.
LOCK = threading.RLock()


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *tensors: Tensor) -> Any:
        return self.function(*tensors)


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Hold the lock, leave inference mode, and keep torch's tracers quiet. Their failures reach the report."""
    with LOCK, torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        previous = logging.root.manager.disable
        logging.disable(logging.CRITICAL)
        try:
            yield
        finally:
            logging.disable(previous)


def export_function(
    function: Callable[..., Any], examples: Sequence[Tensor], dynamic: Sequence[Sequence[int]]
) -> torch.export.ExportedProgram:
    """Export a function of tensors. `dynamic` lists, for each, the dimensions to leave free where possible."""
    shapes = tuple(dict.fromkeys(dimensions, torch.export.Dim.AUTO) or None for dimensions in dynamic)
    # Export prints the graph so far when it meets data-dependent control flow.
    with tracing(), contextlib.redirect_stderr(io.StringIO()):
        return torch.export.export(
            _Function(function), tuple(examples), dynamic_shapes=(shapes,) if any(shapes) else None, strict=False
        )
