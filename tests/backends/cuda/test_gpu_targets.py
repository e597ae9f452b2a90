"""The kernels for packed weights compile for each generation of card, and fit its shared memory. This needs no GPU."""

import os

import packing
import pytest
import torch

if os.environ.get("TRITON_INTERPRET"):
    pytest.skip("the interpreter compiles nothing", allow_module_level=True)
pytest.importorskip("triton")

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import mangle_type

from stepfold.backends.cuda.kernels import packed
from stepfold.graph.layouts import LAYOUTS

pytestmark = pytest.mark.slow
SHARED_KIB = {75: 64, 86: 99, 89: 99, 90: 227, 120: 99}


@pytest.fixture(params=SHARED_KIB)
def compiled(request, monkeypatch):
    """Compile each kernel in place of its launch, with the alignment that Triton would see."""
    made = []

    def build(kernel, grid, *args, **options):
        signature, constants, hints = {}, {}, {}
        for i, (parameter, value) in enumerate(zip(kernel.params, args, strict=True)):
            constant = parameter.is_constexpr or value is None
            signature[parameter.name] = "constexpr" if constant else mangle_type(value)
            if constant:
                constants[parameter.name] = value
            elif torch.is_tensor(value) or (value % 16 == 0 and not parameter.do_not_specialize):
                hints[i,] = [["tt.divisibility", 16]]
        source = triton.compiler.ASTSource(kernel, signature, constants, hints)
        made.append(triton.compile(source, target=GPUTarget("cuda", request.param, 32), options=options))
        assert made[-1].metadata.shared <= 1024 * SHARED_KIB[request.param]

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
