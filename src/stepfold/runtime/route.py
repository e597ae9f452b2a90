"""How calls of one exact shape are answered: which plan runs, and how its tensors become the original's result."""

import math
import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stepfold.backends.base import Engine
from stepfold.base.accuracy import all_finite
from stepfold.base.calls import Call, Result, rebuild_result
from stepfold.engines.plan import PATIENCE, Plan
from stepfold.passes.split import Part
from stepfold.runtime import readback
from stepfold.runtime.memo import Memo


class Route:
    def __init__(self, plan: Plan, sizes: dict[str, int], original: Result) -> None:
        self.plan, self.sizes = plan, sizes
        self.work = plan.work(sizes)
        self.flops: dict[Part, int] = {}  # counted when a trial is considered
        self.checked: Hashable = None  # the weights with which it last matched the original
        # Looking for overflow makes the host wait, and torch's own GPU kernels overflow only where the original does.
        own = plan.choices[plan.step].backend in ("torch", "inductor") and any(
            map(readback.is_remote, original.tensors)
        )
        self.finite = not own and all_finite(original.tensors)
        self._skeleton, self._edits = original.skeleton, original.edits
        self._strides = [torch.empty_like(tensor, device="meta").stride() for tensor in original.tensors]
        first: dict[int, int] = {}
        self._first = [first.setdefault(id(tensor), i) for i, tensor in enumerate(original.tensors)]
        self._shapes = [tensor.shape for tensor in original.tensors]

    def result(self, tensors: Sequence[Tensor], call: Call, *, edit_arguments: bool) -> Any:
        """Copy an engine's tensors into ones that the caller owns, laid out and wrapped as the original's are."""
        owned: list[Tensor] = []
        for tensor, first, shape, strides in zip(tensors, self._first, self._shapes, self._strides, strict=True):
            if first < len(owned):  # The original gives one tensor twice.
                owned.append(owned[first])
            else:  # A shape can differ from the checked one only if it depends on the data.
                owned.append(
                    tensor.new_empty_strided(shape, strides).copy_(tensor) if tensor.shape == shape else tensor.clone()
                )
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
        self._remote: list[str] = []  # inputs whose values the host does not know yet
        self._started: Sequence[Tensor] | None = None
        for name in self.route.plan.reads:
            kind, _, index = name.partition("_")
            if kind == "size":
                self._values[name] = torch.empty(self.route.sizes[name], dtype=torch.int32, device="cpu")
                self._keys[name] = self.route.sizes[name]
            elif kind != "input":
                self._values[name], self._keys[name] = number_tensor(self.numbers[name]), repr(self.numbers[name])
            else:
                self._values[name] = tensor = self.call.tensors[int(index)]
                if readback.is_remote(tensor):
                    self._remote.append(name)
                else:
                    self._keys[name] = self.call.digest(int(index))

    def outputs(self, *, recall: bool = True) -> Sequence[Tensor]:
        """Run the parts whose inputs have new values. Unless `recall`, the step runs whatever its inputs."""
        plan = self.route.plan
        if self._started is not None:
            return self._started
        with torch.set_grad_enabled(False), torch._C._DisableAutocast():  # The graph has its casts written out.
            if plan.step.random or "reuse" in plan.options.skip or (self._remote and plan.patience <= 0):
                return self._run_on_guesses() or self._run_parts()
            whole = self._key(plan.step, plan.reads)
            if recall and (kept := self.memos["step"].get(whole)) is not None:
                self.skipped_work, self.reused, plan.patience = sum(self.route.work), True, PATIENCE
                return kept
            plan.patience -= 1
            values = self._run_parts()
        self.memos["step"].put(whole, values, self.call.tensors, plan.kept_bytes)
        return values

    def start_on_guesses(self) -> bool:
        """Queue the step now if no other part has to run, and tell whether `outputs` is then settled."""
        with torch.set_grad_enabled(False), torch._C._DisableAutocast():
            self._started = self._run_on_guesses()
        return self._started is not None

    def _run_parts(self, guessed: Mapping[Part, Sequence[Tensor] | None] | None = None) -> Sequence[Tensor]:
        plan, self.skipped_work = self.route.plan, 0
        for part, engine, amount in zip(plan.parts[:-1], self.engines, self.route.work, strict=False):
            key = None if guessed and part in guessed else self._key(part, part.reads)
            values = guessed[part] if guessed and key is None else self.memos[part.name].get(key)
            if values is None:
                values = self._run(part, engine)
                self.memos[part.name].put(key, values, self.call.tensors, plan.kept_bytes)
            else:
                self.skipped_work += amount
            self._values.update(zip(part.gives, values, strict=True))
        return self._run(plan.step, self.engines[-1])

    def _run_on_guesses(self) -> Sequence[Tensor] | None:
        """Queue the step as if conditioning on a GPU were unchanged, then confirm that. See `readback`."""
        plan, exact = self.route.plan, self._keys
        waiting = [part for part in plan.parts[:-1] if any(name in self._remote for name in part.reads)]
        guesses = {
            name: readback.guess(self._values[name]) for part in waiting for name in part.reads if name in self._remote
        }
        # A guess is only ever used to find kept values, never to file new ones.
        keys = {part: (part, *map((exact | guesses).get, part.reads)) for part in waiting}
        kept = {part: self.memos[part.name].get(key) for part, key in keys.items()}
        if not waiting or plan.step.random or None in kept.values():
            return None
        copies = {name: readback.Readback(self._values[name]) for name in guesses}
        values = self._run_parts(kept)
        exact |= {name: copy.digest() for name, copy in copies.items()}
        return values if all(exact[name] == value for name, value in guesses.items()) else None

    def _key(self, part: Part, names: Sequence[str]) -> Hashable:
        for name in self._remote:
            if name in names and name not in self._keys:
                self._keys[name] = readback.read_now(self._values[name])
        return part, *map(self._keys.__getitem__, names)

    def inputs(self, part: Part) -> list[Tensor]:
        return [self._values[name] for name in part.reads]

    def _run(self, part: Part, engine: Engine) -> Sequence[Tensor]:
        start = time.perf_counter()
        values = engine(*self.inputs(part))
        choice = self.route.plan.choices[part]
        choice.count(math.inf if self._remote else time.perf_counter() - start)
        return values


def number_tensor(value: float) -> Tensor:
    return torch.scalar_tensor(value, dtype=torch.float64, device="cpu")
