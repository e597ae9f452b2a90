"""Live changes to diffusers pipelines, and everything else that users do with one."""

import copy
import gc
import inspect
import pickle
import weakref

import diffusers
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor
from helpers import agree, error, slow, stages
from more_pipelines import PIPELINES, load_ip_adapter, lora
from pipelines import image

import stepfold


class Twins:
    """An accelerated pipeline and a plain one, changed and called alike."""

    def __init__(self, family="sd15", **options):
        (self.fast, self.call), (self.plain, _) = PIPELINES[family](), PIPELINES[family]()
        stepfold.accelerate(self.fast, **{"strict": True, "progress": False} | options)
        self.last = self.call(self.fast, 0)

    def change(self, action):
        for pipe in (self.fast, self.plain):
            torch.manual_seed(1)
            action(pipe)

    def check(self, limit=1e-4, **overrides):
        """Assert that the result is right, and differs from the last one."""
        result = agree(self.fast, self.plain, lambda pipe: self.call(pipe, 0, **overrides), limit)
        assert result.shape != self.last.shape or not torch.allclose(result.float(), self.last.float(), atol=1e-5)
        self.last = result

    def count(self, field, name="unet"):
        return getattr(stages(self.fast)[name], field)


@pytest.fixture(scope="module")
def loras():
    return {"a": lora(1, 2, ["to_q", "to_v"], ["q_proj", "fc1"]), "b": lora(2, 4, ["to_k", "to_v", "conv1"])}


def test_loras_load_switch_blend_fuse_and_unload(loras):
    twins = Twins()
    base = twins.last
    for action in (
        lambda pipe: pipe.load_lora_weights(dict(loras["a"]), adapter_name="a"),
        lambda pipe: (pipe.load_lora_weights(dict(loras["b"]), adapter_name="b"), pipe.set_adapters("b")),
        lambda pipe: pipe.set_adapters("a"),
        lambda pipe: pipe.set_adapters(["a", "b"], [0.5, 0.7]),
        lambda pipe: pipe.disable_lora(),
        lambda pipe: (pipe.enable_lora(), pipe.fuse_lora(adapter_names=["a"])),
        lambda pipe: (pipe.unfuse_lora(), pipe.unload_lora_weights()),
    ):
        twins.change(action)
        twins.check()
    assert error(twins.last, base) < 1e-4


@pytest.mark.parametrize("backend", ["auto", slow("onnxruntime")])
def test_a_new_strength_or_checkpoint_needs_no_export_and_one_load(loras, backend):
    twins = Twins(backend=backend)
    twins.change(lambda pipe: pipe.load_lora_weights(dict(loras["a"]), adapter_name="a"))
    twins.check()
    assert twins.count("passes")["merge_lora"] == 16
    builds = {name: stage.builds for name, stage in stages(twins.fast).items()}
    for action in (
        lambda pipe: pipe.set_adapters("a", 0.3),
        lambda pipe: pipe.set_adapters("a", 1.7),
        lambda pipe: pipe.unet.load_state_dict({k: v * 1.1 for k, v in pipe.unet.state_dict().items()}),
    ):
        loads = twins.count("loads")
        twins.change(action)
        twins.check()
        assert twins.count("loads") == loads + 1
    assert builds == {name: stage.builds for name, stage in stages(twins.fast).items()}


def test_a_strength_given_with_the_call_is_merged_too(loras):
    twins = Twins()
    twins.change(lambda pipe: pipe.load_lora_weights(dict(loras["a"]), adapter_name="a"))
    builds = []
    for scale in (0.5, 0.3, 0.9):
        twins.check(cross_attention_kwargs={"scale": scale})
        builds.append(twins.count("builds"))
    assert builds[0] == builds[-1]
    assert twins.count("passes")["merge_lora"] == 16


class Halved(AttnProcessor):
    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask) / 2


def test_processors_and_freeu():
    twins = Twins()
    for action in (
        lambda pipe: pipe.unet.set_attn_processor(Halved()),
        lambda pipe: pipe.enable_freeu(0.9, 0.2, 1.2, 1.4),
        lambda pipe: pipe.enable_freeu(0.5, 0.6, 1.5, 1.6),
        lambda pipe: pipe.disable_freeu(),
    ):
        twins.change(action)
        twins.check()


@pytest.mark.filterwarnings("ignore::stepfold.FallbackWarning")
@pytest.mark.slow
def test_freeu_is_right_on_openvino_whether_or_not_its_engine_is():
    twins = Twins(backend="openvino", strict=False)
    twins.change(lambda pipe: pipe.enable_freeu(0.9, 0.2, 1.2, 1.4))
    assert error(twins.call(twins.fast, 3), twins.call(twins.plain, 3)) < 1e-4
    assert (twins.count("backend") == "openvino") == (twins.count("reason") is None)


def test_an_ip_adapter_loaded_later_and_its_scale():
    twins = Twins()
    twins.change(load_ip_adapter)
    builds = []
    for scale in (1.0, 0.4, 0.7, 0.0):
        twins.change(lambda pipe, scale=scale: pipe.set_ip_adapter_scale(scale))
        twins.check(ip_adapter_image=image(5))
        builds.append(twins.count("builds"))
    assert builds[0] == builds[2]
    assert twins.count("engine_calls", "image_encoder")


def test_controlnet_scales_and_residuals_given_for_the_first_time():
    twins = Twins("sd15_controlnet")
    checks = twins.count("checks", "controlnet")
    twins.check(controlnet_conditioning_scale=0.4, control_guidance_end=0.5)
    assert twins.count("checks", "controlnet") == checks
    twins.check(guess_mode=True)
    for pipe in (twins.fast, twins.plain):
        pipe.without = diffusers.StableDiffusionPipeline.from_pipe(pipe)
    _, call = PIPELINES["sd15"]()
    call(twins.fast.without, 0)
    agree(twins.fast.without, twins.plain.without, lambda pipe: call(pipe, 1))


def test_hunyuan_still_empties_its_list_of_residuals():
    twins, left = Twins("hunyuan_dit_controlnet"), []
    hook = lambda _, __, kwargs, ___: left.append(len(kwargs["controlnet_block_samples"]))  # noqa: E731
    twins.change(lambda pipe: pipe.transformer.register_forward_hook(hook, with_kwargs=True))
    agree(twins.fast, twins.plain, lambda pipe: twins.call(pipe, 4))
    assert left == [0] * 8


def test_odd_sizes_batches_and_no_guidance():
    twins = Twins()
    for overrides in (
        {"height": 64, "width": 40},
        {"height": 24, "width": 56, "num_images_per_prompt": 3},
        {"guidance_scale": 1.0},
        {"prompt": None, "prompt_embeds": torch.randn(1, 154, 16), "negative_prompt_embeds": torch.randn(1, 154, 16)},
    ):
        twins.check(**overrides)
    inputs = torch.randn(2, 4, 15, 17), torch.tensor(5), torch.randn(2, 12, 16)
    agree(twins.fast, twins.plain, lambda pipe: pipe.unet(*inputs).sample)


def test_prompt_lengths_share_a_capture():
    twins = Twins("anima")
    builds = []
    for words in range(2, 10):
        twins.check(prompt="fox " * words)
        builds.append(sum(stage.builds for stage in stages(twins.fast).values()))
    assert builds[-1] == builds[1]


def test_anima_conditioner_with_and_without_masks_and_beyond_its_padding():
    twins = Twins("anima")
    for tokens in (5, 7, 16, 12):
        source, ids, mask = (
            torch.randn(1, 6, 16),
            torch.randint(20, (1, tokens)),
            torch.ones(1, tokens, dtype=torch.long),
        )
        mask[:, -2:] = 0
        for masks in (
            {},
            {"target_attention_mask": mask},
            {"target_attention_mask": mask, "source_attention_mask": torch.ones(1, 6)},
        ):
            arguments = {"source_hidden_states": source, "target_input_ids": ids, **masks}
            agree(twins.fast, twins.plain, lambda pipe, arguments=arguments: pipe.text_conditioner(**arguments))


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float16, 2e-2), (torch.bfloat16, 0.15)])
def test_moving_to_a_half_type(dtype, limit):
    twins = Twins()
    twins.change(lambda pipe: pipe.to(dtype=dtype, silence_dtype_warnings=True))
    twins.check(limit)
    assert twins.last.dtype == dtype


def test_an_interrupted_request_leaves_nothing_behind():
    twins = Twins()

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        twins.call(twins.fast, 5, callback_on_step_end=interrupt)
    twins.check(
        height=48, num_inference_steps=3, callback_on_step_end=lambda _, i, t, kw: {"latents": kw["latents"] / 2}
    )


def test_saving_copying_pickling_and_restoring(tmp_path):
    twins = Twins()
    fast, expected = twins.fast, twins.call(twins.plain, 0)
    assert type(fast.unet) is diffusers.UNet2DConditionModel
    assert inspect.signature(fast.unet.forward) == inspect.signature(twins.plain.unet.forward)

    fast.save_pretrained(tmp_path / "saved")
    loaded = diffusers.StableDiffusionPipeline.from_pretrained(tmp_path / "saved")
    assert error(twins.call(loaded, 0), expected) < 1e-5
    pickled = pickle.dumps(fast.unet)
    assert b"stepfold." not in pickled
    loaded.unet = pickle.loads(pickled)
    assert error(twins.call(loaded, 0), expected) < 1e-5

    twin = copy.deepcopy(fast)
    twin.unet.conv_in.weight.data.mul_(2)
    assert error(twins.call(twin, 0), expected) > 1e-3
    assert stages(twin)["unet"].engine_calls
    agree(fast, twins.plain, lambda pipe: twins.call(pipe, 0))

    stepfold.restore(fast)
    assert torch.equal(twins.call(fast, 0), expected)
    assert not stepfold.report(fast).stages
    for ours, theirs in zip(fast.unet.modules(), twins.plain.unet.modules(), strict=True):
        assert vars(ours).keys() == vars(theirs).keys()


@pytest.mark.parametrize("first", [True, False])
def test_model_offloading(first):
    (pipe, call), (reference, _) = PIPELINES["sd15"](), PIPELINES["sd15"]()
    steps = [lambda: pipe.enable_model_cpu_offload(device="cpu"), lambda: stepfold.accelerate(pipe, strict=True)]
    for step in steps if first else steps[::-1]:
        step()
    call(pipe, 0)
    for seed in (1, 2):
        agree(pipe, reference, lambda target, seed=seed: call(target, seed))
    assert len(stages(pipe)) == 3


def test_dropping_the_pipeline_frees_its_engines_and_weights():
    twins = Twins()
    references = [
        weakref.ref(item)
        for item in (twins.fast.unet.forward.router.latest.engines[-1], twins.fast.unet.conv_in.weight)
    ]
    del twins
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_return_to_an_earlier_lora_of_the_same_shape_costs_nothing():
    twins = Twins(backend="torch")
    for seed, name in enumerate("ab"):
        twins.change(lambda pipe, s=seed, n=name: pipe.load_lora_weights(lora(s, 2, ["to_v"]), adapter_name=n))
    counts = []
    for name in "abab":
        twins.change(lambda pipe, name=name: pipe.set_adapters(name))
        twins.check()
        counts.append((twins.count("loads"), twins.count("checks")))
    assert counts[3] == counts[1]
