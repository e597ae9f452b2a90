"""Export from a workflow: make one real call, then write what was called."""

import shutil
from pathlib import Path
from typing import Any

import torch

from stepfold.adapters.comfyui.accelerator import Settings
from stepfold.adapters.comfyui.branches import accelerate_model, accelerate_vae, accelerator_of
from stepfold.adapters.comfyui.files import write_files
from stepfold.backends.formats import probe_format
from stepfold.errors import StageError

_SETTINGS = Settings("torch", "low", cuda_graphs=False, exporting=True)


def export_model(model: Any, positive: Any, latent: torch.Tensor, folder: Path, format: str) -> list[Path]:
    import comfy.sample

    probe_format(format, model.load_device, _SETTINGS.options().runtime)
    branch = accelerate_model(model, _SETTINGS)
    latent = comfy.sample.fix_empty_latent_channels(branch, latent)
    noise = torch.randn(latent.shape, generator=torch.Generator().manual_seed(0))
    comfy.sample.sample(branch, noise, 1, 2.0, "euler", "simple", positive, positive, latent, disable_pbar=True)
    return _write(branch, folder, format)


def export_vae(vae: Any, latent: torch.Tensor, folder: Path, format: str) -> list[Path]:
    probe_format(format, vae.patcher.load_device, _SETTINGS.options().runtime)
    branch = accelerate_vae(vae, _SETTINGS)
    # An empty latent would make a poor check, and may have another model's channels.
    frames = (1,) * (vae.latent_dim + 2 - latent.ndim)
    shape = (1, vae.latent_channels, *frames, *latent.shape[2:])
    branch.decode(torch.randn(shape, generator=torch.Generator().manual_seed(0)))
    return _write(branch, folder, format)


def _write(branch: Any, folder: Path, format: str) -> list[Path]:
    accelerator = accelerator_of(branch)
    assert accelerator
    is_new = not folder.exists()
    try:
        for name, site in accelerator.sites.items():
            if site.export is None:
                reason = next((row.reason for row in site.rows() if row.reason), "it was not called")
                raise StageError(f"{name} cannot be exported: {reason}")
        exports = {name: site.export for name, site in accelerator.sites.items() if site.export}
        return write_files(exports, folder, format, _SETTINGS.options())
    except BaseException:
        if is_new:
            shutil.rmtree(folder, ignore_errors=True)
        raise
    finally:
        accelerator.release()
