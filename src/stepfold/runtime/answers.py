"""What a stage's Python did on calls that changed nothing, so that it need not run on the next such call."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfold.base.calls import Call, Result, Skeleton, rebuild_result
from stepfold.base.lru import LRU
from stepfold.capture.guards import Guards
from stepfold.capture.recorder import Recorder
from stepfold.capture.recording import Recording, Values
from stepfold.runtime.run import RouteKey, route_key

# A walk takes longer than a dry run. After this many guards that never held, new ones are taken only now and then.
_MAX_FUTILE, _RETAKE_EVERY = 3, 8


class _Recipe(NamedTuple):
    """How to make one of a result's tensors."""

    base: tuple[str, int] | None  # the input, held tensor or other result whose memory it uses
    layout: tuple[Any, ...]  # its shape and strides; none if it is the base itself
    offset: int = 0


@dataclass(frozen=True)
class Answer:
    route: RouteKey
    values: Values  # with no inputs, and no noise
    draws: Sequence[Callable[[], Tensor]]
    learnt: Sequence[str]  # the values that the code looked at
    skeleton: Skeleton
    edits: Skeleton
    tensors: Sequence[_Recipe]

    def result(self, outputs: Sequence[Tensor], call: Call) -> Any:
        """Copy an engine's tensors into ones that are laid out, share memory and are wrapped as the original's are."""
        if self.skeleton == ("tensor", 0) and not (self.edits or self.tensors[0].base):  # the usual result
            return outputs[0].new_empty_strided(*self.tensors[0].layout).copy_(outputs[0])
        pairs = zip(outputs, self.tensors, strict=False)
        own = [None if item.base else output.new_empty_strided(*item.layout).copy_(output) for output, item in pairs]
        pools: dict[str, Any] = {"input": call.tensors, "held": self.values.held, "own": own}
        for i, (base, layout, offset) in enumerate(self.tensors):
            if base:
                found = pools[base[0]][base[1]]
                own[i] = found.as_strided(*layout, found.storage_offset() + offset) if layout else found
        return rebuild_result(self.skeleton, self.edits, pools["own"], call)


class Answers:
    """An answer is filed under guards that held both before and after its call, which proves that it wrote nothing."""

    def __init__(self) -> None:
        self._filed = LRU[Guards, LRU[Hashable, list[Answer]]](4)
        self.futile = 0  # guards taken in a row, none of which held at the next call

    def find(self, call: Call, key: Hashable) -> Iterator[tuple[Guards, Answer]]:
        """Yield the answers for calls like this one. Their guards are not tested."""
        for guards, answers in self._filed.items():
            # Code can tell when an argument is something that it also holds.
            if (found := answers.get(key)) and not any(guards.reach((*call.tensors, *call.containers))):
                yield from ((guards, answer) for answer in found)

    def holding(self, call: Call) -> list[Guards]:
        """Return the guards that could be this call's and hold now. Forget those that no longer do."""
        related = [guards for guards, _ in self._filed.items() if all(guards.reach(call.objects))]
        for guards in [guards for guards in related if not guards.hold()]:
            self._filed.discard(guards)
            related.remove(guards)
        return related

    def guard(self, recorder: Recorder, roots: list[Any], before: Sequence[Guards]) -> tuple[Guards | None, str | None]:
        """Return guards on all that a call could read, and why its Python will have to run at every call, if so."""
        if recorder.profile.opaque:
            return None, recorder.profile.opaque
        if guards := next((item for item in before if item.cover(recorder.profile) and item.hold()), None):
            self.futile, found = 0, guards.reach_all(recorder.values.held) and all(guards.reach(recorder.generators))
            return guards, guards.opaque or (None if found else "it reaches a tensor or a generator by a hidden way")
        self.futile += 1
        reason = "its state or its settings change at every call" if self.futile > _MAX_FUTILE else None
        if reason and self.futile % _RETAKE_EVERY:
            return None, reason
        self._filed.put(guards := Guards(roots, recorder.profile), LRU(1024))
        return guards, reason

    def add(self, guards: Guards, key: Hashable, recording: Recording, recorder: Recorder, result: Result) -> None:
        call, answers = recorder.call, self._filed.get(guards)
        labelled = any(map(vars, (*call.tensors, *result.tensors))) or any(t.requires_grad for t in result.tensors)
        # Whether the answer fits would be known only after its noise had been drawn, or some of its layers had run.
        unsure = (recorder.draws and (recorder.learnt or call.generators)) or recording.deciding_bytes is not None
        if (
            answers is None
            or labelled
            or unsure
            or any(guards.reach((*call.tensors, *call.containers, *result.containers)))
        ):
            return
        tensors = list(_recipes(recording, recorder, result.tensors))
        values = recorder.values._replace(input=(), noise=())
        route = route_key(recording, values.held)
        answer = Answer(route, values, recorder.draws, recorder.learnt, result.skeleton, result.edits, tensors)
        answers.put(key, [answer, *[item for item in answers.get(key) or () if item.learnt != answer.learnt][:3]])


def _recipes(recording: Recording, recorder: Recorder, tensors: Sequence[Tensor]) -> Iterator[_Recipe]:
    roots = [recording.roots[slot] for slot in recording.outputs]
    bases = {step.first: (step.op, step.args[0]) for step in recording.steps if step.op in ("input", "held")}
    bases |= {roots[i]: ("own", i) for i in recorder.fills if i < len(tensors)}
    pools, first = {"input": recorder.values.input, "held": recorder.values.held, "own": tensors}, dict[int, int]()
    for i, tensor in enumerate(tensors):
        base = ("own", first[id(tensor)]) if first.setdefault(id(tensor), i) < i else bases.get(roots[i])
        found = pools[base[0]][base[1]] if base and base != ("own", i) else None
        if found is tensor:
            yield _Recipe(base, ())
        elif found is not None and found.dtype == tensor.dtype and not (tensor.is_conj() or tensor.is_neg()):
            yield _Recipe(base, (tensor.shape, tensor.stride()), tensor.storage_offset() - found.storage_offset())
        else:
            yield _Recipe(None, (tensor.shape, torch.empty_like(tensor, device="meta").stride()))
