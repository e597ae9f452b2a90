"""Serve a text-to-image model over HTTP with Ray Serve.

serve run --app-dir examples ray_serve:build model=MODEL replicas=2 device=cuda
curl -o fox.png "http://127.0.0.1:8000/?prompt=a+fox&seed=1"
"""

import asyncio
import io
from concurrent.futures import ThreadPoolExecutor

import torch
from diffusers import DiffusionPipeline
from ray import serve
from starlette.responses import PlainTextResponse, Response

import stepfold


@serve.deployment(max_ongoing_requests=1, health_check_period_s=2)
class Pictures:
    def __init__(self, model, device, backend, steps):
        self.pipe = stepfold.accelerate(DiffusionPipeline.from_pretrained(model).to(device), backend=backend)
        self.steps = steps
        self.thread = ThreadPoolExecutor(1)  # A pipeline serves one request at a time, even if its client has left.
        # A replica takes no requests until this returns. Two prompts show stepfold what changes between them.
        stepfold.warmup(self.pipe, lambda seed: self.paint("a red fox" + " in snow" * (seed % 2), seed))

    def paint(self, prompt, seed):
        generator = torch.Generator().manual_seed(seed)
        return self.pipe(prompt, num_inference_steps=self.steps, generator=generator).images[0]

    def report(self):
        return stepfold.report(self.pipe)

    async def __call__(self, request):
        prompt, seed = request.query_params.get("prompt"), request.query_params.get("seed", "0")
        if not prompt or not seed.isdecimal() or len(seed) > 18:
            return PlainTextResponse("give ?prompt=TEXT&seed=NUMBER, with a seed of up to 18 digits", 400)
        png = io.BytesIO()
        picture = await asyncio.wrap_future(self.thread.submit(self.paint, prompt, int(seed)))
        picture.save(png, "PNG")
        return Response(png.getvalue(), media_type="image/png")


def build(args):
    device = args.get("device", "cpu")
    resources = {"num_gpus": 1} if device == "cuda" else {"num_cpus": int(args.get("cpus", 1))}
    deployment = Pictures.options(num_replicas=int(args.get("replicas", 1)), ray_actor_options=resources)
    return deployment.bind(args["model"], device, args.get("backend", "auto"), int(args.get("steps", 20)))
