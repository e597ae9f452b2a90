"""Each library's packed layers become `linear(x, unpack(...), bias)`, and near misses keep their own arithmetic."""

import packing
import pytest
import torch
from helpers import Function, error, only
from torch import nn
from torch.nn import functional as F

import stepfold
from stepfold.backends import aten as backend
from stepfold.graph import aten, calls, is_opaque
from stepfold.graph.layouts import LAYOUTS
from stepfold.graph.loans import borrowed
from stepfold.graph.packed import unpack
from stepfold.graph.serial import from_json, to_json
from stepfold.passes import packed, products

HALF = torch.bfloat16
types = pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)


def planned(module, dtype=torch.float32, limit=None):
    """Return the rewritten graph, having compared its engine with the original."""
    x = torch.randn(2, 3, 256).to(dtype)
    expected = module.eval()(x)
    fast = stepfold.accelerate(module, backend="torch", strict=True, progress=False, skip="reuse")
    assert error(fast(x), expected) < (limit or (2e-5 if dtype is torch.float32 else 2e-2))
    assert only(fast).engine_calls == 1
    return fast.forward.router.latest.plan.graph


def kinds(graph):
    """Return the format of each layer that reads a packed weight directly."""
    layers = graph.find_nodes(op="call_function", target=aten.linear.default)
    return [node.args[1].args[2] for node in layers if calls(node.args[1], unpack)]


def assert_recognised(module, kind, dtype):
    graph = planned(module, dtype)
    assert kinds(graph) == [kind] * 2
    # Nothing but the activation stands between the products.
    first, last = graph.find_nodes(op="call_function", target=aten.linear.default)
    assert first.args[0].op == "placeholder" and last.args[0].args == (first,) and graph.output_node() in last.users
    assert to_json(from_json(to_json(graph))) == to_json(graph)


def two(make=nn.Linear):
    return nn.Sequential(make(256, 256), nn.GELU(), make(256, 96))


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [*((kind, torch.float32) for kind in LAYOUTS if "Q" in kind), ("Q4_K", HALF)],
)
def test_gguf(kind, dtype):
    gguf = pytest.importorskip("gguf")
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    def layer(inputs, outputs):
        made = GGUFLinear(inputs, outputs, bias=True, compute_dtype=dtype).to(dtype)
        made.weight = GGUFParameter(
            packing.packed(kind, outputs, inputs)[0], quant_type=gguf.GGMLQuantizationType[kind]
        )
        return made

    assert_recognised(two(layer), kind, dtype)


@pytest.mark.parametrize("kind", ["float8_e4m3fn", "float8_e5m2"])
def test_layerwise_casting(kind):
    from diffusers.hooks import apply_layerwise_casting

    module = two()
    apply_layerwise_casting(module, getattr(torch, kind), HALF)
    assert_recognised(module, kind, HALF)


@types
@pytest.mark.parametrize(("name", "kind"), [("Int8", "int8"), ("Float8", "float8_e4m3fn")])
def test_torchao(name, kind, dtype):
    library, module = pytest.importorskip("torchao.quantization"), two().to(dtype)
    library.quantize_(module, getattr(library, f"{name}WeightOnlyConfig")())
    assert_recognised(module, kind, dtype)


@types
@pytest.mark.parametrize(("name", "kind"), [("qint8", "int8"), ("qfloat8", "float8_e4m3fn")])
def test_quanto(name, kind, dtype):
    library, module = pytest.importorskip("optimum.quanto"), two().to(dtype)
    library.quantize(module, weights=name)
    library.freeze(module)
    assert_recognised(module, kind, dtype)


@types
def test_comfy_kitchen(dtype):
    library, module = pytest.importorskip("comfy_kitchen.tensor"), two().to(dtype)
    for layer in module[::2]:
        layer.weight = nn.Parameter(library.QuantizedTensor.from_float(layer.weight, "TensorCoreFP8Layout"), False)
    assert_recognised(module, "float8_e4m3fn", dtype)


def four_bit(kind, nested, dtype, repacks=False):
    bnb = pytest.importorskip("bitsandbytes")

    def layer(inputs, outputs):
        made = bnb.nn.Linear4bit(inputs, outputs, compute_dtype=dtype, quant_type=kind, compress_statistics=nested)
        made.support_avx512bf16_for_cpu &= repacks  # Without that, it calls the operator that it calls on a GPU.
        return made.to(dtype).to("cpu")

    return two(layer)


@pytest.mark.parametrize(("kind", "nested", "dtype"), [("nf4", True, HALF), ("fp4", False, torch.float32)])
def test_bitsandbytes(kind, nested, dtype):
    assert_recognised(four_bit(kind, nested, dtype), kind, dtype)


def test_the_operators_of_quantisers_do_not_stop_reuse():
    assert not any(map(is_opaque, planned(four_bit("nf4", True, HALF, repacks=True), HALF).nodes))


def test_bitsandbytes_gets_back_what_no_kernel_takes(monkeypatch):
    lowered = []
    monkeypatch.setattr(backend, "lower", lambda graph, *rest: lowered.append(products.use_bitsandbytes(graph)))
    planned(four_bit("nf4", True, torch.float32))
    assert lowered == [2]


@pytest.mark.parametrize("library", ["torchao", "quanto"])
def test_a_layer_that_quantises_its_input_still_does(library):
    module = two()
    if library == "torchao":
        torchao = pytest.importorskip("torchao.quantization")
        torchao.quantize_(module, torchao.Int8DynamicActivationInt8WeightConfig())
    else:
        quanto = pytest.importorskip("optimum.quanto")
        quanto.quantize(module, weights="qint8", activations="qint8")
        quanto.freeze(module)
        module = Function(lambda m, x: m.inner(x).dequantize(), inner=module[0])
    planned(module, limit=1e-4)


def holder(body, kind="int8", dtype=torch.float32):
    """A module with a packed matrix `w`, a scale `s` for each of its rows, and a LoRA."""
    w, s, *_ = packing.packed(kind, 256, 256)
    up, down = torch.randn(256, 4) / 8, torch.randn(4, 256) / 8
    return Function(body, w=w, s=s, up=up, down=down, b=torch.randn(256).to(dtype))


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: F.linear(x, m.w.view(torch.int8) * m.s, m.b),
        lambda m, x: x @ (m.s * m.w.float()).t() + m.b,
        lambda m, x: x @ (m.w.t().float() * m.s.t()) + m.b,
        lambda m, x: torch.addmm(m.b, x.flatten(0, 1).reshape(6, 256), (m.w * m.s[:1]).t()),
        lambda m, x: F.linear(x, (m.w.half() * m.s.half()).float(), m.b),
        lambda m, x: F.linear(x, m.w.float()) * m.s.flatten() + m.b,
    ],
)
def test_any_spelling_will_do(body):
    graph = planned(holder(body))
    assert kinds(graph) == ["int8"]
    assert not any(calls(node, aten.mul.Tensor, aten.add.Tensor) for node in graph.nodes)


def test_fp8_held_as_integers():
    module = holder(lambda m, x: F.linear(x, m.w.view(torch.float8_e5m2).float() * m.s), "float8_e5m2")
    module.w = module.w.view(torch.int8)
    assert kinds(planned(module)) == ["float8_e5m2"]


def doubled_late_rows(m):
    weight = m.w * m.s
    weight[100:] *= 2
    return weight


@pytest.mark.parametrize(
    "weight",
    [
        lambda m: m.w * m.s.t(),
        lambda m: (m.w.float() - 1) * m.s,
        lambda m: m.w.flip(0) * m.s,
        lambda m: m.w.roll(16, 0) * m.s,
        lambda m: m.w / m.s / 4096,
        lambda m: (m.w * m.s).clamp(-0.5, 0.5),
        lambda m: m.w * m.s * (torch.arange(256) > 99)[:, None],
        doubled_late_rows,
    ],
)
def test_other_arithmetic_is_kept(weight):
    assert kinds(planned(holder(lambda m, x: F.linear(x, weight(m))))) == []


def test_equal_widenings_are_tried_once_on_a_few_rows(monkeypatch):
    tried, run = [], packed._run
    monkeypatch.setattr(packed, "_run", lambda *args: tried.append(run(*args)) or tried[-1])
    layers = nn.Sequential(*(holder(lambda m, x: F.linear(x, m.w * m.s) / 8) for _ in range(3)))
    assert kinds(planned(layers)) == ["int8"] * 3
    assert [len(item) for item in tried] == [16]


def patched(m, x, through=None):
    """Two LoRAs as ComfyUI applies them, of which one covers only some outputs."""
    weight = (m.w.float() * m.s).to(x.dtype).flatten().view(256, 256)
    weight += (0.7 * torch.mm(m.up.flatten(1), m.down.flatten(1)).reshape(weight.shape)).type(weight.dtype)
    part = weight.narrow(0, 64, 32)
    part += (-1.5 * torch.mm(m.up[:32], m.down)).type(weight.dtype)
    return F.linear(x, weight.to(through or x.dtype).to(x.dtype), m.b)


@types
def test_a_patch_becomes_a_side_branch(dtype):
    graph = planned(holder(patched, "float8_e4m3fn", dtype), dtype)
    assert kinds(graph) == ["float8_e4m3fn"]
    assert not any(calls(node, aten.mm.default) for node in graph.nodes)


@pytest.mark.parametrize("through", [torch.float8_e4m3fn, HALF], ids=str)
def test_a_patched_weight_that_is_rounded_again_is_left_alone(through):
    assert kinds(planned(holder(lambda m, x: patched(m, x, through)))) == []


def test_a_side_branch_stays_beside_a_packed_weight():
    graph = planned(holder(lambda m, x: F.linear(x, m.w * m.s) + F.linear(F.linear(x, m.down), m.up) * 0.5))
    assert kinds(graph) == ["int8"]


@pytest.mark.parametrize("stored", [torch.float32, torch.int8], ids=str)
def test_a_patch_on_a_borrowed_weight(stored):
    from accelerate import cpu_offload

    module = holder(lambda m, x: F.linear(x, m.w * (m.s if stored is torch.int8 else 1) + m.up @ m.down))
    module.w = nn.Parameter(module.w.to(stored), requires_grad=False)
    graph = planned(nn.Sequential(cpu_offload(module, torch.device("cpu"))))
    layer, *branch = graph.find_nodes(op="call_function", target=aten.linear.default)
    weight = layer.args[1]
    assert len(branch) == 2 and calls(weight.args[0] if stored is torch.int8 else weight, borrowed)
