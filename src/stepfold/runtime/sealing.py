"""Keep a model on engines when a few of its layers branch on values, as a mixture of experts does.

Such a layer is *sealed*: the graph has one operation that calls its original code. The check then runs that code a
second time, and an engine runs it apart from the code round it. So a layer is sealed only under guards that hold
before, during and after the call, and only if it draws nothing, edits nothing, and gives tensors of its inputs' shapes.
"""

import contextlib
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stepfold.base.calls import Call, Result, is_plain, rebuild_arguments, rebuild_result
from stepfold.base.libraries import weight_hooks
from stepfold.base.tensors import aliases, lender_of
from stepfold.base.torch_private import Operation, any_autocast, as_class, storage_id_of, with_autograd, with_subclasses
from stepfold.capture.aliases import Swaps
from stepfold.capture.guards import Guards
from stepfold.capture.offloading import Tickets
from stepfold.capture.operations import facts, switches
from stepfold.capture.recorder import Recorder
from stepfold.errors import StageError
from stepfold.runtime.context import standing_aside
from stepfold.runtime.spans import note_span
from stepfold.weights.lender import Lender
from stepfold.weights.offloaders import leaving_no_trace
from stepfold.weights.packed import Rebuild, contents_swap, is_wrapper, leaves, rebuilder

# With more of a model's parameters than this in such layers, engines for their submodules gain more.
_MOST_SEALED = 0.9
UNSEALED = "a layer whose control flow depends on values has effects, or depends on the code round it"

_library = torch.library.Library("stepfold", "FRAGMENT")
_library.define("sealed(Tensor ticket, str form, Tensor[] tensors) -> Tensor[]")
_library.impl("sealed", lambda ticket, *rest: lender_of(ticket).run(*rest), "CompositeExplicitAutograd")


class Sealer:
    """Makes the calls of the stages inside one recorded call. It finds the layers to seal, or seals those found."""

    def __init__(self, recorder: Recorder, tickets: Tickets, guards: Guards | None, kinds: Collection[type]) -> None:
        self._recorder, self._tickets, self._guards, self.kinds = recorder, tickets, guards, kinds
        self._switches = switches()
        self.depth = 0  # calls that it is inside
        self._found: set[type] = set()
        self._claimed = 0  # the recorder's branches that lie in those

    def call(self, name: str, module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        start = self._recorder.length
        try:
            self.depth += 1
            value = self._call(module, function, args, kwargs)
        finally:
            self.depth -= 1
        if self._recorder.speculates and not self.depth:
            note_span(self._recorder, name, module, start, (args, kwargs), value)
        return value

    def _call(self, module: nn.Module, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        if recorder.busy or recorder.fault:
            return function(*args, **kwargs)
        if type(module) in self.kinds:
            return self._seal(module, function, args, kwargs)
        unclaimed = recorder.branches - self._claimed
        value = function(*args, **kwargs)
        if recorder.branches - self._claimed > unclaimed:
            with recorder.aside():
                if _describe(args, kwargs, value):
                    self._found.add(type(module))
                    self._claimed = recorder.branches - unclaimed
        return value

    def find(self, module: nn.Module) -> set[type]:
        """Return the classes whose sealing would take all the branches out of the call, if that is worth it."""
        if not self._found or self._claimed < self._recorder.branches:
            return set()
        inside = {item for layer in module.modules() if type(layer) in self._found for item in layer.parameters()}
        sizes = [sum(map(Tensor.numel, parameters)) for parameters in (inside, module.parameters())]
        return self._found if sizes[0] <= _MOST_SEALED * sizes[1] else set()

    def _seal(self, module: nn.Module, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        with recorder.aside():
            call, own = Call(args, kwargs), [*module.parameters(), *module.buffers()]
            if not (_is_simple(call) and self._is_settled(module, own)):
                recorder.give_up(UNSEALED)
            else:
                ticket = self._tickets.get(id(module), partial(_Sealed, module, function, call.tensors[0].device))
                form, sealed = repr((call.skeleton, call.numbers)), lender_of(ticket)
                # Weights that a hook outside the layer has fetched are passed in with its arguments.
                swapped = set(map(id, recorder.swaps.subjects.values()))
                lent = [weight for weight in own if id(weight) in swapped]
                given = [*call.tensors, *(as_class(Tensor, leaf) for weight in lent for leaf in leaves(weight))]
        if recorder.fault:
            return function(*args, **kwargs)
        try:
            sealed.watched = call, lent
            with recorder.hooks.lifted():
                tensors = torch.ops.stepfold.sealed(ticket, form, given)
        finally:
            value, sealed.watched, sealed.value = sealed.value, None, None
        if not tensors:
            recorder.give_up(UNSEALED)
            return value
        return rebuild_result(sealed.forms[form].skeleton, (), tensors, call)

    def _is_settled(self, module: nn.Module, own: list[Tensor]) -> bool:
        """Tell whether the layer would run in the same way from outside the call."""
        prefetches = any(getattr(hook, "next_group", None) for _, hook in _hooks(module))
        if prefetches or any_autocast() or switches() != self._switches or self._guards is None:
            return False
        with self._recorder.swaps.lifted(), self._recorder.hooks.lifted():
            return self._guards.hold() and all(map(is_, own, (*module.parameters(), *module.buffers())))


@dataclass(frozen=True)
class _Form:
    """One way in which a sealed layer is called."""

    outline: Call
    orders: list[list[int]]  # of each argument's strides, since a graph promises none and the code may take views
    lent: list[tuple[Tensor, Rebuild | None]]
    skeleton: Any
    results: Any


class _Sealed(Lender):
    """A sealed layer. It lends nothing, and has a ticket only so that a graph can name it."""

    def __init__(self, module: nn.Module, function: Callable[..., Any], device: torch.device) -> None:
        super().__init__(device)
        self._module, self._function, self.forms = module, function, dict[str, _Form]()
        self.watched: tuple[Call, list[Tensor]] | None = None  # while it is being recorded
        self.value: Any = None

    def look(self) -> tuple[Sequence[Tensor], Hashable]:
        return (), None

    def run(self, name: str, tensors: Sequence[Tensor]) -> list[Tensor]:
        with leaving_no_trace(_hooks(self._module)), standing_aside(), with_subclasses():
            return self._run_watched(name, *self.watched) if self.watched else self._run(self.forms[name], tensors)

    def _run(self, form: _Form, tensors: Sequence[Tensor]) -> list[Tensor]:
        given, swaps = iter(tensors), Swaps()
        arguments = [_in_order(next(given), order) for order in form.orders]
        args, kwargs = rebuild_arguments(form.outline, arguments, form.outline.numbers)
        try:
            for weight, rebuild in form.lent:
                swaps.add(contents_swap(weight, rebuild(given) if rebuild else next(given)))
            found = _describe(args, kwargs, self._function(*args, **kwargs), form.results)
        finally:
            swaps.undo()
        if not found or found[1:] != (form.skeleton, form.results):
            raise StageError("a layer whose control flow depends on values has given another kind of result")
        return found[0]

    def _run_watched(self, name: str, call: Call, lent: list[Tensor]) -> list[Tensor]:
        """Return no tensors if the layer is unfit."""
        with _Effects() as effects, contextlib.nullcontext() if torch.is_inference_mode_enabled() else with_autograd():
            self.value = self._function(*call.args, **call.kwargs)
        if effects.seen or call.edited() or not (found := _describe(call.args, call.kwargs, self.value)):
            return []
        outline = Call(*rebuild_arguments(call, [torch.empty(0) for _ in call.tensors], call.numbers))
        orders = [sorted(range(tensor.ndim), key=tensor.stride, reverse=True) for tensor in call.tensors]
        weights = [(weight, rebuilder(weight) if is_wrapper(weight) else None) for weight in lent]
        self.forms[name] = _Form(outline, orders, weights, *found[1:])
        return found[0]


class _Effects(TorchDispatchMode):
    """Notices a random draw, or a write to memory that is older than the block."""

    def __init__(self) -> None:
        super().__init__()
        self.seen, self._made = False, set[int]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, Operation):
            self.seen = True
            return op(*args, **kwargs)
        written = _tensors([args[i] if i < len(args) else kwargs[name] for i, name in facts(op).writes])
        self.seen |= facts(op).random or facts(op).collective or not self._made.issuperset(map(storage_id_of, written))
        value, given = op(*args, **kwargs), _tensors((args, kwargs))
        self._made.update(storage_id_of(item) for item in _tensors(value) if not aliases(item, given))
        return value


def _describe(args: Any, kwargs: Any, value: Any, like: Any = None) -> tuple[list[Tensor], Any, Any] | None:
    """Return a result's tensors, its skeleton, and for each tensor its type and an input with its shape."""
    try:
        result = Result(value, call := Call(args, kwargs))
    except StageError:
        return None
    shapes = [tensor.shape for tensor in call.tensors]
    if not (_is_simple(call) and result.tensors) or any(aliases(t, call.tensors) for t in result.tensors):
        return None
    if not all(is_plain(tensor) and tensor.shape in shapes for tensor in result.tensors):
        return None
    found = [(shapes.index(tensor.shape), tensor.dtype) for tensor in result.tensors]
    fits = like and [(shapes[i], dtype) for i, dtype in like] == [(t.shape, t.dtype) for t in result.tensors]
    return result.tensors, result.skeleton, like if fits else found


def _is_simple(call: Call) -> bool:
    return bool(call.tensors) and not (call.objects or call.generators) and all(map(is_plain, call.tensors))


def _in_order(tensor: Tensor, order: list[int]) -> Tensor:
    return tensor.permute(order).contiguous().permute([order.index(i) for i in range(len(order))])


def _tensors(tree: Any) -> list[Tensor]:
    return [item for item in tree_leaves(tree) if isinstance(item, Tensor) and is_plain(item)]


def _hooks(module: nn.Module) -> list[tuple[nn.Module, Any]]:
    return [(layer, hook) for layer in module.modules() for hook in weight_hooks(layer)]
