"""Which stages can be files, and that finding out changes nothing."""

import copy
import itertools
import json
import random
import sys
import threading
import time

import pytest
import torch
from helpers import Function, error
from test_files import refused
from torch.testing import assert_close

import stepfold

pytestmark = pytest.mark.filterwarnings("ignore::stepfold.FallbackWarning", "error:.*is (not )?written")


def called(module, *rest):
    stepfold.accelerate(module, progress=False)(torch.randn(2, 8), *rest)
    return module


def count(self, x):
    self.calls += 1
    return self.layer(x)


def keep(self, x):
    self.last = self.layer(x)
    return self.last + 1


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (count, "changes its own state"),
        (keep, "keeps tensors for later"),
        (lambda self, x: self.layer(x) * next(self.ticks), "holds a count"),
        (lambda self, x: self.layer(x) + self.total.add_(1), "edits an input or one of its own tensors"),
        (lambda self, x: self.layer(x) + torch.randn(8), "draws random numbers"),
        (lambda self, x: self.layer(x) * random.random(), "calls Random.random"),
        (lambda self, x: self.layer(x) * time.time(), "calls time"),
        (lambda self, x: x if self.layer(x).sum() > 0 else -x, "control flow depends"),
    ],
)
def test_a_stage_that_does_more_than_compute_is_refused_and_left_alone(body, reason, tmp_path):
    model = called(Function(body, calls=0, total=torch.zeros(8), last=None, ticks=itertools.count()))
    before, streams = copy.deepcopy((model.calls, model.total, model.last)), (torch.get_rng_state(), random.getstate())
    with refused(f"^Function cannot be exported: .*{reason}.*$"):
        stepfold.export(model, tmp_path / "out")
    assert_close((model.calls, model.total, model.last), before)
    assert torch.equal(torch.get_rng_state(), streams[0]) and random.getstate() == streams[1]


def test_an_argument_that_is_an_object_is_refused(tmp_path):
    model = called(Function(lambda self, x, finish: finish(self.layer(x))), lambda x: x + 1)
    with refused("`args.1` is a function"):
        stepfold.export(model, tmp_path / "out")


SHIFT = torch.ones(8)


def test_hooks_locks_globals_caches_and_rebuilt_lists_export(tmp_path):
    def body(self, x, gain):
        with self.lock:
            sys.stdout.write("A model may talk.")
            self.scratch = [None, 0]
            if self.table is None:
                self.table = torch.arange(8.0)
            return self.layer(x) * self.factor * gain + SHIFT + self.table

    model = Function(body, lock=threading.Lock(), factor=3.0, table=None, scratch=[])
    model.layer.register_forward_hook(lambda _, args, result: result.tanh())
    called(model, 0.5)(torch.randn(3, 8), 0.5)
    scratch, stream = model.scratch, torch.get_rng_state()
    (path,) = stepfold.export(model, tmp_path / "out")
    assert model.scratch is scratch and torch.equal(torch.get_rng_state(), stream)
    entry = json.loads((path.parent / "stepfold.json").read_text())["stages"]["Function"]
    assert (entry["shapes"], entry["numbers"]) == ({"args.0": ["size_0", 8]}, {"args.1": "number_0"})
    x = torch.randn(5, 8)
    assert error(stepfold.load(path)(x, 2.0), stepfold.restore(model)(x, 2.0)) < 1e-5
