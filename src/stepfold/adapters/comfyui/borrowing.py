"""While a network is recorded, borrow the weights that ComfyUI would fetch.

ComfyUI's own function then runs on a stand-in for the layer that has them loaded. So its casts, its dequantising and
the LoRAs that it applies at every call are recorded like any other operations. Only the fetching is left to a lender.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stepfold.adapters.comfyui.lenders import CastLender, CopyLender, Types, is_away, merged_loras
from stepfold.base.overriding import ABSENT, overriding
from stepfold.base.tensors import aliases, lender_of
from stepfold.capture.offloading import Tickets
from stepfold.capture.recorder import Recorder
from stepfold.capture.walk import Wrapper

_CAST = "cast_bias_weight"
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


class _Thread(threading.local):
    recorder: Any = None
    tickets: Any = None


class Borrowing(Wrapper):
    """The substitutes for one network. In any other thread, and after the call, each passes on to ComfyUI's form."""

    def __init__(self, network: nn.Module) -> None:
        self._network, self._thread, ops = network, _Thread(), sys.modules.get("comfy.ops")
        # Custom nodes import it by name.
        modules, cast = {id(item): item for item in list(sys.modules.values())}, getattr(ops, _CAST, ABSENT)
        users = [item for item in modules.values() if getattr(item, "__dict__", {}).get(_CAST) is cast]
        self._places: list[tuple[Any, str, Callable[..., Any]]] = [
            *((item, _CAST, self._cast) for item in users),
            (ops, "cast_modules_with_vbar", self._fetch_unseen),
            (ops, "fp8_linear", self._fp8_linear),
            (sys.modules.get("comfy.model_prefetch"), "make_prefetch_queue", self._no_queue),
        ]

    def wrapped(self) -> object:
        return tuple(filter(callable, vars(Borrowing).values()))

    @contextlib.contextmanager
    def applied(self, recorder: Recorder, tickets: Tickets) -> Iterator[None]:
        places = [place for place in self._places if hasattr(*place[:2])]
        places += [(item, _CAST, self._widen) for item in self._network.modules() if _is_gguf(item)]
        with contextlib.ExitStack() as stack:
            stack.enter_context(overriding(self._thread, "recorder", recorder))
            stack.enter_context(overriding(self._thread, "tickets", tickets))
            for owner, name, substitute in places:
                stack.enter_context(overriding(owner, name, partial(substitute, getattr(owner, name))))
            yield

    def _recorder(self) -> Any:
        recorder = self._thread.recorder
        return None if recorder is None or recorder.busy or recorder.fault else recorder

    def _cast(self, cast: Callable[..., Any], s: Any, *args: Any, **kwargs: Any) -> Any:
        if recorder := self._recorder():
            with recorder.aside():
                device, types = _wanted(*args, **kwargs)
                if isinstance(s, nn.Module) and device and is_away(s, device):
                    # Weight functions take a dense weight, so ComfyUI does not quantise a merged one for them.
                    types = types._replace(want_requant=types.want_requant and not s.weight_function)
                    s = self._borrow(CastLender, s, device, cast, types if merged_loras(s) else None)
        return cast(s, *args, **kwargs)

    def _widen(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        layer = method.__self__
        if recorder := self._recorder():
            with recorder.aside():
                device, _ = _wanted(*args, **kwargs)
                layer = self._borrow(CopyLender, layer, device) if device and is_away(layer, device) else layer
        return method.__func__(layer, *args, **kwargs)

    def _borrow(self, kind: Callable[..., Any], *settings: Any) -> nn.Module:
        ticket = self._thread.tickets.get((kind, *settings), partial(kind, *settings))
        # The lent tensors are copies, so the loan needs no end.
        return lender_of(ticket).as_if_loaded(self._thread.recorder.borrow(ticket)[0])

    def _fetch_unseen(self, fetch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """An engine must not read pages that nothing has pinned."""
        if recorder := self._recorder():
            recorder.give_up("it fetches streamed weights by a way of its own")
        return fetch(*args, **kwargs)

    def _no_queue(self, make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A queue fetches whole blocks, with the layers that a step does not read. Without one, each fetches itself."""
        return None if self._recorder() else make(*args, **kwargs)

    def _fp8_linear(self, linear: Callable[..., Any], layer: nn.Module, input: Tensor) -> Any:
        """ComfyUI clamps the input in place. If that changes nothing, an argument of the call can be spared it."""
        if recorder := self._recorder():
            with recorder.aside():
                is_argument = type(input) is Tensor and aliases(input, recorder.call.tensors)
            if is_argument and (input.abs() <= _FP8_MAX).all():
                input = input.clone()
        return linear(layer, input)


def _is_gguf(layer: nn.Module) -> bool:
    return hasattr(type(layer), "is_ggml_quantized") and _CAST not in vars(layer)


def _wanted(
    input: Any = None,
    dtype: torch.dtype | None = None,
    device: Any = None,
    bias_dtype: torch.dtype | None = None,
    offloadable: bool = False,
    compute_dtype: torch.dtype | None = None,
    want_requant: bool = False,
    *_: Any,
    **__: Any,
) -> tuple[torch.device | None, Types]:
    """Read the arguments of `cast_bias_weight`."""
    if isinstance(input, Tensor):
        dtype, device = dtype or input.dtype, device or input.device
        bias_dtype = bias_dtype or dtype
    return device and torch.device(device), Types(dtype, bias_dtype, compute_dtype, want_requant)
