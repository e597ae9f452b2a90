"""The manual's examples run, on tiny models in place of those that they name, and its links lead somewhere."""

import re
from types import SimpleNamespace

import diffusers
import pytest
import torch
from fake_nitrogen import NitroGen, inputs
from helpers import ROOT
from more_pipelines import lora
from pipelines import PIPELINES
from safetensors.torch import save_file

from stepfold import backends
from stepfold.lossy import planning
from stepfold.runtime.stage import Stage

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def shrunk(code):
    code = re.sub(r"num_inference_steps=\d+", "num_inference_steps=4", code)
    return re.sub(r"\b(width|height)=(\d+)", lambda match: f"{match[1]}={int(match[2]) // 16}", code)


def tiny_ddpm(_name):
    unet = diffusers.UNet2DModel(
        32,
        down_block_types=["DownBlock2D"],
        up_block_types=["UpBlock2D"],
        block_out_channels=[8],
        layers_per_block=1,
        norm_num_groups=4,
        add_attention=False,
    )
    return diffusers.DDIMPipeline(unet.eval(), diffusers.DDIMScheduler())


def tiny_sd(_name):
    pipe, _ = PIPELINES["sd15"]()
    save_file(lora(1, 2, ["to_q"]), "ink.safetensors")
    return pipe


def readers_policies():
    """What that page takes the reader to have already."""
    model, policy = NitroGen().eval(), NitroGen().eval()
    session = SimpleNamespace(model=model, predict=lambda _: model.get_action(inputs(0)), reset=lambda: None)
    return {"session": session, "policy": policy, "frame": inputs(1)}


class Robot(torch.nn.Module):
    """Has LeRobot's interface."""

    def __init__(self):
        super().__init__()
        self.encoder, self.denoiser = torch.nn.Linear(6, 6), torch.nn.Linear(6, 6)

    def predict_action_chunk(self, batch):
        seen, actions = self.encoder(batch["observation.state"]), torch.randn(1, 4, 6)
        for _ in range(4):
            actions = actions - self.denoiser(actions + seen)
        return actions

    def reset(self):
        pass


READERS = {
    "policies": readers_policies,
    "lerobot": lambda: {"policy": Robot().eval(), "batch": {"observation.state": torch.randn(1, 6)}},
}


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.stem)
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(diffusers.DDIMPipeline, "from_pretrained", tiny_ddpm)
    monkeypatch.setattr(diffusers.StableDiffusionPipeline, "from_pretrained", tiny_sd)
    monkeypatch.setattr(backends, "_registered", {})
    monkeypatch.setattr(planning, "_SAMPLES", 3)
    names, calls = {"__name__": "example"} | READERS.get(page.stem, dict)(), []
    count = Stage._count_run
    monkeypatch.setattr(Stage, "_count_run", lambda *args: calls.append(count(*args)))
    for code in examples(page):
        exec(compile(shrunk(code), page.name, "exec"), names)
    assert calls


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", item).lower().replace(" ", "-") for item in headings], (
                path,
                anchor,
            )
