"""Run a call's Python once, and write its tensor operations on a tape."""

import base64
import ctypes
import gc
import sys
from collections.abc import Callable, Collection, Sequence
from functools import partial
from types import FrameType
from typing import Any
from weakref import proxy

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from stepfold.base import torch_private
from stepfold.base.calls import Call
from stepfold.base.tensors import aliases, memory
from stepfold.base.timing import Stopwatch
from stepfold.base.torch_private import generator_id
from stepfold.capture.collectives import CollectiveTape, awaited
from stepfold.capture.comparisons import comparisons
from stepfold.capture.compounds import in_parts
from stepfold.capture.draws import Draw
from stepfold.capture.masks import without_masks
from stepfold.capture.operations import MAY_TRAIN, Facts, facts, functional, is_pure_draw, is_training, switches
from stepfold.capture.profile import Profile
from stepfold.capture.recording import Layout, Recording, Step
from stepfold.capture.tape import IN_PLACE, Tape, Unfit
from stepfold.errors import summarise
from stepfold.graph import aten
from stepfold.graph.exchanges import exchange
from stepfold.weights.inventory import Inventory

MAX_STEPS = 200_000
_FEW = 256
_ESCAPES = frozenset(
    """numpy __array__ data_ptr const_data_ptr untyped_storage storage _typed_storage __dlpack__ __repr__
    __reduce_ex__ __deepcopy__ requires_grad_ backward apply_ map_ share_memory_ __set__""".split()
)
_READS = frozenset("item tolist __bool__ __float__ __int__ __index__ __complex__".split())
_NUMBERS, _TO_NUMPY = ("item", "__float__"), ("numpy", "__array__")
_LONGEST_SCHEDULE = 2**14
# These read the tensors in a list with the dispatcher's modes switched off.
_LIST_READERS = frozenset("tensor as_tensor asarray new_tensor new __getitem__ __setitem__".split())
_HIDDEN_STATE = ("_version", "_base", "_cdata", "grad", "grad_fn")
_RESOLVE = aten.resolve_conj.default  # It comes before every look at a tensor's memory.
# The hook would be called for each of the recorder's own functions, and to move it costs more than that.
_thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_suspend_hooks, _resume_hooks = (
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p)((f"PyThreadState_{name}Tracing", ctypes.pythonapi))
    for name in ("Enter", "Leave")
)


class Recorder(CollectiveTape, TorchFunctionMode):
    """A mode of both kinds: the dispatcher shows it the operations, and `__torch_function__` what goes round that."""

    def __init__(
        self,
        call: Call,
        known: Sequence[Recording] = (),
        resizable: Collection[Recording] = (),
        inventory: Inventory | None = None,
        speculates: bool = False,
    ) -> None:
        Tape.__init__(self, call.tensors, known, resizable, inventory or Inventory(), speculates)
        self.call, self.profile, self.watch = call, Profile(proxy(self), speculates), Stopwatch()
        self.draws: list[Draw] = []
        self.generators: list[torch.Generator] = []  # that it drew from, other than the default ones and the call's
        self.from_arguments: dict[int, int] = {}  # the scalars that are one of the call's floats
        self.measures = False  # It has used the exact value of a float that its layers computed.
        self.raised = False  # an operation did, so the fault may not come again
        self._casting = False  # Autocast is on. From inside the dispatcher it looks off.
        self._floats = {id(number): i for i, number in enumerate(call.numbers) if type(number) is float}

    def run(self, function: Callable[..., Any]) -> Any:
        """Make the call. Afterwards, whatever happens, the caller must `fill` or `catch_up`."""
        for i, tensor in enumerate(self.call.tensors):
            self._source("input", i, tensor)
        profiler, hook, self._caching = sys.getprofile(), self.profile.hook, torch.is_autocast_cache_enabled()
        self._depths = depths = torch_private.function_modes(), torch_private.dispatch_modes()
        before, on_collection = switches(), self.profile.on_collection
        self._inference = torch.is_inference_mode_enabled()
        with self.watch, torch_private.below_autograd():
            try:
                torch.set_autocast_cache_enabled(False)  # A cached cast would hide its weight.
                torch_private.push_function_mode(self)
                torch_private.push_dispatch_mode(self)
                gc.callbacks.append(on_collection)
                sys.setprofile(hook)
                # Whenever Ctrl-C comes, this puts back the count of suspensions.
                value = sys.call_tracing(partial(function, **self.call.kwargs), self.call.args)
            finally:  # No Python function is called here, since Ctrl-C could stop one before it began.
                self.busy, whole = True, sys.getprofile() is hook
                profiler.enable() if hasattr(profiler, "enable") else sys.setprofile(profiler)  # type: ignore[union-attr]
                if on_collection in gc.callbacks:
                    gc.callbacks.remove(on_collection)
                while torch_private.function_modes() > depths[0]:
                    torch_private.pop_function_mode()
                while torch_private.dispatch_modes() > depths[1]:
                    torch_private.pop_dispatch_mode(None)
                torch.set_autocast_cache_enabled(self._caching)
        if not whole or switches() != before:
            self.profile.opaque = "it leaves a profiler on, or one of torch's switches changed"
        return awaited(value) if any(step.op is exchange for step in self._steps) else value

    def leave(self, reason: str) -> None:
        """Give up, and get out of the way of code that cannot run under a mode."""
        self.give_up(reason)
        # The end of an `inference_mode` block would put the dispatcher back as it was, with no mode to go to.
        in_block = torch.is_inference_mode_enabled() != self._inference
        if (torch_private.function_modes() - 1, torch_private.dispatch_modes() - 1) == self._depths and not in_block:
            torch_private.pop_function_mode()
            torch_private.pop_dispatch_mode(None)
            torch_private.resume_autograd()
        # Dynamo would look at the hook's frames too, and compile again once the cache was back on.
        torch.set_autocast_cache_enabled(self._caching)
        sys.setprofile(None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.speculates and torch.is_grad_enabled() and not (self.busy or torch.is_inference_mode_enabled()):
            # Guidance may take a gradient. Autograd's own operations come to the dispatcher like any others.
            with torch_private.with_autograd():
                return self._call(func, types, args, kwargs)
        return self._call(func, types, args, kwargs)

    def _call(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name, self._casting = getattr(func, "__name__", ""), torch_private.any_autocast()
        if self.busy or self.fault or (name in _ESCAPES and self._asks_for_gradient(func, args[0])):
            pass
        elif types and name not in _ESCAPES and any(map(_has_own_functions, types)):
            return NotImplemented  # The subclass goes first, and what it calls comes back here.
        elif name == "__get__":
            if getattr(func.__self__, "__name__", "") in _HIDDEN_STATE:
                self.profile.opaque = f"it reads a tensor's {func.__self__.__name__}"
        elif name in _READS and not (name == "__index__" and args[0].is_floating_point()):
            return self._guarded(self._read_number if name in _NUMBERS else self._read, func, args, {})
        elif name in _TO_NUMPY and self.speculates:
            return self._guarded(self._read_array, func, args, kwargs or {})
        elif name in _ESCAPES or (name == "__format__" and args[0].ndim):
            self.branches += name in _TO_NUMPY
            self.give_up(f"it reaches a tensor through {name}, which a graph cannot follow")
        elif name in _LIST_READERS:
            lists = [item for item in (*args, *(kwargs or {}).values()) if isinstance(item, (list, tuple))]
            lists = [part for item in lists for part in item if isinstance(part, list)] if "item" in name else lists
            for tensor in [item for item in tree_leaves(lists) if isinstance(item, Tensor)] if lists else ():
                self._guarded(self._read, Tensor.tolist, (tensor,), {})
        elif self._floats and id(args[-1] if args else None) in self._floats:
            count, value = len(self.values.scalars), func(*args, **(kwargs or {}))
            if self.values.scalars[count:] == [args[-1]]:
                self.from_arguments[count] = self._floats[id(args[-1])]
            return value
        return func(*args, **(kwargs or {}))

    def _asks_for_gradient(self, func: Any, tensor: Any) -> bool:
        """Tell `requires_grad_()`, or the assignment, on a tensor that the call has made."""
        name = getattr(func.__self__, "__name__", "") if func.__name__ == "__set__" else func.__name__
        return self.speculates and name.startswith("requires_grad") and self.root_of(tensor) in self._ours

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.busy or self.fault:
            return self._unrecorded(op, args, kwargs, bool(types))
        if types and all(hasattr(kind, "__tensor_flatten__") for kind in types):
            # Autograd would have taken a composite operation apart before a wrapper saw it.
            if torch_private.is_composite(op) and not torch.is_inference_mode_enabled():
                return torch_private.run_composite(self, op, args, kwargs)
            return NotImplemented  # A wrapper turns it into operations on the tensors inside, and those are recorded.
        if op is _RESOLVE:
            self._guarded(self._read, Tensor.tolist, args, {})
        try:
            self.busy = True
            about = facts(op) if isinstance(op, torch_private.Operation) and not types else None
        finally:
            self.busy = False
        if about and (about.split or (about.casts_inside and self._casting)):
            return torch_private.run_composite(self, op, args, kwargs)
        return self._guarded(self._operate, op, args, kwargs)

    def _guarded(self, handle: Callable[..., Any], op: Any, args: Any, kwargs: Any) -> Any:
        thread = _thread_state()
        try:
            self.busy = True
            _suspend_hooks(thread)
            if not self.fault:
                with torch_private.without_subclasses():
                    return handle(op, args, kwargs)
        except Unfit as reason:
            self.give_up(str(reason))
        except Exception as error:  # The code may catch it, and take a path that depends on this call's values.
            self.raised = True
            self.give_up(f"an operation raised {summarise(error)}")
            raise
        finally:
            _resume_hooks(thread)
            self.busy = False
        return self._unrecorded(op, args, kwargs)

    def _unrecorded(self, op: Any, args: Any, kwargs: Any, has_wrappers: bool = False) -> Any:
        if self.speculates or not (torch.is_grad_enabled() or (has_wrappers and not torch.is_inference_mode_enabled())):
            return op(*args, **kwargs)
        with torch_private.with_autograd():
            return op(*args, **kwargs)

    def _read(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self._keeps_accounts(args, False):
            return function(*args)
        return self._apply(Step(function, self._encode(args), (), None, tells=True), function, args, {})

    def _read_number(self, function: Any, args: Any, kwargs: Any) -> Any:
        tensor = args[0]
        is_real = tensor.numel() == 1 and not (tensor.is_complex() or tensor.is_mps or tensor.dtype is torch.bool)
        compared = comparisons(_caller(), function.__name__) if is_real else None
        if compared is None and tensor.is_floating_point() and not self.following:
            self.measures |= self._is_computed([self._slot(tensor)])
        if self.measures and self.speculates:
            raise Unfit("it reads a float that its layers compute, and does more than compare it")
        if not (compared and self.speculates):
            return self._read(function, args, kwargs)
        exact = self._operate(aten._to_copy.default, (tensor,), {"dtype": torch.float64})
        for name, limit in compared:
            self._read(Tensor.__bool__, (self._operate(getattr(aten, name).Scalar, (exact, limit), {}),), {})
        return function(tensor)

    def _read_array(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Schedulers pass their tables through NumPy. No argument goes into those, so one check holds for all calls."""
        tensor = args[0]
        if tensor.numel() > _LONGEST_SCHEDULE or tensor.is_complex() or self._varies(self._slot(tensor)):
            raise Unfit(f"it reaches a tensor through {function.__name__}, which a graph cannot follow")
        self._look(tensor)
        self._ours.discard(self._roots[self._slot(tensor)])  # An edit would show in the array, so it counts as a fault.
        return function(*args, **kwargs)

    def _look(self, tensor: Tensor) -> Any:
        return self._read(Tensor.tolist, (tensor,), {})

    def _operate(self, op: Any, args: Any, kwargs: Any) -> Any:
        if not isinstance(op, torch_private.Operation):
            raise Unfit(f"it uses {op}, which a graph cannot hold")
        about = facts(op)
        if op is aten.detach_.default:
            return args[0]
        if op is aten.lift_fresh.default:
            return self._literal(args[0])
        if about.collective and not self.speculates and (value := self._collective(op, args, kwargs)) is not None:
            return value
        if about.unfit or len(self._steps) > MAX_STEPS:
            raise Unfit(f"it uses {op}, which a graph cannot hold" if about.unfit else "it has too many operations")
        if self.speculates and (value := in_parts(op, args, kwargs, self._operate, self._look)) is not None:
            return value
        if about.random:
            return self._draw(op, about, args, kwargs)
        if about.name.startswith(MAY_TRAIN) and is_training(op, args, kwargs):
            raise Unfit("it is in training mode, where it updates statistics or drops values; call .eval()")
        if self._keeps_accounts((*args, *kwargs.values()), bool(about.writes)):
            return op(*args, **kwargs)
        if self.speculates and (value := without_masks(op, args, kwargs, self._operate, self._look)) is not None:
            return value
        encoded, place = list(args), about.scalar
        if 0 <= place < len(args) and _is_scalar(args[place]) and not (place and _is_scalar(args[0])):
            encoded[place] = self._scalar(args[place])
        written, tells = None, about.tells
        for i, name in about.writes:
            target = args[i] if i < len(args) else kwargs[name]
            written = self._slot(target)
            if self._roots[written] not in self._ours:
                raise Unfit(IN_PLACE)
            if functional(op) is None or tells or (name in kwargs and not target.numel()):
                raise Unfit(f"it uses {op}, which a graph cannot hold")
        setting: Any = torch_private.attention_kernels() if "scaled_dot" in about.name else torch.get_default_dtype()
        if op is aten.index.Tensor:  # Its size depends on its masks alone.
            masks = [item for item in args[1] if item is not None and item.dtype in (torch.bool, torch.uint8)]
            counts = [self._operate(aten.count_nonzero.default, (mask,), {}) for mask in masks]
            setting, tells = tuple([self._read(Tensor.item, (count,), {}) for count in counts]), False
        step = Step(op, self._encode(encoded), self._encode(tuple(kwargs.items())), setting, tells=tells)
        if written is None or about.reshapes:
            return self._apply(step, op, args, kwargs)
        self._apply(step._replace(written=written), op, args, kwargs)
        return target

    def _keeps_accounts(self, args: Sequence[Any], writes: bool) -> bool:
        """Tell a cache's arithmetic on a few numbers of its own. It differs from step to step, so no graph holds it."""
        if not self.inventory.cached:
            return False
        tensors = [item for item in tree_leaves(args) if isinstance(item, Tensor)]
        if not (tensors and all(item.is_cpu and item.numel() <= _FEW and self._is_state(item) for item in tensors)):
            return False
        if writes and any(aliases(item, (*self.values.held, *self.values.input)) for item in tensors):
            return False
        self.profile.opaque = "its cache keeps accounts in tensors"
        return True

    def _literal(self, tensor: Tensor) -> Tensor:
        ours = tensor.untyped_storage().resizable()  # or else it is an array's
        if tensor.numel() == 1 and _is_scalar(value := tensor.item()):
            self._source("number", self._scalar(value), tensor, ours)
        else:
            dense = tensor.contiguous().cpu()
            self._source("literal", base64.b64encode(memory(dense)).decode(), tensor, ours)
        return tensor

    def _draw(self, op: Any, about: Facts, args: Any, kwargs: Any) -> Any:
        """Draw now, on the original's stream, and make the noise an input of the graph."""
        tensors = [item for item in (*args, *kwargs.values()) if isinstance(item, Tensor)]
        if not is_pure_draw(about.name, len(tensors)):
            raise Unfit(f"it draws random numbers with {op}, from the values in a tensor")
        if about.writes and self._roots[self._slot(args[0])] not in self._ours:
            raise Unfit(IN_PLACE)
        given, source = self.call.generators, kwargs.get("generator")
        places = [i for i, item in enumerate(given) if source and generator_id(item) == generator_id(source)]
        self.generators += [source] if source and not places else []
        draw = Draw(op, tree_map_only(Tensor, Layout.of, args), kwargs, torch.device("cpu"), next(iter(places), None))
        self.values.noise.append(noise := self._make_noise(draw))
        self.draws.append(draw._replace(device=noise.device))
        self._source("noise", len(self.draws) - 1, noise)
        if about.writes:
            return self._operate(aten.copy_.default, (args[0], noise), {})
        return self._operate(aten.clone.default, (noise,), {})  # The code may edit what it gets.

    def _make_noise(self, draw: Draw) -> Tensor:
        return draw(self.call.generators)


def _caller() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("stepfold.capture."):
        frame = frame.f_back
    return frame


def _has_own_functions(kind: Any) -> bool:
    return kind is not Tensor and torch_private.subclasses_are_on()


def _is_scalar(value: Any) -> bool:
    """Tell a number that a float64 holds exactly."""
    return type(value) is float or (type(value) is int and abs(value) <= 2**53)
