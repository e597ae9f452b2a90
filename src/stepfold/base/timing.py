"""Measure work on any device, and repeat it without disturbing the random stream."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache

import torch
from torch import Tensor

_TURN_CALLS, _TURN_SECONDS = 5, 0.05


def _accelerators(tensors: Iterable[Tensor]) -> set[torch.device]:
    return {tensor.device for tensor in tensors if not tensor.is_cpu}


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
            torch.accelerator.current_stream(device).synchronize()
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


class RandomState:
    """The state of torch's default generators, for the CPU and for the devices that the tensors are on."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = list(tensors)
        self._cpu = torch.get_rng_state()
        self._devices = {d: torch.get_device_module(d).get_rng_state(d) for d in _accelerators(self._tensors)}

    def is_current(self) -> bool:
        """Tell whether nothing has been drawn since."""
        now = RandomState(self._tensors)
        return all(map(torch.equal, (self._cpu, *self._devices.values()), (now._cpu, *now._devices.values())))

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        """Draw again from this state, then carry on from where the stream had got to."""
        current = RandomState(self._tensors)
        self.restore()
        try:
            yield
        finally:
            current.restore()
