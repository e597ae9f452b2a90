"""Every family of pipelines on a real GPU, through the changes that users make between requests."""

import pytest
import torch
from helpers import agree, stages
from more_pipelines import PIPELINES, lora

import stepfold

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]
# Of a whole request. In fp32, convolutions round to TF32.
LIMITS = {torch.float32: 1e-2, torch.float16: 3e-2, torch.bfloat16: 0.2}
SINGLE = [name for name in PIPELINES if "half" not in name]
HALF = {torch.float16: ["sd15", "sd15_controlnet", "sdxl", "sd3"], torch.bfloat16: ["flux", "anima", "wan_video"]}


def twins(family, dtype):
    (fast, call), (plain, _) = PIPELINES[family](), PIPELINES[family]()
    stepfold.accelerate(fast.to("cuda", dtype), backend="torch", strict=True, progress=False)

    def request(pipe, seed, **settings):
        torch.cuda.manual_seed(seed)
        return call(pipe, seed, **settings)

    return fast, plain.to("cuda", dtype), request


@pytest.mark.parametrize(
    ("family", "dtype"),
    [(name, torch.float32) for name in SINGLE] + [(name, dtype) for dtype, names in HALF.items() for name in names],
    ids=str,
)
def test_every_request_from_the_first_is_right(family, dtype):
    fast, plain, call = twins(family, dtype)
    for seed in range(7):
        agree(fast, plain, lambda pipe, seed=seed: call(pipe, seed), LIMITS[dtype])
    assert any(stage.provider == "CUDA graph" for stage in stages(fast).values())


@pytest.mark.parametrize("overlap", [False, True])
def test_changes_between_requests_take_effect(overlap, monkeypatch):
    monkeypatch.setattr("stepfold.runtime.router.MIN_WEIGHTS_TO_OVERLAP", 0 if overlap else 10**9)
    fast, plain, call = twins("sd15", torch.float32)
    ink = lora(1, 2, ["to_q", "to_v", "conv1"], ["q_proj"])
    changes = [
        lambda pipe: None,
        lambda pipe: pipe.load_lora_weights(dict(ink), adapter_name="ink"),
        lambda pipe: pipe.set_adapters("ink", 0.3),
        lambda pipe: pipe.unload_lora_weights(),
        lambda pipe: pipe.unet.conv_out.weight.data.mul_(1.5),
        lambda pipe: pipe.enable_freeu(0.9, 0.2, 1.2, 1.4),
        lambda pipe: pipe.enable_model_cpu_offload(),
    ]
    for change in changes:
        change(fast)
        change(plain)
        for seed, height in enumerate([32] * 5 + [48, 32]):
            agree(fast, plain, lambda pipe, seed=seed, height=height: call(pipe, seed, height=height), 1e-2)
