"""The layers of action policies reach the kernels: short convolutions, rows of arithmetic, written-out attention."""

import math
import random

import pytest
import torch
from formulas import Formula, rewrite
from helpers import error, only, pair
from torch import nn
from torch.nn import functional as F

import stepfold
from stepfold.backends.cpu import kernels, spots
from stepfold.backends.cpu.replay.tape import Tape, _Launches
from stepfold.base import machine

pytestmark = pytest.mark.skipif(not kernels.supported(), reason="this processor has neither AVX2 nor AVX-512")
LOWEST = torch.finfo(torch.float32).min


def with_work(function):
    """A graph with no large product is left to torch."""
    return lambda x, *rest: function(x, *rest[:-1]) + 0 * F.linear(x.flatten()[-1:].expand(16, 256), rest[-1]).sum()


def lowered(function, *inputs, shapes=(), **options):
    with spots.checking():
        return rewrite(Formula(with_work(function), *shapes, (256, 256)), *inputs, **options)


@pytest.mark.parametrize("seed", range(6))
def test_a_unet_on_short_sequences(seed, launches, monkeypatch):
    rng = random.Random(seed)
    batch, length, width, taps = rng.randint(1, 3), 2 * rng.randint(4, 12), rng.choice([32, 64]), rng.choice([3, 5])

    def unet(x, film, first, gamma, down, bias, up, last):
        hidden = F.mish(F.group_norm(F.conv1d(x.mT, first, bias, padding=taps // 2), 8, gamma, bias))
        hidden = film[:, :width, None] * hidden + film[:, width:, None]
        lower = F.conv_transpose1d(F.conv1d(hidden, down, stride=2, padding=1), up, bias, stride=2, padding=1)
        return F.conv1d(torch.cat([lower, hidden], 1), last).mT

    shapes = (width, 6, taps), (width,), (width, width, 3), (width,), (width, width, 4), (6, 2 * width, 1)
    monkeypatch.setitem(machine.FLOORS, "low", 2**18)
    inputs = torch.randn(batch, length, 6), torch.randn(batch, 2 * width)
    passes = lowered(unet, *inputs, shapes=shapes, memory="low" if seed % 2 else "default")
    assert passes["convolution"] == 4
    assert launches["linear"] == 5 and launches["combine_runs"] == 1 and launches["run_rows"] >= 2


@pytest.mark.parametrize("seed", range(4))
def test_wide_sequences_go_by_tiles_that_keep_outliers_in_their_windows(seed, launches):
    rng = random.Random(seed)
    taps, length, padding = (3, 5)[seed % 2], rng.randint(20, 40), rng.randint(0, 2)
    module = Formula(lambda x, w, b: F.conv1d(x, w, b, padding=padding), (330, 400 + seed, taps), (330,))
    x = torch.randn(2, 400 + seed, length)
    fast, reference = pair(module, backend="torch")
    assert error(fast(x), reference(x)) < 2e-6
    assert only(fast).passes["winograd"] == 1 and launches["linear"] == taps + 1
    x[0, 7, rng.randrange(length)] = 1e9
    actual, expected = fast(x), reference(x)
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < 1e-5 and only(fast).eager_calls == 0
    assert "winograd" not in rewrite(stepfold.restore(module), x, memory="low")


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.conv1d(x, w, dilation=2),
        lambda x, w: F.conv1d(x.repeat(1, 2, 1), w, groups=2),
        lambda x, w: F.conv1d(x[0], w),
        lambda x, w: F.conv_transpose1d(x, w, stride=2),
        lambda x, w: F.conv_transpose1d(x, w, stride=3, output_padding=2),
    ],
)
def test_convolutions_that_are_no_plain_windows_stay(function):
    assert "convolution" not in lowered(function, torch.randn(1, 32, 20), shapes=[(32, 32, 3)])


@pytest.mark.parametrize(
    ("function", "x", "weight"),
    [
        (lambda x, w: F.conv2d(x, w, stride=8, padding=0), (2, 3, 67, 64), (96, 3, 8, 8)),
        (lambda x, w: F.conv2d(x, w, stride=(2, 3)), (1, 128, 23, 30), (128, 128, 1, 1)),
        (lambda x, w: F.conv3d(x, w, stride=(2, 8, 8)), (40, 3, 2, 8, 8), (80, 3, 2, 8, 8)),
    ],
)
def test_patches(function, x, weight, launches):
    assert lowered(function, torch.randn(x), shapes=[weight])["convolution"] == 1
    assert launches["linear"] == 2


def test_a_gate_is_not_joined_with_its_value(launches):
    def mlp(x, gate, value):
        return F.silu(F.linear(x, gate)) * F.linear(x, value)

    passes = rewrite(Formula(mlp, (256, 128), (256, 128)), torch.randn(40, 128))
    assert passes["epilogue"] == launches["linear"] == 2 and not launches["run_rows"]


def turned(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def turned_into_slices(x, cos, sin):
    half, result = x.shape[-1] // 2, torch.empty_like(x)
    (first, second), cos, sin = x.split(half, -1), cos[..., :half], sin[..., :half]
    result[..., :half] = first * cos - second * sin
    result[..., half:] = second * cos + first * sin
    return result


ROWS = [
    turned,
    turned_into_slices,
    lambda x, a, b: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + a) + b,
    lambda x, a, b: F.rms_norm(x, x.shape[-1:], a.flatten()[: x.shape[-1]]) - b,
    lambda x, a, b: ((x - a[..., :1] * x) / (2 + b.sigmoid())).clamp(-1, 1) * a.flatten()[0] + (1 - x).relu(),
    lambda x, a, b: F.mish(30 * x) + F.gelu(x * a) * F.silu(x + b) - F.gelu(x, approximate="tanh"),
    lambda x, a, b: torch.cat([x.sum(-1, keepdim=True), (x * x).sqrt(), x + a, x[..., :3]], -1) * 2,
]


@pytest.mark.parametrize("function", ROWS)
@pytest.mark.parametrize("seed", range(3))
def test_rows(function, seed, launches, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr("stepfold.backends.cpu.kernels.rows.threads_for", lambda _: 1 + seed)
    shape = *(rng.randint(2, 5) for _ in range((1, 3, 5)[seed])), (6, 50, 32)[seed]
    other = [size if axis % 2 or axis == len(shape) - 1 else 1 for axis, size in enumerate(shape)]
    x = torch.randn(shape).transpose(0, -2).contiguous().transpose(0, -2)
    assert lowered(function, x, torch.randn(other), torch.randn(other))["fuse_rows"]
    assert launches["run_rows"] >= 1


def test_rows_keep_unusual_values_where_torch_has_them(launches):
    def function(x):
        y = torch.cat([F.mish(x), x.clamp(-1, 1), x.relu(), x.sigmoid(), x.rsqrt()], -1)
        return y.nan_to_num(7, 8, 9).clamp(-100, 100)

    x = torch.tensor([[math.nan, math.inf, -math.inf, 0, 1e30, -1e30, 88, -88, 20, 1e-30]])
    assert lowered(function, x)["fuse_rows"] >= 6


def test_the_norm_of_each_head_is_one_pass():
    def norm(x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)

    assert lowered(norm, torch.randn(1, 5, 3, 32))["fuse_rows"] >= 5


def test_channels_last_images_are_not_taken_as_rows():
    def function(x, w):
        y = F.conv2d(x, w, padding=1)
        return y * y.sigmoid() * 2 - y * y

    assert "fuse_rows" not in rewrite(Formula(function, (64, 64, 3, 3)), torch.randn(1, 64, 16, 16))


MASKINGS = {
    "none": lambda scores, mask: scores,
    "where": lambda scores, mask: torch.where(mask, scores, LOWEST),
    "weak": lambda scores, mask: scores.masked_fill(~mask, -2.0),
    "added": lambda scores, mask: torch.where(mask, 0.0, -2.4e38) + scores,
    "infinite": lambda scores, mask: scores.masked_fill(~mask, -math.inf),
    "by key": lambda scores, mask: scores + torch.where(mask[:, :, 1:2], 0.0, -math.inf),
    "by query": lambda scores, mask: torch.where(mask[..., :1], scores, LOWEST),
}


@pytest.mark.parametrize(("seed", "masking"), list(enumerate(MASKINGS)))
def test_attention_that_is_written_out(seed, masking, launches):
    rng = random.Random(seed)
    batch, queries, keys, depth = rng.randint(1, 2), rng.randint(16, 80), rng.randint(5, 130), rng.choice([8, 24, 64])

    def attention(q, k, v, mask):
        if seed % 2:
            k, v = (x[:, :, :, None].expand(-1, -1, -1, 3, -1).reshape(batch, keys, 6, -1) for x in (k, v))
            k, v = k.transpose(1, 2), v.permute(0, 2, 1, 3)
        else:
            k, v = (x.transpose(1, 2)[:, :, None].expand(-1, -1, 3, -1, -1).reshape(batch, 6, keys, -1) for x in (k, v))
        scores = q @ k.transpose(2, 3)
        scores = scores * 0.2 if seed % 3 else scores / 5
        return (MASKINGS[masking](scores, mask).softmax(-1) @ v).nan_to_num(3)

    mask = torch.rand(batch, 1, queries, keys) > 0.4
    mask[:, :, 0] = False
    tensors = torch.randn(batch, 6, queries, depth), *torch.randn(2, batch, keys, 2, depth)
    assert lowered(attention, *tensors, mask)["attention"] == launches["attend"] == 1


def test_attention_whose_weights_are_wanted_stays():
    def attention(x):
        weights = (x @ x.mT).softmax(-1)
        return (weights @ x).sum() + weights

    assert "attention" not in lowered(attention, torch.randn(1, 2, 32, 16))


@pytest.mark.parametrize("kind", [torch.bool, torch.float32])
def test_the_operator_with_a_mask_for_each_query(kind, launches):
    mask = torch.rand(2, 1, 40, 100) > 0.5
    mask[:, :, 3] = False
    mask = mask if kind is torch.bool else torch.randn(mask.shape).masked_fill(~mask, -math.inf)
    tensors = torch.randn(2, 3, 40, 16), *torch.randn(2, 2, 3, 100, 16)
    assert lowered(F.scaled_dot_product_attention, *tensors, mask)["attention"] == launches["attend"] == 1


def replayed(launches, **options):
    """Return a module that is past its recorded call, and the original."""

    def step(x, index, first, second, table):
        hidden = F.layer_norm(F.linear(x, first), (256,)) + table[index]
        top, _ = torch.cat([hidden, hidden.sin()], 0).max(0)
        return F.linear(F.silu(hidden) * top, second).mT

    fast, reference = pair(Formula(step, (256, 256), (256, 256), (5, 256)), backend="torch", **options)
    for _ in range(14):
        fast(*step_inputs())
    launches.clear()
    return fast, reference


def step_inputs():
    return torch.randn(256, 20).T, torch.randint(5, (20,))


def test_a_replay_launches_nothing_from_python_and_owns_no_result(launches, caplog):
    with torch.inference_mode():
        fast, reference = replayed(launches)
    calls = [step_inputs() for _ in range(3)]
    with torch.inference_mode():
        results = [fast(*inputs) for inputs in calls]
    assert max(error(result, reference(*inputs)) for result, inputs in zip(results, calls, strict=True)) < 2e-5
    assert not launches and not caplog.records and only(fast).eager_calls == 0


def test_a_replay_can_be_skipped(launches):
    fast, _ = replayed(launches, skip="replay")
    fast(*step_inputs())
    assert launches["linear"] == 2


@pytest.mark.parametrize("change", ["move", "edit"])
def test_a_replay_follows_the_weights(change, launches):
    fast, reference = replayed(launches, memory="low")
    for module in (fast, reference):
        for weight in module.parameters():
            old = weight.data
            weight.data = old.clone() if change == "move" else old.mul_(1.5)
            old.fill_(math.nan) if change == "move" else None
    inputs = step_inputs()
    assert error(fast(*inputs), reference(*inputs)) < 2e-5


@pytest.mark.parametrize("seed", range(12))
def test_a_tape_makes_torchs_copies_natively(seed):
    rng = random.Random(seed)
    shape, dtype = (
        [rng.randint(2, 4) for _ in range(rng.randint(1, 4))],
        rng.choice([torch.float32, torch.int64, torch.bool]),
    )
    order, axis = rng.sample(range(len(shape)), len(shape)), rng.randrange(-len(shape), len(shape))
    amounts = [rng.randint(-1, 2) for _ in range(2 * rng.randint(1, len(shape)))]

    def moves(x):
        x = x.permute(order)
        joined = torch.cat([x, x.new_zeros(0), x[..., :1].expand_as(x), torch.ones(x.shape, dtype=dtype)], axis)
        return (
            F.pad(joined[..., ::2].contiguous(), [abs(n) for n in amounts[:2]]),
            F.pad(x, amounts, value=1),
            torch.stack([x, x], axis),
        )

    tape, (first, second) = Tape(), (4 * torch.rand(2, *shape)).floor().to(dtype)
    tape.record(moves, [first])
    assert tape.is_whole and tape.check([second], moves(second)) and tape.is_checked
    assert type(tape._steps[-1]) is _Launches


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(32, 64), nn.SiLU(), nn.Linear(64, 32))
        self.matrices = nn.Parameter(torch.randn(3, 32, 20) / 6)

    def sample(self, x, robot):
        matrix = self.matrices[robot]
        for _ in range(12):
            x = x - 0.1 * F.pad(torch.bmm(self.net(x), matrix), (5, 7))
        return x


def test_a_replayed_loop_takes_in_its_steps_and_yields_to_a_thread_that_runs_one(monkeypatch, caplog):
    fast, reference = pair(Looping(), backend="torch")
    replays, replay = [], Tape.replay
    monkeypatch.setattr(Tape, "replay", lambda tape, inputs: replays.append(tape) or replay(tape, inputs))

    def request(seed):
        replays.clear()
        inputs = torch.randn(1, 9, 32), torch.tensor([seed % 3])
        assert error(fast.sample(*inputs), reference.sample(*inputs)) < 1e-5

    for seed in range(12):
        request(seed)
    (outer,) = replays
    assert [type(step) for step in outer._steps] == [_Launches] and not caplog.records
    with next(iter(outer._spliced))._lock:
        request(1)
    assert len(replays) > 10 and only(fast).eager_calls == 0
