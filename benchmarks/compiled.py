"""Trained models through `torch.compile`, beside a plain export on ONNX Runtime."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import platformdirs
import torch
from torch import Tensor, nn

from benchmarks import cache, machine
from stepfold import dynamo
from stepfold.base.accuracy import relative_error

_WARM_UP = 5
Inputs = Callable[[], tuple[Tensor, ...]]


class First(nn.Module):
    """Gives a model's main result as a plain tensor."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Any:
        return self.model(*inputs)[0]


def models() -> dict[str, tuple[Callable[[], nn.Module], Inputs]]:
    from diffusers import UNet2DModel
    from transformers import AutoModel

    def picture() -> tuple[Tensor, ...]:
        return (torch.randn(1, 3, 224, 224),)

    load = AutoModel.from_pretrained
    return {
        "ResNet-50": (lambda: load("microsoft/resnet-50"), picture),
        "BERT": (lambda: load("google-bert/bert-base-uncased"), lambda: (torch.randint(1000, 9000, (1, 128)),)),
        "ViT": (lambda: load("google/vit-base-patch16-224"), picture),
        "Whisper encoder": (lambda: load("openai/whisper-tiny").encoder, lambda: (torch.randn(1, 80, 3000),)),
        "DDPM": (
            lambda: UNet2DModel.from_pretrained("google/ddpm-cifar10-32"),
            lambda: (torch.randn(1, 3, 32, 32), torch.randint(999, (1,))),
        ),
    }


def race(rounds: int = 21) -> None:
    for name, (load, inputs) in models().items():
        print(name, *race_one(name, First(load()).eval(), inputs, rounds), sep="\n  ", flush=True)


def race_one(name: str, model: nn.Module, inputs: Inputs, rounds: int) -> list[str]:
    """Each round gives every contender the same new input. A ratio is the median of the rounds' own ratios."""
    torch._dynamo.reset()
    contenders = {"plain export": _plain(name, model, inputs)}
    contenders |= {key: torch.compile(model, backend=key, options={"strict": True}) for key in ("onnxrt", "stepfold")}
    times: dict[str, list[float]] = {key: [] for key in contenders}
    results = {}
    for _ in range(_WARM_UP + rounds):
        given = inputs()
        for key, contender in contenders.items():
            time.sleep(0.02)  # The last contender's threads stop spinning.
            start = time.perf_counter()
            results[key] = contender(*given)
            times[key].append(time.perf_counter() - start)
    expected, plain = model(*given), times["plain export"][_WARM_UP:]
    engines = ["onnxruntime", *(stage.backend for stage in dynamo.report().stages[-2:])]
    lines = []
    for (key, taken), engine in zip(times.items(), engines, strict=True):
        ratio = statistics.median(a / b for a, b in zip(taken[_WARM_UP:], plain, strict=True))
        lines.append(
            f"{key} on {engine}: {statistics.median(taken[_WARM_UP:]) * 1e3:.1f} ms, {ratio:.3f} of the plain export's "
            f"time, error {relative_error(results[key], expected):.0e}"
        )
    return lines


def _plain(name: str, model: nn.Module, inputs: Inputs) -> Callable[..., Tensor]:
    import onnxruntime

    def export(draft: Path) -> None:
        torch.onnx.export(model, inputs(), draft / "plain.onnx", verbose=False)

    key = cache.digest((name, machine.versions("torch", "diffusers", "transformers", "onnxscript")))
    cache.write_once(folder := platformdirs.user_cache_path("stepfold-benchmarks") / f"plain-{key}", export)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(folder / "plain.onnx", options)
    names = [item.name for item in session.get_inputs()]

    def plain(*tensors: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {key: x.numpy() for key, x in zip(names, tensors, strict=True)})[0])

    return plain
