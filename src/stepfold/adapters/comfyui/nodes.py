"""The nodes, as ComfyUI reads them."""

import itertools
import logging
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import folder_paths

from stepfold import backends
from stepfold.adapters.comfyui import branches, exporting
from stepfold.adapters.comfyui.accelerator import Settings
from stepfold.adapters.comfyui.files import DECODER, TEXT_ADAPTER
from stepfold.base import machine
from stepfold.errors import UsageError
from stepfold.files.export import SUFFIXES
from stepfold.files.module import PLAN_SUFFIXES
from stepfold.reports import StageReport

FOLDER = "stepfold"
for _parent in (folder_paths.models_dir, folder_paths.get_output_directory()):
    folder_paths.add_model_folder_path(FOLDER, str(Path(_parent, FOLDER)))

_SETTINGS = {
    "backend": (["auto", *backends.NAMES], {"tooltip": "auto starts on torch, and tries others once that would pay."}),
    "memory": (list(machine.SHARES), {"tooltip": "low keeps almost no second copy of the weights."}),
    "cuda_graphs": ("BOOLEAN", {"default": True, "tooltip": "Faster on a GPU, but holds one call's working memory."}),
}
_LATENT = ("LATENT", {"tooltip": "Of the size that you will use most. Other sizes stay possible."})


class _Node:
    CATEGORY, FUNCTION = "stepfold", "run"


class AccelerateModel(_Node):
    DESCRIPTION = "Samples faster, with the same result. LoRAs and patches may come before or after this node."
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",), **_SETTINGS}}

    def run(self, model: Any, **settings: Any) -> tuple[Any]:
        return (branches.accelerate_model(model, Settings(**settings)),)


class AccelerateVAE(_Node):
    DESCRIPTION = "Decodes and encodes faster, with the same result."
    RETURN_TYPES = ("VAE",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"vae": ("VAE",), **_SETTINGS}}

    def run(self, vae: Any, **settings: Any) -> tuple[Any]:
        return (branches.accelerate_vae(vae, Settings(**settings)),)


class AccelerateControlNet(_Node):
    DESCRIPTION = "Runs a ControlNet faster, with the same result, and encodes its hint once for all steps."
    RETURN_TYPES = ("CONTROL_NET",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"control_net": ("CONTROL_NET",), **_SETTINGS}}

    def run(self, control_net: Any, **settings: Any) -> tuple[Any]:
        return (branches.accelerate_controlnet(control_net, Settings(**settings)),)


class ExportModel(_Node):
    DESCRIPTION = "Writes the model, with its LoRAs and patches, to a new folder in output/stepfold."
    RETURN_TYPES, RETURN_NAMES, OUTPUT_NODE = ("STRING",), ("files",), True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        positive = ("CONDITIONING", {"tooltip": "Any prompt. Apply a ControlNet if the file is to take one."})
        return {"required": {"model": ("MODEL",), "positive": positive, "latent": _LATENT, **_destination("model")}}

    def run(self, model: Any, positive: Any, latent: Any, format: str, name: str) -> dict[str, Any]:
        return _listing(exporting.export_model(model, positive, latent["samples"], _new_folder(name), format))


class ExportVAE(_Node):
    DESCRIPTION = "Writes the VAE's decoder to a new folder in output/stepfold."
    RETURN_TYPES, RETURN_NAMES, OUTPUT_NODE = ("STRING",), ("files",), True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"vae": ("VAE",), "latent": _LATENT, **_destination("vae")}}

    def run(self, vae: Any, latent: Any, format: str, name: str) -> dict[str, Any]:
        return _listing(exporting.export_vae(vae, latent["samples"], _new_folder(name), format))


class LoadModel(_Node):
    DESCRIPTION = "Samples on an exported ONNX file or TensorRT plan, once it has matched the model."
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        files = [name for name in _files() if Path(name).stem not in (DECODER, TEXT_ADAPTER)]
        return {"required": {"model": ("MODEL", {"tooltip": "The model that it came from."}), "file": (files,)}}

    def run(self, model: Any, file: str) -> tuple[Any]:
        return (branches.accelerate_model(model, Settings(file=_find(file))),)


class LoadVAE(_Node):
    DESCRIPTION = "Decodes on an exported ONNX file or TensorRT plan, once it has matched the VAE."
    RETURN_TYPES = ("VAE",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        files = [name for name in _files() if Path(name).stem == DECODER]
        return {"required": {"vae": ("VAE", {"tooltip": "The VAE that it came from."}), "file": (files,)}}

    def run(self, vae: Any, file: str) -> tuple[Any]:
        return (branches.accelerate_vae(vae, Settings(file=_find(file))),)


class Report(_Node):
    DESCRIPTION = "Says what has run on engines, and why anything has not. Connect it to Preview as Text."
    RETURN_TYPES, RETURN_NAMES, OUTPUT_NODE = ("STRING",), ("report",), True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {"after": ("IMAGE", {"tooltip": "The picture to wait for."})},
            "optional": {"model": ("MODEL",), "vae": ("VAE",), "control_net": ("CONTROL_NET",)},
        }

    def run(self, after: Any, **connected: Any) -> dict[str, Any]:
        rows: list[StageReport] = []
        lines = []
        for name, branch in connected.items():
            if accelerator := branches.accelerator_of(branch):
                rows += accelerator.rows()
            else:
                lines.append(f"{name}: not accelerated; connect the output of a stepfold node")
        text = "\n".join([*map(_sentence, rows), *lines]) or "Nothing accelerated is connected, or has been called."
        logging.info("stepfold:\n%s", text)
        return {"ui": {"text": [text], "stepfold": list(map(asdict, rows))}, "result": (text,)}


def _sentence(row: StageReport) -> str:
    """The text box is too narrow for a table."""
    parts = [f"calls on engines: {row.engine_calls}", f"on ComfyUI's code: {row.eager_calls}"]
    if row.engine_calls and not row.reason:
        parts += [row.provider or row.backend, f"error {row.error or 0:.0e}"]
        parts += [f"{row.work_saved:.0%} of the work reused"] if row.work_saved else []
    return f"{row.name}, {', '.join(parts)}" + (f". Not in use: {row.reason}" if row.reason else "")


def _destination(name: str) -> dict[str, Any]:
    return {"format": (list(SUFFIXES),), "name": ("STRING", {"default": name, "tooltip": "A number is added to it."})}


def _new_folder(name: str) -> Path:
    if not name.strip() or any(character in name for character in '/\\:*?"<>|\0'):
        raise UsageError(f'the name {name!r} cannot name a folder; use one without / \\ : * ? " < > |')
    for number in itertools.count(1):
        folder = Path(folder_paths.get_output_directory(), FOLDER, f"{name.strip()}_{number:05}")
        if not os.path.lexists(folder):
            break
    return folder


def _listing(paths: list[Path]) -> dict[str, Any]:
    text = "\n".join(map(str, paths))
    return {"ui": {"text": [text]}, "result": (text,)}


def _files() -> list[str]:
    names = map(Path, folder_paths.get_filename_list(FOLDER))
    hidden = ".stepfold-"  # an export under way
    return [str(name) for name in names if name.suffix.lower() in (".onnx", *PLAN_SUFFIXES) and hidden not in str(name)]


def _find(name: str) -> Path:
    path = folder_paths.get_full_path(FOLDER, name)
    if path is None:
        raise UsageError(f"there is no {name} in models/{FOLDER} or output/{FOLDER}; export it, or choose another")
    return Path(path)


_TITLES = {
    AccelerateModel: "Accelerate Model",
    AccelerateVAE: "Accelerate VAE",
    AccelerateControlNet: "Accelerate ControlNet",
    ExportModel: "Export Model",
    ExportVAE: "Export VAE",
    LoadModel: "Load Model Engine",
    LoadVAE: "Load VAE Engine",
    Report: "Report",
}
NODE_CLASS_MAPPINGS = {f"Stepfold{node.__name__}": node for node in _TITLES}
NODE_DISPLAY_NAME_MAPPINGS = {f"Stepfold{node.__name__}": f"{title} (stepfold)" for node, title in _TITLES.items()}
