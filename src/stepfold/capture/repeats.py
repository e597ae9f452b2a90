"""Trace a call that a loop repeats only once. Tracing an operation takes a hundred times as long as copying its node.

The first call of each kind is traced between two marks. A later one leaves a third, which `expand` replaces with a copy
of the nodes between the two.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from stepfold.base.calls import Call, Result, rebuild_arguments, rebuild_result
from stepfold.capture.observe import autocast_state
from stepfold.errors import StageError
from stepfold.graph import calls, has_effect, prune, substitute
from stepfold.passes.simplify import is_identity
from stepfold.watch import Snapshot
from stepfold.watch.walk import Transparent

_library = torch.library.Library("stepfold_repeats", "DEF")


def _mark(name: str) -> Any:
    """Define an operation that gives tensors like its `values`. It is only ever traced."""
    _library.define(f"{name}(Tensor[] values, Tensor[] inputs) -> Tensor[]")
    torch.library.register_fake(
        f"stepfold_repeats::{name}", lambda values, _: list(map(torch.empty_like, values)), lib=_library
    )
    return getattr(torch.ops.stepfold_repeats, name).default


_enter, _leave, _again = map(_mark, ("enter", "leave", "again"))


class Repeats:
    """The first calls in one trace of a module. They stand for later ones until anything in the module changes."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._state: Snapshot | None = None
        self._firsts: dict[Hashable, tuple[Any, list[Tensor]]] = {}
        self._inside = False

    def follow(self, owner: nn.Module, method: str, function: Callable[..., Any]) -> None:
        """Make `function` the owner's method, and trace it once for each kind of call."""
        vars(owner)[method] = _Followed(self, function)

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            call = None if self._inside else Call(args, kwargs)
        except StageError:
            call = None
        if call is None or not call.tensors or call.containers[1:]:  # The callee could edit a list or a dict.
            return function(*args, **kwargs)
        if self._state is None or not self._state.is_current():
            self._state, self._firsts = Snapshot(self._module, "", ()), {}
        kinds = [(str(tensor.shape), tensor.dtype, tensor.device) for tensor in call.tensors]
        key = id(function), call.skeleton, *call.numbers, *kinds, autocast_state()
        if key in self._firsts:
            skeleton, outputs = self._firsts[key]
            return rebuild_result(skeleton, (), _again(outputs, call.tensors), call)

        inputs = _enter(call.tensors, [])
        inner = Call(*rebuild_arguments(call, inputs, call.numbers))
        self._inside = True
        try:
            result = Result(function(*inner.args, **inner.kwargs), inner)
        finally:
            self._inside = False
        self._firsts[key] = result.skeleton, (outputs := _leave(result.tensors, inputs))
        return rebuild_result(result.skeleton, (), [tensor.clone() for tensor in outputs], call)


class _Followed(Transparent):
    def __init__(self, repeats: Repeats, function: Callable[..., Any]) -> None:
        self.replaced, self._repeats, self._function = None, repeats, function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._repeats.call(self._function, args, kwargs)


def expand(graph: Graph) -> None:
    """Write out every repeated call, and remove the marks. What does not read a changed input is shared, not copied."""
    marks: list[Any] = [node for node in graph.nodes if calls(node, _enter, _leave, _again)]
    entered = {node: list(map(_unchanged, node.args[1])) for node in marks if node.target is _leave}
    firsts = {leave: _maker(inputs, _enter) for leave, inputs in entered.items()}
    for again in (node for node in marks if node.target is _again):
        leave = _maker(again.args[0], _leave)
        enter, node = firsts[leave], firsts[leave].next
        triples = zip(entered[leave], enter.args[0], again.args[1], strict=True)
        twins = {inside: given for inside, first, given in triples if given is not first}
        with graph.inserting_before(again):
            while node is not leave:
                if has_effect(node) or not twins.keys().isdisjoint(node.all_input_nodes):
                    twins[node] = graph.node_copy(node, lambda item, twins=twins: twins.get(item, item))  # type: ignore[misc]
                node = node.next
        _bypass(again, [twins.get(item, item) for item in leave.args[0]])
    for node in reversed([node for node in marks if node.target is not _again]):
        _bypass(node, node.args[0])
    prune(graph)


def _unchanged(node: Any) -> Node:
    """A call that returns its own argument, as `to` may, becomes that argument's node. Go back to the first."""
    return _unchanged(node.args[0]) if is_identity(node) else node


def _maker(items: Sequence[Any], target: Any) -> Any:
    if not items or not all(calls(item, operator.getitem) and calls(item.args[0], target) for item in items):
        raise StageError("one of its submodules edits an input in place, or returns no tensor")
    return items[0].args[0]


def _bypass(mark: Node, values: Sequence[Node]) -> None:
    for item in list(mark.users):
        substitute(item, values[item.args[1]])  # type: ignore[index]
    mark.graph.erase_node(mark)
