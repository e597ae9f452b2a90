import diffusers
import numpy as np
import pytest
import torch
from helpers import python
from PIL import Image
from pipelines import PIPELINES

from stepfold.cli import main

DDPM = "google/ddpm-cifar10-32"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "tiny modèl"
    PIPELINES["sd15"]()[0].save_pretrained(path)
    return str(path)


def test_the_trained_ddpm_gives_the_original_pictures(tmp_path, capsys):
    assert main(["generate", DDPM, "--steps", "10", "--seed", "4", "--count", "2", "--out", str(tmp_path / "out")]) == 0
    printed = capsys.readouterr()
    assert "unet: capturing" in printed.err
    assert printed.out.splitlines()[-1].split()[:5] == ["unet", "torch", "20", "0", "1"]
    pipe = diffusers.DiffusionPipeline.from_pretrained(DDPM)
    expected = pipe(num_inference_steps=10, generator=torch.Generator().manual_seed(5)).images[0]
    assert np.abs(np.asarray(Image.open(tmp_path / "out" / "seed-5.png"), int) - np.asarray(expected)).max() <= 1


def test_a_picture_is_never_overwritten(folder, tmp_path):
    (tmp_path / "seed-0.png").write_text("mine")
    assert (
        main(
            [
                "generate",
                folder,
                "--prompt",
                "red fox",
                "--steps",
                "3",
                "--width",
                "48",
                "--height",
                "32",
                "--out",
                str(tmp_path),
            ]
        )
        == 0
    )
    assert (tmp_path / "seed-0.png").read_text() == "mine"
    assert Image.open(tmp_path / "seed-0-2.png").size == (48, 32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["./no/such/folder"], "cannot load the model ./no/such/folder"),
        (["{folder}/unet"], "model_index.json"),
        (["{folder}"], "needs a prompt"),
        (["{folder}", "--backend", "onnx"], "choose from auto"),
        (["{folder}", "--steps", "0"], "whole number from 1"),
        (["{folder}", "--device", "gpu"], "try --device cpu"),
        (["{folder}", "--prompt", "a", "--out", "{folder}/model_index.json"], "choose another with --out"),
        (["{folder}", "--prompt", "a", "--width", "33", "--height", "33"], "divisible by 8"),
        ([DDPM, "--prompt", "a"], "leave out --prompt"),
    ],
)
def test_a_mistake_gets_one_clear_line(folder, arguments, message, capsys):
    assert main(["generate", *(item.format(folder=folder) for item in arguments)]) != 0
    *loading, line = capsys.readouterr().err.strip().splitlines()
    assert all(not text or "%|" in text for text in loading)  # progress bars
    assert line.startswith("stepfold: ") and message in line


def test_the_base_install_works_and_names_each_missing_extra():
    printed = python("""
import sys
sys.modules.update(dict.fromkeys(["diffusers", "transformers", "openvino", "PIL"]))
sys.stderr = sys.stdout
import stepfold, stepfold.cli
assert "torch" not in sys.modules
stepfold.cli.main(["generate", "any/model"])
import torch
model = stepfold.accelerate(torch.nn.Linear(2, 2).requires_grad_(False), progress=False)
model(torch.ones(2))
print(stepfold.report(model).stages[0].engine_calls)
try:
    stepfold.accelerate(model, backend="openvino")
except stepfold.StepfoldError as error:
    print(error)
""")
    extra, calls, backend = printed.splitlines()
    assert "[diffusers]" in extra and calls == "1" and "pip install openvino" in backend
