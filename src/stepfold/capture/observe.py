"""Run the original code on a real call, and see whether it does anything that a graph would not."""

import gc
import random
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stepfold.base.calls import Call, Result
from stepfold.base.tensors import digest
from stepfold.base.timing import RandomState, Stopwatch
from stepfold.errors import StageError


@dataclass
class Observation:
    value: Any
    result: Result | None  # None if `effect` says why the value cannot be used
    seconds: float
    operations: int
    random_state: RandomState  # as the call found it
    effect: str


class _Spy(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.made: list[weakref.ref[Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        value = func(*args, **(kwargs or {}))
        if isinstance(value, Tensor) and not any(value is item for item in args):
            self.made.append(weakref.ref(value))
        return value

    def leaked(self, kept: list[Tensor]) -> bool:
        """Tell whether a tensor made during the call is alive, other than those that are meant to be."""
        allowed = {id(None), *map(id, kept), *(id(tensor._base) for tensor in kept)}
        for _ in range(2):
            if all(id(reference()) in allowed for reference in self.made):
                return False
            gc.collect()
        return True


def observe(original: Callable[..., Any], call: Call, held: Callable[[], list[Tensor]]) -> Observation:
    """Call the original once; its exceptions pass through. `held` lists the module's own tensors afterwards."""
    digests, streams, random_state = call.digests, _other_streams(call), RandomState(call.tensors)
    with Stopwatch(call.tensors) as watch, _Spy() as spy:
        value = original(*call.args, **call.kwargs)
    result, effect = None, ""
    try:
        result = Result(value, call)
        if digests != [digest(tensor) for tensor in call.tensors]:
            effect = "it edits an input in place"
        elif streams != _other_streams(call):
            effect = "it draws from a random generator other than torch's default one"
        elif spy.leaked([*result.tensors, *held()]):
            effect = "it keeps tensors for later, outside its result"
    except StageError as error:
        effect = str(error)
    return Observation(value, result, watch.seconds, len(spy.made), random_state, effect)


def _other_streams(call: Call) -> object:
    numpy_state: Any = np.random.get_state()
    generators = [digest(generator.get_state()) for generator in call.generators]
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2], generators


def autocast_state() -> tuple[Any, ...]:
    """Return the global settings that change what a stage computes."""
    if not torch._C._is_any_autocast_enabled():
        return (torch.get_default_dtype(),)
    active = [kind for kind in ("cpu", "cuda", "mps", "xpu") if torch.is_autocast_enabled(kind)]
    return torch.get_default_dtype(), *((kind, torch.get_autocast_dtype(kind)) for kind in active)
