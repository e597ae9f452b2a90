"""Transformers with all of their layers and two of their heads, packed or offloaded block by block.

Modulation layers have about the share of the weights that they have at the real width.
"""

from typing import Any

import diffusers
import torch
from diffusers.hooks.group_offloading import ModuleGroup

from benchmarks.workloads.base import Workload
from benchmarks.workloads.deep import TEXT_WIDTH, Qwen
from benchmarks.workloads.flux import Flux
from benchmarks.workloads.packed import FluxQ4


class Traffic:
    """Counts what diffusers' groups fetch. From the CPU to the CPU they would move nothing, so there it is copied."""

    nbytes = 0
    _transfer = ModuleGroup._transfer_tensor_to_device

    @classmethod
    def offload(cls, model: Any, device: str) -> None:
        def transfer(group: Any, tensor: torch.Tensor, source: torch.Tensor, stream: Any) -> None:
            cls.nbytes += source.nbytes
            cls._transfer(group, tensor, source.clone() if device == "cpu" else source, stream)

        ModuleGroup._transfer_tensor_to_device = transfer
        settings = {"num_blocks_per_group": 1, "use_stream": device != "cpu", "low_cpu_mem_usage": device == "cpu"}
        model.enable_group_offload(torch.device(device), **settings)


class DeepFlux(Qwen):
    name = "flux-deep"

    def create_transformer(self) -> Any:
        return diffusers.FluxTransformer2DModel(
            num_layers=self.scaled(19, 1),
            num_single_layers=self.scaled(38, 1),
            num_attention_heads=2,
            joint_attention_dim=TEXT_WIDTH,
            guidance_embeds=True,
        )

    def create(self) -> Any:
        absent = dict.fromkeys(("text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2", "vae"))
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
        return diffusers.FluxPipeline(transformer=self.create_transformer(), scheduler=scheduler, **absent)

    def arguments(self, prompt: torch.Tensor) -> dict[str, Any]:
        return {"prompt_embeds": prompt, "pooled_prompt_embeds": prompt[:, :3].flatten(1)}


class PackedDeepFlux(DeepFlux):
    name = "flux-deep-q4_k"

    def build(self) -> Any:
        pipe = super().build()
        pipe.transformer = FluxQ4.packed(pipe.transformer, self.settings.torch_dtype)
        return pipe.to(self.settings.device)


class _Streamed(Workload):
    def build(self) -> Any:
        pipe = super().build()
        Traffic.offload(pipe.transformer, self.settings.device)
        torch.cuda.empty_cache()
        return pipe


class StreamedFlux(_Streamed, DeepFlux):
    name = "flux-streamed"


class StreamedQwen(_Streamed, Qwen):
    name = "qwen-streamed"


class OffloadedFlux(_Streamed, Flux):
    """This one has its real widths."""

    name = "flux-offloaded"
