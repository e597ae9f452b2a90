"""Stable Diffusion 1.5 at its real shapes."""

from typing import Any

import diffusers
import transformers

from benchmarks.workloads.text_to_image import NO_CHECKER, TOKEN_IDS, TextToImage, create_ddim, create_tokenizer
from benchmarks.workloads.vae import create_vae


class Sd15(TextToImage):
    name = "sd15"
    default_size = 512
    stage_names = ("text_encoder", "unet", "vae.decode")

    def create(self) -> Any:
        text_width = self.scaled(768, 24)
        clip = transformers.CLIPTextConfig(
            hidden_size=text_width,
            intermediate_size=4 * text_width,
            num_hidden_layers=self.scaled(12, 1),
            num_attention_heads=12,
            **TOKEN_IDS,
        )
        unet = diffusers.UNet2DConditionModel(
            sample_size=64,
            block_out_channels=tuple(self.scaled(320, 16) * factor for factor in (1, 2, 4, 4)),
            layers_per_block=self.scaled(2, 1),
            norm_num_groups=self.scaled(32, 4),
            cross_attention_dim=text_width,
        )
        return diffusers.StableDiffusionPipeline(
            text_encoder=transformers.CLIPTextModel(clip),
            tokenizer=create_tokenizer(77),
            unet=unet,
            vae=create_vae(self),
            scheduler=create_ddim(),
            **NO_CHECKER,
        )
