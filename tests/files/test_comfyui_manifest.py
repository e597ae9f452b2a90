"""ComfyUI's exports obey the same rule on file names as any other."""

import json
import shutil

import pytest
from helpers import ROOT
from test_files import refused

from stepfold.adapters.comfyui.files import DENOISER, open_files

EXPORT = ROOT / "tests" / "exports" / "comfyui-1" / "plain"


@pytest.mark.parametrize("name", ["../other.onnx", str(EXPORT / "diffusion_model.onnx")], ids=["relative", "absolute"])
def test_a_second_file_cannot_be_named_outside_the_folder(tmp_path, name):
    folder = shutil.copytree(EXPORT, tmp_path / "sent")
    content = json.loads((folder / "stepfold.json").read_text())
    content["stages"]["text_adapter"] = content["stages"][DENOISER] | {"file": name}
    (folder / "stepfold.json").write_text(json.dumps(content))
    with refused("not a file in its folder"):
        open_files(folder / "diffusion_model.onnx")


def test_a_folder_of_links_keeps_its_manifest(tmp_path):
    for path in EXPORT.iterdir():
        (tmp_path / path.name).symlink_to(path)
    assert open_files(tmp_path / "diffusion_model.onnx")[DENOISER]._contents is not None
