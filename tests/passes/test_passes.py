"""Seeded property tests: each rewrite changes what it should, leaves near misses alone, and keeps the values."""

import random

import pytest
import torch
from helpers import error, only, pair
from torch import nn
from torch.nn import functional as F

from stepfold.backends.cpu import kernels
from stepfold.base import machine
from stepfold.graph import aten, placeholders, source
from stepfold.graph.serial import from_json, to_json

SEEDS = range(6)
needs_kernels = pytest.mark.skipif(not kernels.supported(), reason="this processor has neither AVX2 nor AVX-512")


class Formula(nn.Module):
    def __init__(self, function, *shapes):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(
            torch.randn(shape) / max(1, torch.Size(shape[1:]).numel()) ** 0.5 for shape in shapes
        )

    def forward(self, *inputs):
        return self.function(*inputs, *self.weights)


def rewrite(module, *inputs, limit=2e-5, **options):
    """Return the passes that applied, having compared the engine with the original."""
    fast, reference = pair(module, backend="torch", **options)
    assert error(fast(*inputs), reference(*inputs)) < limit
    assert (only(fast).engine_calls, only(fast).checks) == (1, 1)
    return only(fast).passes


def random_program(rng):
    steps = [(rng.randrange(7), rng.random(), rng.random()) for _ in range(25)]

    def program(x, t, prompt, weight):
        values = [x, t.expand(4, 4) * 0.1, prompt, weight]
        for kind, first, second in steps:
            a, b = (values[int(choice * len(values))] for choice in (first, second))
            options = (
                a + b,
                (a @ b).tanh(),
                a.t().contiguous().view(4, 4),
                a * 1,
                a[:1].expand(4, 4),
                a.clone().add_(b),
            )
            values.append((*options, a.chunk(2)[1].repeat(2, 1).sin())[kind])
        return sum(values[4:]) + x

    return program


@pytest.mark.parametrize("seed", SEEDS)
def test_split_keeps_values_whichever_inputs_change(seed):
    rng = random.Random(seed)
    fast, reference = pair(Formula(random_program(rng), (4, 4)))
    inputs = [torch.randn(4, 4), torch.tensor(0.0), torch.randn(4, 4)]
    for call in range(7):
        for i in (0, 1) if call < 3 else rng.sample(range(3), rng.randrange(3)):
            inputs[i] = torch.randn_like(inputs[i])
        assert error(fast(*inputs), reference(*inputs)) < 1e-6
    assert only(fast).engine_calls == 7
    *hoisted, step = fast.forward.tuner.latest.plan.parts
    assert hoisted
    for part in hoisted:
        assert part.reads == {"conditioning": ("input_2",), "timestep": ("input_1",)}[part.name]
    assert to_json(from_json(to_json(step.graph))) == to_json(step.graph)
    assert {source(node) for node in placeholders(step.graph)} <= {"input", "weight", "value"}


def test_only_exact_identities_and_duplicates_go():
    module = Formula(lambda x, w: F.dropout(x * 1, 0.5, False).clone() @ w + x @ w + (x + 1e-15) @ w, (4, 4))
    assert rewrite(module, torch.randn(4, 4)) == {"remove_identities": 3, "merge_duplicates": 1}
    graph = module.forward.tuner.latest.plan.step.graph
    assert len(graph.find_nodes(op="call_function", target=aten.matmul.default)) == 2


@pytest.mark.parametrize("seed", SEEDS)
def test_merge_lora(seed):
    rng = random.Random(seed)
    n, m, rank, factor = rng.randint(2, 9), rng.randint(2, 9), rng.randint(1, 3), rng.uniform(-2, 2)
    layer, size = (F.linear, ()) if seed % 2 else (F.conv2d, (3, 3))
    shapes = (m, n, *size), (rank, n, *size), (m, rank, *[1] * len(size))
    x = torch.randn(2, n, 5, 5) if size else torch.randn(3, n)
    twice = Formula(
        lambda x, w, a, b: factor * layer(layer(x, a), b) + layer(x, w) + layer(layer(x, a * 2), b), *shapes
    )
    assert rewrite(twice, x)["merge_lora"] == 2
    assert "merge_lora" not in rewrite(
        Formula(lambda x, w, a, b: layer(x, w) + layer(layer(x, a).relu(), b), *shapes), x
    )
    assert "merge_lora" not in rewrite(
        Formula(lambda x, w, a, b: layer(x, w) + layer(layer(x, a), b) * x.sum(), *shapes), x
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_single_frame(seed):
    rng = random.Random(seed)
    front, side = rng.randint(0, 2), rng.randint(0, 1)
    amounts = (side, side, 1, 0, front, 2 - front)
    for frames, value, applies in ((1, 0.0, True), (2, 0.0, False), (1, 1.0, False)):
        module = Formula(lambda x, w, value=value: F.conv3d(F.pad(x, amounts, value=value), w), (4, 3, 3, 3, 3))
        assert ("single_frame" in rewrite(module, torch.randn(2, 3, frames, 6, 7))) == applies


@pytest.mark.parametrize("seed", SEEDS[:3])
def test_splits_as_slices(seed):
    rng = random.Random(seed)
    length, cut = rng.randint(7, 12), rng.randint(2, 4)

    def pieces(x, w):
        parts = (
            *x.chunk(cut, -1)[1:],
            x.split(cut, 1)[-1],
            x.split([cut, length - cut], 1)[1],
            x.unbind(1)[cut][:, None],
        )
        return torch.cat(parts, 1) * w

    fast, reference = pair(Formula(pieces, (1,)), backend="onnxruntime")
    x = torch.randn(3, length)
    assert torch.equal(fast(x), reference(x))
    assert only(fast).passes["splits_as_slices"] == 4


@pytest.mark.parametrize("affine", [False, True])
def test_batch_norm_folds_into_a_convolution_that_nothing_else_reads(affine):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolutions = nn.ModuleList(nn.Conv2d(4, 4, 3, 1, 1, groups=2, bias=affine) for _ in range(2))
            self.norm = nn.BatchNorm2d(4, affine=affine)
            for tensor in (*self.norm.parameters(), self.norm.running_mean, self.norm.running_var):
                tensor.data.uniform_(0.5, 2)

        def forward(self, x):
            shared = self.convolutions[1](self.norm(self.convolutions[0](x)))
            return self.norm(shared) + shared

    assert rewrite(Block().eval(), torch.randn(2, 4, 5, 5))["batch_norm"] == 1


def test_widening_keeps_the_rounding_of_a_timestep():
    module = Formula(lambda t, w: F.linear((t.to(w.dtype) * 1000).float().sin().to(w.dtype), w), (8, 8)).half()
    fast, reference = pair(module, backend="onnxruntime")
    t = torch.rand(4, 8) * 50
    assert error(fast(t), reference(t)) < 2e-3
    assert only(fast).passes["widen"]


@needs_kernels
@pytest.mark.parametrize("seed", SEEDS)
def test_convolution_with_norm_upsampling_and_residual(seed):
    rng = random.Random(seed)
    batch, channels, outputs = rng.randint(1, 3), 16 * rng.randint(2, 5), rng.choice([35, 48, 80])
    x = torch.randn(batch, channels, rng.randint(17, 30), rng.randint(17, 30)) + 30 * (seed % 2)

    def block(x, gamma, w, bias, skip, up, down, embedding):
        hidden = F.conv2d(F.silu(F.group_norm(x, 8, gamma, gamma)), w, bias, padding=1) + embedding
        hidden = F.conv2d(F.interpolate(hidden, scale_factor=2.0), up, padding=1)
        return F.conv2d(F.pad(hidden, (0, 1, 0, 1)), down, stride=2) + F.conv2d(x, skip) * 0.01

    square = (outputs, outputs, 3, 3)
    shapes = (
        (channels,),
        (outputs, channels, 3, 3),
        (outputs,),
        (outputs, channels, 1, 1),
        square,
        square,
        (batch, outputs, 1, 1),
    )
    passes = rewrite(Formula(block, *shapes), x, memory="low" if seed % 3 == 0 else "default")
    assert (passes["winograd"], passes["upsample"], passes["norms"]) == (2, 1, 1)


@needs_kernels
def test_near_misses_of_the_convolution_passes():
    x, shape = torch.randn(1, 32, 24, 24), (32, 32, 3, 3)
    for function, absent in (
        (lambda x, w: F.conv2d(x, w, dilation=2), "convolution"),
        (lambda x, w: F.conv2d(x.repeat(1, 2, 1, 1), w, groups=2), "convolution"),
        (lambda x, w: F.conv2d(F.interpolate(x, scale_factor=2.0, mode="bilinear"), w, padding=1), "upsample"),
        (lambda x, w: F.conv2d(F.interpolate(x, scale_factor=2.03), w, padding=1), "upsample"),
        (lambda x, w: F.conv2d(F.pad(x, (1, 1, 1, 1), mode="circular"), w) + x[:, :, :1], "epilogue"),
    ):
        assert absent not in rewrite(Formula(function, shape), x)


@needs_kernels
@pytest.mark.parametrize("seed", SEEDS)
def test_transformer_block(seed):
    rng = random.Random(seed)
    batch, tokens, width = rng.randint(1, 2), rng.choice([9, 13]) if seed % 2 else rng.randint(200, 260), 512

    def block(x, scale, q, k, v, gated, bias, out):
        hidden = F.layer_norm(x, (width,)) * (1 + scale) + scale
        heads = [F.linear(hidden, w).unflatten(-1, (4, -1)).transpose(1, 2) for w in (q, k, v)]
        hidden = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2) + hidden
        value, gate = F.linear(hidden, gated, bias).chunk(2, dim=-1)
        return x + scale * F.linear(value * F.gelu(gate, approximate="tanh" if seed % 3 else "none"), out)

    shapes = *[(width, width)] * 3, (2 * width, width), (2 * width,), (width, width)
    passes = rewrite(Formula(block, *shapes), torch.randn(batch, tokens, width), torch.randn(batch, 1, width))
    assert passes["epilogue"] == 7
    assert seed % 2 or (passes["strassen"], passes["attention"]) == (4 if batch * tokens <= 512 else 6, 1)
    assert passes.get("fuse_projections") == (3 if batch * tokens <= 512 else None)


@needs_kernels
@pytest.mark.parametrize("equal", [True, False])
def test_share_batch(equal, monkeypatch):
    from stepfold.backends.cpu.lowering import sharing

    batches = []
    monkeypatch.setattr(
        sharing,
        "_once_if_equal",
        lambda run, *tensors, once=sharing._once_if_equal: once(
            lambda *t: batches.append(len(t[0])) or run(*t), *tensors
        ),
    )
    x = torch.randn(1, 8, 512, 32).repeat(2, 1, 1, 1)
    x[1, 7, 511, 31] += 0 if equal else 1
    assert rewrite(Formula(lambda x, w: F.scaled_dot_product_attention(x, x * w, x), (32,)), x)["share_batch"] == 1
    assert batches == [1 if equal else 2]


@needs_kernels
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("read_again", [False, True])
def test_a_relu_joins_the_convolution_and_the_residual_before_it(seed, read_again):
    def bottleneck(x, narrow, middle, widen):
        summed = F.conv2d(F.conv2d(F.conv2d(x, narrow).relu(), middle, padding=1).relu(), widen) + x
        return summed.relu() - summed if read_again else summed.relu()

    torch.manual_seed(seed)
    model = Formula(bottleneck, (64, 128, 1, 1), (64, 64, 3, 3), (128, 64, 1, 1))
    assert rewrite(model, torch.randn(1 + seed, 128, 13, 14 + seed))["epilogue"] == (2 if read_again else 4)


@needs_kernels
def test_a_layer_that_runs_many_times_is_packed_once_within_the_budget(monkeypatch):
    def loop(x, weight):
        for _ in range(6):
            x = F.linear(x, weight).tanh()
        return x

    module = Formula(loop, (512, 512))
    monkeypatch.setitem(machine.FLOORS, "default", 2**21)
    fast, reference = pair(module, backend="torch")
    x = torch.randn(18, 512)
    assert error(fast(x), reference(x)) < 2e-5
    assert 2**20 <= only(fast).extra_bytes < 1.2 * 2**20
    assert only(fast).passes["linear"] == 6
