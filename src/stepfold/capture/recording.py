"""One real call, as the list of tensor operations that it made.

Tensors are numbered in the order in which they appear. A step is an operation, or a source of a tensor:

- `input`: one of the call's
- `held`: one that existed before the call, such as a weight
- `borrowed`: one that an offloader lends
- `noise`: a random draw
- `literal`, `number`: one that the code spelled out, with several elements or with one
"""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from operator import eq
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfold.base.machine import collector_paused
from stepfold.base.tensors import text_digest
from stepfold.base.torch_private import inference_mode, without_autocast, without_subclasses
from stepfold.capture.operations import is_heavy
from stepfold.graph import literal
from stepfold.graph.exchanges import exchange
from stepfold.graph.loans import borrowed


class Slot(NamedTuple):
    """Among a step's arguments: a tensor."""

    tensor: int


class Scalar(NamedTuple):
    """Among a step's arguments: a Python number that a graph could take as an input. Its value is kept apart."""

    place: int
    kind: type


class Exact(NamedTuple):
    """Among a step's arguments: a float or a bool, as text, so that 1.0 is not 1 and NaN equals itself."""

    text: str

    @property
    def value(self) -> Any:
        if self.text in ("True", "False"):
            return self.text == "True"
        return complex(self.text) if "j" in self.text else float(self.text)


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return _layout(tensor.size(), tensor.stride(), tensor.dtype, tensor.device)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


@lru_cache(maxsize=4096)  # Recordings share equal ones, which leaves the garbage collector fewer objects to visit.
def _layout(shape: torch.Size, *rest: Any) -> Layout:
    return Layout(tuple(shape), *rest)


class Step(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    setting: Any  # what else decides its kernel or its size
    first: int = 0  # the number of its first new tensor
    outputs: tuple[Layout | None, ...] = ()
    many: bool = False  # it returns a sequence
    bases: tuple[int | None, ...] = ()  # for each output, the tensor that it is a view of
    written: int | None = None  # the tensor that it edits in place
    tells: bool = False  # the host learns a value from it, or a size that depends on values
    told: str = ""  # that value, as JSON, if the recording stands only for calls that learn the same

    @property
    def reads(self) -> Iterator[int]:
        return _slots((self.args, self.kwargs))

    @property
    def changes(self) -> Sequence[int]:
        """The tensors that it makes, or the one that it edits."""
        return range(self.first, self.first + len(self.outputs)) if self.written is None else [self.written]

    def arguments(self, leaf: Callable[[Slot | Scalar], Any]) -> tuple[Any, dict[str, Any]]:
        return _decode(self.args, leaf), dict(_decode(self.kwargs, leaf))


class Span(NamedTuple):
    """The steps of a whole loop that are one call of a network. A tensor that no step reads has no number."""

    module: str
    steps: range
    skeleton: Any
    inputs: tuple[int | None, ...]
    numbers: tuple[float, ...]
    outputs: tuple[int | None, ...]


class Values(NamedTuple):
    """What one call puts into a recording's steps."""

    input: Sequence[Tensor]
    held: Sequence[Tensor]
    noise: Sequence[Tensor]
    scalars: Sequence[float]
    spans: Sequence[Span] = ()


@dataclass(frozen=True, eq=False)
class Recording:
    steps: tuple[Step, ...]
    roots: tuple[int, ...]  # for each tensor, the one whose memory it uses
    outputs: tuple[int, ...]  # the result's tensors, then any others that outlive the call

    @cached_property
    def key(self) -> str:
        return text_digest(self.steps, self.outputs)

    @cached_property
    def layouts(self) -> list[Any]:
        return [layout for step in self.steps for layout in step.outputs]

    @cached_property
    def telling(self) -> frozenset[int]:
        """The steps that must run for the host to learn what it does."""
        found, needed = set(), set[int]()
        for i, step in reversed(list(enumerate(self.steps))):
            if step.tells or (needed and any(self.roots[slot] in needed for slot in step.changes)):
                found.add(i)
                needed.update(self.roots[slot] for slot in step.reads)
        return frozenset(found)

    @cached_property
    def deciding_bytes(self) -> int | None:
        """The size of the weights that those steps read, or None if no layer is among them."""
        steps = [self.steps[i] for i in self.telling]
        weights = [self.layouts[step.first] for step in steps if step.op in ("held", "borrowed")]
        size = sum(math.prod(layout.shape) * layout.dtype.itemsize for layout in weights)
        return size if any(is_heavy(step.op) for step in steps) else None

    @cached_property
    def is_frugal(self) -> bool:
        """Tell whether it reads borrowed weights, or ones that look packed."""
        held = (self.layouts[step.first].dtype for step in self.steps if step.op == "held")
        packed = any(dtype.itemsize == 1 and dtype is not torch.bool for dtype in held)
        return packed or any(step.op == "borrowed" for step in self.steps)

    @cached_property
    def seals(self) -> bool:
        """Tell whether it calls back into the model. See `runtime.sealing`."""
        return any(getattr(step.op, "namespace", "") == "stepfold" for step in self.steps)

    @cached_property
    def exchanges(self) -> bool:
        """Tell whether other ranks take part. See `graph.exchanges`."""
        return any(step.op is exchange for step in self.steps)

    @cached_property
    def _last_reads(self) -> dict[int, int]:
        return {slot: i for i, step in enumerate(self.steps) for slot in step.reads}

    @cached_property
    def inputs(self) -> list[Any]:
        return [step.outputs[0][:2] for step in self.steps if step.op == "input"]  # type: ignore[index]

    @property
    def outline(self) -> str:
        """What recordings that differ only in their sizes have in common."""
        return self._outline[0]

    @property
    def sizes(self) -> tuple[int, ...]:
        return self._outline[1]

    @cached_property
    def _outline(self) -> tuple[str, tuple[int, ...]]:
        sizes: list[int] = []
        with collector_paused():
            return text_digest(map_sizes(self.steps, sizes.append), self.outputs), tuple(sizes)

    def tells(self, values: Values, learnt: Sequence[str]) -> bool:
        """Tell whether the host would learn these things on a call. Past a difference, the steps might not even run."""
        results = self.run(values, {}, (), sorted(self.telling))
        try:
            return all(map(eq, learnt, (told(value) for step, value in results if step.tells)))
        except (RuntimeError, IndexError):  # The Python will run, and meet the same error where it can catch it.
            return False

    def replay(self, values: Values, keep: Collection[int]) -> dict[int, Tensor]:
        """Do the original's arithmetic again, and return the tensors in `keep` by number."""
        tensors: dict[int, Tensor] = {}
        deque(self.run(values, tensors, keep, range(len(self.steps))), 0)
        return tensors

    def run(
        self, values: Values, tensors: dict[int, Tensor], keep: Collection[int], places: Iterable[int]
    ) -> Iterator[tuple[Step, Any]]:
        """Take some of the steps. `tensors` has those that earlier ones made, until their last use or if in `keep`."""

        def leaf(item: Slot | Scalar) -> Any:
            return tensors[item.tensor] if isinstance(item, Slot) else values.scalars[item.place]

        for i in places:
            step = self.steps[i]
            if step.op == "borrowed" and step.first not in self._last_reads and step.first not in keep:
                continue
            args, kwargs = step.arguments(leaf)
            with inference_mode(True), without_autocast(), without_subclasses():  # The casts are among the steps.
                value = _source(step, args[0], values) if isinstance(step.op, str) else step.op(*args, **kwargs)
            if step.outputs:
                tensors.update(enumerate(value if step.many else [value], step.first))
            for slot in step.reads:
                if self._last_reads[slot] == i and slot not in keep:
                    tensors.pop(slot, None)
            yield step, value


def varying(steps: Iterable[Step], roots: Sequence[int], state: Collection[int] = ()) -> set[int]:
    """Return the memory that an argument, a random draw or one of these held tensors has gone into."""
    root, found = roots.__getitem__, set[int]()
    for step in steps:
        is_source = step.op in ("input", "noise") or (step.op == "held" and step.args[0] in state)
        if is_source or not found.isdisjoint(map(root, step.reads)):
            found.update(map(root, step.changes))
    return found


def map_sizes(steps: Sequence[Step], function: Callable[[int], Any]) -> list[Step]:
    """Sizes of 0 and 1 broadcast and vanish in their own ways, so they are never dynamic. Nor are the weights'."""

    def visit(value: Any) -> Any:
        if type(value) is int:
            return function(value) if value > 1 else value
        if type(value) is Layout:
            return Layout(visit(value.shape), (), value.dtype, value.device)
        return tuple([visit(item) for item in value]) if type(value) is tuple else value

    def resized(step: Step) -> Step:
        return step._replace(args=step.args if type(step.op) is str else visit(step.args), outputs=visit(step.outputs))

    return [step if step.op in ("held", "literal", "borrowed") else resized(step) for step in steps]


def _source(step: Step, what: Any, values: Values) -> Tensor:
    if step.op in Values._fields:
        return getattr(values, step.op)[what]
    if step.op == "borrowed":
        return borrowed(*what)
    shape, _, dtype, device = step.outputs[0]  # type: ignore[misc]
    return (
        literal(what, shape, dtype, device)
        if step.op == "literal"
        else torch.full(shape, what, dtype=dtype, device=device)
    )


def told(value: Any) -> str:
    """Describe what the host learns from a step's result: a value, or the shapes of tensors."""
    items = value if isinstance(value, (list, tuple)) else [value]
    return text_digest([item.shape if isinstance(item, Tensor) else item for item in items])


def _slots(value: tuple[Any, ...]) -> Iterator[int]:
    for item in value:
        if type(item) is Slot:
            yield item.tensor
        elif type(item) is tuple:
            yield from _slots(item)


def _decode(value: Any, leaf: Callable[[Any], Any]) -> Any:
    kind = type(value)
    if kind is tuple:
        return tuple([_decode(item, leaf) for item in value])
    return value.value if kind is Exact else leaf(value) if isinstance(value, tuple) else value
