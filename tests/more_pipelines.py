"""Variants of the tiny pipelines, and the video and audio families. Importing this adds them to PIPELINES."""

import diffusers as df
import torch
import transformers as tf
from peft import LoraConfig
from peft.utils import get_peft_model_state_dict
from pipelines import (
    LAYERS,
    PIPELINES,
    SIZE,
    TOKENS,
    WIDTH,
    _amplify,
    _causal_vae,
    _clip,
    _ddim,
    _fixture,
    _sd15_parts,
    _t5,
    _text,
    _unet,
    _vae,
    image,
    sdxl,
)

__all__ = ["PIPELINES", "load_ip_adapter"]


@_fixture()
def sd2():
    scheduler = df.DDIMScheduler.from_config(_ddim().config, prediction_type="v_prediction")
    unet = _unet(use_linear_projection=True, upcast_attention=True)
    return df.StableDiffusionPipeline(**_sd15_parts() | {"unet": unet, "scheduler": scheduler}), SIZE


@_fixture()
def lcm():
    parts = {"unet": _unet(time_cond_proj_dim=8), "scheduler": df.LCMScheduler.from_config(_ddim().config)}
    return df.LatentConsistencyModelPipeline(**_sd15_parts() | parts), SIZE


@_fixture(image_arg="image")
def sd15_inpaint():
    pipe = df.StableDiffusionInpaintPipeline(**_sd15_parts() | {"unet": _unet(in_channels=9)})
    return pipe, {**SIZE, "mask_image": image(1)[:, :1].round()}


@_fixture()
def sd15_two_controlnets():
    parts, settings = _sd15_parts(), {"conditioning_embedding_out_channels": (4, 8), "load_weights_from_unet": False}
    nets = [df.ControlNetModel.from_unet(parts["unet"], **settings) for _ in range(2)]
    for net in nets:
        _amplify(net.controlnet_cond_embedding)
    call = {**SIZE, "image": [image(1), image(2)], "controlnet_conditioning_scale": [0.8, 0.4]}
    return df.StableDiffusionControlNetPipeline(controlnet=nets, **parts), call


def load_ip_adapter(pipe):
    """Give a tiny SD 1.5 a random IP-Adapter and its image encoder."""
    config = tf.CLIPVisionConfig(**LAYERS, image_size=32, patch_size=8, projection_dim=8)
    pipe.register_modules(
        image_encoder=tf.CLIPVisionModelWithProjection(config).eval(),
        feature_extractor=(getattr(tf, "CLIPImageProcessorPil", None) or tf.CLIPImageProcessor)(size=32, crop_size=32),
    )
    projection = df.models.embeddings.ImageProjection(8, WIDTH, 4).state_dict()
    cross = [name.removesuffix(".processor") for name in pipe.unet.attn_processors if "attn2" in name]
    layers = {
        f"{2 * i + 1}.to_{kind}_ip.weight": torch.randn_like(pipe.unet.get_submodule(name).to_k.weight)
        for i, name in enumerate(cross)
        for kind in "kv"
    }
    state = {"image_proj": {k.replace("image_embeds", "proj"): v for k, v in projection.items()}, "ip_adapter": layers}
    pipe.load_ip_adapter(state, subfolder="", weight_name="")


@_fixture(image_arg="ip_adapter_image")
def sd15_ip_adapter():
    pipe = df.StableDiffusionPipeline(**_sd15_parts())
    load_ip_adapter(pipe)
    return pipe, SIZE


@_fixture(image_arg="image")
def sd15_tiled_sliced():
    pipe = df.StableDiffusionImg2ImgPipeline(**_sd15_parts())
    pipe.vae.enable_tiling()
    pipe.vae.enable_slicing()
    pipe.vae.tile_sample_min_size, pipe.vae.tile_latent_min_size = 24, 12
    return pipe, {"strength": 0.5, "num_inference_steps": 8, "num_images_per_prompt": 2}


@_fixture()
def sdxl_turbo():
    pipe, _ = sdxl()
    pipe.scheduler = df.EulerAncestralDiscreteScheduler.from_config(_ddim().config, timestep_spacing="trailing")
    return pipe, {**SIZE, "num_inference_steps": 1, "guidance_scale": 0.0}


@_fixture()
def sdxl_half_with_fp32_vae():
    return sdxl()[0].to(dtype=torch.float16, silence_dtype_warnings=True), SIZE


@_fixture(image_arg="image")
def sdxl_refiner():
    embedding = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4}
    pipe = df.StableDiffusionXLImg2ImgPipeline(
        unet=_unet(**embedding, projection_class_embeddings_input_dim=5 * 4 + WIDTH),
        vae=_vae(),
        scheduler=df.EulerDiscreteScheduler.from_config(_ddim().config),
        text_encoder=None,
        tokenizer=None,
        requires_aesthetics_score=True,
        add_watermarker=False,
        **_text(_clip(tf.CLIPTextModelWithProjection), "_2"),
    )
    return pipe, {"strength": 0.5, "num_inference_steps": 8}


@_fixture()
def sd3():
    transformer = df.SD3Transformer2DModel(
        sample_size=16,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=2 * WIDTH,
        caption_projection_dim=16,
        pooled_projection_dim=2 * WIDTH,
    )
    pipe = df.StableDiffusion3Pipeline(
        transformer=transformer,
        vae=_vae(shift_factor=0.1),
        scheduler=df.FlowMatchEulerDiscreteScheduler(),
        **_text(_clip(tf.CLIPTextModelWithProjection)),
        **_text(_clip(tf.CLIPTextModelWithProjection), "_2"),
        **_text(_t5(width=2 * WIDTH), "_3"),
    )
    return pipe, {**SIZE, "max_sequence_length": TOKENS}


@_fixture()
def wan_video():
    transformer = df.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=12,
        in_channels=4,
        out_channels=4,
        text_dim=WIDTH,
        freq_dim=16,
        ffn_dim=32,
        num_layers=2,
        rope_max_seq_len=32,
    )
    pipe = df.WanPipeline(
        transformer=transformer,
        vae=_causal_vae(df.AutoencoderKLWan),
        scheduler=df.FlowMatchEulerDiscreteScheduler(shift=3.0),
        **_text(_t5(tf.UMT5EncoderModel)),
    )
    return pipe, {**SIZE, "num_frames": 9, "max_sequence_length": TOKENS}


@_fixture()
def stable_audio():
    transformer = df.StableAudioDiTModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        num_key_value_attention_heads=1,
        cross_attention_dim=WIDTH,
        cross_attention_input_dim=WIDTH,
        time_proj_dim=8,
        global_states_input_dim=2 * WIDTH,
    )
    vae = df.AutoencoderOobleck(
        encoder_hidden_size=8,
        downsampling_ratios=[2, 2],
        channel_multiples=[1, 2],
        decoder_channels=4,
        decoder_input_channels=4,
        sampling_rate=8,
    )
    pipe = df.StableAudioPipeline(
        transformer=transformer,
        vae=vae,
        projection_model=df.StableAudioProjectionModel(WIDTH, WIDTH, min_value=0, max_value=32),
        scheduler=df.EDMDPMSolverMultistepScheduler(),
        **_text(_t5()),
    )
    return pipe, {}


def lora(seed, rank, unet_layers, text_layers=()):
    donor, _ = PIPELINES["sd15"]()
    torch.manual_seed(seed)
    state = {}
    for name, layers in (("unet", unet_layers), ("text_encoder", text_layers)):
        if layers:
            module = getattr(donor, name)
            module.add_adapter(
                LoraConfig(r=rank, lora_alpha=rank, target_modules=list(layers), init_lora_weights=False)
            )
            state |= {f"{name}.{key}": value for key, value in get_peft_model_state_dict(module).items()}
    return state
