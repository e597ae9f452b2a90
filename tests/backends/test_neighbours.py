"""Building and running an engine leaves the rest of the process alone."""

import contextlib
import itertools
import logging
import os
import subprocess
import sys
import threading
import warnings
from types import SimpleNamespace

import fake_cuda
import pytest
import torch
from helpers import agree, pair, slow
from torch import nn
from torch._subclasses import FakeTensorMode

import stepfold
from stepfold.backends import trt
from stepfold.backends.cuda import choice, graphs
from stepfold.backends.tracing import LOCK, export_function, tracing
from stepfold.base import machine
from stepfold.base.options import Runtime


def on_another_thread(action):
    thread = threading.Thread(target=action)
    thread.start()
    thread.join()


def switches():
    backends = torch.backends
    precise = (backends, backends.cudnn, backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn)
    return (
        [item.fp32_precision for item in precise],
        [(item.enabled, item.set_flags) for item in (backends.mkldnn, backends.cudnn)],
        (torch.compiler.is_compiling(), torch.is_grad_enabled(), torch.get_num_threads()),
        (sys.stderr, logging.getLogRecordFactory(), logging.root.manager.disable),
        torch.get_rng_state().tolist(),
    )


def test_only_the_tracing_thread_is_quiet(caplog, capsys):
    def speak(who):
        logging.getLogger("server").error(who)
        warnings.warn(who, stacklevel=1)
        print(who, file=sys.stderr)

    def function(x):
        speak("tracer")
        on_another_thread(lambda: speak("neighbour"))
        return x + 1

    with warnings.catch_warnings(record=True, action="always") as caught:
        export_function(function, [torch.ones(2)], [[]])
        speak("later")
    said = ["neighbour", "later"]
    assert caplog.messages == [str(item.message) for item in caught] == capsys.readouterr().err.split() == said


def test_a_warning_filter_that_another_thread_adds_stays():
    before = list(warnings.filters)
    with tracing():
        on_another_thread(lambda: warnings.filterwarnings("error", "mine"))
    assert warnings.filters[1:] == before


def test_the_test_for_waits_hides_only_what_it_causes(monkeypatch):
    fake_cuda.install(monkeypatch)

    def wait():
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    with warnings.catch_warnings(record=True, action="always") as caught:
        assert graphs._waits(wait)
        assert not graphs._waits(lambda: on_another_thread(lambda: (wait(), warnings.warn("theirs", stacklevel=1))))
    assert [str(item.message) for item in caught] == ["theirs"]


@pytest.fixture
def new_switches():
    owners = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn
    before = [owner.fp32_precision for owner in owners]
    for owner, value in zip(owners, ("tf32", "ieee", "ieee"), strict=True):
        owner.fp32_precision = value
    yield
    for owner, value in zip(owners, before, strict=True):
        owner.fp32_precision = value


@pytest.mark.parametrize("backend", ["torch", "onnxruntime"])
def test_the_new_precision_switches_work_and_stay(backend, new_switches, tmp_path):
    (fast, reference), x = pair(nn.Linear(8, 8), backend=backend), torch.randn(2, 8)
    before = switches()
    agree(fast, reference, lambda model: model(x))
    stepfold.export(fast, tmp_path / "files")
    assert switches() == before
    assert machine.tf32_products()


def test_tensorrt_reads_the_new_precision_switch(new_switches, monkeypatch):
    fake_cuda.install(monkeypatch)
    monkeypatch.setattr(trt, "library", lambda: SimpleNamespace(version="stand-in"))
    allowed = trt.probe(torch.device("cpu"), Runtime.parse())
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    assert trt.probe(torch.device("cpu"), Runtime.parse()) != allowed


@pytest.mark.parametrize("fault", [ValueError, KeyboardInterrupt])
def test_a_failed_export_leaves_the_switches(fault, new_switches):
    def function(x):
        raise fault

    before = switches()
    with pytest.raises(fault):
        export_function(function, [torch.ones(2)], [[]])
    assert switches() == before


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_call_leaves_the_switches():
    before, left = switches(), 0

    def interrupt(frame, event, _):
        nonlocal left
        left -= event == "call" and frame.f_code is not tracing.__wrapped__.__code__
        if not left:
            raise KeyboardInterrupt

    for moment in itertools.count(1):
        left = moment
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            with tracing():
                torch.backends.mkldnn.set_flags(False)
            sys.setprofile(None)
        assert switches() == before
        assert not LOCK._is_owned()
        if left > 0:
            break


def test_a_mode_that_a_tracer_fails_to_leave_is_left():
    with tracing():
        torch._C._set_dispatch_mode(FakeTensorMode())
    assert type(torch.ones(1)) is torch.Tensor


@pytest.mark.parametrize("memory", ["default", "low"])
@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_an_engine_follows_a_weight_that_moves(backend, memory):
    pytest.importorskip(backend)
    fast, reference = pair(nn.Linear(512, 512), backend=backend, memory=memory)
    agree(fast, reference, lambda model: model(torch.ones(2, 512)))
    litter = []
    for step, move in enumerate([torch.Tensor.share_memory_, lambda p: setattr(p, "data", p.data.clone())]):
        for parameter in fast.parameters():
            move(parameter)
            litter.append(torch.full_like(parameter, torch.nan))
        agree(fast, reference, lambda model, step=step: model(torch.ones(2, 512) + step + 1))


def test_a_kernel_that_is_left_out_is_logged(caplog, monkeypatch):
    monkeypatch.setattr(choice, "_milliseconds", lambda run: 1.0)
    candidates = {"right": lambda: torch.ones(1), "wrong": lambda: torch.zeros(1), "broken": lambda: 1 / 0}
    with caplog.at_level("INFO", "stepfold"):
        assert choice._race(candidates) == "right"
    assert [message.split()[2] for message in caplog.messages] == ["wrong", "broken"]


FORK = """
import copy, gc, os, signal, sys, threading, torch, stepfold
from stepfold.backends.tracing import tracing

backend, folder = sys.argv[1:]
torch.set_num_threads(2)
torch.set_grad_enabled(False)
reference = torch.nn.Linear(512, 512).eval()
models = [stepfold.accelerate(copy.deepcopy(reference), backend=backend, strict=True, progress=False)]
models[0](torch.randn(64, 512))
stepfold.export(models[0], folder)
models.append(stepfold.load(folder, like=copy.deepcopy(reference), backend=backend))

def check():
    for model in models:
        for x in torch.randn(3, 64, 512):
            torch.testing.assert_close(model(x), reference(x), rtol=1e-3, atol=1e-3)

def work():
    signal.alarm(20)
    torch.set_num_threads(1)
    assert torch.backends.mkldnn.enabled
    check()
    models.append(stepfold.accelerate(copy.deepcopy(reference), backend=backend, strict=True, progress=False))
    check()
    models.clear()
    gc.collect()

def trace():
    with tracing():
        torch.backends.mkldnn.set_flags(False)
        tracing_now.set()
        forked.wait()

check()
tracing_now, forked = threading.Event(), threading.Event()
threading.Thread(target=trace).start()
tracing_now.wait()
if not os.fork():
    work()
    sys.exit()
forked.set()
assert os.waitstatus_to_exitcode(os.wait()[1]) == 0
check()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("backend", ["onnxruntime", slow("openvino")])
def test_a_forked_worker_can_use_engines_and_files_and_drop_them(backend, tmp_path):
    pytest.importorskip(backend)
    command = [sys.executable, "-c", FORK, backend, str(tmp_path / "files")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr[-2000:]
