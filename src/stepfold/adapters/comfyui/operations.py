"""While a network is recorded or traced, put standard operations in place of ComfyUI's own forms of them.

Its attention on the CPU is cut into slices by the memory that is free at that moment, and its fused kernels are opaque
to passes and exporters. A whole call cannot be repeated on ComfyUI's forms, since patches may keep state. So each
standard form is compared with ComfyUI's on the arguments that it gets, and the engine with the call that used them.
"""

import contextlib
import logging
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from stepfold.adapters.comfyui.network import OPTIONS
from stepfold.base.accuracy import all_finite, check, limit_for
from stepfold.base.overriding import overriding
from stepfold.capture.recorder import Recorder
from stepfold.capture.walk import Wrapper
from stepfold.errors import StageError

Function = Callable[..., Any]

# Module, its form of attention on torch's operator, and the other exact forms. Quantised attention is left alone.
_ATTENTION = (
    (
        "comfy.ldm.modules.attention",
        "attention_pytorch",
        ("attention_sub_quad", "attention_split", "attention_basic", "attention_xformers"),
    ),
    ("comfy.ldm.modules.diffusionmodules.model", "pytorch_attention", ("normal_attention", "xformers_attention")),
)
_FUSED = ("rope", "adaln")
# In its plain form, passes can move it inside the product. That pays on any device.
_WIDENING = "dequantize_per_tensor_fp8"
_log = logging.getLogger(__name__)


class _Thread(threading.local):
    active = False
    recorder: Recorder | None = None
    compared: set[Hashable]


class StandardOperations(Wrapper):
    """The substitutes for one network. In any other thread, and after the call, each passes on to ComfyUI's form."""

    def __init__(
        self,
        network: nn.Module,
        retreats: list[str],
        more: Sequence[tuple[Function, Function]] = (),
        fused: bool = False,
    ) -> None:
        """With `fused`, ComfyUI's attention and fused kernels stay."""
        self._retreats, self._thread, self._rejected = retreats, _Thread(), set[Function]()
        self._substitutes = {id(own): self._substitute(own, standard) for own, standard in (*_pairs(fused), *more)}
        # Models import these functions by name, or keep them as attributes.
        modules = [module for name, module in list(sys.modules.items()) if name.startswith("comfy") and module]
        self._places = [
            (owner, name)
            for owner in (*modules, *network.modules())
            for name, value in list(vars(owner).items())
            if id(value) in self._substitutes
        ]

    def wrapped(self) -> object:
        return type(self), *self._substitutes.values()

    @contextlib.contextmanager
    def applied(self, recorder: Recorder | None) -> Iterator[None]:
        """A trace has no recorder, and no values to compare."""
        with contextlib.ExitStack() as stack:
            for name, value in (("active", True), ("recorder", recorder), ("compared", set[Hashable]())):
                stack.enter_context(overriding(self._thread, name, value))
            for owner, name in self._places:
                if substitute := self._substitutes.get(id(vars(owner).get(name))):
                    stack.enter_context(overriding(owner, name, substitute))
            yield

    def _substitute(self, own: Function, standard: Function) -> Function:
        return lambda *args, **kwargs: self._choose(own, standard, args, kwargs)(*args, **kwargs)

    def _choose(self, own: Function, standard: Function, args: Any, kwargs: dict[str, Any]) -> Function:
        recorder = self._thread.recorder
        if not self._thread.active or own in self._rejected or (recorder and (recorder.fault or recorder.busy)):
            return own
        if recorder and not recorder.following:  # A dry run has no values, and repeats a call that was compared.
            recorder.busy = True
            try:
                self._compare(own, standard, args, kwargs)
            finally:
                recorder.busy = False
        return own if own in self._rejected else standard

    def _compare(self, own: Function, standard: Function, args: Any, kwargs: dict[str, Any]) -> None:
        """Once for each kind of call. The options are left out, since a patch among them would run again."""
        arguments = args, {name: value for name, value in kwargs.items() if name != OPTIONS}
        kind = own, repr(tree_map_only(Tensor, lambda tensor: (tensor.shape, tensor.dtype), arguments))
        if kind in self._thread.compared:
            return
        self._thread.compared.add(kind)
        expected, actual = _run_on_copies(own, arguments), _run_on_copies(standard, arguments)
        try:
            if all_finite(expected):
                check(actual, expected, limit_for({tensor.dtype for tensor in _tensors(arguments)}))
        except StageError as error:
            self._rejected.add(own)
            self._retreats.append(f"kept ComfyUI's {getattr(own, '__name__', own)}, whose standard form fails: {error}")
            _log.info("stepfold: %s", self._retreats[-1])


@contextlib.contextmanager
def traceable_operations(network: nn.Module) -> Iterator[None]:
    """Put in the standard operations, and forms that leave sizes free in an exported file."""
    pad = _members("comfy.ldm.common_dit").get("pad_to_patch_size")
    with contextlib.ExitStack() as stack:
        more = [(pad, partial(_pad_if_needed, pad))] if pad else []
        stack.enter_context(StandardOperations(network, [], more).applied(None))
        # Python's `max` would tie an Anima graph to pictures no wider than they are tall, or to the others.
        if rotary := sys.modules.get("comfy.ldm.cosmos.position_embedding"):
            stack.enter_context(overriding(rotary, "max", lambda *sizes: reduce(torch.sym_max, sizes)))
        yield


def _pairs(keep_fused: bool) -> Iterator[tuple[Function, Function]]:
    """Yield each of ComfyUI's forms with the standard one."""
    for module, standard, others in () if keep_fused else _ATTENTION:
        functions = _members(module)
        if standard in functions:
            yield from ((functions[name], functions[standard]) for name in others if name in functions)
    fused, plain = _members("comfy_kitchen"), _members("comfy_kitchen.backends.eager")
    words = (_WIDENING,) if keep_fused else (_WIDENING, *_FUSED)
    names = [name for name in fused.keys() & plain.keys() if any(word in name for word in words)]
    yield from ((fused[name], plain[name]) for name in names if callable(fused[name]))


def _run_on_copies(function: Function, arguments: Any) -> list[Tensor]:
    """Some of the fused kernels work in place."""
    args, kwargs = copies = tree_map_only(Tensor, Tensor.clone, arguments)
    value = function(*args, **kwargs)
    return _tensors(copies if value is None else value)


def _tensors(tree: Any) -> list[Tensor]:
    return [item for item in tree_leaves(tree) if isinstance(item, Tensor)]


def _pad_if_needed(pad: Any, img: Tensor, patch_size: Sequence[int] = (2, 2), *args: Any, **kwargs: Any) -> Tensor:
    """Padding by an amount that is zero, but symbolic, makes a trace with free sizes many times slower."""
    whole = all(size % patch == 0 for size, patch in zip(img.shape[2:], patch_size, strict=False))
    return img.clone() if whole else pad(img, patch_size, *args, **kwargs)


def _members(module: str) -> dict[str, Any]:
    return getattr(sys.modules.get(module), "__dict__", {})
