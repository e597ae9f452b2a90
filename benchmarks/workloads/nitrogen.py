"""One frame of NitroGen itself, which must be installed, or checked out in the folder that NITROGEN_PATH names."""

import contextlib
import io
import os
import sys
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from transformers import SiglipVisionConfig, SiglipVisionModel

from benchmarks.workloads.base import Workload

PATCH, HORIZON, ACTION_DIM = 16, 18, 25
IMAGE_TOKEN, ACTION_TOKEN = 1, 4


def upstream(name: str) -> Any:
    """Import one of NitroGen's modules."""
    if (checkout := os.environ.get("NITROGEN_PATH")) and checkout not in sys.path:
        sys.path.append(checkout)
    try:
        return import_module(f"nitrogen.{name}")
    except ImportError as error:
        remedy = "install github.com/MineDojo/NitroGen and what it needs, or set NITROGEN_PATH to a checkout"
        raise ImportError(f"NitroGen cannot be imported ({error}); {remedy}") from error


def create(size: int, width: int, layers: tuple[int, int, int], games: Any = None, **settings: Any) -> Any:
    """Return upstream's class on random weights. `layers` are the vision tower's, the context stack's and the DiT's."""
    module, heads = upstream("flow_matching_transformer.nitrogen"), max(2, width // 64)
    shape = {"num_attention_heads": heads, "attention_head_dim": width // heads, "positional_embeddings": None}
    crossing = {"output_dim": width, "cross_attention_dim": width, "interleave_self_attention": True}
    config = module.NitroGen_Config(
        diffusion_model_cfg=module.DiTConfig(num_layers=layers[2], **shape, **crossing),
        vl_self_attention_cfg=module.SelfAttentionTransformerConfig(num_layers=layers[1], **shape),
        hidden_size=width,
        vision_hidden_size=width,
        action_dim=ACTION_DIM,
        action_horizon=HORIZON,
        **{"add_pos_embed": True, "num_inference_timesteps": 16} | settings,
    )
    tower = SiglipVisionModel(
        SiglipVisionConfig(
            hidden_size=width,
            intermediate_size=4 * width,
            num_hidden_layers=max(12, layers[0]),  # Upstream's constructor reaches for the twelfth.
            num_attention_heads=heads,
            image_size=size,
            patch_size=PATCH,
        )
    )
    tower = getattr(tower, "vision_model", tower)  # Newer transformers have no such level.
    loader = SimpleNamespace(from_pretrained=lambda name: SimpleNamespace(vision_model=tower))
    with patch.object(module, "SiglipVisionModel", loader), contextlib.redirect_stdout(io.StringIO()):
        model = module.NitroGen(config, games)
    del tower.encoder.layers[layers[0] :]
    return model


class NitroGen(Workload):
    """A new image and noise in; a chunk of actions out. Half types are by autocast, as in upstream's server."""

    name = "nitrogen"
    default_steps = 16
    stage_names = ("vision_encoder", "vl_self_attention_model", "action_encoder", "model", "action_decoder")

    def create(self) -> Any:
        return create(self.size, self.scaled(1024, 32), (1, 1, 2) if self.settings.smoke else (24, 4, 8))

    def build(self) -> Any:
        return Workload.build(NitroGen(replace(self.settings, dtype="float32")))

    def run(self, model: Any, generator: torch.Generator, steps: int) -> torch.Tensor:
        batch, device, tokens = self.settings.batch, torch.device(self.settings.device), (self.size // PATCH) ** 2
        zeros = torch.zeros(batch, dtype=torch.long, device=device)
        # On the device: on a GPU, the host would take a good part of a frame's time to draw an image.
        torch.manual_seed(generator.initial_seed())
        data = {
            "images": torch.randn(batch, 1, 3, self.size, self.size, device=device),
            "dropped_images": torch.zeros(batch, 1, dtype=torch.bool, device=device),
            "vl_token_ids": torch.full((batch, tokens), IMAGE_TOKEN, device=device),
            "sa_token_ids": torch.full((batch, HORIZON), ACTION_TOKEN, device=device),
            "vl_attn_mask": torch.ones(batch, tokens, dtype=torch.bool, device=device),
            "embodiment_id": zeros,
            "game_ids": zeros.clone(),
        }
        model.num_inference_timesteps, dtype = steps, self.settings.torch_dtype
        with torch.autocast(device.type, dtype, enabled=dtype is not torch.float32):
            actions: torch.Tensor = model.get_action(data)["action_tensor"]
        return actions
