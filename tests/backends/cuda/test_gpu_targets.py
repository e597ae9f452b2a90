"""The kernels for packed weights compile for each generation of card, and fit its shared memory. This needs no GPU."""

import os
from dataclasses import replace
from unittest.mock import Mock

import packing
import pytest
import torch

if os.environ.get("TRITON_INTERPRET"):
    pytest.skip("the interpreter compiles nothing", allow_module_level=True)
pytest.importorskip("triton")

from torch.fx import Graph
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from stepfold.backends import aten, cuda
from stepfold.backends.cuda.kernels import packed
from stepfold.graph import Spec, add_placeholder, emit, results
from stepfold.graph.layouts import LAYOUTS
from stepfold.graph.packed import unpack
from stepfold.passes import Rewrites

pytestmark = pytest.mark.slow
SHARED_KIB = {75: 64, 86: 99, 89: 99, 90: 227, 120: 99}


@pytest.fixture(params=SHARED_KIB)
def compiled(request, monkeypatch):
    """Compile each kernel in place of its launch, for a card that is not there."""
    made, card = [], Mock()
    card.get_current_device.return_value = request.param
    card.get_current_target.return_value = GPUTarget("cuda", request.param, 32)

    def build(kernel, grid, *args, **options):
        made.append(kernel.warmup(*args, grid=grid, **options))
        assert made[-1].metadata.shared <= 1024 * SHARED_KIB[request.param]

    monkeypatch.setattr(driver, "_active", card)
    monkeypatch.setattr(packed, "launch", build)
    monkeypatch.setattr(packed, "summed", lambda *args: None)
    return made


@pytest.mark.parametrize("kind", LAYOUTS)
def test_each_format_compiles(kind, compiled):
    weight = packing.packed(kind, 64, 512, torch.bfloat16)
    packed.widened(*weight)
    packed._together(torch.zeros(1, 512).half(), weight[:-1], None, None, None, *packed._TILES[16][0])
    assert len(compiled) == 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("tile", [tile for tiles in packed._TILES.values() for tile in tiles], ids=str)
def test_each_tile_fits(tile, dtype, compiled):
    x, bias = torch.zeros(3, 512, dtype=dtype), torch.zeros(64, dtype=dtype)
    ending = ("gelu_tanh", 0) if tile[-1] == 1 else (None, None)
    packed._together(x, packing.packed("Q5_K", 64, 512)[:-1], bias, *ending, *tile)
    assert len(compiled) == 1


@pytest.mark.parametrize(("card", "lowered"), [((7, 0), False), ((7, 5), True), ((8, 6), True)])
def test_packed_layers_are_lowered_from_turing_on(card, lowered, monkeypatch):
    monkeypatch.setattr(cuda, "supported", lambda device, oldest=cuda.AMPERE: card >= oldest)
    graph, like = Graph(), Spec((64, 64), torch.float16, torch.device("cuda", 0))
    x, data = (
        add_placeholder(graph, "input_0", like),
        add_placeholder(graph, "weight_0", replace(like, dtype=torch.int8)),
    )
    end = graph.output(())
    weight = emit(end, unpack, data, None, "int8", like.shape, like.dtype, like.dtype, like=like)
    end.args = ((emit(end, torch.ops.aten.linear.default, x, weight, like=like),),)
    aten.lower(graph, like.device, Rewrites())
    assert (results(graph)[0].target is packed.packed_linear) == lowered
