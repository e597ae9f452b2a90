"""Race whole requests in ComfyUI, without and with the nodes, against the same model in diffusers, without and with
`accelerate`. The four take turns, and each request has new noise and new conditioning."""

import argparse
import itertools
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import stepfold
from benchmarks.comfyui.server import Server, Workflow, serve
from benchmarks.machine import timed
from benchmarks.settings import Settings
from benchmarks.workloads.anima import Anima
from benchmarks.workloads.sd15 import Sd15
from stepfold.stage import standing_aside

WORKLOADS = {"sd15": Sd15, "anima": Anima}


def comfyui_request(server: Server, arguments: argparse.Namespace, accelerated: bool, seed: int) -> str:
    flow = Workflow()
    model, vae = flow.models(arguments.workload, real=True)
    fast_model, fast_vae = flow.accelerated("Model", model), flow.accelerated("VAE", vae)
    prompts, latent = flow.prompts(arguments.workload, seed), flow.latent(arguments.size, arguments.size)
    samples = flow.sample(fast_model if accelerated else model, prompts, latent, seed, arguments.steps)
    image = flow.add("VAEDecode", samples=samples, vae=fast_vae if accelerated else vae)
    flow.add("PreviewImage", images=image)
    # Both workflows hold the nodes, so that ComfyUI keeps their outputs.
    report, _ = flow.add("StepfoldReport", after=image, model=fast_model, vae=fast_vae)
    return str(server.run(flow)[report]["text"][0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to ComfyUI, which COMFYUI names.")
    parser.add_argument("workload", choices=WORKLOADS)
    for name, default in (("size", 256), ("steps", 4), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments, others = parser.parse_known_args()
    settings = Settings(size=arguments.size, steps=arguments.steps)
    workload = WORKLOADS[arguments.workload](settings)
    pipe = stepfold.accelerate(workload.build())

    def eager(seed: int) -> None:
        with standing_aside():
            workload.request(pipe, seed)

    with tempfile.TemporaryDirectory() as folder, serve(Path(folder), *others) as server:
        contenders: dict[str, Callable[[int], Any]] = {
            "diffusers": eager,
            "accelerate": partial(workload.request, pipe),
            "ComfyUI": partial(comfyui_request, server, arguments, False),
            "nodes": partial(comfyui_request, server, arguments, True),
        }
        seeds, seconds = itertools.count(), {name: [] for name in contenders}
        for name in ("accelerate", "nodes") * 2:  # Their checks warm the original code up too.
            contenders[name](next(seeds))
        for _, (name, request) in itertools.product(range(arguments.rounds), contenders.items()):
            elapsed, report = timed(partial(request, next(seeds)), settings)
            seconds[name].append(elapsed)
            print(f"{name:12}{elapsed:7.2f} s", flush=True)
    median = {name: statistics.median(values) for name, values in seconds.items()}
    print(stepfold.report(pipe), report, sep="\n")
    for before, after in (("diffusers", "accelerate"), ("ComfyUI", "nodes")):
        print(f"{before} {median[before]:.2f} s, {after} {median[after]:.2f} s: {median[before] / median[after]:.2f}x")


if __name__ == "__main__":
    main()
