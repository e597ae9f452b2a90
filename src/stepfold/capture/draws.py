"""Random draws, which are made outside the engines, on the original's generators and in its order."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfold.base.torch_private import generator_id
from stepfold.capture.recording import Layout


class Draw(NamedTuple):
    op: Any
    args: tuple[Any, ...]  # with layouts in place of tensors, of which nothing else is read
    kwargs: Mapping[str, Any]
    device: torch.device
    argument: int | None = None  # the place of its generator among those that the call was given

    def __call__(self, generators: Sequence[torch.Generator] = ()) -> Tensor:
        """`generators` are those of the call that is being answered."""
        kwargs = self.kwargs if self.argument is None else {**self.kwargs, "generator": generators[self.argument]}
        return self.op(*[item.empty() if type(item) is Layout else item for item in self.args], **kwargs)  # type: ignore[no-any-return]

    def generator(self, generators: Sequence[torch.Generator]) -> torch.Generator | None:
        """Return None for the device's default one."""
        return self.kwargs.get("generator") if self.argument is None else generators[self.argument]


class Streams:
    """Where some generators, and the default ones of some devices, stood at one moment."""

    def __init__(self, devices: Iterable[torch.device], generators: Iterable[torch.Generator]) -> None:
        self._states: dict[Hashable, Tensor] = {generator_id(item): item.get_state() for item in generators}
        for device in devices:
            is_cpu = device.type == "cpu"
            self._states[device] = (
                torch.get_rng_state() if is_cpu else torch.get_device_module(device).get_rng_state(device)
            )

    def drawer(self) -> Callable[[Draw], Tensor]:
        """Return a function that draws what those would have from then on, and leaves them where they are."""
        copies: dict[Hashable, torch.Generator] = {}

        def draw(item: Draw) -> Tensor:
            places = [part.device for part in item.args if type(part) is Layout]
            device = torch.empty(0, device=item.kwargs.get("device") or next(iter(places), "cpu")).device
            key = generator_id(source) if (source := item.kwargs.get("generator")) else device
            if key not in copies:
                copies[key] = torch.Generator(device).set_state(self._states[key])
            return Draw(item.op.overloadpacket, item.args, {**item.kwargs, "generator": copies[key]}, device)()

        return draw


def bookmark(devices: Iterable[torch.device], generators: Iterable[torch.Generator] = ()) -> Callable[[], None]:
    """Return a function that puts these generators, and the devices' default ones, back to where they are now."""
    resets: list[Callable[[], object]] = [partial(item.set_state, item.get_state()) for item in generators]
    for device in devices:
        if device.type == "cpu":
            resets.append(partial(torch.set_rng_state, torch.get_rng_state()))
        else:
            module = torch.get_device_module(device)
            resets.append(partial(module.set_rng_state, module.get_rng_state(device), device))

    def rewind() -> None:
        for reset in resets:
            reset()

    return rewind


def before(draws: Sequence[Draw], generators: Sequence[torch.Generator]) -> Callable[[], None]:
    """Return a function that takes back draws which are about to be made."""
    sources = {(draw.device, draw.generator(generators)) for draw in draws}
    return bookmark({device for device, item in sources if item is None}, {item for _, item in sources if item})
