"""ComfyUI nodes that make its own networks with random weights. The server copies this file to custom_nodes."""

from typing import Any

import comfy.cldm.cldm
import comfy.controlnet
import comfy.ldm.wan.vae
import comfy.model_management
import comfy.model_patcher
import comfy.sd
import comfy.supported_models
import torch
from torch import nn

CPU = torch.device("cpu")
FAMILY, REAL = (["sd15", "anima", "flux"],), ("BOOLEAN",)


def randomise(module: nn.Module) -> nn.Module:
    """ComfyUI leaves weights uninitialised."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in module.named_parameters():
        is_matrix = weight.ndim > 1 and not name.endswith("gamma")
        mean = float(not is_matrix and not name.endswith("bias"))
        spread = 0.6 * weight[0].numel() ** -0.5 if is_matrix else 0.02
        weight.data.copy_(torch.normal(mean, spread, weight.shape, generator=generator))
    return module.eval()


def unet_settings(real: bool) -> dict[str, Any]:
    levels, depth = ([1, 2, 4, 4], 2) if real else ([1, 2], 1)
    attention = [1] * (len(levels) - 1) + [0]
    return (
        {"image_size": 32, "in_channels": 4, "model_channels": 320 if real else 64, "channel_mult": levels}
        | {"num_res_blocks": [depth] * len(levels), "use_spatial_transformer": True, "legacy": False}
        | {"transformer_depth": [n for n in attention for _ in range(depth)], "transformer_depth_middle": 1}
        | {"transformer_depth_output": [n for n in attention for _ in range(depth + 1)], "context_dim": 768}
        | {"num_heads": 8, "dtype": torch.float32}
    )


def anima_settings(real: bool) -> dict[str, Any]:
    return (
        {"image_model": "anima", "max_img_h": 240, "max_img_w": 240, "max_frames": 128, "concat_padding_mask": True}
        | {"in_channels": 16, "out_channels": 16, "patch_spatial": 2, "patch_temporal": 1, "pos_emb_cls": "rope3d"}
        | {"model_channels": 2048 if real else 256, "num_heads": 16 if real else 2, "num_blocks": 4 if real else 1}
        | {"crossattn_emb_channels": 1024, "use_adaln_lora": True, "adaln_lora_dim": 256}
        | {"rope_h_extrapolation_ratio": 4.0, "rope_w_extrapolation_ratio": 4.0, "rope_enable_fps_modulation": False}
    )


def create_vae(family: str, real: bool) -> Any:
    if family == "anima":
        network = comfy.ldm.wan.vae.WanVAE(96 if real else 8, 16, temperal_downsample=[False, True, True])
        return comfy.sd.VAE(randomise(network).state_dict())
    layers = {"ch": 128 if real else 32, "ch_mult": [1, 2, 4, 4] if real else [1] * 4, "num_res_blocks": 1 + real}
    depth = 16 if family == "flux" else 4
    rest = {
        "double_z": True,
        "z_channels": depth,
        "resolution": 256,
        "in_channels": 3,
        "out_ch": 3,
        "attn_resolutions": [],
    }
    settings = {"ddconfig": layers | rest, "embed_dim": depth}
    vae = comfy.sd.VAE(randomise(comfy.sd.AutoencoderKL(**settings)).state_dict(), config={"params": settings})
    vae.settings, vae.latent_channels = {"params": settings}, depth
    return vae


class RandomVAE:
    RETURN_TYPES, FUNCTION = ("VAE",), "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"family": FAMILY}}

    def run(self, family: str) -> tuple[Any]:
        return (create_vae(family, False),)


class RandomModel:
    RETURN_TYPES, FUNCTION = ("MODEL", "VAE"), "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"family": FAMILY, "real": REAL, "weights": (["float32", "float16", "float8_e4m3fn"],)}}

    def run(self, family: str, real: bool, weights: str) -> tuple[Any, Any]:
        if family == "anima":
            config = comfy.supported_models.Anima(anima_settings(real))
        else:
            config = comfy.supported_models.SD15(unet_settings(real) | {"out_channels": 4})
        config.set_inference_dtype(getattr(torch, weights), None if weights == "float32" else torch.float32)
        model = config.get_model({})
        if family == "anima":
            del model.diffusion_model.llm_adapter.blocks[1:]
        randomise(model.diffusion_model)
        return comfy.model_patcher.ModelPatcher(model, CPU, CPU), create_vae(family, real)


class RandomControlNet:
    RETURN_TYPES, FUNCTION = ("CONTROL_NET",), "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {}}

    def run(self) -> tuple[Any]:
        network = randomise(comfy.cldm.cldm.ControlNet(hint_channels=3, **unet_settings(False)))
        return (comfy.controlnet.ControlNet(network, load_device=CPU),)


class RandomPrompt:
    RETURN_TYPES, FUNCTION = ("CONDITIONING",), "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"family": FAMILY, "seed": ("INT",), "tokens": ("INT",)}}

    def run(self, family: str, seed: int, tokens: int) -> tuple[Any]:
        generator = torch.Generator().manual_seed(seed)
        if family == "sd15":
            return ([[torch.randn(1, 77, 768, generator=generator), {}]],)
        if family == "flux":
            pooled = {"pooled_output": torch.randn(1, 768, generator=generator)}
            return ([[torch.randn(1, tokens, 512, generator=generator), pooled]],)
        ids, weights = torch.randint(32128, (tokens,), generator=generator), torch.rand(tokens, generator=generator)
        return ([[torch.randn(1, tokens, 1024, generator=generator), {"t5xxl_ids": ids, "t5xxl_weights": weights}]],)


class UnloadPartly:
    """What ComfyUI does to a model on a GPU when another needs the room."""

    RETURN_TYPES, FUNCTION = ("IMAGE",), "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",), "after": ("IMAGE",)}}

    def run(self, model: Any, after: torch.Tensor) -> tuple[torch.Tensor]:
        for loaded in comfy.model_management.current_loaded_models:
            if loaded.model.is_clone(model):
                loaded.model_unload(model.model_size() // 4)
        return (after,)


_NODES = RandomModel, RandomVAE, RandomControlNet, RandomPrompt, UnloadPartly
NODE_CLASS_MAPPINGS = {node.__name__: node for node in _NODES}
