"""Learn the values of tensors on a GPU without leaving it idle.

Reading a tensor makes the host wait for all the work before it. So a tensor that has been seen is assumed to be
unchanged: its copy to the host is queued, the step is queued behind it, and only then does the host wait for the copy
and confirm the guess. The GPU has the whole step to work on meanwhile.
"""

from collections.abc import Hashable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from stepfold.base.tensors import digest

_last_digests = WeakIdKeyDictionary()


def is_remote(tensor: Tensor) -> bool:
    return not tensor.is_cpu


def read_now(tensor: Tensor) -> Hashable:
    """Wait for a tensor's digest, and remember it as the next guess."""
    value = _last_digests[tensor] = digest(tensor)
    return value


def guess(tensor: Tensor) -> Hashable | None:
    return _last_digests.get(tensor)


class Readback:
    """A copy to the host that is under way."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._copy = tensor.to("cpu", non_blocking=True, copy=True)
        self._done = torch.accelerator.current_stream(tensor.device).record_event() if not tensor.is_cpu else None

    def digest(self) -> Hashable:
        if self._done:
            self._done.synchronize()
        value = _last_digests[self._tensor] = digest(self._copy)
        return value
