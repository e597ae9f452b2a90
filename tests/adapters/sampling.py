"""Sample on the stand-in for ComfyUI, and read the report."""

import fake_comfyui as comfy
import torch
from helpers import error

STEPS = 4
SETTINGS = {"backend": "torch", "memory": "default", "cuda_graphs": True}


def request(patcher, seed=0, steps=STEPS, rows=6, **more):
    generator = torch.Generator().manual_seed(seed)
    x, prompt = (torch.randn(2, n, comfy.WIDTH, generator=generator).to(patcher.load_device) for n in (rows, 5))
    with torch.inference_mode():
        return comfy.sample(patcher, x, prompt, steps, **more)


def rows(nodes, **branches):
    return {row["name"]: row for row in nodes.Report().run(None, **branches)["ui"]["stepfold"]}


def calls(nodes, branch, name="diffusion_model"):
    row = rows(nodes, model=branch).get(name, {})
    return row.get("engine_calls", 0), row.get("eager_calls", 0)


def agree(nodes, branch, plain, on_engines=STEPS, name="diffusion_model", **settings):
    before = calls(nodes, branch, name)[0]
    actual = request(branch, **settings)
    assert error(actual, request(plain, **settings)) < 1e-5
    assert calls(nodes, branch, name)[0] - before == on_engines
    return actual
