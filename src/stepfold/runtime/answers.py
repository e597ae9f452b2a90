"""What a stage's Python did on calls that changed nothing, so that it need not run on the next such call."""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from operator import is_
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfold.base.calls import Call, Result, Skeleton, rebuild_result
from stepfold.base.lru import LRU
from stepfold.capture import volatile
from stepfold.capture.draws import Draw
from stepfold.capture.guards import Guards
from stepfold.capture.recorder import Recorder
from stepfold.capture.recording import Recording, Values
from stepfold.capture.rewrites import Before
from stepfold.capture.state import Snapshot, State
from stepfold.runtime.run import RouteKey, route_key

# A walk takes longer than a dry run. After this many guards that never held, new ones are taken only now and then.
_MAX_FUTILE, _RETAKE_EVERY = 3, 8
_MAX_BRANCHES = 16


class _Recipe(NamedTuple):
    """How to make one of a result's tensors."""

    base: tuple[str, int] | None  # the input, held tensor, earlier state or other result whose memory it uses
    layout: tuple[Any, ...]  # its shape and strides; none if it is the base itself
    offset: int = 0


class _Writes(NamedTuple):
    """What a call does with the attributes that it writes anew each time. See `capture.state`."""

    state: State
    reads: Sequence[tuple[int, int]]  # each held tensor that is one of the state's, and which
    places: Sequence[int]  # those that it writes
    queues: Sequence[int]  # those that it edits where they lie
    tensors: int  # in the state, whose recipes come last


@dataclass(frozen=True)
class Answer:
    route: RouteKey
    values: Values  # with no inputs, and no noise
    draws: Sequence[Draw]
    learnt: Sequence[str]  # the values that the code looked at
    skeleton: Skeleton
    edits: Skeleton
    tensors: Sequence[_Recipe]
    literals: Sequence[Tensor] = ()
    writes: _Writes | None = None

    def values_for(self, call: Call) -> Values:
        held = self.values.held
        if self.writes and self.writes.reads:
            held, state = list(held), self.writes.state.read().tensors
            for i, place in self.writes.reads:
                held[i] = state[place]
        return Values(call.tensors, held, [], self.values.scalars, self.values.spans)

    def result(self, outputs: Sequence[Tensor], call: Call) -> Any:
        """Copy an engine's tensors into ones that are laid out, share memory and are wrapped as the original's are."""
        if self.skeleton == ("tensor", 0) and not (self.edits or self.writes or self.tensors[0].base):  # as usual
            return outputs[0].new_empty_strided(*self.tensors[0].layout).copy_(outputs[0])
        pairs = zip(outputs, self.tensors, strict=False)
        own = [None if item.base else output.new_empty_strided(*item.layout).copy_(output) for output, item in pairs]
        own += [None] * (len(self.tensors) - len(own))
        pools: dict[str, Any] = {"input": call.tensors, "held": self.values_for(call).held, "own": own}
        if writes := self.writes:
            pools |= {"state": writes.state.read().tensors, "literal": list(map(Tensor.clone, self.literals))}
        for i, (base, layout, offset) in enumerate(self.tensors):
            if base:
                found = pools[base[0]][base[1]]
                own[i] = found.as_strided(*layout, found.storage_offset() + offset) if layout else found
        if writes:
            writes.state.write(writes.places, pools["own"][len(own) - writes.tensors :], writes.queues)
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

    def code(self) -> Iterator[CodeType]:
        """Yield the functions that the calls have run."""
        return (code for guards, _ in self._filed.items() for code in guards.code.values())

    def holding(self, call: Call) -> list[Guards]:
        """Return the guards that could be this call's and hold now. Forget those that no longer do."""
        related = [guards for guards, _ in self._filed.items() if all(guards.reach(call.objects))]
        for guards in [guards for guards in related if not guards.hold()]:
            self._filed.discard(guards)
            related.remove(guards)
        return related

    def guard(
        self, recorder: Recorder, roots: list[Any], before: Sequence[Before]
    ) -> tuple[Guards | None, Snapshot | None, str | None]:
        """Return guards on all that a call could read; the state that it found, if they held before it too; and why
        its Python will have to run at every call, if so."""
        if recorder.profile.opaque:
            return None, None, recorder.profile.opaque
        for item in before:
            if found := item.guards.cover(recorder.profile) and item.kept(roots, recorder.profile):
                (guards, state), self.futile = found, 0
                if guards is not item.guards:
                    self._filed.discard(item.guards)
                    self.under(guards)
                held = [tensor for tensor in recorder.values.held if state.number(tensor) is None]
                seen = guards.reach_all(held) and all(guards.reach(recorder.generators))
                hidden = None if seen else "it reaches a tensor or a generator by a hidden way"
                return guards, state, guards.opaque or hidden
        self.futile += 1
        reason = "its state or its settings change at every call" if self.futile > _MAX_FUTILE else None
        if reason and self.futile % _RETAKE_EVERY:
            return None, None, reason
        profile = recorder.profile
        read = profile.volatile - volatile.unread(profile.volatile, profile.code.values())
        self.under(guards := Guards(roots, profile, volatile.places(roots[0], read)))
        return guards, None, reason

    def add(
        self, guards: Guards, key: Hashable, recording: Recording, recorder: Recorder, result: Result, found: Snapshot
    ) -> None:
        """File a call's answer. It `found` this at the guards' places."""
        call, answers = recorder.call, self._filed.get(guards)
        labelled = any(map(vars, (*call.tensors, *result.tensors))) or any(t.requires_grad for t in result.tensors)
        # Whether the answer fits would be known only after its noise had been drawn, or some of its layers had run.
        unsure = (recorder.draws and recorder.learnt) or recording.deciding_bytes is not None
        left, given = guards.state.read(), (*call.tensors, *call.containers, *call.generators, *result.containers)
        shared = any(guards.reach((*given, *left.objects))) or not set(map(id, given)).isdisjoint(
            map(id, found.objects)
        )
        shared |= not set(map(id, (*call.containers, *result.containers))).isdisjoint(map(id, left.objects))
        if answers is None or labelled or shared or (unsure and not recorder.speculates):
            return
        literals: list[Tensor] = []
        tensors = list(_recipes(recording, recorder, recorder.outputs if left.tensors else result.tensors))
        if (places := _written(found, left)) is None:
            return
        for tensor in left.tensors:
            if (recipe := _state_recipe(recording, recorder, found, tensor, literals)) is None:
                return
            tensors.append(recipe)
        reads = [(i, n) for i, n in enumerate(map(found.number, recorder.values.held)) if n is not None]
        writes = _Writes(guards.state, reads, *places, len(left.tensors)) if guards.state.places else None
        values = recorder.values._replace(input=(), noise=())
        route = route_key(recording, values.held)
        shape = result.skeleton, result.edits, tensors, literals, writes
        answer = Answer(route, values, recorder.draws, recorder.learnt, *shape)
        self.file(guards, key, answer, _MAX_BRANCHES if recorder.speculates else 3)

    def file(self, guards: Guards, key: Hashable, answer: Answer, others: int = _MAX_BRANCHES) -> None:
        """Put an answer in front of so many `others`, for calls that went other ways."""
        answers = self.under(guards)
        answers.put(key, [answer, *[item for item in answers.get(key) or () if item.learnt != answer.learnt][:others]])

    def under(self, guards: Guards) -> LRU[Hashable, list[Answer]]:
        found = self._filed.get(guards)
        return self._filed.put(guards, LRU(1024)) if found is None else found


def _written(found: Snapshot, left: Snapshot) -> tuple[list[int], list[int]] | None:
    """Return the places that a call has given new values, and the queues that it has edited; else None."""
    places, queues = [], []
    for i, (old, new) in enumerate(zip(found.values, left.values, strict=True)):
        if old is not new:
            places.append(i)
        elif not all(map(is_, found.contents[i], left.contents[i])):
            if type(new) not in (list, deque) or not all(isinstance(item, Tensor) for item in new):
                return None
            queues.append(i)
    return places, queues


def _state_recipe(
    recording: Recording, recorder: Recorder, found: Snapshot, tensor: Tensor, literals: list[Tensor]
) -> _Recipe | None:
    """Say how to make a tensor that a call has left in its state."""
    if (number := found.number(tensor)) is not None:
        return _Recipe(("state", number), ())
    if (root := recorder.root_of(tensor)) is None:
        return None
    if known := _bases(recording, recorder).get(root):
        pools = {"input": recorder.values.input, "held": recorder.values.held, "own": recorder.outputs}
        return _view_recipe(known, pools[known[0]][known[1]], tensor)
    if not any(step.first == root and step.op in ("literal", "number") for step in recording.steps):
        return None
    literals.append(tensor.clone())  # Its memory is an array's.
    return _Recipe(("literal", len(literals) - 1), ())


def _bases(recording: Recording, recorder: Recorder) -> dict[int, tuple[str, int]]:
    bases = {step.first: (step.op, step.args[0]) for step in recording.steps if step.op in ("input", "held")}
    return bases | {recording.roots[recording.outputs[i]]: ("own", i) for i in recorder.fills}


def _view_recipe(base: tuple[str, int], found: Tensor, tensor: Tensor) -> _Recipe | None:
    if found is tensor:
        return _Recipe(base, ())
    if found.dtype != tensor.dtype or tensor.is_conj() or tensor.is_neg():
        return None
    return _Recipe(base, (tensor.shape, tensor.stride()), int(tensor.storage_offset() - found.storage_offset()))


def _recipes(recording: Recording, recorder: Recorder, tensors: Sequence[Tensor]) -> Iterator[_Recipe]:
    roots = [recording.roots[slot] for slot in recording.outputs]
    bases = {
        root: base for root, base in _bases(recording, recorder).items() if base[0] != "own" or base[1] < len(tensors)
    }
    pools, first = {"input": recorder.values.input, "held": recorder.values.held, "own": tensors}, dict[int, int]()
    for i, tensor in enumerate(tensors):
        base = ("own", first[id(tensor)]) if first.setdefault(id(tensor), i) < i else bases.get(roots[i])
        recipe = _view_recipe(base, pools[base[0]][base[1]], tensor) if base and base != ("own", i) else None
        yield recipe or _Recipe(None, (tensor.shape, torch.empty_like(tensor, device="meta").stride()))
