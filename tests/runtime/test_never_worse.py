"""A program that works without stepfold does not crash, hang or keep on building with it."""

import contextlib
import copy
import cProfile
import gc
import logging
import os
import random
import signal
import sys
import threading
import weakref

import helpers
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import stepfold
from stepfold.backends import aten
from stepfold.runtime.stage import Stage

pytestmark = pytest.mark.filterwarnings("ignore::stepfold.FallbackWarning")


def pair(model, backend="torch"):
    return helpers.pair(model, backend=backend, strict=False)


def agree(fast, twin, *rest, shape=(2, 8), calls=6):
    for _ in range(calls):
        x = torch.randn(shape)
        torch.testing.assert_close(fast(x, *rest), twin(x, *rest), rtol=1e-3, atol=1e-3)


def total(model, count):
    return sum(getattr(stage, count) for stage in stepfold.report(model).stages)


def engine_answers(fast, twin, **settings):
    """After some calls to settle, most calls are answered without running the original."""
    agree(fast, twin, calls=20, **settings)
    before = total(fast, "engine_calls") - total(fast, "checks")
    agree(fast, twin, calls=8, **settings)
    assert total(fast, "engine_calls") - total(fast, "checks") - before >= 5, stepfold.report(fast)


@contextlib.contextmanager
def meanwhile(action):
    """Have another thread do something about every millisecond."""
    stop = threading.Event()

    def repeat():
        while not stop.wait(0.001):
            action()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


# Building without end


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_numpy_timesteps_do_not_cause_a_capture_each_call(dtype):
    """My sampler takes its timesteps from a NumPy array."""

    class Timed(nn.Linear):
        def forward(self, x, t):
            return super().forward(x) * t / 1000

    fast, twin = pair(Timed(8, 8))
    for t in np.linspace(999, 1, 16).astype(dtype):
        agree(fast, twin, t, calls=1)
    assert total(fast, "checks") <= 3


def test_a_request_id_does_not_cause_a_capture_each_call():
    """Every call passes my model a new string, which it uses only in error messages."""

    class Tagged(nn.Linear):
        def forward(self, x, request):
            assert x.ndim == 2, request
            return super().forward(x)

    fast, twin = pair(Tagged(8, 8))
    for number in range(16):
        agree(fast, twin, f"request-{number}", calls=1)
    assert total(fast, "checks") <= 3


def test_a_hundred_sizes_settle():
    """My inputs come in a hundred lengths, over and over."""
    fast, twin = pair(nn.Linear(8, 8))
    costs = []
    for _ in range(3):
        for rows in range(2, 102):
            agree(fast, twin, shape=(rows, 8), calls=1)
        costs.append(sum(total(fast, count) for count in ("builds", "loads", "checks")))
    assert costs[2] - costs[1] <= 10


# Falling back for good


@pytest.mark.parametrize("cause", ["wrapper", "training"])
def test_a_fallback_ends_with_its_cause(cause):
    """For a few calls I wrap a layer to record its inputs, or update its statistics; then I stop."""
    fast, twin = pair(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)))
    recorded, plain = [], fast[1].forward
    with contextlib.ExitStack() as undo:
        if cause == "wrapper":
            fast[1].forward = lambda x: recorded.append(x) or plain(x)
            undo.callback(delattr, fast[1], "forward")
        else:
            undo.callback(fast.train().eval)
            undo.callback(twin.train().eval)
        agree(fast, twin)
    engine_answers(fast, twin)


def test_another_thread_may_use_random():
    """Another thread of my server calls `random`, which my model never does."""
    fast, twin = pair(nn.Sequential(*[nn.Linear(512, 512), nn.Tanh()] * 4))
    with meanwhile(random.random):
        engine_answers(fast, twin, shape=(512, 512))


# The rest of the program


def test_other_threads_keep_their_log_records(caplog):
    """Another thread of my server logs errors while the first request is being answered."""
    fast, twin = pair(nn.Linear(8, 8))
    sent = []
    with meanwhile(lambda: sent.append(logging.getLogger("server").error("disk full"))):
        agree(fast, twin)
    assert caplog.messages.count("disk full") == len(sent)


def test_a_deleted_model_goes_and_no_call_keeps_its_tensors():
    fast, twin = pair(nn.Sequential(nn.Linear(8, 8), nn.Tanh()))
    gc.disable()
    try:
        for _ in range(4):
            result = fast(x := torch.randn(2, 8))
            references = weakref.ref(x), weakref.ref(result)
            del x, result
            assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
    old = weakref.ref(fast[0].weight)
    fast[0] = copy.deepcopy(twin[0])
    engine_answers(fast, twin)
    gc.collect()
    assert old() is None
    weight = weakref.ref(fast[0].weight)
    del fast
    gc.collect()
    assert weight() is None


def test_another_thread_may_draw_from_torchs_stream():
    fast, _ = pair(helpers.Function(lambda m, x: m.layer(x) + torch.randn_like(x)))
    with meanwhile(lambda: torch.rand(1)):
        results = torch.stack([fast(torch.zeros(64, 8)) for _ in range(40)])
    assert total(fast, "eager_calls") == 0 and len(results.flatten(1).unique(dim=0)) == 40


def test_a_profiler_keeps_working():
    fast, twin = pair(nn.Linear(8, 8))
    with cProfile.Profile() as profiler:
        engine_answers(fast, twin)
    assert sum(item.callcount for item in profiler.getstats() if item.code is Stage.__call__.__code__) == 28


def test_other_modes_see_the_originals_operations():
    fast, twin = pair(nn.Linear(8, 8))
    agree(fast, twin)
    with FlopCounterMode(display=False) as counter:
        fast(torch.randn(2, 8))
    assert counter.get_total_flops() == 256
    with torch.device("cpu"):
        engine_answers(fast, twin)


def test_a_model_may_take_gradients_of_its_own():
    def guided(m, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(m.layer(x).tanh().sum(), x)[0]

    agree(*pair(helpers.Function(guided)))


def thread_state():
    modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
    keys = str(torch._C._dispatch_tls_local_exclude_set()), str(torch._C._dispatch_tls_local_include_set())
    return modes, keys, sys.getprofile(), torch.is_grad_enabled(), torch.is_autocast_cache_enabled()


def interrupt(action, line):
    """Press Ctrl-C as stepfold reaches the start of its `line`th function, or returns from it. Tell whether it did."""
    left, package = line, os.path.dirname(stepfold.__file__)

    def count(frame, event, _):
        nonlocal left
        if frame.f_code.co_filename.startswith(package):
            frame.f_trace_lines, left = False, left - (event in ("call", "return"))
            if left == 0:
                left = -1
                raise KeyboardInterrupt
            return count

    sys.settrace(count)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            action()
    finally:
        sys.settrace(None)
    return left <= 0


class Remembering(nn.Linear):
    def forward(self, x):
        self.kept = super().forward(x).sin()
        return self.kept * 2


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("earlier", [0, 1, 3])
@pytest.mark.parametrize("kind", [nn.Linear, Remembering])
def test_ctrl_c_at_any_point_leaves_torch_and_the_model_whole(kind, earlier):
    before = thread_state()
    for moment in sorted({int(1.12**power) + earlier for power in range(90)}):
        fast, twin = pair(kind(8, 8))
        agree(fast, twin, calls=earlier)
        x, kept = torch.randn(2, 8), getattr(fast, "kept", None)
        if not interrupt(lambda fast=fast, x=x: fast(x), moment):
            break
        assert thread_state() == before, moment
        if getattr(fast, "kept", None) is not kept:
            torch.testing.assert_close(fast.kept, twin(x) / 2)
        answered = total(fast, "engine_calls")
        agree(fast, twin, calls=3)
        assert total(fast, "engine_calls") == answered + 3
    assert moment > 20


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_another_thread_checks(monkeypatch):
    fast, twin = pair(nn.Linear(8, 8))
    inside, forked, load = threading.Event(), threading.Event(), aten.load
    monkeypatch.setattr(aten, "load", lambda *args: (inside.set(), forked.wait(), load(*args))[-1])
    thread = threading.Thread(target=torch.no_grad()(fast), args=[torch.randn(2, 8)])
    thread.start()
    assert inside.wait(60)
    child = os.fork()
    forked.set()
    if child == 0:
        signal.alarm(20)
        torch.set_num_threads(1)
        try:
            engine_answers(fast, twin)
            os._exit(0)
        finally:
            os._exit(1)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
