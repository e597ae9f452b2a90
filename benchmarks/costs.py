"""What stepfold itself costs: `python -m benchmarks.costs overhead start changes growth tiles load compiled`."""

import argparse
import itertools
import math
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import stepfold
from benchmarks import compiled, machine
from benchmarks.settings import Settings
from benchmarks.workloads import WORKLOADS
from stepfold.backends.cpu.kernels.convolution import convolve
from stepfold.backends.cpu.kernels.tiles import store_kernels
from stepfold.backends.cpu.kernels.winograd import SCHEMES
from stepfold.backends.cpu.lowering.convolution import estimate

MIB = 2**20


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def overhead() -> None:
    """A whole call with a new input, less the time of the same module's engine."""
    model = stepfold.accelerate(nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)), progress=False)
    print(f"Small module: {_overhead(model, lambda: (torch.randn(4, 64),), 2000) * 1e3:.3f} ms a call")


def _overhead(model: Any, inputs: Callable[[], tuple[Any, ...]], repeats: int) -> float:
    for _ in range(20):
        model(*inputs())
    choices, spent, times = model.forward.router.latest.choices, [], []
    for choice in choices:
        choice.count = spent.append
    for _ in range(repeats):
        spent.clear()
        times.append(seconds(partial(model, *inputs())) - sum(spent))
    return statistics.median(times)


def start() -> None:
    """The DDPM's first three steps, from an empty store and then in a second process."""
    with tempfile.TemporaryDirectory() as store:
        for title in ("First", "Second"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                taken, builds = process.submit(_start, store).result()
            print(f"{title} process: {taken:.1f} s, {builds} builds")
        print(f"Store: {sum(path.stat().st_size for path in Path(store).iterdir()) / MIB:.2f} MiB")


def _start(store: str) -> tuple[float, int]:
    workload = WORKLOADS["ddpm"](Settings())
    pipe = workload.build()
    taken = seconds(lambda: workload.request(stepfold.accelerate(pipe, cache_dir=store), 0, steps=3))
    return taken, stepfold.report(pipe).stages[0].builds


def changes() -> None:
    """SD 1.5's UNet at full size, on small latents: memory in both forms, our overhead, and a LoRA's strength."""
    from peft import LoraConfig

    unet = WORKLOADS["sd15"](Settings()).build().unet
    weights, prompt = sum(p.nbytes for p in unet.parameters()), torch.randn(2, 77, 768)

    def inputs(side: int = 32) -> tuple[Any, ...]:
        return torch.randn(2, 4, side, side), torch.randint(1000, ()), prompt

    unet(*inputs())
    with tempfile.TemporaryDirectory() as store:
        before = machine.resident_bytes()
        for memory in ("low", "default"):
            stepfold.accelerate(unet, memory=memory, cache_dir=store)
            first = seconds(lambda: [unet(*inputs()) for _ in range(3)])
            step, extra = seconds(lambda: unet(*inputs())), (machine.resident_bytes() - before) / weights
            print(f"{memory}: first three calls {first:.1f} s, then {step:.2f} s; extra memory {extra:.2f}x")
        print(f"Overhead after a step has emptied the caches: {_overhead(unet, partial(inputs, 8), 15) * 1e3:.2f} ms")
        print(f"A call that repeats the last one: {seconds(partial(unet, *inputs(8)), 101) * 1e3:.2f} ms")
        unet.add_adapter(LoraConfig(r=16, target_modules=["to_q", "to_k", "to_v", "to_out.0"], init_lora_weights=False))
        unet(*inputs())
        for title, change in (
            ("LoRA strength", lambda: unet.set_adapters("default", 0.6)),
            ("Every weight", lambda: [p.data.mul_(1.01) for p in unet.parameters()]),
        ):
            (old,) = stepfold.report(unet).stages
            change()
            taken, (new,) = seconds(lambda: unet(*inputs())), stepfold.report(unet).stages
            print(f"{title}: next call {taken:.1f} s, {new.builds - old.builds} builds, {new.loads - old.loads} loads")


def growth() -> None:
    """Resident memory over 200 requests at 20 sizes, on a small pipeline."""
    workloads = [
        WORKLOADS["sd15"](Settings(smoke=True, size=64 * (1 + i % 2), batch=1 + i // 2, steps=2)) for i in range(20)
    ]
    pipe = stepfold.accelerate(workloads[0].build(), progress=False)
    for seed in range(200):
        workloads[seed % 20].request(pipe, seed)
        if seed % 40 == 39:
            print(f"After {seed + 1} requests: {machine.resident_bytes() / MIB:.0f} MiB")


def tiles() -> None:
    """How much slower the cost model's choice of convolution is than the best one, on layers that no model here has."""
    for batch, channels, outputs, side in (
        (1, 96, 192, 50),
        (3, 448, 448, 10),
        (1, 704, 352, 22),
        (5, 160, 160, 6),
        (1, 64, 64, 201),
    ):
        x = torch.randn(batch, channels, side, side).contiguous(memory_format=torch.channels_last)
        weight, shape, found = torch.randn(outputs, channels, 3, 3), (batch, outputs, side, side), []
        for (index, scheme), stored in itertools.product(list(enumerate(SCHEMES))[:4], (False, True)):
            kernels = store_kernels(weight, index) if stored else weight
            # Several copies, so that the kernels come from memory as they do in a model.
            copies = itertools.cycle([kernels.clone() for _ in range(min(9, 1 + 100 * MIB // kernels.nbytes))])
            run = partial(
                convolve, bias=None, shape=shape, index=index, stored=stored, stride=1, padding=(1, 1), activate=True
            )
            found.append((estimate(scheme, shape, channels, True, stored), seconds(lambda: run(x, next(copies)), 9)))  # noqa: B023
        print(f"{shape} from {channels} channels: {min(found)[1] / min(t for _, t in found):.2f}x the best")


def load() -> None:
    """A call through `stepfold.load`, less a run on ONNX Runtime with everything bound in advance: the median pair."""
    import onnxruntime
    from huggingface_hub import hf_hub_download

    ids = torch.randint(5, 100, (1, 8))
    text = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
    speech = {"input": ids[:, :2], "input_lengths": torch.tensor([2]), "scales": torch.tensor([0.0, 1.0, 0.0])}
    small, folder = stepfold.accelerate(nn.Linear(64, 64), progress=False), tempfile.TemporaryDirectory()
    small(x := torch.randn(4, 64))
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    for title, path, inputs, rounds in (
        ("One small layer", stepfold.export(small, folder.name)[0], {"input": x}, 5000),
        ("MiniLM", hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), text, 1500),
        ("Piper", hf_hub_download("rhasspy/piper-voices", voice), speech, 600),
    ):
        module = stepfold.load(path)
        session: onnxruntime.InferenceSession = module._runner._session  # The same session, so only our part differs.
        binding = session.io_binding()
        for key, tensor in inputs.items():
            binding.bind_cpu_input(key, tensor.numpy())
        binding.bind_output(module.outputs[0].name)
        # Equal values, so that the work is equal, but at other addresses from call to call.
        copies = itertools.cycle([{key: tensor.clone() for key, tensor in inputs.items()} for _ in range(7)])
        pairs = []
        for i in range(rounds):
            order = -1 if i % 2 else 1
            calls = partial(module, **next(copies)), partial(session.run_with_iobinding, binding)
            pairs.append([seconds(call) * 1e6 for call in calls[::order]][::order])
        gaps = sorted(ours - theirs for ours, theirs in pairs)
        low, middle, high = (gaps[rounds // 2 + side * math.isqrt(rounds)] for side in (-1, 0, 1))
        prebound = statistics.median(theirs for _, theirs in pairs)
        print(f"{title}: {prebound:.0f} us prebound, {middle:+.0f} us through load (95%: {low:+.0f} to {high:+.0f})")


MEASUREMENTS = {f.__name__: f for f in (overhead, start, changes, growth, tiles, load)} | {"compiled": compiled.race}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=MEASUREMENTS)
    for name in parser.parse_args().names:
        with torch.no_grad():
            MEASUREMENTS[name]()
