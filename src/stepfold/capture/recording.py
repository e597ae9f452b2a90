"""One real call, as the list of tensor operations that it made.

Tensors are numbered in the order in which they appear. A step is an operation, or a source of a tensor:

- `input`: one of the call's
- `held`: one that existed before the call, such as a weight
- `noise`: a random draw
- `literal`, `number`: one that the code spelled out, with several elements or with one
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfold.base.tensors import text_digest
from stepfold.base.torch_private import without_autocast
from stepfold.graph import literal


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
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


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

    @property
    def reads(self) -> Iterator[int]:
        return _slots((self.args, self.kwargs))

    def arguments(self, leaf: Callable[[Slot | Scalar], Any]) -> tuple[Any, dict[str, Any]]:
        return _decode(self.args, leaf), dict(_decode(self.kwargs, leaf))


class Values(NamedTuple):
    """What one call puts into a recording's steps."""

    input: Sequence[Tensor]
    held: Sequence[Tensor]
    noise: Sequence[Tensor]
    scalars: Sequence[float]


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
            changed = [step.written] if step.written is not None else range(step.first, step.first + len(step.outputs))
            if step.tells or (needed and any(self.roots[slot] in needed for slot in changed)):
                found.add(i)
                needed.update(self.roots[slot] for slot in step.reads)
        return frozenset(found)

    @cached_property
    def _last_reads(self) -> dict[int, int]:
        return {slot: i for i, step in enumerate(self.steps) for slot in step.reads}

    @cached_property
    def inputs(self) -> list[Any]:
        return [step.outputs[0][:2] for step in self.steps if step.op == "input"]  # type: ignore[index]

    def learn(self, values: Values) -> list[str]:
        """Return what the host would learn on a call, if it kept to these steps."""
        return self.replay(values, (), sorted(self.telling))[1]

    def replay(self, values: Values, keep: Collection[int], only: Sequence[int] | None = None) -> tuple[Any, list[Any]]:
        """Do the original's arithmetic again. Return the tensors in `keep` by number, and what the host learns."""
        tensors: dict[int, Tensor] = {}
        learnt = []

        def leaf(item: Slot | Scalar) -> Any:
            return tensors[item.tensor] if isinstance(item, Slot) else values.scalars[item.place]

        with torch.no_grad(), without_autocast():  # The casts are among the steps.
            for i in range(len(self.steps)) if only is None else only:
                step = self.steps[i]
                args, kwargs = step.arguments(leaf)
                if not isinstance(step.op, str):
                    value = step.op(*args, **kwargs)
                elif step.op in Values._fields:
                    value = getattr(values, step.op)[args[0]]
                else:
                    shape, _, dtype, device = self.layouts[step.first]
                    value = literal(args[0], shape, dtype, device) if step.op == "literal" else None
                    value = torch.full(shape, args[0], dtype=dtype, device=device) if value is None else value
                learnt += [told(value)] if step.tells else []
                if step.outputs:
                    tensors.update(enumerate(value if step.many else [value], step.first))
                for slot in step.reads:
                    if self._last_reads[slot] == i and slot not in keep:
                        tensors.pop(slot, None)
        return tensors, learnt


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
