"""Video autoencoders run on the kernels, and a chunk or a tile costs no check or plan of its own."""

import diffusers
import pytest
import torch
from helpers import agree, error, only, pair, stages

from stepfold.backends.cpu import kernels
from stepfold.backends.cpu.kernels import buffers, launch
from stepfold.runtime.router import Router

pytestmark = pytest.mark.skipif(not kernels.supported(), reason="this processor has neither AVX2 nor AVX-512")


def wan():
    return diffusers.AutoencoderKLWan(base_dim=16, dim_mult=[1, 2], num_res_blocks=1, temperal_downsample=[True])


def hunyuan():
    blocks = {f"{way.lower()}_block_types": (f"HunyuanVideo{way}Block3D",) * 3 for way in ("Down", "Up")}
    return diffusers.AutoencoderKLHunyuanVideo(
        block_out_channels=(16, 16, 32), layers_per_block=1, norm_num_groups=4, spatial_compression_ratio=4, **blocks
    )


def ltx():
    sizes = {"block_out_channels": (16, 32), "layers_per_block": (1, 1, 1), "spatio_temporal_scaling": (True, False)}
    return diffusers.AutoencoderKLLTXVideo(
        latent_channels=16,
        down_block_types=("LTXVideoDownBlock3D",) * 2,
        **sizes | {f"decoder_{name}": value for name, value in sizes.items()},
    )


def cogvideox():
    blocks = {f"{way.lower()}_block_types": (f"CogVideoX{way}Block3D",) * 2 for way in ("Down", "Up")}
    return diffusers.AutoencoderKLCogVideoX(
        block_out_channels=(16, 32), layers_per_block=1, norm_num_groups=4, temporal_compression_ratio=2, **blocks
    )


def mochi():
    return diffusers.AutoencoderKLMochi(
        encoder_block_out_channels=(32, 32),
        decoder_block_out_channels=(32, 32),
        layers_per_block=(1, 1, 1),
        temporal_expansions=(2,),
        spatial_expansions=(2,),
        add_attention_block=(False, False, True),
    )


def cosmos():
    return diffusers.AutoencoderKLCosmos(
        encoder_block_out_channels=(32, 32, 32),
        decode_block_out_channels=(32, 32, 32),
        num_layers=1,
        patch_size=2,
        spatial_compression_ratio=4,
        temporal_compression_ratio=4,
    )


def decode(*shape, dtype=torch.float32):
    latents = torch.randn(1, *shape, dtype=dtype)
    return lambda model: model.decode(latents).sample


def counts(model):
    return {
        name.rpartition(".")[2]: (s.checks - s.spot_checks, s.spot_checks, s.loads) for name, s in stages(model).items()
    }


@pytest.mark.parametrize("make", [wan, hunyuan, ltx, cogvideox, mochi, cosmos])
def test_a_family_encodes_and_decodes_on_the_kernels(make):
    fast, reference = pair(make(), backend="torch")
    video = torch.rand(1, 3, 9, *[64 if make in (ltx, cosmos) else 24] * 2) * 2 - 1
    latents = agree(fast, reference, lambda model: model.encode(video).latent_dist.mode())
    agree(fast, reference, decode(*latents.shape[1:]))
    assert [stage.passes["winograd"] > 3 and stage.passes["norms"] > 3 for stage in stages(fast).values()] == [True] * 2


def test_bfloat16_is_no_further_from_fp32_than_the_original_is(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    fast, reference = pair(wan().bfloat16(), backend="torch")
    latents = torch.randn(1, 16, 3, 12, 12).bfloat16()
    actual, original = (model.decode(latents).sample.float() for model in (fast, reference))
    exact = reference.float().decode(latents.float()).sample
    assert error(actual, exact) < error(original, exact) and only(fast).passes["winograd"] > 3


@pytest.fixture
def large(monkeypatch):
    """A small model is treated as one of real depth and width."""
    monkeypatch.setattr(Router, "max_unrolled", 900)
    monkeypatch.setattr("stepfold.runtime.sizes.MIN_WORK_TO_SPARE", 0)


def test_a_long_video_has_one_plan_for_all_of_its_later_chunks(large):
    fast, reference = pair(wan(), backend="torch")
    agree(fast, reference, decode(16, 9, 12, 12))
    assert counts(fast) == {"decoder": (1, 0, 1)} and only(fast).engine_calls >= 5
    for length in (9, 9, 9, 21, 4):
        before = stages(fast)["decoder"].engine_calls
        agree(fast, reference, decode(16, length, 12, 12))
        assert stages(fast)["decoder"].engine_calls == before + length
    # The first two chunks find the cache empty or short. Another length only changes a chunk's strides.
    assert counts(fast)["decoder"][::2] == (3, 3)
    assert not any(stage.builds for stage in stages(fast).values())


def test_tiles_cost_a_spot_check_for_each_shape(large):
    fast, reference = pair(wan(), backend="torch")
    for model in (fast, reference):
        model.spatial_compression_ratio = 2
        model.enable_tiling(24, 24, 20, 20)
    for _ in range(3):
        agree(fast, reference, decode(16, 3, 32, 28))
    shapes = 4  # whole, and cut at either edge or both
    assert counts(fast)["decoder"] == (3, 3 * (shapes - 1), 3 * shapes)


@pytest.mark.parametrize("name", ["_convolve_frames", "_normalise"])
def test_a_kernel_that_is_wrong_at_a_new_size_never_answers(name, large, monkeypatch):
    fast, reference = pair(hunyuan(), backend="torch", strict=False)
    agree(fast, reference, decode(16, 2, 6, 6))
    agree(fast, reference, decode(16, 2, 7, 5))
    start, empty = launch.Kernel.__call__, buffers.empty
    monkeypatch.setattr(
        launch.Kernel, "__call__", lambda kernel, *args: kernel._function.__name__ == name or start(kernel, *args)
    )
    monkeypatch.setattr(buffers, "empty", lambda *args: empty(*args).fill_(0.5))
    monkeypatch.setattr("stepfold.runtime.check.Checker._retreat", lambda *_: "")
    request = decode(16, 2, 8, 6)
    with pytest.warns(UserWarning, match="differs from the original"):
        torch.testing.assert_close(request(fast), request(reference))
    assert stages(fast)["AutoencoderKLHunyuanVideo.decode"].spot_checks == 1
