"""The ways in which a stage has been called, which `export` must all write."""

import contextlib
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import Tensor

from stepfold.base import torch_private
from stepfold.base.calls import CONSTANTS, Call, is_plain, rebuild_arguments
from stepfold.base.lane import is_capturing
from stepfold.capture.operations import autocasts, facts
from stepfold.capture.recording import Recording

MAX_WAYS = MAX_NUMBERS = 4096
# After the first way, the values of tensors that are not tiny are kept up to this total.
MAX_BYTES, _TINY_BYTES = 64 * 2**20, 1024
_MAX_FIRST_BYTES = 2 * MAX_BYTES  # A video's frame caches can take gigabytes.
_MAX_RECORDINGS = 8
_MOVES = ("clone", "copy", "contiguous", "reshape", "view")


class Way:
    """Calls that differ only in their tensors' values and in their numbers."""

    def __init__(self, call: Call, room: float) -> None:
        self.autocast, self._devices = autocasts(), [tensor.device for tensor in call.tensors]
        fits = sum(tensor.nbytes for tensor in call.tensors) <= room
        kept = [t.detach().to("cpu" if fits or t.nbytes <= _TINY_BYTES else "meta", copy=True) for t in call.tensors]
        self._first = Call(*rebuild_arguments(call, kept, call.numbers))
        self.has_values = not any(tensor.is_meta for tensor in kept)
        self.nbytes = sum(tensor.nbytes for tensor in kept if not tensor.is_meta)
        self.numbers: dict[str, Sequence[float]] = {}
        self.more_numbers = False  # than there was room for
        # By recording: the numbers of a call, and its `arithmetic`. It shows if the module has changed since.
        self.recorded: dict[str, tuple[str, Counter[str]]] = {}
        self.is_loop = False  # its submodules are the stages
        self.reached_submodules = False  # They stand aside during the call that shows it to be a loop.

    def note_recording(self, call: Call, recording: Recording) -> None:
        if recording.key not in self.recorded and len(self.recorded) < _MAX_RECORDINGS and not recording.telling:
            self.recorded[recording.key] = repr(call.numbers), arithmetic(recording)

    def outline(self, numbers: Sequence[float]) -> Call:
        """Return a call with the right structure, shapes and types. It is not for running."""
        return Call(*rebuild_arguments(self._first, self._first.tensors, numbers))

    def call(self, numbers: Sequence[float]) -> Call:
        """Return a call that can be made. Values that were not kept are made up."""
        tensors = [
            _filled(t).to(device, copy=True) for t, device in zip(self._first.tensors, self._devices, strict=True)
        ]
        return Call(*rebuild_arguments(self._first, tensors, numbers))

    @contextlib.contextmanager
    def casting(self) -> Iterator[None]:
        """Set autocast as it was for these calls."""
        with contextlib.ExitStack() as stack:
            for kind, _ in autocasts():
                stack.enter_context(torch.autocast(kind, enabled=False))
            for kind, dtype in self.autocast:
                stack.enter_context(torch.autocast(kind, dtype))
            yield


class Ways:
    """It never forgets a way. If it cannot keep one, `missed` says so."""

    def __init__(self) -> None:
        self._ways: dict[Hashable, Way] = {}
        self._nbytes = self._numbers = 0
        self.missed: str | None = None

    def __iter__(self) -> Iterator[Way]:
        """Yield the newest first."""
        return reversed(list(self._ways.values()))

    def add(self, call: Call) -> Way | None:
        """Take note of a call that has returned."""
        if torch_private.default_devices() is None or is_capturing():  # A copy would become part of someone's graph.
            return None
        if not all(map(is_plain, call.tensors)):
            if not any(tensor.is_meta for tensor in call.tensors):
                self.missed = "it was given a tensor that is not an ordinary dense one"
            return None
        # No file takes an object, so one such call tells all, and the others' objects need not be kept alive.
        has_objects = not all(isinstance(item, CONSTANTS) for item in call.objects)
        key = call.skeleton, autocasts(), *[(has_objects or t.shape, t.dtype, t.device) for t in call.tensors]
        if (way := self._ways.get(key)) is None:
            if len(self._ways) >= MAX_WAYS:
                self.missed = f"it was called with more than {MAX_WAYS} sets of arguments and sizes"
                return None
            way = Way(call, MAX_BYTES - self._nbytes if self._ways else _MAX_FIRST_BYTES)
            way.numbers[repr(call.numbers)] = call.numbers
            self._ways[key], self._nbytes = way, self._nbytes + way.nbytes
        elif call.numbers and (text := repr(call.numbers)) not in way.numbers:
            if self._numbers < MAX_NUMBERS:
                way.numbers[text], self._numbers = call.numbers, self._numbers + 1
            else:
                way.more_numbers = True
        return way


def arithmetic(recording: Recording) -> Counter[str]:
    """Count a call's operations, but for those that come and go with the layout or the types of its tensors."""
    steps = [step for step in recording.steps if isinstance(step.op, torch_private.Operation)]
    names = (facts(step.op).name for step in steps if not any(base is not None for base in step.bases))
    return Counter(name for name in names if not any(word in name for word in _MOVES))


def _filled(tensor: Tensor) -> Tensor:
    if not tensor.is_meta:
        return tensor
    if tensor.is_floating_point():
        return torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(tensor.dtype)
    return torch.ones_like(tensor, device="cpu")  # a valid id, and a mask that hides nothing
