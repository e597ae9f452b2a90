"""Tell whether a whole loop calls its networks as it did when a plan was made, whatever the sampler and the prompt."""

from collections.abc import Mapping
from typing import Any

from stepfold.base.tensors import text_digest
from stepfold.capture.recording import Recording, Scalar, Slot, Span, Values, map_sizes
from stepfold.lossy.layout import FORM, Layout, number_text, weights_of
from stepfold.runtime.run import Route

_HELD = "the weights, or the sampler's tables, have changed"


class Forms:
    def __init__(self, layouts: Mapping[str, Layout]) -> None:
        self._layouts = layouts
        # By weights and operations: the numbers in those, with None for any that has varied
        self._known: dict[tuple[str, str], list[str | None]] = {}

    def learn(self, route: Route, values: Values) -> None:
        key, numbers = self._describe(route, values)
        self._known[key] = [a if a == b else None for a, b in zip(self._known.get(key, numbers), numbers, strict=True)]

    def mismatch(self, route: Route, values: Values) -> str | None:
        key, numbers = self._describe(route, values)
        if (known := self._known.get(key)) is None:
            return FORM if any(weights == key[0] for weights, _ in self._known) else _HELD
        return None if all(a in (b, None) for a, b in zip(known, numbers, strict=True)) else FORM

    def _describe(self, route: Route, values: Values) -> tuple[tuple[str, str], list[str]]:
        calls, numbers, layouts = list[Any](), list[float](), route.recording.layouts
        for span in [span for span in values.spans if span.module in self._layouts]:
            layout, (operations, places) = self._layouts[span.module], _outline(route.recording, span)
            sized = [slot for i, slot in enumerate(span.inputs) if layout.ticks and i not in layout.conditioning]
            calls += [span.module, span.skeleton, operations, [slot is None or layouts[slot].shape for slot in sized]]
            numbers += [*span.numbers, *map(values.scalars.__getitem__, places)]
        return (weights_of(route), text_digest(calls)), list(map(number_text, numbers))


def _outline(recording: Recording, span: Span) -> tuple[str, list[int]]:
    """Identify a call's operations, wherever they lie and whatever their sizes. Return its scalars' places too."""
    slots, places = {slot: i for i, slot in enumerate(span.inputs)}, list[int]()

    def leaf(item: Slot | Scalar) -> int | None:
        if isinstance(item, Slot):
            return slots.setdefault(item.tensor, len(slots))
        places.append(item.place)
        return None

    steps = map_sizes(recording.steps[span.steps.start : span.steps.stop], lambda _: None)
    operations = [(step.op, step.arguments(leaf)) for step in steps if step.op not in ("held", "literal", "noise")]
    return text_digest(operations), places
