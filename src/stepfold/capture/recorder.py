"""Run a call's Python once, and write down its tensor operations.

For as long as they are those of a known recording, the arithmetic is left out and the code gets empty tensors: a *dry
run*. An engine then fills the few that outlive the call. At the first difference, or when the code wants to see a
value, the recorder catches up on the arithmetic and the call goes on for real. Either way the Python runs exactly once.
"""

import base64
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from stepfold.base import torch_private
from stepfold.base.calls import CONSTANTS, Call, is_plain
from stepfold.base.tensors import aliases, memory
from stepfold.capture.operations import HEAVY, Facts, facts, functional, is_pure_draw, is_training
from stepfold.capture.profile import Profile
from stepfold.capture.recording import Exact, Layout, Recording, Scalar, Slot, Step, Values, told
from stepfold.errors import summarise
from stepfold.graph import aten

GRADIENTS = "gradients are on; call it under torch.no_grad() to use an engine"
MAX_STEPS = 200_000
_ESCAPES = frozenset(
    """numpy __array__ data_ptr const_data_ptr untyped_storage storage _typed_storage __dlpack__ __repr__
    __reduce_ex__ __deepcopy__ requires_grad_ backward apply_ map_ share_memory_ __set__""".split()
)
_READS = frozenset("item tolist __bool__ __float__ __int__ __index__ __complex__".split())
# These read the tensors in a list with the dispatcher's modes switched off.
_LIST_READERS = frozenset("tensor as_tensor asarray new_tensor new __getitem__ __setitem__".split())
_HIDDEN_STATE = ("_version", "_base", "_cdata", "grad", "grad_fn")
_PLAIN = (*CONSTANTS, torch.layout, torch.memory_format)


class _Unfit(Exception):
    """Says why no graph can stand for the call."""


class Recorder(TorchFunctionMode):
    """A mode of both kinds: the dispatcher shows it the operations, and `__torch_function__` what goes round that."""

    def __init__(self, call: Call, known: Sequence[Recording] = ()) -> None:
        self.call, self.profile = call, Profile(self)
        self.following = list(known)  # those that match so far; none once the arithmetic is being done
        self.fault = ""  # why there is no recording
        self.busy = False  # what is running is not the call's own code
        self._casting = False  # Autocast is on. From inside the dispatcher it looks off.
        self.seconds = 0.0  # of arithmetic
        self.values: Any = Values(call.tensors, [], [], [])
        self.draws: list[Callable[[], Tensor]] = []
        self.learnt: list[str] = []
        self.from_arguments: dict[int, int] = {}  # the scalars that are one of the call's floats
        self._steps: list[Step] = []
        self._roots: list[int] = []
        self._slots: dict[int, tuple[ref[Tensor], int]] = {}
        self._made: dict[int, tuple[ref[torch.UntypedStorage], int]] = {}
        self._ours: set[int] = set()  # the tensors whose memory the call made
        self._floats = {id(number): i for i, number in enumerate(call.numbers) if type(number) is float}
        self.outputs: list[Tensor] = []  # the result's tensors, then any others that outlive the call
        self._fills: list[int] = []  # those that between them cover all such memory

    def run(self, function: Callable[..., Any]) -> Any:
        """Make the call. Afterwards, whatever happens, the caller must `fill` or `catch_up`."""
        for i, tensor in enumerate(self.call.tensors):
            self._source("input", i, tensor)
        profiler, caching = sys.getprofile(), torch.is_autocast_cache_enabled()
        self._depths = depths = torch_private.function_modes(), torch_private.dispatch_modes()
        with torch_private.below_autograd():
            try:
                torch.set_autocast_cache_enabled(False)  # A cached cast would hide its weight.
                torch_private.push_function_mode(self)
                torch_private.push_dispatch_mode(self)
                sys.setprofile(self.profile.hook)
                return function(*self.call.args, **self.call.kwargs)
            finally:  # No Python function is called here, since Ctrl-C could stop one before it began.
                self.busy, self.profile.whole = True, sys.getprofile() is self.profile.hook
                profiler.enable() if hasattr(profiler, "enable") else sys.setprofile(profiler)  # type: ignore[union-attr]
                while torch_private.function_modes() > depths[0]:
                    torch_private.pop_function_mode()
                while torch_private.dispatch_modes() > depths[1]:
                    torch_private.pop_dispatch_mode(None)
                torch.set_autocast_cache_enabled(caching)
                del self.profile.hook  # It refers to the recorder, and so to the call's tensors.

    def finish(self, results: Sequence[Tensor]) -> Recording | None:
        """Return the known recording that the call followed, or a new one; or None, with a `fault`."""
        try:
            if self.fault:
                return None
            outputs = list(map(self._slot, results))
        except _Unfit as reason:
            self.give_up(str(reason))
            return None
        layouts, alive = [layout for step in self._steps for layout in step.outputs], self._alive()
        for i, (tensor, slot) in enumerate(zip(results, outputs, strict=True)):
            if self._roots[slot] in alive and _covers(tensor, alive[self._roots[slot]]):
                self._fills.append(i)
                del alive[self._roots[slot]]
        self._fills += range(len(outputs), len(outputs) + len(alive))
        self.outputs = [*results, *(_on(storage, layouts[slot]) for slot, storage in alive.items())]
        outputs += alive
        for known in self.following:
            if len(known.steps) == len(self._steps) and list(known.outputs) == outputs:
                return known
        self.catch_up()
        recording = Recording(tuple(self._steps), tuple(self._roots), tuple(outputs))
        ops = [self._steps[i].op for i in recording.telling]
        if any(isinstance(op, torch_private.Operation) and facts(op).name.startswith(HEAVY) for op in ops):
            self.fault = "its control flow depends on the values in a tensor that its layers compute"
        return None if self.fault else recording

    def fill(self, outputs: Sequence[Tensor]) -> None:
        """Put an engine's results into the tensors that outlive the call."""
        with torch.inference_mode():
            for i in self._fills:
                self.outputs[i].copy_(outputs[i])
        self.following = []

    def catch_up(self) -> None:
        """Do the arithmetic that a dry run has left out."""
        if self.following:
            alive, start = self._alive(), time.perf_counter()
            recording = Recording(tuple(self._steps), tuple(self._roots), ())
            with torch.inference_mode():
                tensors, _ = recording.replay(self.values, alive)
                for slot, storage in alive.items():
                    _on(storage, recording.layouts[slot]).copy_(tensors[slot])
            self.following, self.seconds = [], self.seconds + time.perf_counter() - start

    def give_up(self, reason: str) -> None:
        """Let the rest of the call run unrecorded."""
        busy, self.busy, self.fault = self.busy, True, self.fault or reason
        try:
            self.catch_up()
        finally:
            self.busy = busy

    def leave(self, reason: str) -> None:
        """Give up, and get out of the way of code that cannot run under a mode."""
        self.give_up(reason)
        if (torch_private.function_modes() - 1, torch_private.dispatch_modes() - 1) == self._depths:
            torch_private.pop_function_mode()
            torch_private.pop_dispatch_mode(None)
            torch_private.resume_autograd()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, self._casting = getattr(func, "__name__", ""), torch_private.any_autocast()
        if self.busy or self.fault:
            pass
        elif name == "__get__":
            if getattr(func.__self__, "__name__", "") in _HIDDEN_STATE:
                self.profile.opaque = f"it reads a tensor's {func.__self__.__name__}"
        elif name in _READS and not (name == "__index__" and args[0].is_floating_point()):
            return self._guarded(self._read, func, args, {})
        elif name in _ESCAPES or (name == "__format__" and args[0].ndim):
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

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.busy or self.fault:
            return _unrecorded(op, args, kwargs)
        if op is aten.resolve_conj.default:  # It comes before every look at a tensor's memory.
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
        self.busy = True
        try:
            if not self.fault:
                return handle(op, args, kwargs)
        except _Unfit as reason:
            self.give_up(str(reason))
        except Exception as error:  # The code may catch it, and take a path that depends on this call's values.
            self.give_up(f"an operation raised {summarise(error)}")
            raise
        finally:
            self.busy = False
        return _unrecorded(op, args, kwargs)

    def _read(self, function: Any, args: Any, kwargs: Any) -> Any:
        return self._apply(Step(function, self._encode(args), (), None, tells=True), partial(function, *args))

    def _operate(self, op: Any, args: Any, kwargs: Any) -> Any:
        if not isinstance(op, torch_private.Operation):
            raise _Unfit(f"it uses {op}, which a graph cannot hold")
        about = facts(op)
        if op is aten.detach_.default:
            return args[0]
        if op is aten.lift_fresh.default:
            return self._literal(args[0])
        if about.unfit or len(self._steps) > MAX_STEPS:
            raise _Unfit(f"it uses {op}, which a graph cannot hold" if about.unfit else "it has too many operations")
        if about.random:
            return self._draw(op, about, args, kwargs)
        attends = "scaled_dot" in about.name
        if (attends or "batch_norm" in about.name) and is_training(op, args, kwargs):
            raise _Unfit("it is in training mode, where it updates statistics or drops values; call .eval()")
        encoded, place = list(args), about.scalar
        if 0 <= place < len(args) and _is_scalar(args[place]) and not (place and _is_scalar(args[0])):
            encoded[place] = self._scalar(args[place])
        written, tells = None, about.tells
        for i, name in about.writes:
            target = args[i] if i < len(args) else kwargs[name]
            written = self._slot(target)
            if self._roots[written] not in self._ours:
                raise _Unfit("it edits an input or one of its own tensors in place")
            if functional(op) is None or tells or (name in kwargs and not target.numel()):
                raise _Unfit(f"it uses {op}, which a graph cannot hold")
        setting = torch_private.attention_kernels() if attends else None
        if op is aten.index.Tensor:  # Its size depends on its masks alone.
            masks = [item for item in args[1] if item is not None and item.dtype in (torch.bool, torch.uint8)]
            counts = [self._operate(aten.count_nonzero.default, (mask,), {}) for mask in masks]
            setting, tells = tuple([self._read(Tensor.item, (count,), {}) for count in counts]), False
        step = Step(op, self._encode(encoded), self._encode(tuple(kwargs.items())), setting, tells=tells)
        if about.reshapes:
            return self._apply(step, partial(op, *args, **kwargs), args)
        if written is not None:
            self._apply(step._replace(written=written), partial(op, *args, **kwargs))
            return target
        return self._apply(step, partial(op, *args, **kwargs), args)

    def _apply(self, step: Step, compute: Callable[[], Any], args: Sequence[Any] = ()) -> Any:
        """Take one step: for real, unless the recordings that are being followed need no value from it."""
        place = len(self._steps)
        if self._follow(step, 4) and not any(place in known.telling for known in self.following):
            known = self.following[0].steps[place]
            asserts = not torch_private.schema(step.op).returns
            if asserts or known.written is not None or (known.outputs and all(base is None for base in known.bases)):
                tensors = [layout and layout.empty() for layout in known.outputs]
                self._add(known, tensors)
                return tensors if known.many else next(iter(tensors), None)
        start = time.perf_counter()
        value = compute()
        self.seconds += time.perf_counter() - start
        many = isinstance(value, (list, tuple))
        tensors = list(value) if many else [value]
        same = bool(args) and value is args[0] and not facts(step.op).reshapes
        if same or step.written is not None or not any(isinstance(item, Tensor) for item in tensors):
            tensors = []
        elif not all(item is None or (isinstance(item, Tensor) and is_plain(item)) for item in tensors):
            self.give_up(f"{step.op} gives something other than ordinary dense tensors")
            return value
        given = [
            item for group in args for item in (group if type(group) is list else [group]) if type(item) in _TENSORS
        ]
        bases = [next((self._slot(x) for x in given if t is not None and aliases(t, [x])), None) for t in tensors]
        # Nothing says whether the sizes that another library's operation gives depend on values. Indices often do.
        foreign = getattr(step.op, "namespace", "aten") != "aten"
        tells = step.tells or (foreign and any(t is not None and not t.is_floating_point() for t in tensors))
        layouts = tuple([item if item is None else Layout.of(item) for item in tensors])
        step = Step(*step[:4], len(self._roots), layouts, many, tuple(bases), step.written, tells)
        self.learnt += [told(value)] if tells else []
        self._add(step, tensors)
        self._follow(step, len(step), place)
        return value

    def _follow(self, step: Step, fields: int, place: int | None = None) -> bool:
        """Keep the recordings whose step agrees in its first fields. If none does, the dry run is over."""
        if not self.following:
            return False
        place, head = len(self._steps) if place is None else place, step[:fields]
        left = [known for known in self.following if place < len(known.steps) and known.steps[place][:fields] == head]
        if not left:
            self.catch_up()
        self.following = left
        return bool(left)

    def _add(self, step: Step, tensors: Sequence[Any], ours: bool = True) -> None:
        for tensor, base in zip(tensors, step.bases, strict=True):
            slot = len(self._roots)
            self._roots.append(slot if base is None else self._roots[base])
            if tensor is not None:
                self._slots[id(tensor)] = ref(tensor), slot
                if ours and base is None:
                    storage = tensor.untyped_storage()
                    self._made[id(storage)] = ref(storage), slot
                    self._ours.add(slot)
        self._steps.append(step)

    def _source(self, kind: str, what: Any, tensor: Tensor, ours: bool = False) -> int:
        step = Step(kind, (what,), (), None, len(self._roots), (Layout.of(tensor),), False, (None,))
        self._follow(step, len(step))
        self._add(step, [tensor], ours)
        return step.first

    def _slot(self, tensor: Tensor) -> int:
        if tensor.requires_grad and torch.is_grad_enabled():
            raise _Unfit(GRADIENTS)
        known = self._slots.get(id(tensor))
        if known and known[0]() is tensor:
            return known[1]
        if not is_plain(tensor):
            raise _Unfit(f"it reads a {type(tensor).__name__} that is not an ordinary dense tensor")
        made = self._made.get(id(storage := tensor.untyped_storage()))
        if made and made[0]() is storage:
            raise _Unfit("it wraps a tensor's memory in another tensor")
        self.values.held.append(tensor)
        return self._source("held", len(self.values.held) - 1, tensor)

    def _scalar(self, value: float) -> Scalar:
        self.values.scalars.append(value)
        return Scalar(len(self.values.scalars) - 1, type(value))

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
            raise _Unfit(f"it draws random numbers with {op}, from the values in a tensor")
        if about.writes and self._roots[self._slot(args[0])] not in self._ours:
            raise _Unfit("it edits an input or one of its own tensors in place")
        layouts = tree_map_only(Tensor, lambda tensor: partial(Layout.empty, Layout.of(tensor)), args)
        self.draws.append(lambda: op(*[item() if type(item) is partial else item for item in layouts], **kwargs))
        self.values.noise.append(noise := self.draws[-1]())
        self._source("noise", len(self.draws) - 1, noise)
        return self._operate(*((aten.copy_.default, (args[0], noise)) if about.writes else (_CLONE, (noise,))), {})

    def _encode(self, value: Any) -> Any:
        kind = type(value)
        if kind is int or kind is Scalar or value is None:
            return value
        if isinstance(value, Tensor):
            return Slot(self._slot(value))
        if isinstance(value, (list, tuple)):
            return tuple([self._encode(item) for item in value])
        if not isinstance(value, _PLAIN):
            raise _Unfit(f"an operation takes a {kind.__name__}, which a graph cannot hold")
        return Exact(repr(value)) if kind in (float, bool, complex) else value

    def _alive(self) -> dict[int, torch.UntypedStorage]:
        """Return the memory that the call has made and something still refers to, by its first tensor."""
        found = {slot: storage() for storage, slot in self._made.values()}
        return {slot: storage for slot in sorted(found) if (storage := found[slot]) is not None and storage.nbytes()}


_CLONE, _TENSORS = aten.clone.default, (Tensor, torch.nn.Parameter)


def _unrecorded(op: Any, args: Any, kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return op(*args, **kwargs)
    with torch_private.with_autograd():
        return op(*args, **kwargs)


def _is_scalar(value: Any) -> bool:
    """Tell a number that a float64 holds exactly."""
    return type(value) is float or (type(value) is int and abs(value) <= 2**53)


def _covers(tensor: Tensor, storage: torch.UntypedStorage) -> bool:
    """Tell whether a tensor has each element of its memory exactly once."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.nbytes == storage.nbytes() and tensor.permute(order).is_contiguous()


def _on(storage: torch.UntypedStorage, layout: Layout) -> Tensor:
    empty: Any = torch.empty(0, dtype=layout.dtype, device=layout.device)
    return empty.set_(storage, 0, layout.shape, layout.strides)
