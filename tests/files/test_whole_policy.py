"""`export` writes a policy as one file, from observation and noise to actions."""

import copy
import json
import math
from collections import deque
from importlib.util import find_spec

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import Function, error, only, python
from torch import nn

import stepfold
from benchmarks.settings import Settings
from benchmarks.workloads import WORKLOADS
from stepfold.errors import StageError, UsageError

pytestmark = pytest.mark.filterwarnings("error:.*is written as its submodules")
slow, WIDTH = pytest.mark.slow, 32
needs_rtx = pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="TensorRT-RTX is not installed")


def euler(m, x, seen):
    for i in range(m.steps):
        x = x + m.velocity(x, i / m.steps, seen) / m.steps
    return x


def ancestral(m, x, seen):
    for i in reversed(range(m.steps)):
        x = 0.9 * x - m.velocity(x, i / m.steps, seen) / (i + 2)
        x = x + 0.01 * i * torch.randn_like(x) if i else x
    return x


def heun(m, x, seen):
    for i in range(m.steps):
        slope = m.velocity(x, i / m.steps, seen)
        x = x + (slope + m.velocity(x + slope / m.steps, (i + 1) / m.steps, seen)) / (2 * m.steps)
    return x


def guided(m, x, seen):
    time = torch.tensor(1.0)
    while time > 0.01:
        plain = m.velocity(x, time, torch.zeros_like(seen))
        x, time = x - (plain + 2 * (m.velocity(x, time, seen) - plain)) / m.steps, time - 1 / m.steps
    return x


def multistep(m, x, seen):
    slopes = []
    for i in range(m.steps):
        slopes.append(m.velocity(x, i / m.steps, seen))
        x = x + (slopes[-1] if i < 2 else (23 * slopes[-1] - 16 * slopes[-2] + 5 * slopes[-3]) / 12) / m.steps
    return x


def trajectory(m, x, seen):
    path = [x]
    for i in range(m.steps):
        path.append(path[-1] + m.velocity(path[-1], i / m.steps, seen) / m.steps)
    return torch.stack(path).mean(0)


def branching(m, x, seen):
    return euler(m, x, seen if seen.mean() > -1 else -seen)


class Arm(nn.Module):
    def __init__(self, solver, steps=8):
        super().__init__()
        self.solver, self.steps, self.queue = solver, steps, deque()
        self.words, self.eye = nn.Embedding(16, WIDTH), nn.Linear(5, WIDTH)
        self.net = nn.Sequential(nn.Linear(WIDTH, 16 * WIDTH), nn.GELU(), nn.Linear(16 * WIDTH, WIDTH), nn.Tanh())

    def velocity(self, x, time, seen):
        return self.net(x * seen + time)

    def sample(self, state, tokens, generator=None):
        seen = self.eye(state) + self.words(tokens).mean(1) + state[:, :1]
        return self.solver(self, torch.randn(1, 4, WIDTH, generator=generator), seen[:, None])

    def chunk(self, batch, generator=None):
        return self.sample(batch["state"], batch["tokens"], generator)[..., :3]

    def act(self, batch):
        if not self.queue:
            self.queue.extend(self.chunk(batch).unbind(1))
        return self.queue.popleft()


def observe(seed, words=3, shift=0.0):
    torch.manual_seed(seed)
    return {"state": torch.rand(1, 5) + shift, "tokens": torch.randint(16, (1, words))}


def exported(policy, folder, requests=(lambda m: m.chunk(observe(0)),), **options):
    reference = copy.deepcopy(policy.eval())
    stepfold.accelerate(policy, progress=False)
    for request in requests:
        request(policy)
    stream = torch.get_rng_state()
    paths = stepfold.export(policy, folder, **options)
    assert torch.equal(stream, torch.get_rng_state())
    return paths, reference


def run_plainly(path, batch):
    """Draw the noise as docs/lerobot.md says to."""
    session = onnxruntime.InferenceSession(path)
    feeds, shapes = {f"batch.{k}": v for k, v in batch.items()}, {x.name: x.shape for x in session.get_inputs()}
    feeds["noise"] = torch.randn(shapes["noise"])
    if "step_noise" in shapes:
        feeds["step_noise"] = torch.stack(
            [torch.randn(shapes["step_noise"][1:]) for _ in range(shapes["step_noise"][0])]
        )
    return torch.from_numpy(session.run(["actions"], {name: feeds[name].numpy() for name in shapes})[0])


@pytest.mark.parametrize(
    "solver", [ancestral, *(pytest.param(x, marks=slow) for x in (multistep, euler, heun, guided, trajectory))]
)
def test_a_loop_is_one_file_that_has_its_step_and_its_weights_once(solver, tmp_path):
    (path,), reference = exported(Arm(solver, 24), tmp_path)
    assert path.name == "Arm.chunk.onnx"
    graph = onnx.load(path).graph
    assert [item.name for item in graph.input][:3] == ["batch.state", "batch.tokens", "noise"]
    assert sum(node.op_type == "Loop" for node in graph.node) == 1
    assert sum(node.op_type == "Tanh" for node in graph.node) <= 4
    assert path.stat().st_size < 1.4 * sum(item.nbytes for item in reference.parameters())
    loaded = stepfold.load(tmp_path, like=copy.deepcopy(reference))
    for seed in (1, 2, 3):
        expected, stream = reference.chunk(observe(seed)), torch.get_rng_state()
        assert error(run_plainly(path, observe(seed)), expected) < 1e-5
        assert error(loaded.chunk(observe(seed)), expected) < 1e-5
        assert torch.equal(stream, torch.get_rng_state())
    assert (only(loaded).backend, only(loaded).engine_calls, only(loaded).checks) == ("file", 3, 1)


def test_the_other_side_of_a_branch_is_never_a_wrong_action(tmp_path):
    (path,), reference = exported(Arm(branching, 4), tmp_path)
    assert error(run_plainly(path, observe(1)), reference.chunk(observe(1))) < 1e-5
    assert run_plainly(path, observe(1, shift=-9)).isnan().all()
    loaded = stepfold.load(tmp_path, like=reference, check=False)
    for _ in range(4):
        assert error(loaded.chunk(observe(1)), reference.chunk(observe(1))) < 1e-5
    with pytest.raises(UsageError, match="another way"):
        loaded.chunk(observe(1, shift=-9))


def test_each_length_has_a_file_and_a_queue_stays_outside(tmp_path):
    requests = [lambda m, n=n: [m.act(observe(0, n)) for _ in range(4)] for n in (3, 5)]
    paths, reference = exported(Arm(euler, 4), tmp_path, requests)
    assert [path.name for path in paths] == ["Arm.chunk.onnx", "Arm.chunk-2.onnx"]
    (data,) = tmp_path.glob("*.data")
    assert data.stat().st_size < 1.3 * sum(item.nbytes for item in reference.parameters())
    loaded = stepfold.load(tmp_path, like=copy.deepcopy(reference))
    for seed in range(8):
        assert (
            error(loaded.act(observe(seed, 3 + seed // 4 * 2)), reference.act(observe(seed, 3 + seed // 4 * 2))) < 1e-5
        )
    assert only(loaded).engine_calls == 2
    with pytest.raises(UsageError, match="export it for this shape"):
        loaded.chunk(observe(0, 4))
    with pytest.raises(Exception, match="invalid dimensions"):
        run_plainly(paths[0], observe(0, 4))


class Remembering(Arm):
    def chunk(self, batch):
        return self.sample(self.queue[-1], batch["tokens"])

    def act(self, batch):
        self.queue.append(batch["state"])
        return self.chunk(batch)


@slow
def test_an_observation_from_a_queue_is_not_taken_for_a_weight(tmp_path):
    (path,), reference = exported(Remembering(euler, 4), tmp_path, [lambda m: m.act(observe(0))])
    assert path.name == "Remembering.sample.onnx"
    loaded = stepfold.load(tmp_path, like=copy.deepcopy(reference), check=False)
    assert error(loaded.act(observe(1)), reference.act(observe(1))) < 1e-5


@slow
def test_a_generator_that_is_passed_gives_the_noise(tmp_path):
    def request(m, seed=0):
        return m.chunk(observe(9), torch.Generator().manual_seed(seed))

    _, reference = exported(Arm(ancestral, 4), tmp_path, [request])
    loaded = stepfold.load(tmp_path, like=copy.deepcopy(reference))
    assert max(error(request(loaded, seed), request(reference, seed)) for seed in (1, 2)) < 1e-5


class Gridded(Arm):
    """Its loop is in `forward`, and it looks at one input's values."""

    def forward(self, state, grid):
        ramp = (torch.arange(WIDTH) % grid[1]).float().cos()
        return euler(self, torch.randn(1, math.prod(grid.tolist()), WIDTH), self.eye(state) * ramp)


@slow
def test_what_follows_from_a_pinned_input_is_computed_beforehand(tmp_path):
    def request(m, seed=0, grid=(2, 3)):
        return m(observe(seed)["state"], torch.tensor(grid))

    policy = Gridded(euler, 4)
    (path,), reference = exported(policy, tmp_path, [request] * 3)
    assert not {"Cos", "Sin", "Mod"} & {node.op_type for node in onnx.load(path).graph.node}
    loaded = stepfold.load(tmp_path, like=copy.deepcopy(reference))
    assert error(request(loaded, 1), request(reference, 1)) < 1e-5
    with pytest.raises(UsageError, match="another way"):
        request(loaded, grid=(3, 2))
    for seed, grid in enumerate([(2, 3), (3, 2)] * 3):
        assert error(request(policy, seed, grid), request(reference, seed, grid)) < 1e-5
    assert only(policy).engine_calls >= 6


class Watching(Arm):
    def look(self):
        return euler(self, torch.randn(1, 4, WIDTH), self.eye(self.queue[-1] if self.queue else self.seen))


@pytest.mark.parametrize("queued", [True, False])
def test_a_loop_that_reads_its_observation_from_its_module_is_refused(queued, tmp_path):
    def request(m):
        m.queue.append(torch.rand(1, 5)) if queued else setattr(m, "seen", torch.rand(1, 5))
        return m.look()

    with pytest.raises(StageError, match="from a queue or an attribute"):
        exported(Watching(euler, 3), tmp_path, [request] * (1 if queued else 5), whole_loop=True)


def scaled(m, x, seen):
    return euler(m, x, seen / seen.norm().item())


def warm_started(m, x, seen):
    m.previous = euler(m, x + getattr(m, "previous", 0), seen)
    return m.previous


@pytest.mark.parametrize(("solver", "cause"), [(scaled, "reads a float"), (warm_started, "the next one reads")])
def test_what_no_file_can_hold_is_refused(solver, cause, tmp_path):
    with pytest.raises(StageError, match=f"{cause}.*; "):
        exported(Arm(solver, 3), tmp_path / "files", whole_loop=True)
    assert not (tmp_path / "files").exists()


@slow
def test_submodules_are_written_on_request_or_with_a_warning(tmp_path):
    for i, options in enumerate([{"whole_loop": False}, {"dynamic": True}]):
        assert {path.stem for path in exported(Arm(euler, 3), tmp_path / str(i), **options)[0]} == {"eye", "net"}
    with pytest.warns(UserWarning, match="is written as its submodules.*reads a float"):
        assert {path.stem for path in exported(Arm(scaled, 3), tmp_path / "2")[0]} == {"eye", "net"}


def test_insisting_needs_a_loop_of_fixed_sizes(tmp_path):
    with pytest.raises(UsageError, match="no sampling loop"):
        exported(Arm(euler), tmp_path, [], whole_loop=True)
    with pytest.raises(UsageError, match="leave out dynamic"):
        exported(Arm(euler), tmp_path, [], whole_loop=True, dynamic=True)


def test_complex_constants_are_written_as_pairs(tmp_path):
    def rotate(m, x):
        return torch.view_as_real(torch.view_as_complex(m.layer(x).unflatten(-1, (4, 2))) * m.turns)

    x, model = torch.randn(3, 8), Function(rotate, turns=torch.polar(torch.ones(3, 4), torch.randn(3, 4)))
    (path,), reference = exported(model, tmp_path, [lambda m: m(x)])
    assert error(stepfold.load(path)(x + 1), reference(x + 1)) < 1e-5


@slow
@needs_rtx
def test_tensorrt_builds_a_loop(tmp_path):
    (path,), _ = exported(Arm(ancestral), tmp_path, format="tensorrt")
    assert path.name == "Arm.chunk.plan" and path.stat().st_size > 2**17


ALONE = """
import sys, numpy, onnxruntime
session, feeds = onnxruntime.InferenceSession({0!r}), numpy.load({1!r})
print(session.run(["actions"], {{x.name: feeds[x.name] for x in session.get_inputs()}})[0].tolist())
assert not {{"stepfold", "torch"}} & set(sys.modules)
"""


@slow
@pytest.mark.skipif(not find_spec("lerobot"), reason="LeRobot is not installed")
@pytest.mark.parametrize("name", ["diffusion-policy", "smolvla", "pi05", "groot"])
def test_lerobots_policies_run_without_stepfold(name, tmp_path):
    workload = WORKLOADS[name](Settings(smoke=True, steps=10))
    policy = workload.build()
    workload.set_steps(policy, 10)
    batch = workload.observe(policy)
    torch.manual_seed(1)
    expected = policy.predict_action_chunk(dict(batch))
    stepfold.accelerate(policy, progress=False).predict_action_chunk(workload.observe(policy))
    (path,) = stepfold.export(policy, tmp_path)
    assert path.name.endswith("Policy.predict_action_chunk.onnx")
    torch.manual_seed(1)
    assert error(run_plainly(path, batch), expected) < 1e-4

    feeds = {f"batch.{key}": value.numpy() for key, value in batch.items()}
    shapes = {item.name: item.shape for item in stepfold.load(path).inputs if "noise" in item.name}
    torch.manual_seed(1)
    feeds |= {key: torch.randn(shape).numpy() for key, shape in shapes.items()}
    np.savez(tmp_path / "feeds.npz", **feeds)
    alone = torch.tensor(json.loads(python(ALONE.format(str(path), str(tmp_path / "feeds.npz")))))
    assert error(alone, expected) < 1e-4
    if find_spec("tensorrt_rtx"):
        assert [item.suffix for item in stepfold.export(policy, tmp_path, format="tensorrt")] == [".plan"]
