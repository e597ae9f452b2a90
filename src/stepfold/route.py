"""How calls of one exact shape are answered: which plan runs, and how its tensors become the original's result."""

import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stepfold.accuracy import all_finite
from stepfold.backends.base import Engine
from stepfold.calls import Call, Result, rebuild_result
from stepfold.memo import Memo
from stepfold.passes.split import Part
from stepfold.plan import Plan


class Route:
    def __init__(self, plan: Plan, sizes: dict[str, int], original: Result) -> None:
        self.plan, self.sizes = plan, sizes
        self.work = plan.work(sizes)
        self.flops: dict[Part, int] = {}  # counted when a trial is considered
        self.checked: Hashable = None  # the weights with which it last matched the original
        self.finite = all_finite(original.tensors)
        self._skeleton, self._edits = original.skeleton, original.edits
        self._strides = [torch.empty_like(tensor, device="meta").stride() for tensor in original.tensors]
        self._shapes = [tensor.shape for tensor in original.tensors]

    def result(self, tensors: Sequence[Tensor], call: Call, *, edit_arguments: bool) -> Any:
        """Copy an engine's tensors into ones that the caller owns, laid out and wrapped as the original's are."""
        owned = [
            # A shape can differ from the checked one only if it depends on the data.
            tensor.new_empty_strided(shape, strides).copy_(tensor) if tensor.shape == shape else tensor.clone()
            for tensor, shape, strides in zip(tensors, self._shapes, self._strides, strict=True)
        ]
        return rebuild_result(self._skeleton, self._edits if edit_arguments else (), owned, call)


@dataclass
class Run:
    """One call on its way through a route's engines. It needs no lock, whatever happens to the stage meanwhile."""

    route: Route
    engines: list[Engine]
    memos: Mapping[str, Memo]
    call: Call
    numbers: Mapping[str, float]
    skipped_work: int = 0
    reused: bool = False

    def __post_init__(self) -> None:
        self._values: dict[str, Tensor] = {}
        self._keys: dict[str, Hashable] = {}
        for name in self.route.plan.reads:
            kind, _, index = name.partition("_")
            if kind == "input":
                self._values[name], self._keys[name] = self.call.tensors[int(index)], self.call.digests[int(index)]
            elif kind == "size":
                self._values[name] = torch.empty(self.route.sizes[name], dtype=torch.uint8, device="cpu")
                self._keys[name] = self.route.sizes[name]
            else:
                self._values[name] = number_tensor(self.numbers[name])
                self._keys[name] = repr(self.numbers[name])

    def outputs(self, *, recall: bool = True) -> Sequence[Tensor]:
        """Run the parts whose inputs have new values. Unless `recall`, the step runs whatever its inputs."""
        plan = self.route.plan
        whole = (plan.step, *self._keys.values())
        keep = not plan.step.random and "reuse" not in plan.options.skip
        if keep and recall and (kept := self.memos["step"].get(whole)) is not None:
            self.skipped_work, self.reused = sum(self.route.work), True
            return kept
        with torch.no_grad(), torch._C._DisableAutocast():  # The graph has its casts written out.
            for part, engine, amount in zip(plan.parts[:-1], self.engines, self.route.work, strict=False):
                key = (part, *(self._keys[name] for name in part.reads))
                values = self.memos[part.name].get(key)
                if values is None:
                    values = self._run(part, engine)
                    self.memos[part.name].put(key, values, self.call.tensors, plan.kept_bytes)
                else:
                    self.skipped_work += amount
                self._values.update(zip(part.gives, values, strict=True))
            values = self._run(plan.step, self.engines[-1])
        if keep:
            self.memos["step"].put(whole, values, self.call.tensors, plan.kept_bytes)
        return values

    def inputs(self, part: Part) -> list[Tensor]:
        return [self._values[name] for name in part.reads]

    def _run(self, part: Part, engine: Engine) -> Sequence[Tensor]:
        start = time.perf_counter()
        values = engine(*self.inputs(part))
        choice = self.route.plan.choices[part]
        choice.count(time.perf_counter() - start)
        return values


def number_tensor(value: float) -> Tensor:
    return torch.scalar_tensor(value, dtype=torch.float64, device="cpu")
