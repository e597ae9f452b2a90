"""Trained models through `torch.compile(backend="stepfold")`, beside a plain export on ONNX Runtime."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stepfold import dynamo
from stepfold.accuracy import relative_error


class First(nn.Module):
    """Gives a model's main result as a plain tensor."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Any:
        return self.model(*inputs)[0]


def race(rounds: int = 11) -> None:
    from diffusers import UNet2DModel
    from transformers import AutoModel

    def picture() -> tuple[Tensor, ...]:
        return (torch.randn(1, 3, 224, 224),)

    load = AutoModel.from_pretrained
    for name, model, inputs in (
        ("ResNet-50", load("microsoft/resnet-50"), picture),
        ("BERT", load("google-bert/bert-base-uncased"), lambda: (torch.randint(1000, 9000, (1, 128)),)),
        ("ViT", load("google/vit-base-patch16-224"), picture),
        ("Whisper encoder", load("openai/whisper-tiny").encoder, lambda: (torch.randn(1, 80, 3000),)),
        (
            "DDPM",
            UNet2DModel.from_pretrained("google/ddpm-cifar10-32"),
            lambda: (torch.randn(1, 3, 32, 32), torch.randint(999, (1,))),
        ),
    ):
        with tempfile.TemporaryDirectory() as folder:
            print(f"{name}: {_race(First(model).eval(), inputs, Path(folder), rounds)}", flush=True)


def _race(model: nn.Module, inputs: Callable[[], tuple[Tensor, ...]], folder: Path, rounds: int) -> str:
    import onnxruntime

    torch.onnx.export(model, inputs(), folder / "plain.onnx", verbose=False)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(folder / "plain.onnx", options)

    def plain(*tensors: Tensor) -> Any:
        return session.run(None, {item.name: x.numpy() for item, x in zip(session.get_inputs(), tensors, strict=True)})

    torch._dynamo.reset()
    fast = torch.compile(model, backend="stepfold", options={"cache_dir": folder, "strict": True})
    times: dict[Any, list[float]] = {plain: [], fast: []}
    for _ in range(4 + rounds):
        given = inputs()
        for contender, taken in times.items():
            time.sleep(0.05)
            start = time.perf_counter()
            result = contender(*given)
            taken.append(time.perf_counter() - start)
    theirs, ours = (statistics.median(taken[4:]) * 1e3 for taken in times.values())
    stage = dynamo.report().stages[-1]
    error = relative_error(result, model(*given))
    return f"plain export {theirs:.1f} ms, stepfold {ours:.1f} ms on {stage.backend}, error {error:.0e}"
