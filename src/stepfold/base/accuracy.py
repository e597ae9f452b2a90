"""Compare results with the original's."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepfold.errors import MismatchError

# Relative L2. The half types get about twenty times their unit roundoff: a deep network in half precision is itself
# some ten roundoffs away from the exact answer, so two right implementations differ by that much.
LIMITS = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}
# So many values are compared at a time, since a whole video would take gigabytes in double precision.
_PIECE = 2**21


def limit_for(dtypes: set[torch.dtype]) -> float:
    """Return the limit for a computation that passes through these types."""
    return max((LIMITS[dtype] for dtype in dtypes if dtype in LIMITS), default=0.0)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the relative L2 error. Integers, infinities and NaNs must match exactly, or the error is infinite."""
    if not (expected.is_floating_point() or expected.is_complex()):
        return 0.0 if torch.equal(actual, expected) else math.inf
    wide = torch.complex128 if expected.is_complex() else torch.float64
    device = expected.device if expected.is_cuda else "cpu"  # Other accelerators may lack these types.
    difference = size = 0.0
    for pieces in zip(
        *(item.reshape(-1).split(_PIECE) for item in torch.broadcast_tensors(actual, expected)), strict=True
    ):
        actual, expected = (piece.to(device).to(wide) for piece in pieces)
        finite = expected.isfinite()
        if not finite.all():
            if not torch.allclose(actual[~finite], expected[~finite], equal_nan=True):
                return math.inf
            actual, expected = actual[finite], expected[finite]
        difference = math.hypot(difference, torch.linalg.vector_norm(actual - expected))
        size = math.hypot(size, torch.linalg.vector_norm(expected))
    return 0.0 if difference == 0 else difference / size if size and math.isfinite(difference) else math.inf


def check(actual: Sequence[Tensor], expected: Sequence[Tensor], limit: float) -> float:
    """Return the worst error among an engine's results, or raise if they will not do."""
    kinds = [[(tuple(t.shape), t.dtype, t.device) for t in tensors] for tensors in (actual, expected)]
    if kinds[0] != kinds[1]:
        raise MismatchError(f"the engine gave {kinds[0]} where the original gave {kinds[1]}")
    error = max(map(relative_error, actual, expected), default=0.0)
    if error > limit:
        raise MismatchError(f"the engine differs from the original by {error:.1e}, over the limit of {limit:.0e}")
    return error


def all_finite(tensors: Sequence[Tensor]) -> bool:
    return all(math.isfinite(t.sum(dtype=torch.float32)) for t in tensors if t.is_floating_point())


def arrays_in(output: Any) -> list[Tensor]:
    """Collect the tensors, arrays and pictures in a request's output, as tensors on the CPU."""
    if isinstance(output, Tensor):
        return [output.detach().cpu()]
    if hasattr(output, "__array_interface__"):
        array = np.asarray(output)
        return [torch.tensor(array.astype(np.uint8 if array.dtype == np.uint8 else np.float64))]
    if isinstance(output, Mapping):
        output = list(output.values())
    elif hasattr(output, "__dict__"):
        output = list(vars(output).values())
    return [tensor for item in output for tensor in arrays_in(item)] if isinstance(output, (list, tuple)) else []


def numbers_in(output: Any) -> list[Tensor]:
    """Return each of an output's arrays as a flat float64 tensor."""
    return [array.double().flatten() for array in arrays_in(output)]


def psnr(actual: Tensor, expected: Tensor, peak: float | None = None) -> float:
    """Return the peak signal-to-noise ratio in dB. The default peak is the range of the expected values."""
    error = relative_error(actual, expected)
    values = expected[expected.isfinite()].double()
    if error in (0, math.inf):
        return -math.inf if error else math.inf
    peak = peak or float(values.max() - values.min()) or float(values.abs().max())
    return 20 * math.log10(peak / (error * float(values.square().mean().sqrt())))
