"""Keep the options that change, though a network seldom looks at them, from costing it guards and checks.

The network gets the real ones. Its stage gets numbers that describe them, and each new description costs one dry run.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from uuid import UUID

from torch import Tensor

from stepfold.adapters.comfyui.network import OPTIONS, Request
from stepfold.base.calls import CONSTANTS
from stepfold.capture.profile import Profile, native


class Bystanders:
    def __init__(self) -> None:
        self._used: set[str] = set()  # the objects that the network has looked into, which are ordinary arguments

    def set_aside(self, request: Request) -> Request:
        options = request.options
        described = {key: found for key, item in options.items() if (found := self._describe(key, item)) is not None}
        return request.divided(options | described, {key: options[key] for key in described})

    @contextlib.contextmanager
    def watched(self, aside: dict[str, Any], profile: Profile) -> Iterator[None]:
        """While a call is recorded, notice any look into an object that the guards will not see."""

        def notice(key: str) -> None:
            self._used.add(key)
            profile.opaque = f"it has started to use {OPTIONS}[{key!r}]"

        with contextlib.ExitStack() as stack:
            for key, item in aside.items():
                for method in ("__getattribute__", "__setattr__", "__delattr__") if _is_instance(item) else ():
                    stack.enter_context(_noticing(item, method, partial(notice, key)))
            yield

    def _describe(self, key: str, item: Any) -> tuple[Any, ...] | None:
        if key == "uuids" and type(item) is list and all(type(name) is UUID for name in item):
            return tuple(name.int for name in item)
        # Its values are no input, so code that computes with them gets a dry run at every call.
        if key == "sample_sigmas" and isinstance(item, Tensor):
            return *item.shape, item.dtype, item.device
        # Wrappers such as EasyCache keep their state among the options, and change it between calls.
        return (id(item), type(item)) if key not in self._used and _is_instance(item) else None


def _is_instance(item: Any) -> bool:
    """Tell an object of a Python class, whose state can only be reached through its attributes."""
    kind = type(item)
    return kind is not object and native(kind) is object and not (callable(item) or issubclass(kind, CONSTANTS))


@contextlib.contextmanager
def _noticing(item: object, method: str, notice: Callable[[], None]) -> Iterator[None]:
    kind = type(item)
    original, is_own = getattr(kind, method), method in vars(kind)

    def access(self: object, *args: Any) -> Any:
        if self is item:
            notice()
        return original(self, *args)

    type.__setattr__(kind, method, access)
    try:
        yield
    finally:
        type.__setattr__(kind, method, original) if is_own else type.__delattr__(kind, method)
