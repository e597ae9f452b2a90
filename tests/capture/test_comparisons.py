"""A number that code takes from a tensor counts as only compared if nothing else can see it."""

import math
import sys
from types import SimpleNamespace

import pytest

from stepfold.capture.comparisons import comparisons

LIMIT = 0.5


class Number:
    def item(self):
        self.found = comparisons(sys._getframe(1), "item")
        return 1.0

    def __float__(self):
        self.found = comparisons(sys._getframe(1), "__float__")
        return 1.0

    def __sub__(self, other):
        return self

    @property
    def computed(self):
        return 3.0


def found(body):
    scope = {"LIMIT": LIMIT, "math": math}
    exec("def function(x, tolerance, settings):\n " + body.replace("\n", "\n "), scope)
    scope["function"](number := Number(), 2, SimpleNamespace(inner=SimpleNamespace(limit=0.25)))
    return number.found


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return x.item() > 0", [("gt", 0)]),
        ("if x.item() <= LIMIT: pass", [("le", 0.5)]),
        ("while float(x) == tolerance: pass", [("eq", 2)]),
        ("return float((x - 1) - tolerance) < settings.inner.limit", [("lt", 0.25)]),
        ("a = x.item()\nif a < -1.5: return\nreturn a != tolerance", [("lt", -1.5), ("ne", 2)]),
        ("return settings.inner.limit < x.item()", [("gt", 0.25)]),
        ("a = float(x)\nreturn 1 >= a, tolerance == a", [("le", 1), ("eq", 2)]),
        ("b = 3\nfor _ in range(2):\n a = float(x)\n if a >= b: break", [("ge", 3)]),
    ],
)
def test_comparisons_are_found(body, expected):
    assert found(body) == expected


@pytest.mark.parametrize(
    "body",
    [
        "return x.item()",
        "return x.item() * 2 > 0",
        "return math.exp(x) > 2",
        "return float(math.exp(x)) > 2",
        "float = math.exp\nreturn float(x) > 2",
        "global float\nfloat = math.exp\nreturn float(x) > 2",
        "return (float if LIMIT > 1 else math.exp)(x) > 2",
        "return x.item() > x.computed",
        "return x.item() > tolerance + 1",
        "return 0 < x.item() < 2",
        "return tolerance + 1 < x.item()",
        "return (1 if LIMIT else 2) < x.item()",
        "return float.__new__(float, x) > 0",
        "return float.__call__(x) > 0",
        "a = x.item()\nreturn a == a",
        "a = x.item()\nreturn a > 0, a",
        "a = x.item()\nreturn a > 0, lambda: a",
        "a = x.item()\nreturn a > 0, locals()",
        "a = b = x.item()\nreturn a > 0, b",
        "a = x.item()\ntolerance = 0\nreturn a > tolerance",
        "a = x.item()\nsettings.inner.limit = 0\nreturn a > settings.inner.limit",
        "a = 0\nfor i in range(2):\n b = i\n if a > b: break\n a = x.item()",
    ],
)
def test_any_other_use_needs_the_exact_value(body):
    assert found(body) is None
