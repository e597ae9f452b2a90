"""Seeded random modules with settings and state, edited at random between calls, against their eager twins.

A module is a chain of parts. Each part is made twice, once for each twin, and comes with a way to edit it and a way to
look at its side effects.
"""

import argparse
import array
import collections
import contextvars
import ctypes
import dataclasses
import enum
import functools
import io
import itertools
import os
import queue
import random
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from helpers import only
from torch import nn

import stepfold

Part = collections.namedtuple("Part", "apply edit effects", defaults=[lambda value: None, lambda: 0])
_unique = itertools.count()


# Ways to hold a setting. Each returns a function that reads it, and one that changes it.


def attribute_of(make):
    def place(module):
        holder = make()
        holder.gain = 1.0
        return (lambda: holder.gain), functools.partial(setattr, holder, "gain")

    return place


def item_of(make, key):
    def place(module):
        holder = make()
        return (lambda: float(holder[key])), functools.partial(holder.__setitem__, key)

    return place


def in_source(read, write, start=""):
    """A setting in the globals of a file of its own."""

    def place(module):
        scope = types.ModuleType(f"generated_{next(_unique)}")
        sys.modules[scope.__name__] = scope
        text = f"import sys, functools\nGAIN = 1.0\n{start}\ndef read():\n {read}\n"
        text += f"def write(value):\n global GAIN\n {write}"
        exec(text.replace("NAME", scope.__name__), vars(scope))
        return (lambda: scope.read()), scope.write

    return place


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


class Forwarding:
    def __init__(self):
        vars(self)["table"] = {}

    def __getattr__(self, name):
        return self.table[name]

    def __setattr__(self, name, value):
        self.table[name] = value


def computed_name(module):
    name = next(_unique)
    return (lambda: getattr(module, f"gain_{name}", 1.0)), functools.partial(setattr, module, f"gain_{name}")


def context_variable(module):
    variable = contextvars.ContextVar("gain", default=1.0)
    return variable.get, variable.set


def environment(module):
    name = f"STEPFOLD_TEST_{next(_unique)}"
    return (lambda: float(os.getenv(name, "1"))), lambda value: os.environ.update({name: str(value)})


def weakly(module):
    holder = argparse.Namespace(gain=1.0)
    reference = weakref.ref(holder)
    return (lambda: reference().gain), functools.partial(setattr, holder, "gain")


def proxied(module):
    holder = argparse.Namespace(gain=1.0)
    proxy = weakref.proxy(holder)
    return (lambda: proxy.gain), functools.partial(setattr, holder, "gain")


def c_double(module):
    holder = ctypes.c_double(1.0)
    return (lambda: holder.value), functools.partial(setattr, holder, "value")


def text_file(module):
    file = io.StringIO("1")
    return (lambda: float(file.getvalue())), lambda value: (file.seek(0), file.truncate(), file.write(str(value)))


def members(module):
    holder = {1.0}
    return (lambda: max(holder)), lambda value: (holder.clear(), holder.add(value))


def moving_key(module):
    holder = {1.0: None}
    return (lambda: next(iter(holder))), lambda value: (holder.clear(), holder.setdefault(value))


def enum_member(module):
    mode = enum.Enum("Mode", "usual").usual
    mode.gain = 1.0
    return (lambda: mode.gain), functools.partial(setattr, mode, "gain")


def default_argument(module):
    def read(gain=1.0, *, shift=0.0):
        return gain + shift

    return read, lambda value: setattr(read, "__defaults__", (value,))


def swapped_class(module):
    holder = type("First", (), {"gain": 1.0})()
    return (lambda: holder.gain), lambda value: setattr(holder, "__class__", type("Other", (), {"gain": value}))


def patched_base(module):
    base = type("Base", (), {"gain": lambda self: 1.0})
    holder = type("Derived", (base,), {})()
    return (lambda: holder.gain()), lambda value: setattr(base, "gain", lambda self: value)


def partial_keyword(module):
    read = functools.partial(lambda gain: gain, gain=1.0)
    return read, functools.partial(read.keywords.__setitem__, "gain")


def buffer_value(module):
    module.register_buffer(name := f"buffer_{next(_unique)}", torch.ones(()))
    return (lambda: getattr(module, name).item()), lambda value: getattr(module, name).data.fill_(value)


SETTINGS = {
    "module": lambda module: attribute_of(lambda: module)(module),
    "namespace": attribute_of(types.SimpleNamespace),
    "slots": attribute_of(Slotted),
    "getattr": attribute_of(Forwarding),
    "class": attribute_of(lambda: type("Settings", (), {})),
    "function": attribute_of(lambda: lambda: None),
    "python module": attribute_of(lambda: types.ModuleType("settings")),
    "thread": attribute_of(threading.local),
    "tensor attribute": attribute_of(lambda: torch.ones(1)),
    "exception": attribute_of(ValueError),
    "list": item_of(lambda: [1.0], 0),
    "deque": item_of(lambda: collections.deque([1.0]), -1),
    "defaultdict": item_of(lambda: collections.defaultdict(lambda: 1.0), "gain"),
    "chain": item_of(lambda: collections.ChainMap({}, {"gain": 1.0}), "gain"),
    "user dict": item_of(lambda: collections.UserDict(gain=1.0), "gain"),
    "numpy": item_of(lambda: np.ones(3), 1),
    "array": item_of(lambda: array.array("d", [1.0]), 0),
    "tensor": item_of(lambda: torch.ones(3), 1),
    "global": in_source("return GAIN", "GAIN = value"),
    "globals()": in_source("return globals()['GA' + 'in'.upper()]", "GAIN = value"),
    "sys.modules": in_source("return sys.modules[__name__].GAIN", "GAIN = value"),
    "import": in_source("from NAME import GAIN as gain; return gain", "GAIN = value"),
    "eval": in_source("return eval('GAIN')", "GAIN = value"),
    "generator": in_source("return sum(GAIN / 2 for _ in 'ab')", "GAIN = value"),
    "code": in_source("return 1.0", "read.__code__ = eval(f'lambda: {value}').__code__"),
    "builtin": in_source("return abs(-1.0)", "globals()['abs'] = lambda _: value"),
    "cache": in_source("return held()[0]", "held()[0] = value", "held = functools.cache(lambda: [1.0])"),
    "cleared": in_source(
        "return held()", "GAIN = value; held.cache_clear()", "held = functools.lru_cache(lambda: GAIN)"
    ),
    **{
        place.__name__: place
        for place in (
            *(computed_name, context_variable, environment, weakly, proxied, c_double, text_file, members, moving_key),
            *(enum_member, default_argument, swapped_class, patched_base, partial_keyword, buffer_value),
        )
    },
}
USES = (
    lambda x, gain: x * gain,
    lambda x, gain: x.sin() if gain > 1 else x - gain,
    lambda x, gain: x.clamp(max=gain),
    lambda x, gain: x + torch.tensor([gain, 1.0]).repeat(4),
)


# State and side effects


def drawing(make, draw):
    def part(module):
        source = make()
        return Part(lambda x: x * (1 + (draw(source) < 0.3)), effects=lambda: draw(source))

    return part


def counter(module):
    calls = [0]
    return Part(lambda x: calls.append(calls.pop() + 1) or x * (1 + (calls[0] % 7 > 4)), effects=lambda: calls[0])


def last_input(module):
    state = types.SimpleNamespace(last=torch.zeros(8))

    def apply(x):
        change, state.last = x - state.last, x[0]
        return change

    return Part(apply, lambda value: setattr(state, "last", torch.full((8,), value)), lambda: state.last)


def cached_by_size(module):
    tables = {}
    return Part(lambda x: x + tables.setdefault(len(x), x.detach().cos()), lambda _: tables.clear(), lambda: tables)


def collecting_hook(module):
    layer, seen, handles = nn.Linear(8, 8), [], []
    module.add_module(f"hooked_{len(list(module.children()))}", layer)

    def toggle(value):
        hook = lambda _, args, y: seen.append(y[:, ::2]) or y * value  # noqa: E731
        handles.pop().remove() if handles else handles.append(layer.register_forward_hook(hook))

    return Part(layer, toggle, lambda: seen)


def printing(module):
    file = io.StringIO()
    return Part(lambda x: print(len(x), file=file) or x, effects=lambda: len(file.getvalue()))


def queueing(module):
    results, on = queue.Queue(), [False]
    return Part(
        lambda x: (on[0] and results.put(x.cos())) or x, lambda v: on.__setitem__(0, v > 1), lambda: list(results.queue)
    )


def edited_weight(module):
    weight = nn.Parameter(torch.randn(8, 8) / 3)
    module.register_parameter(f"weight_{next(_unique)}", weight)
    return Part(lambda x: x @ weight.tanh(), lambda value: weight.data[0].fill_(value))


def noise(module):
    generator = torch.Generator().manual_seed(1)
    return Part(
        lambda x: x + torch.randn(x.shape, generator=generator) + torch.empty_like(x).uniform_(),
        lambda value: generator.manual_seed(int(4 * value)),
        generator.get_state,
    )


def numbers_from_tensors(module):
    return Part(lambda x: x * torch.tensor([module.given[0, 0], module.given[-1, 1]]).sum().sign())


STATES = {
    "random": drawing(lambda: random.Random(1), lambda source: source.random()),
    "bound method": drawing(lambda: random.Random(1).random, lambda source: source()),
    "numpy generator": drawing(lambda: np.random.default_rng(1), lambda source: source.random()),
    "numpy state": drawing(lambda: np.random.RandomState(1), lambda source: source.rand()),
    "cycle": drawing(lambda: itertools.cycle([1, 1, 1, 1, 1, 0]), next),
    "python generator": drawing(lambda: (i % 6 != 5 for i in itertools.count()), next),
    **{
        part.__name__: part
        for part in (
            *(counter, last_input, cached_by_size, collecting_hook, printing, queueing, edited_weight, noise),
            numbers_from_tensors,
        )
    },
}


class Generated(nn.Module):
    def __init__(self, names, seed):
        super().__init__()
        torch.manual_seed(seed)
        rng, self.layer, parts = random.Random(seed), nn.Linear(8, 8), []
        for name in names:
            if name in STATES:
                parts.append(STATES[name](self))
            else:
                (read, write), use = SETTINGS[name](self), rng.choice(USES)
                parts.append(Part(lambda x, read=read, use=use: use(x, read()), write))
        self.steps, self.keeps_input = [part.apply for part in parts], "numbers_from_tensors" in names
        PARTS[self] = parts

    def forward(self, x):
        if self.keeps_input:
            self.given = x
        x = self.layer(x)
        for step in self.steps:
            x = step(x)
        return x


PARTS = weakref.WeakKeyDictionary()  # The edits are kept where the model's own code has no way to them.


@pytest.fixture(autouse=True)
def tidy():
    yield
    PARTS.clear()
    for table, prefix in ((os.environ, "STEPFOLD_TEST_"), (sys.modules, "generated_")):
        for name in [name for name in table if name.startswith(prefix)]:
            del table[name]


def exercise(names, seed, edits):
    rng, fast, twin = random.Random(seed), Generated(names, seed), Generated(names, seed)
    stepfold.accelerate(fast, backend="torch", progress=False)
    x = torch.zeros(2, 8)

    def call(x):
        outcomes = []
        for model in (fast, twin):
            torch.manual_seed(state)
            outcomes.append((model(x), torch.rand(1), [part.effects() for part in PARTS[model]] if look else 0))
        torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)

    for edit in range(edits):
        for _ in range(rng.randint(1, 4) if edit else 4):
            state, look = rng.getrandbits(30), rng.random() < 0.3
            x = x if not edit or rng.random() < 0.2 else torch.randn(rng.choice([2, 2, 2, 3]), 8)
            call(x)
        place, value = rng.randrange(len(names)), rng.choice([0.5, 1.0, 1.25, 3.0]) if edit else 0.25
        for model in (fast, twin):
            PARTS[model][place].edit(value)
    return fast


@pytest.mark.filterwarnings("ignore::stepfold.FallbackWarning")
@pytest.mark.parametrize("name", [*SETTINGS, *STATES])
def test_each_part_alone_is_followed_and_an_engine_returns(name):
    fast = exercise([name], 0, 4)
    PARTS[fast][0].edit(1.0) if name == "queueing" else None
    for _ in range(12):
        fast(torch.randn(2, 8))
    before = only(fast)
    for _ in range(8):
        fast(torch.randn(2, 8))
    after = only(fast)
    assert (after.engine_calls - after.checks) - (
        before.engine_calls - before.checks
    ) >= 6 or name == "numbers_from_tensors", after


@pytest.mark.filterwarnings("ignore::stepfold.FallbackWarning")
@pytest.mark.parametrize("seed", range(40))
def test_random_modules_under_random_edits(seed):
    rng = random.Random(seed)
    names = [*rng.sample(sorted(SETTINGS), 3), *rng.sample(sorted(STATES), seed % 3)]
    fast = exercise(rng.sample(names, len(names)), seed, 10)
    assert only(fast).engine_calls or "numbers_from_tensors" in names
