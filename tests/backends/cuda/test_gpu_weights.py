"""Packed and streamed weights on a real GPU, with real streams."""

from functools import partial

import pytest
import torch
from accelerate import cpu_offload
from helpers import agree, error, only
from more_pipelines import PIPELINES
from storing import WAYS, flux, request

import stepfold

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]
GPU = torch.device("cuda")
LIMITS = {torch.float32: 1e-4, torch.bfloat16: 4e-2}


def group(**settings):
    return lambda model, _: model.enable_group_offload(GPU, **settings)


blocks = partial(group, num_blocks_per_group=1)
STEPS = WAYS | {
    "gpu": lambda model, _: model.cuda(),
    "fp8": lambda model, _: model.enable_layerwise_casting(torch.float8_e4m3fn, model.dtype),
    "blocks": blocks(),
    "stream": blocks(use_stream=True),
    "recorded stream": blocks(use_stream=True, record_stream=True),
    "unpinned stream": blocks(use_stream=True, low_cpu_mem_usage=True),
    "leaves": group(offload_type="leaf_level"),
    "streamed leaves": group(offload_type="leaf_level", use_stream=True),
    "disk": lambda model, path: blocks(offload_to_disk_path=str(path))(model, path),
    "streamed disk": lambda model, path: blocks(offload_to_disk_path=str(path), use_stream=True)(model, path),
    "sequential": lambda model, _: cpu_offload(model, GPU),
}


@pytest.mark.parametrize("dtype", LIMITS, ids=str)
@pytest.mark.parametrize(
    "steps",
    [
        *("gguf, gpu", "gguf, lora, gpu", "gpu, torchao", "gpu, quanto", "gpu, fp8", "lora, gpu, fp8"),
        *("blocks", "lora, stream", "recorded stream", "unpinned stream", "leaves", "streamed leaves"),
        *("disk", "streamed disk", "sequential", "gguf, stream", "fp8, stream", "torchao, blocks"),
    ],
)
def test_every_request_from_the_first_is_right(steps, dtype, tmp_path):
    fast, twin = models = [flux().to(dtype) for _ in range(2)]
    for step in steps.split(", "):
        for i, model in enumerate(models):
            STEPS[step](model, tmp_path / str(i))
    stepfold.accelerate(fast, backend="torch", strict=True, progress=False)
    call = partial(request, device=GPU, dtype=dtype)
    assert error(call(fast, 0), call(twin, 0)) < LIMITS[dtype]
    for seed, rows in enumerate([6, 6, 6, 300, 6], 1):
        agree(fast, twin, partial(call, seed=seed, rows=rows), LIMITS[dtype])
    assert not only(fast).dry_reason and only(fast).checks <= 3


def test_a_pipeline_fetches_less_once_it_foresees_its_schedule():
    (pipe, call), (twin, _) = PIPELINES["flux"](), PIPELINES["flux"]()
    for each in (pipe, twin):
        each.enable_group_offload(GPU, num_blocks_per_group=1, use_stream=True, exclude_modules="vae")
    stepfold.accelerate(pipe, backend="torch", strict=True, progress=False)
    assert error(call(pipe, 0), call(twin, 0)) < 1e-2
    for seed in range(1, 4):
        agree(pipe, twin, partial(call, seed=seed), 1e-2)
    (stage,) = (item for item in stepfold.report(pipe).stages if item.name == "transformer")
    assert "timestep" in stage.parts and stage.work_saved > 0
