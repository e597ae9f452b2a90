"""A sampling loop is found and becomes one stage, however it is written, and stays right whatever changes."""

import copy

import fake_cuda
import pytest
import small_policies as small
import torch
from chunks import chunk, compare, counts, is_steady, loop_name
from helpers import error, only, pair, stages
from small_policies import BRANCHING, HORIZON, STEADY, WIDTH, Euler

import stepfold
from stepfold.runtime import readback

GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


def settled(policy, **options):
    fast, reference = pair(policy, **options)
    compare(fast, reference, range(7))
    return fast, reference


@pytest.mark.parametrize("kind", STEADY)
def test_a_chunk_is_one_stage_that_runs_no_python(kind):
    fast, reference = settled(kind())
    is_steady(fast, reference, calls=2 if kind.loop in ("integrate", "network") else 1)
    assert stages(fast)[loop_name(fast)].engine_calls


@pytest.mark.parametrize("kind", BRANCHING)
def test_both_sides_of_a_branch_get_a_program(kind):
    fast, reference = pair(kind())
    for seed in range(6):
        compare(fast, reference, [seed], shift=(-1) ** seed)
    for shift in (1, 1, -1, 1, -1):
        is_steady(fast, reference, shift=shift)
    assert only(fast).checks == 2


def test_a_compared_number_follows_its_limit():
    fast, reference = pair(small.ComparesItem())
    compare(fast, reference, range(4), shift=1)
    fast.threshold = reference.threshold = 2.0
    compare(fast, reference, range(3), shift=1)
    compare(fast, reference, range(3), shift=3)


def test_a_branch_that_raises_still_does():
    fast, reference = settled(small.ComparesFloat())
    with pytest.raises(ValueError, match="too dark"):
        chunk(fast, 0, shift=-200)
    compare(fast, reference, range(3))


def test_a_while_on_the_sample_takes_as_many_steps_as_the_original():
    fast, reference = pair(small.UntilStill())
    for seed in range(12):
        compare(fast, reference, [seed], shift=4 * (seed % 3 - 1))
    assert only(fast).checks > 1 and only(fast).engine_calls > only(fast).checks


def test_a_loop_that_computes_with_a_number_from_its_sample_runs_by_submodule():
    fast, _ = settled(small.Normalising())
    assert "more than compare it" in stages(fast)["Normalising.integrate"].reason
    assert stages(fast)["network"].engine_calls and not stages(fast)["Normalising.integrate"].checks


class EditsItsArray(Euler):
    def integrate(self, x, context):
        times = torch.linspace(0, 1, self.steps) * 2
        times.numpy()[1:] += 1
        for t in times:
            x = self.step(x, t, context)
        return x


class ReadsItsArrayLater(Euler):
    def integrate(self, x, context):
        level = torch.zeros(1)
        array = level.numpy()
        level += context.mean()
        return super().integrate(x, context) * (2 if array[0] > 0 else 1)


@pytest.mark.retreats
@pytest.mark.parametrize("kind", [EditsItsArray, ReadsItsArrayLater])
def test_an_array_on_a_tensors_memory_stays_right(kind):
    fast, reference = pair(kind())
    for seed in range(8):
        compare(fast, reference, [seed], shift=5 * (-1) ** (seed // 4))


def test_queues_and_a_schedulers_state_end_as_the_original_leaves_them():
    fast, reference = settled(small.Queued())
    for policy in (fast, reference):
        torch.manual_seed(0)
        policy.select_action(torch.ones(1, 3, WIDTH))
    torch.testing.assert_close(
        (fast.t, fast.history, fast.actions), (reference.t, reference.history, reference.actions)
    )

    fast, reference = settled(small.KeepsHistory())
    queue, seen = fast.history, torch.ones(1, 3, WIDTH)
    for policy in (fast, reference):
        policy.act(seen)
    assert fast.history is queue and queue[-1] is seen and torch.equal(queue[0], reference.history[0])
    for policy in (fast, reference):
        policy.history.clear()
    compare(fast, reference, range(6))

    fast, reference = settled(small.Multistep())
    fast.scheduler.times.zero_()
    is_steady(fast, reference)
    torch.testing.assert_close(vars(fast.scheduler), vars(reference.scheduler))

    fast, reference = settled(small.CorrectingSolver())
    times = fast.scheduler.timestep_list
    is_steady(fast, reference, calls=2)
    assert fast.scheduler.timestep_list is times and times == reference.scheduler.timestep_list


def test_a_loop_whose_python_must_run_and_is_slow_soon_goes_to_its_submodules(monkeypatch):
    class Logged(Euler):
        def step(self, x, t, context):
            self.log.append(t)
            return super().step(x, t, context)

    monkeypatch.setattr("stepfold.runtime.router.is_slower", lambda *_: True)
    policy = Logged()
    policy.log = []
    fast, reference = pair(policy)
    compare(fast, reference, range(12))
    assert "a dry run" in stages(fast)["Logged.integrate"].reason and stages(fast)["network"].engine_calls
    assert fast.log == reference.log


class Counted(Euler):
    """Its caller's counter matters to the loop, which looks it up by a name that it computes."""

    def __init__(self):
        super().__init__()
        self.calls_1 = 0

    def act(self, observation):
        self.calls_1 += 1
        return self.plan(observation)

    def plan(self, observation):
        return super().act(observation) * getattr(self, f"calls_{len(observation)}")


class CountedInABranch(Counted):
    def plan(self, observation):
        actions = Euler.act(self, observation)
        return self.scaled(actions) if observation.mean() > 0.5 else actions

    def scaled(self, actions):
        return actions * self.calls_1


@pytest.mark.parametrize("kind", [Counted, CountedInABranch])
def test_an_attribute_that_changes_between_chunks_is_watched_if_the_loop_reads_it(kind):
    fast, reference = settled(kind())
    for seed in range(8):
        compare(fast, reference, [seed], shift=seed % 4 // 2)


EDITS = {
    "steps": lambda policy: setattr(policy, "steps", 6),
    "weights": lambda policy: policy.network.time.weight.data.mul_(3),
    "layer": lambda policy: setattr(policy.network, "out", torch.nn.Tanh()),
    "hook": lambda policy: policy.network.out.register_forward_hook(lambda _, __, output: -output),
    "method": lambda policy: setattr(policy, "step", lambda x, t, context: policy.network(x, t, context)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_between_chunks_takes_effect(edit):
    fast, reference = settled(Euler())
    before = chunk(reference, 0)
    for policy in (fast, reference):
        EDITS[edit](policy)
    assert error(chunk(reference, 0), before) > 1e-3
    compare(fast, reference, range(3))
    is_steady(fast, reference)


CALLS = {
    "noise": lambda policy, seen: policy.act(seen, noise=torch.rand(len(seen), HORIZON, WIDTH)),
    "generator": lambda policy, seen: policy.act(
        seen, generator=torch.Generator().manual_seed(torch.initial_seed() + 1)
    ),
}


@pytest.mark.parametrize("call", CALLS)
def test_given_noise_generators_and_batches(call):
    fast, reference = settled(Euler())
    for batch in (1, 3):
        compare(fast, reference, range(2), batch=batch, call=CALLS[call])
        is_steady(fast, reference, batch=batch, call=CALLS[call])


def test_a_loop_that_edits_the_noise_that_it_is_given_still_does():
    fast, reference = pair(small.WhileOnTime())
    for seed in range(5):
        noises = [torch.full((1, HORIZON, WIDTH), float(seed)) for _ in range(2)]
        for policy, noise in zip((fast, reference), noises, strict=True):
            assert policy.act(torch.ones(1, 3, WIDTH), noise) is noise
        assert error(*noises) < 1e-5


def test_an_episode_is_not_taken_for_the_loop():
    class Playing(Euler):
        def play(self, observation):
            for _ in range(6):
                observation = self.act(observation)[:, 1:].tanh()
            return observation

    fast, reference = pair(Playing())
    compare(fast, reference, [0], call=Playing.play)
    is_steady(fast, reference, calls=6, call=Playing.play)
    assert only(fast).name == "Playing.act"


def test_a_loop_outside_any_method_leaves_the_stages_to_the_submodules():
    def sample(policy, observation):
        context = policy.encoder(observation)
        return small._solve(lambda x, t: policy.network(x, t, context), policy.noise(observation), 4)

    fast, reference = pair(Euler())
    compare(fast, reference, range(4), call=sample)
    is_steady(fast, reference, calls=5, call=sample)


def test_a_loop_in_forward_can_still_be_trained_and_copied():
    fast, reference = settled(small.InForward())
    for _ in range(2):
        with torch.enable_grad():
            for policy in (fast, reference):
                chunk(policy, 0).square().sum().backward()
        torch.testing.assert_close(*([item.grad for item in policy.parameters()] for policy in (fast, reference)))
    is_steady(fast, reference)
    twin = copy.deepcopy(fast)
    compare(twin, reference, range(3))
    is_steady(twin, reference)
    assert "forward" not in vars(stepfold.restore(fast))


def test_the_step_is_in_the_plan_once_and_unused_work_not_at_all():
    class Wasteful(Euler):
        def step(self, x, t, context):
            self.encoder(x).cos()
            return super().step(x, t, context)

    fast, reference = pair(Wasteful())
    fast.steps = reference.steps = 40
    compare(fast, reference, range(2))
    names = [str(node.target) for part in fast.act.router.latest.plan.pieces for node in part.graph.nodes]
    assert sum("attention" in name for name in names) == 1 and not any("cos" in name for name in names)


@pytest.mark.parametrize("kind", [small.Multistep, small.RealTime, small.ComparesItem])
def test_on_a_stand_in_gpu_a_chunk_is_one_replay(kind, graphs, monkeypatch):
    monkeypatch.setattr(readback, "is_remote", lambda tensor: True)
    monkeypatch.setattr("stepfold.backends.cpu.kernels.supported", lambda: False)  # It replays only torch's operations.
    fast, reference = pair(kind(), backend="torch")
    for seed in range(6):
        compare(fast, reference, [seed], shift=(-1) ** seed)
    replays, replay = [], fake_cuda.CUDAGraph.replay
    monkeypatch.setattr(fake_cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    is_steady(fast, reference, shift=-1)
    assert len(replays) == 2
    is_steady(fast, reference, shift=1)


ON_A_DEVICE = [kind for kind in (*STEADY, *BRANCHING) if kind not in (small.ThroughNumpy, small.WarmStart)]


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=GPU) for kind in ON_A_DEVICE])
def test_on_a_gpu_a_chunk_is_one_graph_and_only_a_branch_makes_the_host_wait(kind, monkeypatch):
    fast, reference = pair(kind().cuda())
    for seed in range(8):
        compare(fast, reference, [seed], shift=(-1) ** seed)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    before, shared = counts(fast), kind.loop in ("integrate", "network")  # The encoder is a stage too.
    try:
        torch.cuda.set_sync_debug_mode(
            "default" if shared or kind in (*BRANCHING, small.Sampling, small.Solver) else "error"
        )
        actual = chunk(fast, 50, shift=-1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert error(actual, chunk(reference, 50, shift=-1)) < 1e-4
    assert (counts(fast) - before).tolist() == [len(replays), 0, 0, 0] and len(replays) == 1 + shared
