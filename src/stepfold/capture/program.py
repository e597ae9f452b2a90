"""Make a functional graph from a recording. In-place operations become new values, which views are taken from again."""

import base64
import json
import math
import operator
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch.fx import Graph, Node

from stepfold.base.tensors import memory
from stepfold.base.torch_private import schema
from stepfold.capture.operations import facts, functional
from stepfold.capture.pattern import Pattern, Size, with_sizes
from stepfold.capture.recording import Recording, Scalar, Slot, Step
from stepfold.errors import StageError
from stepfold.graph import Spec, add_placeholder, aten, literal, prune, spec, symbolic
from stepfold.graph.guards import guard
from stepfold.graph.loans import borrowed

_CPU = torch.device("cpu")
_RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "alias", "detach", "_unsafe_view")
_READS = "item tolist __bool__ __float__ __int__ __index__ _local_scalar_dense.default".split()
_SCATTERS = {aten.slice.Tensor: aten.slice_scatter.default, aten.select.int: aten.select_scatter.default}


def to_graph(recording: Recording, pattern: Pattern, scalars: Sequence[float]) -> Graph:
    """What the pattern names is an input. After the call's tensors come its state, then its noise."""
    return _Builder(recording, pattern, scalars).graph


class _Builder:
    def __init__(self, recording: Recording, pattern: Pattern, scalars: Sequence[float]) -> None:
        self.graph, self._roots, self._pattern, self._scalars = Graph(), recording.roots, pattern, scalars
        self._nodes: dict[int, Node] = {}
        self._placeholders: dict[str, Node] = {}
        self._views: dict[int, tuple[Step, int]] = {}
        self._writes, self._taken = Counter[int](), Counter[int]()  # by root; and as each view last saw them
        self._inputs = sum(step.op == "input" for step in recording.steps)
        self._start = self.graph.call_function(operator.pos, (0,))  # Placeholders go before it.
        self._varying, self._reads = set[Node](), 0  # the nodes that read more than weights; the host's reads so far
        for step in with_sizes(recording.steps, pattern.sizes):
            if step.told and not self._varying.isdisjoint(map(self._value, step.reads)):
                self._assume(step)
            self._reads += step.tells
            if step.written is not None:
                self._write(step.written, self._edited(step))
            elif step.outputs or not (step.tells or schema(step.op).returns):
                self._add(step)
        self.graph.output(tuple(map(self._value, recording.outputs)))
        prune(self.graph)

    def _assume(self, step: Step) -> None:
        """Emit a guard that the host would learn from this step what it did when it was recorded."""
        name, value, slots = step.op.__name__, json.loads(step.told), list(step.reads)
        seen = self._value(slots[0])
        like = spec(seen)
        flags = Spec(like.shape, torch.bool, like.device)
        if step.op is aten.equal.default:
            if like.shape != spec(other := self._value(slots[1])).shape:
                return
            seen = self._emit(aten.all.default, flags.reshaped(), self._emit(aten.eq.Tensor, flags, seen, other))
        elif step.op is aten._linalg_check_errors.default:
            value = 0
        elif name not in _READS or like.dtype.is_complex:
            raise StageError(f"it uses {step.op}, which gives a value or a size that no guard can confirm")
        elif name == "__bool__":
            seen = self._cast(seen, torch.bool)
        elif name == "__int__":
            seen = self._cast(seen, torch.int64)
        kind = spec(seen)
        dense = torch.tensor(value, dtype=kind.dtype, device=_CPU)
        dense = (dense.expand(kind.shape) if dense.numel() == 1 else dense.reshape(kind.shape)).contiguous()
        known = self._emit(literal, kind, base64.b64encode(memory(dense)).decode(), kind.shape, kind.dtype, kind.device)
        same = self._emit(aten.eq.Tensor, flags.reshaped(*kind.shape), seen, known)
        self._emit(guard, None, self._emit(aten.all.default, flags.reshaped(), same), self._reads)
        if seen is self._nodes[slots[0]] and not kind.dtype.is_floating_point:
            self._nodes[slots[0]] = known  # What follows from it is folded.

    def _add(self, step: Step) -> None:
        for i, node in enumerate(self._source(step) if isinstance(step.op, str) else self._call(step)):
            self._nodes[step.first + i] = node
            if step.bases[i] is not None:
                self._views[step.first + i] = step, i
                self._taken[step.first + i] = self._writes[self._roots[step.first + i]]

    def _source(self, step: Step) -> list[Node]:
        (what,), like, state = step.args, _spec(step.outputs[0]), self._pattern.state
        if step.op == "literal":
            return [self._emit(literal, like, what, like.shape, like.dtype, like.device)]
        if step.op == "borrowed":
            return [self._emit(borrowed, like, self._leaf(what[0]), *what[1:])]
        if step.op == "number":
            return [self._filled(self._leaf(what), like)]
        if step.op == "held" and what not in state:
            return [self._placeholder(f"weight_{what}", like)]
        place = state.index(what) if step.op == "held" else len(state) + what
        return [self._placeholder(f"input_{what if step.op == 'input' else self._inputs + place}", like)]

    def _call(self, step: Step, replaced: Node | None = None) -> list[Any]:
        """Emit an operation. `replaced` takes the place of the tensor that a view is taken from."""
        args, kwargs = step.arguments(lambda item: replaced if replaced and type(item) is Slot else self._leaf(item))
        op = functional(step.op) if facts(step.op).reshapes else step.op
        specs = [layout and _spec(layout) for layout in step.outputs]
        specs = [item and Spec(item.shape, torch.int64, item.device) for item in specs] if replaced else specs
        if step.many:
            whole = self._emit(op, None, *args, **kwargs)
            return [like and self._emit(operator.getitem, like, whole, i) for i, like in enumerate(specs)]
        node = self._operation(step, op, specs[0] if specs else None, args, kwargs)
        return [node] if specs else []

    def _operation(self, step: Step, op: Any, like: Any, args: Any, kwargs: Any) -> Node:
        name, place = facts(op).name, facts(step.op).scalar
        if name == "copy" or (name == "fill" and isinstance(args[1], Node)):
            return self._filled(args[1], like)
        if not (0 <= place < len(args) and type(step.args[place]) is Scalar and isinstance(args[place], Node)):
            return self._emit(op, like, *args, **kwargs)
        if name not in ("add", "sub", "rsub", "mul", "div"):
            return self._filled(args[place], like)
        # Half kernels read a Python number in single precision.
        wide = torch.promote_types(like.dtype, torch.float32) if like.dtype.is_floating_point else like.dtype
        op = getattr(op.overloadpacket, "Tensor_mode" if "rounding_mode" in kwargs else "Tensor")
        kwargs |= {"alpha": args[2]} if len(args) > 2 else {}
        result = like if like.shape else Spec((), wide, like.device)
        return self._cast(self._emit(op, result, args[0], self._cast(args[1], wide), **kwargs), like.dtype)

    def _edited(self, step: Step) -> Node:
        """Return the value that an in-place operation leaves in its tensor."""
        args, kwargs = step.arguments(self._leaf)
        op, like = functional(step.op), spec(self._value(step.written))  # type: ignore[arg-type]
        kwargs.pop(facts(step.op).writes[0][1], None)
        given, dtype = [spec(item) for item in args if isinstance(item, Node) and "spec" in item.meta], like.dtype
        if torch.Tag.pointwise in op.tags and any(item.dtype != dtype for item in given):  # type: ignore[union-attr]
            examples = [_example(item) if isinstance(item, Node) else item for item in args]
            dtype = dtype if type(step.args[-1]) is Scalar else op(*examples, **kwargs).dtype  # type: ignore[misc]
        return self._cast(self._operation(step, op, Spec(like.shape, dtype, like.device), args, kwargs), like.dtype)

    def _write(self, slot: int, value: Node) -> None:
        while slot in self._views:
            step, i = self._views[slot]
            slot = step.bases[i]  # type: ignore[assignment]
            value = self._scatter(step, i, self._value(slot), value)
        self._nodes[slot] = value
        self._writes[slot] += 1

    def _scatter(self, step: Step, i: int, base: Node, value: Node) -> Node:
        """Return a tensor with one of its views replaced."""
        like = spec(base)
        if like.dtype != spec(value).dtype or not (like.static or step.op in _SCATTERS or _reshapes(step)):
            raise StageError(f"it writes through {step.op}, which a graph cannot hold")
        if step.op in _SCATTERS:
            return self._emit(_SCATTERS[step.op], like, base, value, *step.arguments(self._leaf)[0][1:])
        if not _reshapes(step):  # The same view of the elements' numbers says where each goes.
            count = math.prod(like.shape)
            numbers = self._emit(
                aten.arange.default, Spec((count,), torch.int64, like.device), count, device=like.device
            )
            places = self._call(step, self._reshaped(numbers, like.shape))[i]
            value = self._emit(
                aten.index_put.default, like.reshaped(count), self._reshaped(base, [count]), [places], value
            )
        return self._reshaped(value, like.shape)

    def _value(self, slot: int) -> Node:
        if slot in self._views and self._taken[slot] != self._writes[self._roots[slot]]:
            self._add(self._views[slot][0])
        return self._nodes[slot]

    def _leaf(self, item: Any) -> Any:
        if type(item) is Slot:
            return self._value(item.tensor)
        if type(item) is Size:
            carrier = self._placeholder(item.name, Spec((item.name,), torch.int32, _CPU))
            return self._emit(symbolic, None, item.name, (item.name,), carrier)
        name = self._pattern.scalars[item.place]
        return (
            self._placeholder(name, Spec((), torch.float64, _CPU)) if type(name) is str else self._scalars[item.place]
        )

    def _placeholder(self, name: str, like: Spec) -> Node:
        if name not in self._placeholders:
            with self.graph.inserting_before(self._start):
                self._placeholders[name] = add_placeholder(self.graph, name, like)
            self._varying.update([] if name.startswith("weight") else [self._placeholders[name]])
        return self._placeholders[name]

    def _filled(self, value: Any, like: Spec) -> Node:
        """Return a number or a tensor, converted and broadcast."""
        settings = {"dtype": like.dtype, "device": like.device}
        if not isinstance(value, Node):
            return self._emit(aten.full.default, like, self._sizes(like.shape), value, **settings)
        value = self._emit(aten._to_copy.default, like.reshaped(*spec(value).shape), value, **settings)
        return self._emit(aten.expand.default, like, value, self._sizes(like.shape))

    def _reshaped(self, node: Node, shape: Sequence[Any]) -> Node:
        return self._emit(aten.reshape.default, spec(node).reshaped(*shape), node, self._sizes(shape))

    def _sizes(self, shape: Sequence[Any]) -> list[Any]:
        return [self._leaf(Size(size)) if isinstance(size, str) else size for size in shape]

    def _cast(self, node: Node, dtype: torch.dtype) -> Node:
        like = Spec(spec(node).shape, dtype, spec(node).device)
        return node if like == spec(node) else self._emit(aten._to_copy.default, like, node, dtype=dtype)

    def _emit(self, op: Any, like: Spec | None, /, *args: Any, **kwargs: Any) -> Node:
        node = self.graph.call_function(op, args, kwargs)
        if not self._varying.isdisjoint(node.all_input_nodes):
            self._varying.add(node)
        if like is not None:
            node.meta["spec"] = like
        return node


@lru_cache(maxsize=4096)
def _spec(layout: Any) -> Spec:
    return Spec(
        tuple([size.name if type(size) is Size else size for size in layout.shape]), layout.dtype, layout.device
    )


def _reshapes(step: Step) -> bool:
    return facts(step.op).name.removesuffix("_") in _RESHAPES


def _example(node: Node) -> torch.Tensor:
    """Return a tensor that is promoted as the node's value is."""
    return torch.ones((1,) * len(spec(node).shape), dtype=spec(node).dtype, device=_CPU)
