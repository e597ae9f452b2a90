"""`unpack` gives the bits that each format's own library gives."""

import pytest
import torch
from packing import packed

from stepfold.graph.layouts import LAYOUTS
from stepfold.graph.packed import unpack

GGUF = [kind for kind, layout in LAYOUTS.items() if layout.step is not None]


@pytest.mark.parametrize("compute", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", GGUF)
def test_gguf(kind, compute):
    gguf = pytest.importorskip("gguf")
    from diffusers.quantizers.gguf.utils import dequantize_functions

    code, given = gguf.GGMLQuantizationType[kind], packed(kind, 5, 512, compute, compute=compute)
    size, nbytes = gguf.GGML_QUANT_SIZES[code]
    theirs = dequantize_functions[code](given[0].reshape(-1, nbytes), size, nbytes, compute)
    assert torch.equal(unpack(*given), theirs.reshape(5, 512))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_bitsandbytes(kind, dtype):
    functional = pytest.importorskip("bitsandbytes.functional")
    data, scale, *rest = packed(kind, 64, 128, dtype)
    state = functional.QuantState(scale.flatten(), (64, 128), blocksize=64, quant_type=kind, dtype=dtype)
    theirs = functional.dequantize_4bit(data.reshape(-1, 1), state)
    assert torch.equal(unpack(data, scale, *rest), theirs)


@pytest.mark.parametrize("scales", [None, "one", "rows", 8])
@pytest.mark.parametrize("kind", ["int8", "float8_e4m3fn", "float8_e5m2"])
def test_bytes(kind, scales):
    data, scale, *rest = packed(kind, 3, 24, torch.bfloat16, scales=scales)
    factor = 1 if scale is None else scale.repeat_interleave(24 // scale.shape[1], 1)
    assert torch.equal(unpack(data, scale, *rest), (data.float() * factor).bfloat16())
