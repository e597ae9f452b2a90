"""Record a call that the original has made already, on a replica of its model, without anybody's noticing."""

import dis
import types
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from torch import Tensor

from stepfold.base import background
from stepfold.base.calls import CONSTANTS, Call
from stepfold.capture import volatile
from stepfold.capture.draws import Draw, Streams
from stepfold.capture.guards import Guards
from stepfold.capture.profile import Profile
from stepfold.capture.recorder import Recorder
from stepfold.capture.walk import is_library
from stepfold.weights.inventory import Inventory

# They set switches that every thread shares.
_SWITCHING = ("sdpa_kernel", "sdp_kernel", "catch_warnings.__enter__")


class Shows(BaseException):
    """The replica's code is about to do something that would show. No `except Exception` of the model's stops it."""


class Rehearsal(Recorder):
    """The original's call left `guards` holding, so it wrote nothing that they watch. All else is vetted here."""

    def __init__(self, call: Call, inventory: Inventory, streams: Streams, guards: Guards) -> None:
        super().__init__(call, inventory=inventory, speculates=True)
        self._drawer, self._guards = streams.drawer(), guards
        self.profile.vet, self.profile.volatile = self._vet, guards.volatile

    def give_up(self, reason: str) -> None:
        """Unrecorded, the code could edit the tensors that it shares, and would draw from the real generators."""
        raise Shows(reason)

    def _guarded(self, handle: Callable[..., Any], op: Any, args: Any, kwargs: Any) -> Any:
        with self.aside():
            background.give_way()
        return super()._guarded(handle, op, args, kwargs)

    def _make_noise(self, draw: Draw) -> Tensor:
        return self._drawer(draw)

    def _vet(self, profile: Profile, frame: types.FrameType) -> None:
        code, scope, guards = frame.f_code, frame.f_globals, self._guards
        if profile.opaque:
            raise Shows(profile.opaque)
        if code.co_qualname in _SWITCHING:
            raise Shows("it moves switches that all threads share")
        is_new = id(code) not in guards.code
        if is_new and volatile.unread(guards.unwatched, [code]) != guards.unwatched:
            raise Shows(f"{code.co_qualname} may change an attribute that the replica shares")
        for name, stores in () if is_library(scope) else _globals(code):
            value = scope.get(name)
            if stores or (is_new and not (_is_fixed(value) or id(value) in guards.seen)):
                raise Shows(f"{code.co_qualname} may change the global {name}")


@lru_cache(maxsize=4096)
def _globals(code: types.CodeType) -> list[tuple[str, bool]]:
    """Return each global that some code names, and whether it assigns to it."""
    steps = [step for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")]
    return [(step.argval, step.opname != "LOAD_GLOBAL") for step in steps]


def _is_fixed(value: Any) -> bool:
    if isinstance(value, types.ModuleType):
        return is_library(vars(value))
    return isinstance(value, (*CONSTANTS, types.FunctionType, types.BuiltinFunctionType))
