"""Without a GPU: every kernel compiles for each generation of card and fits its shared memory, and its numbers hold."""

import os
import re
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import packing
import pytest
import torch
from helpers import python, slow

if os.environ.get("TRITON_INTERPRET"):
    pytest.skip("the interpreter compiles nothing", allow_module_level=True)
pytest.importorskip("triton")

from torch.fx import Graph
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from benchmarks.launches import engine, steps
from stepfold.backends import aten, cuda
from stepfold.backends.cuda.kernels import attention, convolution, group_norm, linear, packed, rows
from stepfold.graph import Spec, add_placeholder, emit, to_function
from stepfold.graph.layouts import LAYOUTS
from stepfold.graph.packed import unpack
from stepfold.passes import Rewrites

SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 120: 99}
AMPERE_ON = list(SHARED_KIB)[1:]


def cards(numbers, quick=()):
    values = [number if number in quick else slow(number) for number in numbers]
    return pytest.mark.parametrize("compiled", values, indirect=True)


@pytest.fixture
def compiled(request, monkeypatch):
    """Compile each kernel in place of its launch, for a card that is not there."""
    made, card, shared = [], Mock(), 1024 * SHARED_KIB[request.param]
    card.get_current_device.return_value = request.param
    card.get_current_target.return_value = GPUTarget("cuda", request.param, 32)

    def build(kernel, grid, *args, **options):
        made.append(kernel.warmup(*args, grid=grid, **options))
        assert made[-1].metadata.shared <= shared

    def run_each(problem, device, candidates):
        own = [run for name, run in candidates.items() if name.startswith("triton")]
        return [run() for run in own or list(candidates.values())[:1]][-1]

    monkeypatch.setattr(driver, "_active", card)
    monkeypatch.setattr(linear, "_shared_bytes", lambda device: shared)
    for module in (attention, convolution, group_norm, linear, packed, rows):
        monkeypatch.setattr(module, "launch", build)
    for module in (attention, linear):
        monkeypatch.setattr(module, "fastest", run_each)
    return made


def half():
    """Return bf16, if the card that is compiled for has it."""
    return torch.bfloat16 if driver.active.get_current_target().arch in AMPERE_ON else torch.float16


def zeros(*shape):
    return torch.zeros(shape, dtype=half())


@cards(AMPERE_ON, quick=[120])
@pytest.mark.parametrize("gate", [None, slow(0)])
def test_each_linear_tile_fits(compiled, gate):
    for height in (512, 64):
        linear.activated_linear(zeros(height, 512), zeros(512, 512), zeros(512), "gelu_tanh", gate)
    assert len(compiled) >= 2


@cards(AMPERE_ON, quick=[86])
@pytest.mark.parametrize("width", [slow(64), 128])
def test_each_attention_tile_fits(compiled, width):
    query, key = zeros(1, 2, 512, width), zeros(1, 2, 256, width)
    attention.attend(query, key, key, 0.1, True)
    attention.attend(query, key[:, :, :64], key[:, :, :64], 0.1, False)
    assert len(compiled) == 4


@cards(AMPERE_ON, quick=[80])
def test_norms_and_windows_compile(compiled):
    for side in (8, 64):
        group_norm.group_affine(zeros(1, 64, side, side), 2, zeros(64), zeros(64), 1e-5, zeros(64, 1, 1))
    convolution.patches(zeros(1, 64, 8, 8), 1, 8, 8)
    x = zeros(4, 16384)
    rows.fused(("y0 = layer_norm(x0, inside, width, 1e-5)",), x.shape, (1,), [(x.shape, x.dtype)], x)
    assert len(compiled) == 5


@cards([89], quick=[89])
def test_offsets_into_a_long_video_have_64_bits(compiled):
    x = torch.empty(1, 128, 33, 720, 1280, dtype=torch.bfloat16, device="meta")
    rows.apply(("y0 = x0 / row_sum(x0, inside)",), [x], [x], x.shape, (1,))
    products = [line for line in compiled[0].asm["ttir"].splitlines() if "arith.muli" in line]
    assert products and not any("xi32>" in line for line in products)


@cards(AMPERE_ON, quick=[90])
def test_a_row_of_heads_is_read_in_vectors_at_64_bit_offsets(compiled):
    x = torch.empty(2, 75600, 3, 40, 128, dtype=torch.bfloat16, device="meta")[:, :, 0]
    table = torch.empty(75600, 1, 128, device="meta")
    body = ("y0 = quarter_turn(rms_norm(x0, inside, width, 1e-6), column, 1, ROWS, COLUMNS) * x1",)
    rows.fused(body, x.shape, (2, 3), [(x.shape, x.dtype)], x, table)
    assert not any("arith.muli" in line and "xi32>" in line for line in compiled[0].asm["ttir"].splitlines())
    accesses = re.findall(r"(?:ld|st)\.global\S*", compiled[0].asm["ptx"])
    assert accesses and all(".v4." in access for access in accesses)


@cards(AMPERE_ON)
@pytest.mark.parametrize("name", steps.STEPS)
def test_each_kernel_of_a_real_step_compiles(name, compiled):
    graph, constants = engine.lower(steps.create(name, 2, "meta"))
    with torch.inference_mode():
        to_function(graph)(*engine.arguments(graph, constants))
    assert len(compiled) > 10


@cards(SHARED_KIB)
@pytest.mark.parametrize("kind", LAYOUTS)
def test_each_format_compiles(kind, compiled):
    weight = packing.packed(kind, 64, 512, half())
    packed.widened(*weight)
    packed._together(torch.zeros(1, 512).half(), weight[:-1], None, None, None, *packed._TILES[16][0])
    assert len(compiled) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiled", "dtype"),
    [*((card, torch.float16) for card in SHARED_KIB), *((card, torch.bfloat16) for card in AMPERE_ON)],
    indirect=["compiled"],
    ids=str,
)
@pytest.mark.parametrize("tile", [tile for tiles in packed._TILES.values() for tile in tiles], ids=str)
def test_each_packed_tile_fits(tile, dtype, compiled):
    x, bias = torch.zeros(3, 512, dtype=dtype), torch.zeros(64, dtype=dtype)
    ending = ("gelu_tanh", 0) if tile[-1] == 1 else (None, None)
    packed._together(x, packing.packed("Q5_K", 64, 512)[:-1], bias, *ending, *tile)
    assert len(compiled) == 1 + (tile[-1] > 1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels run on the GPU")
@pytest.mark.parametrize("which", ["not (float16 and weight)", slow("float16 and weight")])
def test_the_kernels_in_the_interpreter(which):
    arguments = ["-k", which, str(Path(__file__).with_name("test_gpu_kernels.py"))]
    assert " passed" in python(f"import sys, pytest; sys.exit(pytest.main({arguments}))", TRITON_INTERPRET="1")


@pytest.mark.parametrize("card", [(7, 0), (7, 5), (8, 6)], ids=str)
@pytest.mark.parametrize("in_bf16", [None, "layer", "scale", "compute"])
def test_packed_layers_are_lowered_from_turing_on_and_in_bf16_from_ampere_on(card, in_bf16, monkeypatch):
    monkeypatch.setattr(cuda, "supported", lambda device, oldest=cuda.AMPERE: card >= oldest)
    types = dict.fromkeys(("layer", "scale", "compute"), torch.float16) | {in_bf16: torch.bfloat16}
    graph, like = Graph(), Spec((64, 64), types["layer"], torch.device("cuda", 0))
    x = add_placeholder(graph, "input_0", like)
    data = add_placeholder(graph, "weight_0", replace(like, dtype=torch.int8))
    scale = add_placeholder(graph, "weight_1", replace(like, shape=(64, 1), dtype=types["scale"]))
    end = graph.output(())
    weight = emit(end, unpack, data, scale, "int8", like.shape, types["compute"], like.dtype, like=like)
    end.args = ((emit(end, torch.ops.aten.linear.default, x, weight, like=like),),)
    aten.lower(graph, like.device, Rewrites())
    lowered = card >= (cuda.AMPERE if in_bf16 else cuda.TURING)
    targets = [node.target for node in graph.nodes if node.op == "call_function"]
    assert targets == ([packed.packed_linear] if lowered else [unpack, torch.ops.aten.linear.default])
