"""Measure work on any device."""

import statistics
import time
from collections.abc import Callable, Iterable
from functools import cache

import torch
from torch import Tensor

_TURN_CALLS, _TURN_SECONDS = 5, 0.05

# For a hot path that times only the host, where a `Stopwatch` would cost too much.
now = time.perf_counter


def _accelerators(tensors: Iterable[Tensor]) -> set[torch.device]:
    return {tensor.device for tensor in tensors if not tensor.is_cpu}


def wait_for(device: torch.device) -> None:
    """Wait for the caller's work on an accelerator. On CUDA, to wait for other streams too would break a capture."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    else:  # MPS cannot wait for one stream.
        torch.accelerator.synchronize(device)


class Stopwatch:
    """Times a block, waiting for the current stream of each device that the tensors are on."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self._devices = _accelerators(tensors)
        self.seconds = 0.0

    def __enter__(self) -> "Stopwatch":
        self._start = self._now()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = self._now() - self._start

    def _now(self) -> float:
        for device in self._devices:
            wait_for(device)
        return time.perf_counter()


def race(contenders: list[Callable[[], object]], tensors: list[Tensor], budget: float = 1.0) -> list[float]:
    """Return each contender's median seconds, over two to seven interleaved rounds.

    A runtime's threads spin on after its call, and slow the next contender's. So a short call is repeated in its turn,
    and only the last time counts.
    """
    samples: list[list[float]] = [[] for _ in contenders]
    start = time.perf_counter()
    while len(samples[0]) < 2 or (len(samples[0]) < 7 and time.perf_counter() - start < budget):
        for contender, times in zip(contenders, samples, strict=True):
            turn: list[float] = []
            while len(turn) < _TURN_CALLS and sum(turn) < _TURN_SECONDS:
                with Stopwatch(tensors) as watch:
                    contender()
                turn.append(watch.seconds)
            times.append(turn[-1])
    return list(map(statistics.median_low, samples))


@cache
def peak_flops(threads: int) -> float:
    """Measure this processor's speed on a large fp32 product, for the given number of torch threads."""
    image, kernel = torch.ones(1, 256, 16, 8 * threads), torch.ones(256, 256, 3, 3)
    image, kernel = (item.contiguous(memory_format=torch.channels_last) for item in (image.repeat(4, 1, 1, 1), kernel))
    (seconds,) = race([lambda: torch.conv2d(image, kernel, padding=1)], [], 0.05)
    return 2 * 9 * 256 * image.numel() / seconds
