"""A side stream on a GPU, with the scratch memory that the engines on it share.

Runtimes and graph capture cannot use torch's default stream. One pipeline's engines take turns on one lane, so their
work never overlaps, and one scratch buffer and one graph pool serve them all.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from stepfold.base.machine import fork_safe_lock
from stepfold.errors import UnavailableError


def require_gpu(device: torch.device, user: str) -> torch.device:
    """Return the device with its index, or say why `user` cannot run."""
    if not torch.cuda.is_available():
        raise UnavailableError(f"{user} needs an NVIDIA GPU and a CUDA build of torch, and torch finds no GPU here")
    if device.type != "cuda":
        raise UnavailableError(f"{user} runs on a CUDA device, not on {device}; move the model with .to('cuda')")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def is_capturing() -> bool:
    """Tell whether the caller is recording a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class Lane:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.lock = fork_safe_lock()
        self.graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()  # They share one pool, which goes with the last.
        self._last: Any = None  # the stream that has the latest work on the shared memory
        self._scratch: Tensor | None = None

    def follow(self) -> None:
        """Order the caller's stream after all earlier use of the shared memory. The lock must be held."""
        caller = torch.cuda.current_stream(self.device)
        if self._last is not None and caller != self._last:
            caller.wait_stream(self._last)
        self._last = caller

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Order the lane after the caller's stream, and the caller's after the lane. The host waits for neither.

        Tensors made on the caller's stream may be freed as soon as the turn ends: whatever reuses them comes later.
        """
        with self.lock, torch.cuda.device(self.device):
            self.follow()
            caller = self._last
            self.stream.wait_stream(caller)
            try:
                yield
            finally:
                caller.wait_stream(self.stream)

    def scratch(self, nbytes: int) -> Tensor:
        """Return the shared buffer, grown if need be. Its address is good for this turn only."""
        if self._scratch is None or self._scratch.nbytes < nbytes:
            self._scratch = None
            with torch.cuda.stream(self.stream):
                self._scratch = torch.empty(max(1, nbytes), dtype=torch.uint8, device=self.device)
        return self._scratch


class Lanes:
    """A lane for each device, made on first use."""

    def __init__(self) -> None:
        self._lanes: dict[torch.device, Lane] = {}

    def __getitem__(self, device: torch.device) -> Lane:
        return self._lanes.get(device) or self._lanes.setdefault(device, Lane(device))
