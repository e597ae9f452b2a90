"""Make the tensors that a caller gives fit a file's inputs, or say why they cannot."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepfold.backends.ports import Port
from stepfold.errors import UsageError


def fit(port: Port, value: Any, device: torch.device, batch: int) -> Tensor:
    """Cast a value and give it the port's rank. Floats may round; any other change of value is refused."""
    try:
        tensor = torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"`{port.name}` is a {type(value).__name__}; the file takes {port}") from error
    cast = tensor.to(port.dtype)
    if (
        tensor.dtype != port.dtype
        and not port.dtype.is_floating_point
        and not torch.equal(cast.to(tensor.dtype), tensor)
    ):
        raise UsageError(
            f"`{port.name}` has dtype {tensor.dtype}, with values that {port.dtype} cannot hold; the file takes {port}"
        )
    cast, wanted = cast.to(device), port.shape
    if not wanted:  # ONNX Runtime reports an unknown rank as it does a scalar.
        return cast.reshape(()) if cast.numel() == 1 and wanted == () else cast
    if len(wanted) == 1 and cast.ndim <= 1 and cast.numel() == 1:  # One timestep serves the whole batch.
        return cast.reshape(1).expand(wanted[0] if isinstance(wanted[0], int) else batch)
    # A mask is (batch, tokens) to some callers and (batch, 1, 1, tokens) to others.
    if cast.ndim == 4 and len(wanted) == 2 and cast.shape[1:3] == (1, 1):
        return cast[:, 0, 0]
    return cast[:, None, None] if cast.ndim == 2 and len(wanted) == 4 and wanted[1:3] == (1, 1) else cast


def check_shapes(ports: Sequence[Port], feeds: Mapping[str, Tensor]) -> None:
    for port in ports:
        if port.name in feeds and port.shape:
            shape = tuple(feeds[port.name].shape)
            pairs = zip(port.shape, shape, strict=False)
            if len(shape) != len(port.shape) or any(isinstance(a, int) and a != b for a, b in pairs):
                raise UsageError(
                    f"`{port.name}` has shape {shape}, but the file takes {port}; export it for this shape"
                )
