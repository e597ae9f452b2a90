"""The passes that prepare for `fuse_rows` change no bit. Their graphs run on ATen here."""

import random

import pytest
import rotations
import torch
from helpers import Function, agree, only, pair
from torch.nn import functional as F

pytest.importorskip("triton")

from stepfold.backends import aten
from stepfold.backends.cuda import fusion, joins, lowering


@pytest.fixture(autouse=True)
def without_kernels(monkeypatch):
    monkeypatch.setattr(fusion, "MIN_LONE_VALUES", 1)
    monkeypatch.setattr(lowering, "fuse_rows", lambda graph: 0)
    monkeypatch.setattr(joins, "write_in_place", lambda graph: 0)
    monkeypatch.setattr(aten, "lower", lambda graph, device, rewrites: lowering.lower_to_triton(graph, rewrites))


def passes(body, *inputs, limit=0.0):
    fast, reference = pair(Function(lambda m, *given: body(*given)), backend="torch", skip="reuse")
    agree(fast, reference, lambda model: model(*inputs), limit)
    return only(fast).passes


@pytest.mark.parametrize("tables", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["written", "stacked", "complex_", "reflected", "swapped"])
def test_a_rotation_is_found_however_it_is_spelled(name, tables):
    x, (cos, sin) = torch.randn(2, 5, 3, 12).bfloat16(), torch.randn(2, 5, 1, 6).to(tables)
    done = passes(getattr(rotations, name), x, cos, sin)
    assert ("rotary" in done) == (name not in ("reflected", "swapped"))


def test_a_table_with_one_angle_for_all_pairs_is_left_alone():
    assert "rotary" not in passes(rotations.stacked, torch.randn(2, 5, 3, 12), *torch.randn(2, 5, 1, 1))


@pytest.mark.parametrize(
    ("cuts", "cancels"),
    [([(0, 2), (2, None)], True), ([(0, -1), (-1, 9)], True), ([(2, 5), (0, 2)], False), ([(0, 2), (1, 4)], False)],
)
def test_a_cat_of_slices_is_their_tensor(cuts, cancels):
    done = passes(lambda x: torch.cat([x[:, a:b] for a, b in cuts], 1) * 2, torch.randn(5, 5))
    assert ("joins" in done) == cancels


def test_a_cat_along_another_axis_is_not():
    assert "joins" not in passes(lambda x: torch.cat([x[:2], x[2:]], 1), torch.randn(4, 4))


@pytest.mark.parametrize("seed", range(40))
def test_any_work_after_a_cat(seed):
    choose = random.Random(seed).choice
    axis, shape = choose([0, 1, 2, -1]), [4, 6, 2, 8]
    steps = [
        lambda x, first, table: x * table,
        lambda x, first, table: x + first,
        lambda x, first, table: (lambda wide: wide * wide.abs() + wide)(x.float()).bfloat16(),
        lambda x, first, table: x - x.amax(-1, keepdim=True),
        lambda x, first, table: x - x.amax(1, keepdim=True),
        lambda x, first, table: rotations.interleaved(x),
        lambda x, first, table: x.flip(1),
        lambda x, first, table: F.rms_norm(x.flatten(2), [16], eps=1e-3).unflatten(2, (2, 8)) * 2,
    ]
    chosen = [choose(steps) for _ in range(choose([1, 2, 4]))]
    table = torch.randn([choose([1, size]) for size in shape][choose([0, 1, 3]) :]).bfloat16()

    def body(a, b, table):
        x = first = torch.cat([a * 2, b + 1], axis)
        for step in chosen:
            x = step(x, first, table)
        return x

    passes(body, *torch.randn(shape).bfloat16().tensor_split([1], axis), table)
