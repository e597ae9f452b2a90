"""HunyuanDiT at its real widths, with 6 of its 40 blocks and 4 of each text encoder's 24 layers, or all."""

from typing import Any

import diffusers
import torch
import transformers

from benchmarks.workloads.text_to_image import NO_CHECKER, VOCABULARY, TextToImage, create_ddim, create_tokenizer
from benchmarks.workloads.vae import create_vae


class Hunyuan(TextToImage):
    name = "hunyuan"
    full_size = 1024
    stage_names = ("text_encoder", "text_encoder_2", "transformer", "vae.decode")

    def create(self) -> Any:
        bert_width, t5_width, text_layers = self.scaled(1024, 32), self.scaled(2048, 32), self.depth(24, 4, 1)
        heads, head_width = self.scaled(16, 2), self.scaled(88, 8)
        bert = transformers.BertConfig(
            vocab_size=len(VOCABULARY),
            hidden_size=bert_width,
            intermediate_size=4 * bert_width,
            num_hidden_layers=text_layers,
            num_attention_heads=heads,
        )
        t5 = transformers.T5Config(
            vocab_size=len(VOCABULARY),
            d_model=t5_width,
            d_ff=self.scaled(5120, 64),
            num_layers=text_layers,
            num_heads=self.scaled(32, 2),
            feed_forward_proj="gated-gelu",
        )
        transformer = diffusers.HunyuanDiT2DModel(
            num_layers=self.depth(40, 6, 4),
            num_attention_heads=heads,
            attention_head_dim=head_width,
            hidden_size=heads * head_width,
            mlp_ratio=4.3637,
            in_channels=4,
            patch_size=2,
            sample_size=128,
            cross_attention_dim=bert_width,
            cross_attention_dim_t5=t5_width,
            pooled_projection_dim=bert_width,
        )
        return diffusers.HunyuanDiTPipeline(
            text_encoder=transformers.BertModel(bert),
            tokenizer=create_tokenizer(77),
            text_encoder_2=transformers.T5EncoderModel(t5),
            tokenizer_2=create_tokenizer(256),
            transformer=transformer,
            vae=create_vae(self),
            scheduler=create_ddim(prediction_type="v_prediction"),
            **NO_CHECKER,
        )

    def call(self, pipe: Any, **arguments: Any) -> torch.Tensor:
        return super().call(pipe, **arguments, use_resolution_binning=False)
