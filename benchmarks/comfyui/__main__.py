"""Race whole requests in diffusers without and with `accelerate`, then in ComfyUI without and with the nodes.

The two of a pair take turns, and each request has new noise and new conditioning. Flux is raced in ComfyUI alone.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import stepfold
from benchmarks.comfyui import checkpoints
from benchmarks.comfyui.server import Server, Workflow, serve
from benchmarks.machine import release_memory, timed
from benchmarks.settings import Settings
from benchmarks.workloads.anima import Anima
from benchmarks.workloads.sd15 import Sd15
from stepfold.runtime.stage import standing_aside

WORKLOADS = {"sd15": Sd15, "anima": Anima}
FLUX_WIDTH = 3072


def comfyui_request(server: Server, arguments: argparse.Namespace, accelerated: bool, seed: int) -> tuple[float, str]:
    flow = Workflow()
    model, vae = flow.models(arguments.workload, real=True, weights=arguments.weights)
    if arguments.lora:
        model = flow.add("LoraLoaderModelOnly", model=model, lora_name="flux.safetensors", strength_model=1.0)
    fast_model, fast_vae = flow.accelerated("Model", model), flow.accelerated("VAE", vae)
    prompts, latent = flow.prompts(arguments.workload, seed), flow.latent(arguments.size, arguments.size)
    samples = flow.sample(fast_model if accelerated else model, prompts, latent, seed, arguments.steps)
    image = flow.add("VAEDecode", samples=samples, vae=fast_vae if accelerated else vae)
    flow.add("PreviewImage", images=image)
    # Both workflows hold the nodes, so that ComfyUI keeps their outputs.
    report, _ = flow.add("StepfoldReport", after=image, model=fast_model, vae=fast_vae)
    if arguments.swap:
        server.request("/free", {"unload_models": True})
        time.sleep(3)  # ComfyUI does that between workflows, on another thread.
    outputs = server.run(flow)
    return server.seconds, outputs[report]["text"][0]


def race(contenders: dict[str, Callable[[int], tuple[float, Any]]], rounds: int) -> Any:
    """Print the gain of the second contender over the first, and return its last result."""
    (before, _), (after, accelerated) = contenders.items()
    for seed in range(2):  # The checks warm the original code up too.
        accelerated(seed)
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for seed, (_, name) in enumerate(itertools.product(range(rounds), contenders), 2):
        elapsed, result = contenders[name](seed)
        seconds[name].append(elapsed)
        print(f"{name:12}{elapsed:7.2f} s")
    slow, fast = map(statistics.median, seconds.values())
    print(f"{before} {slow:.2f} s, {after} {fast:.2f} s: {slow / fast:.2f}x")
    return result


def race_library(arguments: argparse.Namespace) -> None:
    workload = WORKLOADS[arguments.workload](Settings(size=arguments.size, steps=arguments.steps))
    pipe = stepfold.accelerate(workload.build())

    def request(seed: int) -> tuple[float, Any]:
        return timed(partial(workload.request, pipe, seed), workload.settings)

    race({"diffusers": standing_aside()(request), "accelerate": request}, arguments.rounds)
    print(stepfold.report(pipe))


def race_nodes(arguments: argparse.Namespace, others: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if arguments.workload == "flux":
            checkpoints.write(Path(folder, "models"), [arguments.weights], FLUX_WIDTH)
        with serve(Path(folder), *others) as server:
            request = partial(comfyui_request, server, arguments)
            print(race({"ComfyUI": partial(request, False), "nodes": partial(request, True)}, arguments.rounds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to ComfyUI, which COMFYUI names.")
    parser.add_argument("workload", choices=[*WORKLOADS, "flux"])
    for name, default in (("size", 256), ("steps", 4), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--weights", choices=checkpoints.FILES, default="gguf", help="the kind of Flux's file")
    parser.add_argument("--lora", action="store_true", help="give Flux a LoRA of rank 16 on all its blocks' layers")
    parser.add_argument("--swap", action="store_true", help="have ComfyUI unload its models before each picture")
    arguments, others = parser.parse_known_args()
    if arguments.workload != "flux":
        arguments.weights, arguments.lora = "float32", False
    if arguments.workload != "flux" and not arguments.swap:
        race_library(arguments)
        release_memory()
    race_nodes(arguments, others)


if __name__ == "__main__":
    main()
