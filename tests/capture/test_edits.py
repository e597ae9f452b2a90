"""Every way of editing a dict reaches the watch, also once the interpreter has specialised the code that does it."""

import collections
import operator
import types

import pytest

from stepfold.capture.edits import RING, Edits


class Thing:
    def __init__(self):
        self.a, self.b = 1, 2


def store(thing):
    thing.a = object()


def delete(thing):
    del thing.a


def crowded():
    thing = Thing()
    vars(thing).update(dict.fromkeys(map(str, range(50))))
    return thing


def is_quiet(edits):
    return edits.are_undone(lambda _: False)


@pytest.mark.parametrize("make", [Thing, crowded, lambda: types.SimpleNamespace(a=1)])
@pytest.mark.parametrize("edit", [store, delete, lambda thing: setattr(thing, "c", 3)])
@pytest.mark.parametrize("has_dict", [False, True])
def test_attributes(make, edit, has_dict):
    edit = types.FunctionType(edit.__code__.replace(), globals())
    for other in [make() for _ in range(200)]:
        if has_dict:
            vars(other)
        edit(other)
    edits = Edits([vars(thing := make())])
    assert is_quiet(edits)
    edit(thing)
    assert not is_quiet(edits)


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
@pytest.mark.parametrize(
    "edit", [("clear",), ("popitem",), ("pop", 1), ("update", {1: 3}), ("setdefault", 2), ("__ior__", {2: 2})]
)
def test_methods(kind, edit):
    edits = Edits([table := kind({1: 2})])
    operator.methodcaller(*edit)(table)
    assert not is_quiet(edits)


def test_an_edit_stays_in_doubt_until_a_comparison_clears_it():
    edits = Edits([table := {}])
    table[1] = 1
    assert not is_quiet(edits) and not is_quiet(edits)
    assert edits.are_undone(lambda _: True) and is_quiet(edits)


def test_other_dicts_do_not_count_and_cannot_hide_an_edit():
    edits, _ = Edits([table := {}]), Edits([other := {}])
    other.update(a=1)
    assert is_quiet(edits)
    table[1] = 1
    for i in range(RING):
        other[0] = i
    assert not is_quiet(edits)


def test_only_the_dicts_that_were_edited_are_compared_wherever_the_ring_stands():
    edits, asked = Edits(tables := [{}, {}, {}]), []
    for turn in range(5):
        tables[0][0] = turn
        for i in range(RING // 3):
            tables[2][0] = i
        asked.clear()
        assert edits.are_undone(lambda key: asked.append(key) or True)
        assert sorted(asked) == sorted([id(tables[0]), id(tables[2])])
