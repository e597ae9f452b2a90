"""Seeded property tests: each rewrite changes what it should, leaves near misses alone, and keeps the values."""

import random

import pytest
import torch
from formulas import Formula, rewrite
from helpers import error, only, pair
from torch import nn
from torch.nn import functional as F

from stepfold.graph import aten, placeholders, source
from stepfold.graph.serial import from_json, to_json

SEEDS = range(6)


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
    *hoisted, step = fast.forward.router.latest.plan.parts
    assert hoisted
    for part in hoisted:
        assert part.reads == {"conditioning": ("input_2",), "timestep": ("input_1",)}[part.name]
    assert to_json(from_json(to_json(step.graph))) == to_json(step.graph)
    assert {source(node) for node in placeholders(step.graph)} <= {"input", "weight", "value"}


def test_only_exact_identities_and_duplicates_go():
    module = Formula(lambda x, w: F.dropout(x * 1, 0.5, False).clone() @ w + x @ w + (x + 1e-15) @ w, (4, 4))
    assert rewrite(module, torch.randn(4, 4)) == {"remove_identities": 2, "merge_duplicates": 1}
    graph = module.forward.router.latest.plan.step.graph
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


@pytest.mark.parametrize("mode", ["replicate", "constant"])
def test_a_single_frame_that_is_repeated(mode):
    def layer(x, w):
        return F.conv3d(F.pad(torch.cat([x[:, :, :1], x], 2), (1, 1, 1, 1, 1, 0), mode), w) + x

    for frames in (1, 2):
        passes = rewrite(Formula(layer, (3, 3, 3, 3, 3)), torch.randn(2, 3, frames, 6, 7))
        assert ("single_frame" in passes) == (frames == 1)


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


def test_only_double_cosines_become_sines():
    fast, reference = pair(Formula(lambda x, w: (x.double().cos(), x.cos() * w), (1,)), backend="onnxruntime")
    x = torch.tensor([0, 1e-9, torch.pi / 2, -3, 1e4, 1e9])
    torch.testing.assert_close(fast(x)[0], reference(x)[0], rtol=0, atol=1e-15)
    assert only(fast).passes["cosines_as_sines"] == 1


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
