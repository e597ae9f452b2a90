"""What a stage's calls look like in the requests that a lossy plan is made for, learnt from two of them."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from weakref import WeakKeyDictionary

from torch import Size

from stepfold.base.calls import Call
from stepfold.base.tensors import text_digest
from stepfold.passes.dependence import Role
from stepfold.runtime.roles import tell_apart
from stepfold.runtime.run import Route, Run

# With fewer steps there is nothing to extrapolate from. The search's tables grow with the square of their number.
MIN_STEPS, MAX_STEPS = 4, 2000
# Why a call is not one that a plan was made for
WEIGHTS = "the weights have changed"
FORM = "the size or the arguments differ"
SCHEDULE = "the schedule or the sampler differs"

_digests = WeakKeyDictionary[Route, str]()


@dataclass
class Seen:
    """One call. Its inputs are its tensors, then its numeric arguments."""

    skeleton: str
    shapes: list[Size]
    values: list[Hashable]
    numbers: list[Hashable]
    likely: list[int]  # the floating tensors, those shaped like the result first
    scalar: list[bool]


@dataclass(frozen=True)
class Layout:
    weights: str
    skeleton: str
    fixed: tuple[int, ...] = ()  # the numbers that never changed
    forms: tuple[str, ...] = ()  # the sizes and fixed numbers that were seen
    # Only for a stage in a loop:
    conditioning: tuple[int, ...] = ()  # the inputs that tell one branch of one request from another
    clock: tuple[int, ...] = ()  # the inputs that go through the same values in every request
    sample: int = 0
    ticks: tuple[str, ...] = ()  # the clock at each step
    settings: tuple[int, ...] = ()  # the conditioning that is a number, as a distilled model's guidance scale is

    def fits(self, run: Run) -> bool:
        shapes = [tensor.shape for tensor in run.call.tensors]
        return kind_of(run) == self.skeleton and self.form(shapes, numbers_of(run)) in self.forms

    def form(self, shapes: Sequence[Size], numbers: Sequence[Hashable]) -> str:
        """A prompt may have any length."""
        sizes = [shape for i, shape in enumerate(shapes) if i not in self.conditioning]
        return text_digest(sizes, [numbers[i] for i in self.fixed])


def read(call: Call, positions: Sequence[int]) -> list[Hashable]:
    count = len(call.tensors)
    return [call.digest(i) if i < count else call.numbers[i - count] for i in positions]


def weights_of(route: Route) -> str:
    if route not in _digests:
        _digests[route] = text_digest(route.weights.digests, list(map(number_text, route.merged.values())))
    return _digests[route]


def number_text(value: float) -> str:
    """Scaling a LoRA for one call and scaling it back can leave a rounding error."""
    return f"{value:.9g}"


def kind_of(run: Run) -> str:
    """Identify a call's arguments and operations, whatever its sizes and numbers."""
    return text_digest(run.call.skeleton, run.route.outline)


def numbers_of(run: Run) -> list[Hashable]:
    """Return the call's numbers, then those in its operations, which may come from any setting."""
    return [*run.call.numbers, *map(number_text, run.values.scalars)]


def learn(weights: str, requests: Sequence[Sequence[Seen]]) -> Layout:
    """Learn from the calls of two requests with different seeds. Only the commonest kind of call counts."""
    skeleton = Counter(call.skeleton for calls in requests for call in calls).most_common(1)[0][0]
    first, second = ([call for call in calls if call.skeleton == skeleton] for calls in requests)
    calls = [*first, *second]
    numbers = zip(*(call.numbers for call in calls), strict=True)
    layout = Layout(weights, skeleton, tuple(i for i, column in enumerate(numbers) if len(set(column)) == 1))
    if len(first) == len(second):
        layout = _as_loop(layout, first, second)
    return replace(layout, forms=tuple(sorted({layout.form(call.shapes, call.numbers) for call in calls})))


def _as_loop(layout: Layout, first: Sequence[Seen], second: Sequence[Seen]) -> Layout:
    columns, others = (list(zip(*(call.values for call in calls), strict=True)) for calls in (first, second))
    scalar = [*first[0].scalar, *[True] * (len(columns) - len(first[0].scalar))]
    roles = tell_apart([call.values for call in first], scalar) or {}
    # Each branch of guidance may have its own class or strength, which then changes at every call.
    conditioning = tuple(
        i for i, role in roles.items() if role is Role.CONDITIONING or len(set(columns[i])) < MIN_STEPS
    )
    clock = tuple(i for i, column in enumerate(columns) if i not in conditioning and column == others[i])
    sample = next((i for i in first[0].likely if i not in conditioning and i not in clock), None)
    if not clock or sample is None:
        return layout
    # The branches of one step have the same clock and the same sample. Heun's second look has another sample.
    steps = groupby(first, lambda call: ([call.values[i] for i in clock], call.values[sample]))
    ticks = tuple(text_digest(time) for (time, _), _ in steps)
    starts = {tuple(call.values[i] for i in conditioning): [call.values[i] for i in clock] for call in first[::-1]}
    if not MIN_STEPS <= len(ticks) <= MAX_STEPS or any(text_digest(time) != ticks[0] for time in starts.values()):
        return layout
    shapes = first[0].shapes
    batch = math.prod(shapes[sample][:1])
    settings = tuple(i for i in conditioning if i >= len(shapes) or (scalar[i] and shapes[i].numel() <= batch))
    return replace(layout, conditioning=conditioning, clock=clock, sample=sample, ticks=ticks, settings=settings)
