"""Half and packed weights reach the kernels through `accelerate`, as they are, on each kind of processor."""

import pytest
import torch
from formulas import Formula, rewrite
from helpers import Function, error, only, pair
from packing import packed
from torch.nn import functional as F

from stepfold.backends import aten as backend
from stepfold.backends.cpu import kernels, spots
from stepfold.backends.cpu.kernels.attention import attend
from stepfold.backends.cpu.kernels.linear import linear
from stepfold.backends.cpu.kernels.simd import MULTIPLIES_PAIRS
from stepfold.backends.cpu.lowering import halves
from stepfold.errors import MismatchError
from stepfold.graph import aten, is_tensor, spec
from stepfold.runtime import check

pytestmark = pytest.mark.skipif(not kernels.supported(), reason="this processor has neither AVX2 nor AVX-512")
needs_pairs = pytest.mark.skipif(not MULTIPLIES_PAIRS, reason="this processor has no bfloat16 instructions")
BF16, WIDTH = torch.bfloat16, 512


@pytest.fixture
def processor(request, monkeypatch):
    kind = getattr(request, "param", "bf16")
    if kind == "bf16" and not MULTIPLIES_PAIRS:
        pytest.skip("this processor has no bfloat16 instructions")
    monkeypatch.setattr(halves, "MULTIPLIES_PAIRS", kind == "bf16")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: kind != "plain")
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: kind == "amx")
    monkeypatch.setattr(torch.cpu, "_is_amx_fp16_supported", lambda: False)
    return kind


@pytest.fixture
def graphs(monkeypatch):
    """Collect the graphs that engines run. Their constants are placeholders."""
    found, compile_graph = [], backend.to_function
    monkeypatch.setattr(backend, "to_function", lambda graph: found.append(graph) or compile_graph(graph))
    return found


def largest_fp32(graph):
    return max(spec(node).numel for node in graph.nodes if is_tensor(node) and spec(node).dtype is torch.float32)


def block(x, scale, q, k, gated, bias, out):
    hidden = F.layer_norm(x, (WIDTH,)) * (1 + scale) + scale
    query, key = (F.linear(hidden, w).unflatten(-1, (8, -1)).transpose(1, 2) for w in (q, k))
    attended = F.scaled_dot_product_attention(query, key, key).transpose(1, 2).flatten(2)
    value, gate = F.linear(hidden, gated, bias).chunk(2, dim=-1)
    return x + scale * F.linear(torch.cat([attended, value * F.gelu(gate)], 2), out)


def transformer(dtype):
    module = Formula(block, (WIDTH, WIDTH), (WIDTH, WIDTH), (2 * WIDTH, WIDTH), (2 * WIDTH,), (WIDTH, 2 * WIDTH))
    return module.to(dtype), torch.randn(2, 37, WIDTH).to(dtype), torch.randn(2, 1, WIDTH).to(dtype)


@pytest.mark.parametrize("memory", ["low", "high"])
@pytest.mark.parametrize(
    ("processor", "dtype"), [("bf16", BF16), ("plain", BF16), ("plain", torch.float16)], indirect=["processor"], ids=str
)
def test_a_half_transformer(processor, dtype, memory, launches, graphs):
    with spots.checking():
        passes = rewrite(*transformer(dtype), limit=2e-2 if dtype is BF16 else 2e-3, memory=memory)
    (graph,) = graphs
    products = graph.find_nodes(op="call_function", target=linear)
    assert launches["linear"] == len(products) == (5 if memory == "low" else 4)
    assert launches["attend"] == launches["layer_norm"] == 1
    assert {spec(node.args[0]).dtype for node in products} == {BF16 if processor == "bf16" else torch.float32}
    assert ("bf16" if processor == "bf16" else "widen") in passes
    assert any(node.kwargs.get("rounded") for node in products) == (processor == "bf16")
    assert memory == "high" or sum(spec(node.args[1]).dtype is dtype for node in products) >= 4


@pytest.mark.parametrize("processor", ["amx"], indirect=True)
def test_amx_keeps_its_own_products(processor, launches):
    assert "bf16" not in rewrite(*transformer(BF16), limit=1e-2)
    assert not launches


def test_what_has_no_kernel_stays_in_bfloat16(processor, launches, graphs):
    def body(ids, table, weight, taps):
        return F.conv1d(F.linear(F.embedding(ids, table), weight).mT, taps, dilation=2)

    module = Formula(body, (2000, WIDTH), (WIDTH, WIDTH), (128, WIDTH, 3)).to(BF16)
    rewrite(module, torch.randint(2000, (1, 40)), limit=1e-2, memory="low")
    (convolution,) = graphs[0].find_nodes(op="call_function", target=aten.conv1d.default)
    assert launches["linear"] == 1 and spec(convolution).dtype is BF16
    assert not [node for node in graphs[0].nodes if node.target is aten._to_copy.default and spec(node).numel > 2**16]


@pytest.mark.retreats
def test_a_model_that_depends_on_its_rounding_goes_back_to_it(processor):
    module = Formula(lambda x, w: (F.linear(x, w) * 300).sin(), (WIDTH, WIDTH)).to(BF16)
    (fast, reference), x = pair(module, backend="torch", strict=False), torch.randn(40, WIDTH).to(BF16)
    assert torch.equal(fast(x), reference(x))
    assert only(fast).engine_calls == 1 and "gave up bf16" in only(fast).retreats[0]


def test_an_fp32_model_with_half_weights_keeps_its_inputs_whole(processor, launches):
    module = Formula(lambda x, w: F.linear(x, w.float()), (WIDTH, WIDTH)).to(BF16)
    rewrite(module, torch.randn(40, WIDTH), memory="low", limit=2e-6)
    assert launches["linear"] == 1


@pytest.mark.parametrize(
    ("processor", "dtype"), [("bf16", BF16), ("plain", BF16), ("plain", torch.float32)], indirect=["processor"], ids=str
)
def test_a_packed_weight_is_never_whole(processor, dtype, launches, graphs):
    def body(module, x):
        value, gate = F.linear(x, (module.data.float() * module.scale).to(dtype)).chunk(2, dim=-1)
        return value * F.silu(gate)

    module, (data, scale, *_) = Function(body), packed("int8", 2 * WIDTH, WIDTH)
    module.register_buffer("data", data)
    module.register_buffer("scale", scale)
    with spots.checking():
        rewrite(module, torch.randn(200, WIDTH).to(dtype), limit=1e-2 if dtype is BF16 else 2e-5)
    assert (launches["linear"], launches["strassen"]) == (1, processor == "plain")
    assert largest_fp32(graphs[0]) < data.numel()


def test_a_spot_check_reads_a_packed_weight_for_itself(monkeypatch):
    data, _, *packing = packed("Q8_0", 32, 64)
    monkeypatch.setattr(spots, "unpack", lambda *given, unpack=spots.unpack: 1.001 * unpack(*given))
    with spots.checking(), pytest.raises(MismatchError):
        spots.checked(linear)(torch.randn(3, 64), data, None, 32, packing=tuple(packing), scale=None)


@needs_pairs
def test_attention_on_pairs(rng):
    queries, keys, depth, width = (
        rng.randint(1, 150),
        rng.randint(2, 250),
        rng.choice([2, 40, 64]),
        rng.choice([16, 41]),
    )
    query, key, value = (torch.randn(2, 2, *shape) for shape in ((queries, depth), (keys, depth), (keys, width)))
    key[:, :, rng.randrange(keys) :] = key[:, :, -1:]
    mask = rng.choice([None, torch.rand(2, 1, 1, keys) < 0.7])
    expected = F.scaled_dot_product_attention(query, key, value, mask, scale=0.2)
    assert error(attend(query, key, value, mask, 0.2, True, pairs=True), expected) < 6e-3
    key[1, 1, 0, 0] = torch.nan
    spoilt = attend(query, key, value, mask, 0.2, True, pairs=True).isnan()
    assert spoilt[1, 1].all() and spoilt.sum() == queries * width


@pytest.mark.parametrize("processor", ["bf16", "plain"], indirect=True)
def test_one_engine_for_any_number_of_rows(processor, launches, graphs, monkeypatch):
    monkeypatch.setattr(check, "suits_one_engine", lambda route: True)
    module, _, scale = transformer(BF16)
    fast, reference = pair(module, backend="torch", skip="reuse")
    for tokens in (37, 45, 41, 50):
        launches.clear()
        x = torch.randn(2, tokens, WIDTH).to(BF16)
        assert error(fast(x, scale), reference(x, scale)) < 2e-2
        assert launches["linear"] >= 4 and launches["attend"]
    assert len(graphs) == 2 and not spec(graphs[-1].find_nodes(op="call_function", target=linear)[0]).static
