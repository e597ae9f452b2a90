"""Stable Diffusion XL at its real shapes. In fp32 its weights take 14 GB, so it is meant for a GPU."""

from typing import Any

import diffusers
import transformers

from benchmarks.workloads.text_to_image import TOKEN_IDS, TextToImage, create_ddim, create_tokenizer
from benchmarks.workloads.vae import create_vae


class Sdxl(TextToImage):
    name = "sdxl"
    default_size = 1024
    stage_names = ("text_encoder", "text_encoder_2", "unet", "vae.decode")

    def create(self) -> Any:
        small, large = self._clip(768, 12), self._clip(1280, 32)
        time_width = self.scaled(256, 8)
        unet = diffusers.UNet2DConditionModel(
            sample_size=128,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            block_out_channels=tuple(self.scaled(320, 20) * factor for factor in (1, 2, 4)),
            layers_per_block=self.scaled(2, 1),
            transformer_layers_per_block=(1, self.scaled(2, 1), self.scaled(10, 1)),
            attention_head_dim=(5, 10, 20),
            norm_num_groups=self.scaled(32, 4),
            cross_attention_dim=small.hidden_size + large.hidden_size,
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=time_width,
            projection_class_embeddings_input_dim=6 * time_width + large.hidden_size,
        )
        return diffusers.StableDiffusionXLPipeline(
            text_encoder=transformers.CLIPTextModel(small),
            tokenizer=create_tokenizer(77),
            text_encoder_2=transformers.CLIPTextModelWithProjection(large),
            tokenizer_2=create_tokenizer(77),
            unet=unet,
            # As in the checkpoints made for half precision, whose weights are not cast back and forth at each request.
            vae=_without_upcast(create_vae(self)),
            scheduler=create_ddim(),
            add_watermarker=False,
        )

    def _clip(self, real_width: int, layers: int) -> transformers.CLIPTextConfig:
        width = self.scaled(real_width, 64)
        return transformers.CLIPTextConfig(
            hidden_size=width,
            projection_dim=width,
            intermediate_size=4 * width,
            num_hidden_layers=self.scaled(layers, 2),
            num_attention_heads=width // 64,
            **TOKEN_IDS,
        )


def _without_upcast(vae: Any) -> Any:
    vae.register_to_config(force_upcast=False)
    return vae
