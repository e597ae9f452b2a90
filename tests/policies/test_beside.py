"""After a warm-up, new programs are made on another thread, and nobody can tell but from the report."""

import copy
import gc
import sys
import threading

import fake_cuda
import pytest
import small_policies as small
import torch
from chunks import chunk, compare, counts, is_steady
from fake_nitrogen import NitroGen, inputs
from helpers import error, only, pair
from small_policies import Euler

import stepfold
from stepfold.base import background
from stepfold.capture.recorder import Recorder
from stepfold.engines.plan import Plan
from stepfold.runtime import readback

GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.fixture(autouse=True)
def in_the_call(monkeypatch):
    """Return the slow things that the test's own thread does."""
    done = []

    def watch(owner, name, function):
        def watched(*args):
            done.extend([] if background.is_worker() else [name])
            return function(*args)

        monkeypatch.setattr(owner, name, watched)

    watch(Recorder, "run", Recorder.run)
    watch(Plan, "of_loop", Plan.of_loop)
    yield done
    background.lend(None)


@pytest.fixture
def warm(in_the_call):
    def warm(policy, shift=-1, **options):
        fast, reference = pair(policy, **options)
        stepfold.warmup(fast, lambda seed: chunk(fast, seed, shift=shift))
        vars(reference).update(copy.deepcopy({key: vars(fast)[key] for key in vars(fast).keys() & {"last", "history"}}))
        in_the_call.clear()
        return fast, reference

    return warm


def meets(fast, reference, **settings):
    """Make a call, and then give the worker all the time that it needs."""
    compare(fast, reference, [50], **settings)
    stream = torch.get_rng_state()
    background.lend(None)
    assert torch.equal(stream, torch.get_rng_state())


KINDS = Euler, small.Multistep, small.Cached, small.InForward, small.Queued, small.WarmStart, small.Backpropagating


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_length_is_neither_recorded_nor_planned_in_the_call(kind, warm, in_the_call):
    fast, reference = warm(kind())
    for tokens in (5, 2):
        meets(fast, reference, tokens=tokens)
        is_steady(fast, reference, tokens=tokens, calls=2 if kind is small.Queued else 1)
    assert "of_loop" not in in_the_call and (kind is small.Queued or not in_the_call)
    assert not any(row.builds for row in stepfold.report(fast).stages)


def test_a_loop_that_never_pauses_gets_its_program_too(warm, in_the_call):
    fast, reference = warm(Euler())
    before = only(fast).engine_calls
    for seed in range(20_000):
        compare(fast, reference, [seed], tokens=7)
        if only(fast).engine_calls > before:
            break
    is_steady(fast, reference, tokens=7)
    assert not in_the_call


class NewCode(small.Branching):
    def is_bright(self, observation):
        return super().is_bright(observation) and self.confirms(observation)

    def confirms(self, observation):
        return observation.max() > 0


@pytest.mark.parametrize("kind", [small.ComparesItem, NewCode])
def test_a_failed_guard_is_answered_by_the_original(kind, warm, in_the_call):
    fast, reference = warm(kind())
    meets(fast, reference, shift=1)
    assert "being prepared" in only(fast).reason
    for shift in (1, -1, 1):
        is_steady(fast, reference, shift=shift)
    assert not in_the_call


def test_a_loop_that_turns_gradients_off_for_itself_is_warm_for_callers_who_do_not(warm):
    class Decorated(Euler):
        act = torch.inference_mode()(Euler.act)

    with torch.enable_grad():
        fast, reference = warm(Decorated())
        is_steady(fast, reference)
        fast, reference = warm(Euler())
    assert not only(fast).eager_calls


def test_new_numbers_and_generators(warm, in_the_call):
    fast, reference = warm(small.RealTime())
    meets(fast, reference, call=lambda policy, seen: policy.act(seen, delay=3))
    is_steady(fast, reference, call=lambda policy, seen: policy.act(seen, delay=3))
    assert not in_the_call

    fast, reference = warm(Euler())
    generators = {policy: torch.Generator().manual_seed(1) for policy in (fast, reference)}
    meets(fast, reference, call=lambda policy, seen: policy.act(seen, generator=generators[policy]))
    is_steady(fast, reference, call=lambda policy, seen: policy.act(seen, generator=generators[policy]))
    assert not in_the_call and torch.equal(*(item.get_state() for item in generators.values()))


SEEN = []


class Effects(small.Branching):
    """Its new branch does something that must happen once a chunk."""

    def __init__(self, effect):
        super().__init__()
        self.effect, self.log, self.unread = effect, [], []
        self.register_buffer("count", torch.zeros(()))

    def act(self, observation):
        self.unread.append(None)
        return self.plan(observation)

    def plan(self, observation):
        return super().act(observation)

    def is_bright(self, observation):
        if bright := super().is_bright(observation):
            self.effect(self)
        return bright


EFFECTS = {
    "attribute": lambda policy: policy.log.append(1),
    "unwatched attribute": lambda policy: policy.unread.append(1),
    "global": lambda policy: SEEN.append(id(policy)),
    "buffer": lambda policy: policy.count.add_(1),
    "print": lambda policy: print("bright"),
    "draw after a fault": lambda policy: torch.ones(2).numpy().sum() + torch.rand(1).item(),
}


@pytest.mark.parametrize("effect", EFFECTS)
def test_no_effect_happens_twice(effect, warm, capsys):
    fast, reference = warm(Effects(EFFECTS[effect]))
    fast.unread.clear()
    SEEN.clear()
    for _ in range(4):
        meets(fast, reference, shift=1)
    assert (fast.log, fast.unread, fast.count) == (reference.log, reference.unread, reference.count)
    assert SEEN.count(id(fast)) == SEEN.count(id(reference))
    assert capsys.readouterr().out.count("bright") == (8 if effect == "print" else 0)


@pytest.mark.parametrize("edit", ["steps", "weights"])
def test_an_edit_is_planned_beside_the_loop_too(edit, warm, in_the_call):
    fast, reference = warm(Euler())
    for policy in (fast, reference):
        setattr(policy, "steps", 5) if edit == "steps" else policy.network.out.weight.mul_(2)
    for _ in range(2):
        meets(fast, reference)
    is_steady(fast, reference)
    assert in_the_call == ["run"] * (edit == "steps")


@pytest.mark.parametrize("edit", ["steps", "weights"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_an_edit_round_the_workers_turn_is_not_missed(edit, when, warm):
    fast, reference = warm(Euler())
    with background.Foreground():
        compare(fast, reference, [0], tokens=5)
        background.lend(None) if when == "after" else None
        for policy in (fast, reference):
            setattr(policy, "steps", 5) if edit == "steps" else policy.network.out.weight.mul_(2)
    background.lend(None)
    for _ in range(3):
        meets(fast, reference, tokens=5)
    is_steady(fast, reference, tokens=5)


def test_the_caller_may_edit_what_it_gave_and_got(warm):
    fast, reference = warm(Euler())
    for steps in (4, 5):  # by an understudy, and from a recording
        fast.steps = reference.steps = steps
        with background.Foreground():
            fast.act(seen := torch.ones(1, 5, small.WIDTH)).zero_()
            seen.zero_()
        background.lend(None)
        meets(fast, reference, tokens=5)
        is_steady(fast, reference, tokens=5)


def test_a_policy_whose_python_must_run_is_recorded_but_not_planned_in_the_call(warm, in_the_call):
    class Logging(Euler):
        calls = 0

        def step(self, x, t, context):
            self.calls += 1
            return super().step(x, t, context)

    fast, reference = warm(Logging())
    fast.calls = 0
    for _ in range(2):
        meets(fast, reference, tokens=5)
    before = counts(fast)
    compare(fast, reference, range(2), tokens=5)
    assert (counts(fast) - before)[1] == 0 and fast.calls == reference.calls
    assert "of_loop" not in in_the_call


def test_a_value_that_never_repeats_stops_costing_programs(warm, monkeypatch):
    class Exact(Euler):
        def act(self, observation):
            return super().act(observation) * observation.round().amax().item()

    monkeypatch.setattr("stepfold.policies.beside._MAX_UNUSED", 2)
    fast, reference = warm(Exact(), shift=-1e9)
    checks = only(fast).checks
    for shift in range(0, 60, 10):
        meets(fast, reference, shift=shift)
    assert only(fast).checks == checks + 2


def test_nitrogen_at_a_new_scale_and_batch(in_the_call):
    def frame(model, seed, scale=2.0, batch=1):
        torch.manual_seed(seed)
        return model.get_action_with_cfg(inputs(seed, batch=batch), inputs(seed, 1, batch=batch), scale)[
            "action_tensor"
        ]

    fast, reference = pair(NitroGen())
    stepfold.warmup(fast, lambda seed: frame(fast, seed))
    in_the_call.clear()
    for settings in ({"scale": 3.0}, {"batch": 2}):
        eager = only(fast).eager_calls
        for seed in range(2):
            assert error(frame(fast, seed, **settings), frame(reference, seed, **settings)) < 1e-5
            background.lend(None)
        assert only(fast).eager_calls == eager + 1
    assert not in_the_call


def test_the_worker_rests_in_the_foreground_and_puts_the_interpreters_settings_back():
    turns, started, stop = [0], threading.Event(), threading.Event()

    def job():
        started.set()
        while not stop.is_set():
            turns[0] += 1

    gc.unfreeze()  # Otherwise the worker leaves the collector alone.
    settings = sys.getswitchinterval(), gc.isenabled(), gc.get_freeze_count()
    background.submit("spin", job)
    try:
        assert started.wait(60)
        with background.Foreground():
            while not background._worker._resting or not gc.isenabled():
                pass
            seen = turns[0]
            for _ in range(2000):
                torch.ones(4).exp()
            assert turns[0] == seen
    finally:
        stop.set()
    background.lend(None)
    assert (sys.getswitchinterval(), gc.isenabled(), gc.get_freeze_count()) == pytest.approx(settings)


def test_a_resting_worker_gives_up_a_lock_that_the_foreground_waits_for():
    lock, held, wanted = threading.Lock(), threading.Event(), threading.Event()

    def job():
        with lock:
            held.set()
            while not wanted.is_set():
                pass

    background.submit("hold", job)
    assert held.wait(60)
    with background.Foreground():
        while not background._worker._resting:
            pass
        wanted.set()
        assert lock.acquire(timeout=60)


def test_on_a_stand_in_gpu_only_the_callers_thread_captures(warm, graphs, monkeypatch, in_the_call):
    monkeypatch.setattr(readback, "is_remote", lambda tensor: True)
    monkeypatch.setattr("stepfold.backends.cpu.kernels.supported", lambda: False)  # It replays only torch's operations.
    fast, reference = warm(small.Multistep(), backend="torch")
    captures, replays, enter, replay = [], [], fake_cuda.CUDAGraph.__enter__, fake_cuda.CUDAGraph.replay
    monkeypatch.setattr(fake_cuda.CUDAGraph, "__enter__", lambda graph: captures.append(0) or enter(graph))
    monkeypatch.setattr(fake_cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    meets(fast, reference, tokens=5)
    assert not captures
    is_steady(fast, reference, range(4), tokens=5)
    assert (len(captures), len(replays), only(fast).provider, in_the_call) == (1, 3, "CUDA graph", [])


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=GPU) for kind in (small.Multistep, small.Backpropagating)])
def test_on_a_gpu_the_caller_can_draw_and_wait_while_a_program_is_made(kind, warm, in_the_call):
    fast, reference = warm(kind().cuda())
    for tokens in (5, 9):
        compare(fast, reference, [0], tokens=tokens)
        while background.has_work():
            torch.randn(4, device="cuda")
            torch.cuda.synchronize()
        is_steady(fast, reference, range(4), tokens=tokens)
        assert only(fast).provider == "CUDA graph"
    assert not in_the_call
