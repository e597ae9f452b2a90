"""One method of a ComfyUI network as a module that a stage can stand on."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import UUID

from torch import nn

from stepfold.base.overriding import overriding
from stepfold.capture.walk import Wrapper

OPTIONS = "transformer_options"
# Cosmos and Anima leave these on the network at each call. Nothing reads them.
_LOGGED = ("affline_scale_log_info", "affline_emb", "crossattn_emb")
_POSITIONAL = inspect.Parameter.POSITIONAL_OR_KEYWORD

Answer = tuple[Any, dict[str, Any], tuple[str, ...]]  # the result, and the options that were written and removed


@dataclass(frozen=True)
class Request:
    """A call, with its arguments named."""

    module: nn.Module
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    options: dict[str, Any]  # the caller's own
    aside: dict[str, Any] = field(default_factory=dict)  # options that reach the network, but not as arguments

    @classmethod
    def of(cls, module: nn.Module, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Request":
        parameters = inspect.signature(getattr(module, method)).parameters.values()
        names = [item.name for item in parameters if item.kind is _POSITIONAL]
        named = dict(zip(names, args, strict=False)) if len(args) <= len(names) else {}
        options = (kwargs := named | kwargs).get(OPTIONS)
        return cls(module, method, args[len(named) :], kwargs, options if isinstance(options, dict) else {})

    def divided(self, passed: dict[str, Any], aside: dict[str, Any]) -> "Request":
        given = self.kwargs.get(OPTIONS) is self.options
        return replace(self, kwargs=self.kwargs | {OPTIONS: passed}, aside=aside) if given else self

    def answer(self, network: "Network", call: Callable[..., Answer]) -> Any:
        """Call something that stands for the network, and leave the options as the network would have."""
        with overriding(network.aside, "options", self.aside):
            value, written, removed = call(*self.args, **self.kwargs)
        self.options.update(written)
        for key in removed:
            del self.options[key]
        return value


class Network(nn.Module):
    """`also` is whatever else runs in a call, for the guards to find."""

    def __init__(self, module: nn.Module, method: str, also: object = None) -> None:
        super().__init__()
        self.module, self.method, self.aside = module, method, _Aside(also)

    def forward(self, *args: Any, **kwargs: Any) -> Answer:
        before: dict[str, Any] = {}
        after = before
        if isinstance(kwargs.get(OPTIONS), dict):
            before = kwargs[OPTIONS] | self.aside.options
            after = kwargs[OPTIONS] = dict(before)
        try:
            value = getattr(self.module, self.method)(*args, **kwargs)
        finally:
            forget_logs(self.module)
        written = {key: item for key, item in after.items() if key not in before or before[key] is not item}
        return value, written, tuple(key for key in before if key not in after)


def forget_logs(module: nn.Module) -> None:
    state = vars(module)
    if _LOGGED[0] in state:
        for name in _LOGGED:
            state.pop(name, None)


class _Aside(Wrapper):
    """Carries options past the guards."""

    def __init__(self, also: object) -> None:
        self._also, self.options = also, dict[str, Any]()

    def wrapped(self) -> object:
        return self._also, UUID  # Its methods run when a patch compares identifiers.

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Aside":
        return self
