"""The Triton kernels and their passes. With no GPU they can run in Triton's interpreter."""

import os
import random
from functools import partial

import packing
import pytest
import rotations
import torch
from helpers import Function, agree, error, only, pair, slow
from rotations import interleaved, near_miss, sliced, unbound
from torch import nn
from torch.fx import Graph
from torch.nn import functional as F

if not torch.cuda.is_available() and not os.environ.get("TRITON_INTERPRET"):
    pytest.skip("there is no CUDA device, and TRITON_INTERPRET is not set", allow_module_level=True)
pytest.importorskip("triton")

import stepfold
from stepfold.backends import aten
from stepfold.backends.cuda import fusion, layers
from stepfold.backends.cuda.kernels import attention, linear, packed, rows
from stepfold.backends.cuda.lowering import lower_to_triton
from stepfold.graph import Spec, add_placeholder, emit, to_function
from stepfold.graph.fp8 import FP8, to_fp8
from stepfold.graph.layouts import LAYOUTS
from stepfold.graph.lockstep import Each, in_lockstep, one_of
from stepfold.graph.packed import unpack
from stepfold.passes import Rewrites

pytestmark = pytest.mark.gpu
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
noise = partial(torch.randn, device=DEVICE)


@pytest.fixture(autouse=True)
def small_is_enough(monkeypatch):
    for module, name in ((layers, "MIN_FLOPS"), (layers, "MIN_DOUBLED_PIXELS"), (fusion, "MIN_LONE_VALUES")):
        monkeypatch.setattr(module, name, 1)
    if DEVICE == "cpu":
        monkeypatch.setattr(aten, "lower", lambda graph, device, rewrites: lower_to_triton(graph, rewrites))
    for module in (attention, linear, packed):
        monkeypatch.setattr(module, "fastest", all_agree)


def all_agree(problem, device, candidates):
    *others, last = (
        run().clone() for name, run in candidates.items() if DEVICE == "cuda" or name.startswith(("tri", "whole"))
    )
    assert all(error(other, last) < 2 * torch.finfo(last.dtype).eps for other in others)
    return last


def passes(body, *shapes, dtype=torch.float32, prepare=lambda x: x, limit=None, skip=None, **attributes):
    """Compare with eager, on the kernels and not after a retreat from them. Return what the passes did."""
    module = Function(body, **attributes)
    for parameter in module.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.05)
    fast, reference = pair(module.to(DEVICE, dtype), backend="torch", skip=["reuse", *filter(None, [skip])])
    for _ in range(2):
        inputs = [prepare(noise(shape).to(dtype)) for shape in shapes]
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            agree(fast, reference, lambda m, x=inputs: m(*x), limit or (1e-5 if dtype is torch.float32 else 3e-3))
    assert "triton" not in fast.forward.router.latest.plan.options.skip
    return only(fast).passes


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_gated_residual_and_a_modulated_norm_are_one_kernel(dtype):
    def body(m, x, y, modulation):
        gate, scale, shift = modulation[:, None].chunk(3, -1)
        x = x.transpose(1, 2) + gate * y
        return torch.stack([x, m.norm(x) * (1 + scale) + shift])

    done = passes(body, (2, 40, 7), (2, 7, 40), (2, 120), dtype=dtype, norm=nn.LayerNorm(40))
    assert (done["triton"], done["fuse_rows"]) == (1, 6)


def test_every_formula():
    def body(m, x, y):
        a = torch.addcmul(F.gelu(x), F.silu(y), x.sin(), value=0.5) - F.gelu(x, approximate="tanh") * y.cos()
        b = (2 - a.relu()).square().exp().reciprocal() / (y.abs() + 1).sqrt() + (-x).sigmoid() ** 3
        return F.rms_norm(b, (13,), eps=1e-3) * b.amax(-1, keepdim=True) + b.sum(1, keepdim=True)

    assert passes(body, (5, 13), (13,))["triton"] == 1


def test_what_cannot_be_one_kernel_is_not():
    def body(m, x, y):
        small, mean = y * 2, x.mean(-1, keepdim=True)
        scaled = torch.add(x - mean, small, alpha=3).div(0.3, rounding_mode="floor") * (x + small)
        return F.normalize(scaled, dim=1).sum(-1, keepdim=True) + mean.flip(0) + small.sum() + x.mean(2, keepdim=True)

    assert passes(body, (2, 6, 3, 5), (5,), limit=1e-4)["triton"] > 3


@pytest.mark.parametrize(("turn", "width"), [(interleaved, 24), (unbound, 16), (sliced, 16), (near_miss, 16)])
def test_a_rotary_embedding_joins_the_norm_before_it(turn, width):
    def body(m, x, cos, sin):
        x = x.transpose(1, 2)
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)
        return x * cos + turn(x) * sin

    done = passes(body, (2, 5, 3, width), (5, width), (5, width))
    assert (done["triton"] == 1) == ("rotary" in done) == (turn is not near_miss)


@pytest.fixture
def launches(monkeypatch):
    """The names of the row kernels and ATen copies of the latest run of an engine."""
    seen, launch, load = [], rows.launch, aten.load

    def watched(job, artifact):
        engine, copies = (
            load(job, artifact),
            [n.name for n in job.graph.nodes if n.target is torch.ops.aten.cat.default],
        )
        return lambda *inputs: seen.clear() or seen.extend(copies) or engine(*inputs)

    monkeypatch.setattr(rows, "launch", lambda kernel, *a, **k: seen.append("rows") or launch(kernel, *a, **k))
    monkeypatch.setattr(aten, "load", watched)
    return seen


@pytest.mark.parametrize(
    ("rotate", "width"), [(rotations.written, 16), (rotations.stacked, 6), (rotations.complex_, 12)]
)
def test_norms_over_all_heads_and_both_rotations_are_one_kernel(rotate, width, launches):
    def body(m, query, key):
        query, key = (rotate(m.norm(x).unflatten(2, (3, -1)), m.cos, m.sin) for x in (query, key))
        return query @ key.mT

    parts = {"norm": nn.RMSNorm(3 * width, 1e-6), "cos": noise(5, 1, width // 2), "sin": noise(5, 1, width // 2)}
    passes(body, *[(2, 5, 3 * width)] * 2, dtype=torch.float16, **parts)
    assert launches == ["rows"]


@pytest.mark.parametrize(("batch", "expected"), [(1, ["rows"] * 2), (2, ["cat_default_2", "rows", "rows"])])
def test_text_and_image_are_written_into_one_sequence(batch, expected, launches):
    def body(m, text, image):
        heads = [[layer(x).unflatten(2, (2, 8)) for x in (text, image)] for layer in m.layers]
        query, key = (torch.cat([m.norm(x) for x in both], 1) for both in heads[:2])
        value = torch.cat(heads[2], 1)
        query, key = ((x * m.cos + interleaved(x) * m.sin).half() for x in (query, key))
        return query @ key.mT @ value

    parts = {"norm": nn.RMSNorm(8, 1e-6), "cos": noise(10, 1, 8), "sin": noise(10, 1, 8)}
    layers = nn.ModuleList(nn.Linear(8, 16) for _ in range(3))
    passes(body, (batch, 3, 8), (batch, 7, 8), dtype=torch.float16, skip="fuse_projections", layers=layers, **parts)
    assert launches == expected


@pytest.mark.parametrize("seed", [seed if seed < 12 else slow(seed) for seed in range(150)])
def test_a_cat_of_any_pieces(seed):
    choose = random.Random(seed).choice
    shape, axis = [choose([1, 2]), choose([1, 3]), choose([8, 12, 16])], choose([0, 1, 2, -1])
    writers = [
        lambda m, x, layer: x * 2 + 1,
        lambda m, x, layer: (x.mT.contiguous().mT + 1).sin(),
        lambda m, x, layer: F.layer_norm(x, x.shape[-2:]) * 2,
        lambda m, x, layer: layer(x),
        lambda m, x, layer: F.gelu(layer(x), approximate="tanh"),
        lambda m, x, layer: (lambda a, b: a * F.silu(b))(*F.linear(x, layer.weight.repeat(2, 1)).chunk(2, -1)),
    ]
    chosen = [choose(writers), choose([*writers, lambda m, x, layer: x]), choose(writers)][: choose([2, 3])]
    shapes = [[choose([3, 8, 16]) if i == axis % 3 else size for i, size in enumerate(shape)] for _ in chosen]
    after = choose([lambda x: x, lambda x: x * x.mean(-1, keepdim=True).sigmoid(), lambda x: x.flip(1) + x])

    def body(m, *inputs):
        return after(torch.cat([write(m, *pair) for write, *pair in zip(chosen, inputs, m.layers, strict=True)], axis))

    layers = nn.ModuleList(nn.Linear(size[-1], size[-1], choose([True, False])) for size in shapes)
    passes(body, *shapes, dtype=torch.float16, layers=layers)


def test_a_cat_keeps_its_pieces_layout_and_is_apart_for_each_timestep():
    graph, like = Graph(), Spec((1, 4, 3, 5), torch.float32, noise(1).device)
    inputs, end = [add_placeholder(graph, f"input_{i}", like) for i in range(2)], graph.output(())
    pieces = [emit(end, torch.ops.aten.neg.default, inputs[0], like=like), inputs[1]]
    end.args = ((emit(end, torch.ops.aten.cat.default, pieces, 1, like=like.reshaped(1, 8, 3, 5)),),)
    counts = (rewrites := Rewrites()).counts
    lower_to_triton(graph, rewrites)
    x, *others = (item[None].contiguous(memory_format=torch.channels_last) for item in noise(3, 4, 3, 5))
    (each,) = one_of(given := in_lockstep(to_function(graph))(x, Each(others)), 0)
    assert counts["joins"] == 1 and each.is_contiguous(memory_format=torch.channels_last)
    assert all(torch.equal(one_of(given, i)[0], torch.cat([-x, other], 1)) for i, other in enumerate(others))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["sdxl", "flux", "wan_video"])
def test_a_whole_denoiser(family):
    from more_pipelines import PIPELINES

    (fast, call), (plain, _) = PIPELINES[family](), PIPELINES[family]()
    denoiser = fast.unet if family == "sdxl" else fast.transformer
    stepfold.accelerate(denoiser, backend="torch", strict=True, progress=False)
    assert error(call(fast.to(DEVICE), 0), call(plain.to(DEVICE), 0)) < (1e-4 if DEVICE == "cpu" else 1e-2)
    assert only(denoiser).engine_calls and only(denoiser).passes["joins" if family != "wan_video" else "rotary"]


@pytest.mark.slow
def test_qwen_image():
    import diffusers

    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 8, "axes_dims_rope": (8, 4, 4)}
    model = diffusers.QwenImageTransformer2DModel(num_layers=2, **sizes)

    def body(m, x, prompt, time):
        return m.model(x, prompt, timestep=time, img_shapes=[[(1, 3, 4)]]).sample

    model(noise(1, 12, 64).cpu(), noise(1, 5, 8).cpu(), timestep=torch.ones(1), img_shapes=[[(1, 3, 4)]])
    done = passes(body, (1, 12, 64), (1, 5, 8), (1,), prepare=lambda x: x / 100, limit=1e-4, model=model)
    assert done["rotary"] >= 7 and done["joins"] >= 4


@pytest.mark.parametrize("size", [(5, 7), (47, 53)])
def test_group_norm_absorbs_a_bias_and_a_time_embedding(size):
    def body(m, x, time):
        return F.silu(m.norm(m.convolution(x) + time[:, :, None, None]))

    parts = {"convolution": nn.Conv2d(3, 20, 3, padding=1), "norm": nn.GroupNorm(4, 20)}
    assert passes(body, (2, 3, *size), (2, 20), **parts)["triton"] == 2


def test_group_norm_keeps_its_precision_beside_a_large_mean():
    body = lambda m, x: F.group_norm(x, 2)  # noqa: E731
    assert passes(body, (1, 6, 5000), prepare=lambda x: x + 300, limit=5e-5)["norms"] == 1


def test_convolutions_as_products_and_over_a_doubled_picture():
    def body(m, x):
        x = m.point(m.strided(F.pad(m.wide(x), (1, 1, 1, 1))))
        return m.after(F.interpolate(x, scale_factor=2.0)) + F.interpolate(x, size=(4, 6))

    sizes = {"wide": (8, 64, 3, 1, 1), "strided": (64, 32, 3, 2), "point": (32, 8, 1), "after": (8, 8, 3, 1, 1)}
    done = passes(body, (2, 8, 3, 5), dtype=torch.float16, **{name: nn.Conv2d(*item) for name, item in sizes.items()})
    assert (done["upsample"], done["triton"]) == (2, 8)


@pytest.mark.parametrize(("rows", "gate"), [(5, None), (150, None), (150, 1), (5, 0)])
def test_a_linear_layer_takes_its_activation_or_gate(rows, gate):
    def body(m, x):
        halves = m.wide(x).chunk(2, -1) if gate is not None else None
        return F.gelu(m.wide(x)) if gate is None else halves[1 - gate] * F.gelu(halves[gate])

    assert passes(body, (2, rows, 72), dtype=torch.float16, wide=nn.Linear(72, 272))["epilogue"] == 1


@pytest.fixture
def bf16(monkeypatch):
    """The interpreter holds bf16 as integers: it would multiply those, and cuts where a GPU rounds."""
    from triton.language import bfloat16, float32
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    convert, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def rounded(builder, x, kind):
        if kind.scalar != bfloat16:
            return convert(builder, x, kind)
        return TensorHandle(torch.tensor(x.data).bfloat16().view(torch.uint16).numpy(), bfloat16)

    def multiplied(builder, a, b, *rest):
        return dot(builder, convert(builder, a, float32), convert(builder, b, float32), *rest)

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", rounded)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", multiplied)


def packed_weight(*args, **kwargs):
    return [item.to(DEVICE) if torch.is_tensor(item) else item for item in packing.packed(*args, **kwargs)]


@pytest.mark.parametrize("compute", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", LAYOUTS)
def test_a_weight_is_widened_bit_for_bit(kind, compute, bf16):
    inputs = 512 if LAYOUTS[kind].size > 64 else 320
    for dtype, scales in ((torch.float16, None), (torch.bfloat16, "one"), (torch.float32, "rows"), (compute, 32)):
        weight = packed_weight(kind, 11, inputs, dtype, compute=compute, scales=scales)
        assert torch.equal(packed.widened(*weight), unpack(*weight))


@pytest.mark.parametrize("kind", ["float8_e4m3fn", "float8_e5m2"])
def test_every_fp8_number_is_decoded(kind):
    data = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(getattr(torch, kind))
    result = packed.widened(data, None, kind, (1, 256), torch.float32, torch.float32)
    torch.testing.assert_close(result[0], data.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("kind", "rows", "activation", "gate"),
    [
        *((kind, 3, None, None) for kind in LAYOUTS),
        ("Q4_K", 35, None, None),
        ("Q8_0", 3, "silu", 0),
        ("nf4", 35, "gelu_tanh", 1),
        ("float8_e4m3fn", 140, "gelu_tanh", None),
    ],
)
def test_a_product_with_a_packed_weight(kind, rows, activation, gate, dtype, bf16):
    inputs = 512 if LAYOUTS[kind].size > 64 else 320
    weight, bias = packed_weight(kind, 80, inputs, dtype), noise(80).to(dtype) if rows != 35 else None
    x = noise(2, rows, inputs + 8).to(dtype)[..., 8:] / 8
    expected = F.linear(x.float(), unpack(*weight).float(), bias if bias is None else bias.float())
    function = {None: torch.clone, "silu": F.silu, "gelu_tanh": partial(F.gelu, approximate="tanh")}[activation]
    halves = expected.chunk(2, -1)
    expected = function(expected) if gate is None else function(halves[gate]) * halves[1 - gate]
    actual = packed.packed_linear(x, *weight[:-1], bias, activation, gate)
    assert error(actual, expected.to(dtype)) < torch.finfo(dtype).eps


def test_packed_and_fleeting_weights_are_lowered():
    def body(m, x):
        weight = lambda data: (data.float() * m.scale).half()  # noqa: E731
        gate, value = F.linear(x, weight(m.first), m.bias).chunk(2, -1)
        other = F.gelu(F.linear(x, weight(m.second).flip(0)))
        return torch.cat([F.silu(gate) * value, other, F.linear(x, weight(m.third))], -1)

    data = {name: packed_weight("int8", 32, 64, seed=i)[0] for i, name in enumerate(("first", "second", "third"))}
    done = passes(body, (2, 5, 64), dtype=torch.float16, scale=noise(32, 1) / 512, bias=noise(32).half(), **data)
    assert (done["linear"], done["epilogue"], done["triton"]) == (3, 1, 4)


@pytest.mark.parametrize(("keys", "width"), [(77, 64), (192, 64), (140, 128), (3, 128), (77, 40), (140, 88)])
def test_attention(keys, width):
    if DEVICE == "cpu" and width % 64:
        pytest.skip("only the GPU's libraries take this width")

    def body(m, query, both):
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (3 * query, *both.chunk(2, -1))))

    assert passes(body, (2, 70, 2, width), (2, keys, 2, 2 * width), dtype=torch.float16)["attention"] == 1


@pytest.mark.parametrize("distinct", [0, 20, 32, 129])
def test_equal_keys_at_the_end_count_as_one(distinct):
    query, key, value = (noise(2, 1, tokens, 64).half() for tokens in (260, 130, 130))
    key[:, :, distinct:], value[0, :, distinct:] = key[:, :, -1:].clone(), 0.5
    expected = F.scaled_dot_product_attention(query.float(), key.float(), value.float(), scale=0.3)
    assert error(attention.attend(query, key, value, 0.3, True), expected.half()) < 2e-3


@pytest.mark.skipif(DEVICE == "cpu" or torch.cuda.get_device_capability() < (8, 9), reason="there is no fp8")
def test_rounding_to_fp8_joins_the_operation_before_it():
    x, scale = 300 * noise(5, 48).half(), torch.tensor(0.5, device=DEVICE)
    graph, like = Graph(), Spec(x.shape, x.dtype, x.device)
    inputs = add_placeholder(graph, "input_0", like), add_placeholder(graph, "input_1", Spec((), scale.dtype, x.device))
    end = graph.output(())
    positive = emit(end, torch.ops.aten.relu.default, inputs[0], like=like)
    end.args = ((emit(end, to_fp8, positive, inputs[1], like=Spec(x.shape, FP8, x.device)),),)
    assert fusion.fuse_rows(graph) == 2
    assert torch.equal(to_function(graph)(x, scale)[0].float(), to_fp8(x.relu(), scale).float())


def test_a_causal_block_of_a_video_autoencoder():
    def body(m, x):
        hidden = m.first(F.pad(torch.cat([x[:, :, :1], x], 2), (1, 1, 1, 1, 1, 0)))
        hidden = F.interpolate(F.silu(F.normalize(hidden, dim=1) * 4), scale_factor=2.0)
        return F.silu(F.group_norm(m.second(F.pad(hidden, (1, 1, 1, 1, 2, 0), "replicate")), 4))

    done = passes(body, (1, 16, 2, 4, 5), first=nn.Conv3d(16, 16, 3), second=nn.Conv3d(16, 16, 3))
    assert (done["convolution"], done["norms"]) == (4, 1) and done["fuse_rows"]
