"""Which Python functions a call ran, and whether it called anything whose answer or effect guards cannot vouch for."""

import collections
import contextvars
import functools
import importlib
import operator
import re
import sys
import threading
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

# Types written in C that show all of their state to the garbage collector, or have none that can change.
TRANSPARENT = frozenset(
    {
        *(object, type, int, float, complex, str, bytes, range, slice, tuple, list, dict, set, frozenset, super),
        *(collections.deque, collections.OrderedDict, collections.defaultdict, functools.partial, property),
        *(staticmethod, classmethod, operator.itemgetter, operator.attrgetter, re.Pattern, re.Match, torch.Size),
        *(types.SimpleNamespace, types.MethodType, types.MappingProxyType, types.CellType, types.MethodWrapperType),
        *(type({}.keys()), type({}.values()), type({}.items()), bool, torch.device, torch.dtype),
        types.GenericAlias,
    }
)
_LOCKS = threading.Lock(), threading.RLock()
# Guards either follow objects of these types, or refuse any that is older than the call.
_FOLLOWED = (Tensor, np.ndarray, np.generic, contextvars.ContextVar, types.GeneratorType, *map(type, _LOCKS))
_PURE_MODULES = (
    "builtins math cmath _operator itertools _functools _collections _abc _bisect _heapq _weakref numpy".split()
)
_NUMPY_HELPERS = ("ufunc", "_array_converter")
# These walk nested containers, and do not look into the leaves.
_TREE_LIBRARIES = ("tree._tree", "optree._C")
# A sampling loop's Python does not run again just to repeat a warning. What autograd does is recorded.
_ROUTINE = ("warn", "_EngineBase.run_backward", "_obj_in_tls", "_obj_from_tls", "copy_context")
_WARNING = ("WarningMessage.__init__", "_showwarnmsg")
_IMPURE = frozenset("print input eval exec globals breakpoint fromfile".split())
_INTROSPECTION = (sys._getframe, sys.exc_info, sys.intern, sys.getrecursionlimit)
# What a `with` block sets and puts back. `switches` has their values.
_SCOPED = re.compile(
    "__enter__|__exit__|autocast|grad_enabled|sdp|log_api_usage|torch_function|infer_size|parse_to|_functorch"
    "|is_fake_tensor"
)
_GETTER = re.compile(r"_?(\w+_)?(get|is|has|are|len)(_|[A-Z])")
_TORCH_OPERATIONS = ("torch._C._nn", "torch._C._fft", "torch._C._linalg", "torch._C._special")
# Another thread could read a dry run's empty tensors, and what it computes is not recorded.
_HANDOVERS = ("Thread.start", "Condition.notify", "Condition.wait", "SimpleQueue.put", "SimpleQueue.put_nowait")

_PACKAGE, _TORCH = Path(__file__).parents[1], Path(torch.__file__).parent
# The recorder's own machinery. ComfyUI's and Dynamo's wrappers are part of the call.
DYNAMO = str(_TORCH / "_dynamo")
_OWN = (
    DYNAMO,
    *(str(_PACKAGE / name) for name in ("base", "weights", "capture", "runtime", "policies")),
    *(
        str(_TORCH / name)
        for name in ("overrides.py", "_ops.py", "_library", "jit/_builtins.py", "utils/_pytree.py", "utils/_device.py")
    ),
    "<frozen importlib",
    typing.__file__,  # A nested function's annotations run it, and its caches lead to every class in the process.
)
# A collective's Python only leads to an operation, which is recorded. A group's rank and size never change.
_DISTRIBUTED = str(_TORCH / "distributed")
_COLLECTIVES = (
    "all_gather",
    "all_to_all",
    "all_reduce",
    "reduce_scatter",
    "broadcast",
    "wait_tensor",
    "AsyncCollective",
)
_OF_GROUPS = frozenset("rank size _resolve_process_group __instancecheck__".split())
_IMPORT = importlib._bootstrap._find_and_load.__code__  # type: ignore[attr-defined]
# Its fast path zeroes the padding, and is not taken if it sees a mode.
_SHY = nn.TransformerEncoder.forward.__code__
COMPILED = "torch.compile has been applied to a part of it"


class _Recorder(Protocol):
    busy: bool

    def give_up(self, reason: str) -> None: ...

    def leave(self, reason: str) -> None: ...


class Profile:
    def __init__(self, recorder: _Recorder, is_loop: bool = False) -> None:
        self._is_loop = is_loop
        # It is told before a function is first entered, or once the call is opaque, and can stop it by raising.
        self.vet: Callable[[Profile, types.FrameType], None] | None = None
        self.volatile: frozenset[str] = frozenset()  # the module's attributes that change between calls
        self.code: dict[int, types.CodeType] = {}
        self.getters: set[Any] = set()  # of torch's global settings
        self.opaque = ""  # why only running the Python again can tell what the call does
        self.draws = False  # from one of Python's generators
        self._recorder, self._judged = recorder, set[Any]()
        self._own: dict[int, types.CodeType] = {}
        self._skipped: types.FrameType | None = None  # of an import, a collective, or a loop's warning
        self._thread, self._collecting = threading.get_ident(), False

    def on_collection(self, phase: str, _: object) -> None:
        """For `gc.callbacks`. What runs when garbage is collected is no part of the call."""
        if threading.get_ident() == self._thread:
            self._collecting = phase == "start"

    def hook(self, frame: types.FrameType, event: str, function: Any) -> None:
        """For `sys.setprofile`."""
        if self._skipped:  # What a module does as it loads, it does once.
            self._skipped = None if event == "return" and frame is self._skipped else self._skipped
        elif self._recorder.busy or self._collecting:
            pass
        elif event == "call":
            code = frame.f_code
            is_collective = code.co_qualname.startswith(_COLLECTIVES) and code.co_filename.startswith(_DISTRIBUTED)
            if is_collective or (self._is_loop and code.co_qualname in _WARNING):
                self._skipped = frame
            elif id(code) not in self.code and id(code) not in self._own:
                self._meet(code)
                if self.vet and id(code) in self.code:
                    self.vet(self, frame)
            if code is _IMPORT:
                self._skipped = frame
            elif code is _SHY and _nests(**frame.f_locals):
                self._recorder.leave("nn.TransformerEncoder packs padded batches into nested tensors")
        elif event == "c_call" and id(frame.f_code) in self.code:
            if not (function.__name__ in _OF_GROUPS and frame.f_code.co_filename.startswith(_DISTRIBUTED)):
                self._judge(function)
            if self.vet and self.opaque:
                self.vet(self, frame)

    def _meet(self, code: types.CodeType) -> None:
        own = code.co_filename.startswith(_OWN) or code.co_name in ("is_dynamo_compiling", "is_exporting")
        (self._own if own else self.code)[id(code)] = code
        if code.co_qualname in _HANDOVERS:
            self._recorder.give_up("it works with another thread")
        elif code.co_name == "compile_wrapper":
            self._recorder.leave(COMPILED)

    def _judge(self, function: Any) -> None:
        recorder = self._recorder
        owner, name, module = function.__self__, function.__name__, function.__module__ or ""
        if (key := (type(owner), module, function.__qualname__)) in self._judged:
            return
        self._judged.add(key)
        if function.__qualname__ in _HANDOVERS or (module == "_thread" and name.startswith("start")):
            recorder.give_up("it works with another thread")
        elif name.startswith("_pop_torch_dispatch"):
            recorder.give_up("it switches torch's modes off")
        elif is_pure(function) or (self._is_loop and function.__qualname__.endswith(_ROUTINE)):
            return
        elif module.startswith("torch") and _GETTER.match(name):
            self.getters.add(function)
        elif not module.startswith("torch") and re.search("pybind11|PyCapsule", type(owner).__name__):
            recorder.give_up(f"it calls {module}.{name}, a compiled extension that torch knows nothing about")
        else:
            self.opaque = f"it calls {function.__qualname__}"
            self.draws |= "random" in type(owner).__module__


def native(kind: type) -> type:
    """Return the base that gives a class its layout in C."""
    if kind in TRANSPARENT:
        return kind
    heap, immutable = 1 << 9, 1 << 8
    return next(
        base
        for base in kind.__mro__
        if base.__flags__ & (heap | immutable) != heap or isinstance(vars(base).get("__new__"), types.BuiltinMethodType)
    )


def is_pure(function: Any) -> bool:
    """Tell whether a function written in C reads and changes nothing but its arguments."""
    owner, module = function.__self__, function.__module__ or ""
    # These make a subclass of Tensor, or call a custom autograd function's Python.
    if function.__qualname__.startswith("TensorBase._make_") or isinstance(owner, type(torch.autograd.Function)):
        return True
    if module in _TREE_LIBRARIES:
        return True
    if module.startswith("torch"):
        operation = function.__qualname__.startswith("_VariableFunctions") or module in _TORCH_OPERATIONS
        return operation or bool(_SCOPED.search(f"{module}.{function.__name__}"))
    if owner is None or isinstance(owner, types.ModuleType):
        listed = module.partition(".")[0] in _PURE_MODULES and "random" not in module
        return (listed and function.__name__ not in _IMPURE) or function in _INTROSPECTION
    kind = owner if isinstance(owner, type) else type(owner)
    if kind.__module__.startswith("numpy") and kind.__name__ in _NUMPY_HELPERS:
        return True
    return issubclass(kind, (*_FOLLOWED, BaseException)) or native(kind) in TRANSPARENT or _is_scope(kind)


def _nests(self: Any, src_key_padding_mask: Any, **_: Any) -> bool:
    return src_key_padding_mask is not None and getattr(self, "use_nested_tensor", False)


def _is_scope(kind: type) -> bool:
    return kind.__module__.startswith("torch._C") and hasattr(kind, "__enter__")
