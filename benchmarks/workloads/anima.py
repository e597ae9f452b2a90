"""Anima at its real widths, with 4 of its 28 blocks, 4 of Qwen3's 28 layers and 1 of the conditioner's 6, or all."""

from typing import Any

import diffusers
import torch
import transformers

from benchmarks.workloads.text_to_image import TOKEN_IDS, VOCABULARY, TextToImage, create_tokenizer

PADDED_TOKENS = 512


class Anima(TextToImage):
    """The VAE clamps inside `decode`, so only `--latent` gives an unclamped output."""

    name = "anima"
    full_size = 1024
    stage_names = ("text_encoder", "text_conditioner", "transformer", "vae.decode")

    def create(self) -> Any:
        text_width, layers = self.scaled(1024, 32), self.depth(28, 4, 1)
        heads, head_width = self.scaled(16, 2), self.scaled(128, 12)
        qwen = transformers.Qwen3Config(
            vocab_size=len(VOCABULARY),
            hidden_size=text_width,
            intermediate_size=3 * text_width,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=heads // 2,
            head_dim=head_width,
            use_cache=False,
            **TOKEN_IDS,
        )
        blocks = diffusers.AnimaAutoBlocks()
        if self.settings.latent:
            blocks.sub_blocks.pop("decode")
        _silence(blocks)
        pipe = diffusers.AnimaModularPipeline(blocks=blocks)
        pipe.update_components(
            text_encoder=transformers.Qwen3Model(qwen),
            tokenizer=create_tokenizer(PADDED_TOKENS),
            t5_tokenizer=create_tokenizer(PADDED_TOKENS),
            text_conditioner=diffusers.AnimaTextConditioner(
                source_dim=text_width,
                target_dim=text_width,
                model_dim=text_width,
                num_layers=self.depth(6, 1, 1),
                num_attention_heads=heads,
                target_vocab_size=len(VOCABULARY),
                min_sequence_length=PADDED_TOKENS,
            ),
            transformer=diffusers.CosmosTransformer3DModel(
                num_layers=layers,
                num_attention_heads=heads,
                attention_head_dim=head_width,
                text_embed_dim=text_width,
                adaln_lora_dim=self.scaled(256, 4),
                extra_pos_embed_type=None,
                concat_padding_mask=False,  # One more input channel, which would need torchvision.
            ),
            vae=diffusers.AutoencoderKLQwenImage(base_dim=self.scaled(96, 4), num_res_blocks=self.scaled(2, 1)),
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        )
        return pipe

    def call(self, pipe: Any, **arguments: Any) -> torch.Tensor:
        if self.settings.latent:
            return pipe(**arguments, output="latents")
        return pipe(**arguments, output_type="pt", output="images")


def _silence(block: Any) -> None:
    """Disable nested progress bars, which a modular pipeline's own setter does not reach."""
    if hasattr(block, "set_progress_bar_config"):
        block.set_progress_bar_config(disable=True)
    for child in block.sub_blocks.values():
        _silence(child)
