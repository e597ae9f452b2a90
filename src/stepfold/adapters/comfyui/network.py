"""One method of a ComfyUI network as a module that a stage can capture: tensors and numbers in, and the same out.

`transformer_options` mixes three kinds of entry. Data is passed as arguments. Patches become part of the module. The
rest, such as the identifiers of conditionings, is withheld: the original code gets it as usual, and a trace that so
much as looks at it fails.
"""

import contextlib
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from stepfold.adapters.comfyui.operations import standard_operations
from stepfold.adapters.comfyui.patches import Patches, describe
from stepfold.base.calls import CONSTANTS
from stepfold.errors import StageError
from stepfold.watch.walk import Transparent

OPTIONS = "transformer_options"
# Wrappers and callbacks run outside the network. The schedule's length would make each step count a new shape.
WITHHELD = frozenset({"uuids", "wrappers", "callbacks", "sample_sigmas"})
# Cosmos and Anima leave these on the network at each call. Nothing reads them.
_LOGGED = ("affline_scale_log_info", "affline_emb", "crossattn_emb")
_POSITIONAL = inspect.Parameter.POSITIONAL_OR_KEYWORD


@dataclass
class Request:
    """A call, with its arguments named and its options sorted."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    options: dict[str, Any]  # the caller's own
    code: dict[str, Any]
    withheld: dict[str, Any]
    attached: Collection[Any]  # patches that sit on the network's layers

    @classmethod
    def of(
        cls, module: nn.Module, method: str, args: Any, kwargs: Any, attached: Collection[Any], withhold: frozenset[str]
    ) -> "Request":
        parameters = inspect.signature(getattr(module, method)).parameters.values()
        names = [item.name for item in parameters if item.kind is _POSITIONAL]
        named = dict(zip(names, args, strict=False)) if len(args) <= len(names) else {}
        request = cls(module, args[len(named) :], named | kwargs, {}, {}, {}, attached)
        if isinstance(options := request.kwargs.get(OPTIONS), dict):
            request.options, data = options, {}
            for key, value in options.items():
                if key not in withhold and _is_data(value):
                    data[key] = value
                elif key in ("patches", "patches_replace") or callable(value):
                    request.code[key] = value
                else:
                    request.withheld[key] = value
            request.kwargs[OPTIONS] = data
        return request

    def patches(self) -> Patches:
        return describe([item for item in (self.code, self.attached) if item], self.module)

    def answer(self, network: "Network", call: Callable[..., Any], *, keep: bool = False) -> Any:
        """Call something that stands for the network, and leave the options as the network would have.

        With `keep` the network can repeat the call later, as an export does.
        """
        network.aside.request = self
        try:
            value, written, removed = call(*self.args, **self.kwargs)
        finally:
            if not keep:
                del network.aside.request
        self.options.update(written)
        for key in removed:
            del self.options[key]
        return value


class Network(nn.Module):
    """`standard` traces it on standard operations. `withheld` names entries, since code may test for their presence."""

    def __init__(self, module: nn.Module, method: str, patches: Patches, withheld: tuple[str, ...], standard: bool):
        super().__init__()
        self.module, self.method, self.standard, self.withheld = module, method, standard, withheld
        self.patch_digest, self.patch_tensors = patches.digest, patches.tensors
        # A trace runs on a copy, but patches call the original's layers. A closure tells the watch so.
        self.original = (lambda: module) if patches.use_network else None
        self.aside = _Aside()

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any], tuple[str, ...]]:
        """Return the result, and the options that the network wrote and removed."""
        request, traced = self.aside.request, torch.compiler.is_exporting()
        if traced and request.patches().digest != self.patch_digest:
            raise StageError("a model patch keeps state from call to call")
        read: list[str] = []
        withheld = {key: _Withheld(key, read) for key in request.withheld} if traced else request.withheld
        before = kwargs.get(OPTIONS) or {}
        after = before = {**before, **request.code, **withheld}
        if isinstance(kwargs.get(OPTIONS), dict):
            after = kwargs[OPTIONS] = dict(before)
        try:
            with standard_operations(self.module) if traced and self.standard else contextlib.nullcontext():
                value = getattr(self.module, self.method)(*args, **kwargs)
        finally:
            forget_logs(self.module)
            if read:  # even if the code caught the error
                raise StageError(f"it or a patch reads {OPTIONS}[{read[0]!r}], which a graph cannot hold")
        written = {key: item for key, item in after.items() if key not in before or before[key] is not item}
        return value, written, tuple(key for key in before if key not in after)


def forget_logs(module: nn.Module) -> None:
    state = vars(module)
    if _LOGGED[0] in state:
        for name in _LOGGED:
            state.pop(name, None)


class _Aside(Transparent):
    """Carries the request past the watch and into a trace."""

    __slots__ = ("request",)
    request: Request

    def __init__(self) -> None:
        self.replaced = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Aside":
        return self


class _Withheld:
    def __init__(self, key: str, read: list[str]) -> None:
        self.entry = key, read

    def __getattribute__(self, name: str) -> NoReturn:
        _refuse(self)


def _refuse(value: _Withheld, *_: Any) -> NoReturn:
    key, read = object.__getattribute__(value, "entry")
    read.append(key)
    raise StageError(key)


for _name in "bool len iter contains getitem setitem call eq ne lt le gt ge hash repr float int index".split():
    setattr(_Withheld, f"__{_name}__", _refuse)


def _is_data(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_data, (*value, *value.values())))
    if type(value) in (list, tuple):
        return all(map(_is_data, value))
    return isinstance(value, (Tensor, *CONSTANTS))
