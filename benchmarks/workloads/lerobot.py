"""One chunk of actions from each of four LeRobot policies, on random weights. `lerobot` must be installed.

`--smoke` gives narrow layers, where the host is the limit. The default has the real widths, with few layers and one
camera. `--full` is the published model, with two cameras. The classes are LeRobot's own.
"""

import contextlib
import io
import sys
from abc import abstractmethod
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, ClassVar
from unittest.mock import MagicMock, patch

import torch
import transformers
from torch import Tensor, nn

from benchmarks.settings import Settings
from benchmarks.workloads.base import Workload, perturb_constants

JOINTS, SMALL_VOCABULARY = 6, 256
STATE = "observation.state"


def upstream(name: str) -> Any:
    """Import a module of `lerobot.policies`, without what LeRobot needs only for data sets and training."""
    if "lerobot.policies" not in sys.modules:
        if not (found := find_spec("lerobot")):
            raise ImportError("LeRobot is not installed; docs/lerobot.md says how to get what the benchmarks need")
        sys.modules.update({"lerobot.optim": MagicMock(), "lerobot.transforms": MagicMock()})
        root = Path(found.origin).parent / "policies"
        for folder in (root, *(root / part for part in ("diffusion", "groot", "pi05", "rtc", "smolvla"))):
            package = ModuleType(".".join(folder.relative_to(root.parents[1]).parts))
            package.__path__ = [str(folder)]
            sys.modules[package.__name__] = package
    return import_module(f"lerobot.policies.{name}")


class Chunk(Workload):
    """New images, a new state and a new instruction in; `predict_action_chunk` out."""

    sides: ClassVar[tuple[int, int, int]]  # of an image: tiny, mid and full
    full_instruction: ClassVar[int] = 20  # tokens
    warm_up_steps = None  # A compiled loop is compiled for its number of steps.

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.size = settings.size or self.pick(*self.sides)
        self.prompt_tokens = self.pick(6, 6, self.full_instruction)
        self.cameras = [f"observation.images.{name}" for name in ("top", "wrist")[: self.pick(1, 1, 2)]]

    @abstractmethod
    def set_steps(self, policy: Any, steps: int) -> None: ...

    def pick[T](self, tiny: T, mid: T, full: T) -> T:
        return tiny if self.settings.smoke else full if self.settings.full else mid

    def build(self) -> Any:
        """Each policy has its own way with half types, so `create` sees to those."""
        torch.manual_seed(0)
        with torch.device(self.settings.device), contextlib.redirect_stdout(io.StringIO()):
            policy = self.create()
        perturb_constants(policy)
        return policy.to(self.settings.device).eval()

    def features(self) -> dict[str, Any]:
        configs = import_module("lerobot.configs")
        image = configs.PolicyFeature(configs.FeatureType.VISUAL, (3, self.size, self.size))
        state = configs.PolicyFeature(configs.FeatureType.STATE, (JOINTS,))
        return {
            "input_features": dict.fromkeys(self.cameras, image) | {STATE: state},
            "output_features": {"action": configs.PolicyFeature(configs.FeatureType.ACTION, (JOINTS,))},
            "device": self.settings.device,
        }

    def instruction(self) -> Tensor:
        shape = (self.settings.batch, self.prompt_tokens)
        return torch.randint(3, SMALL_VOCABULARY - 8, shape, device=self.settings.device)

    def sensors(self, *history: int) -> dict[str, Tensor]:
        lead, device = (self.settings.batch, *history), self.settings.device
        images = {camera: torch.rand(*lead, 3, self.size, self.size, device=device) for camera in self.cameras}
        return images | {STATE: torch.randn(*lead, JOINTS, device=device)}

    def observe(self, policy: Any) -> dict[str, Tensor]:
        """Return a batch as LeRobot's preprocessor leaves it, drawn on the device from the global stream."""
        tokens = self.instruction()
        words = {"tokens": tokens, "attention_mask": torch.ones_like(tokens, dtype=torch.bool)}
        return self.sensors() | {f"observation.language.{name}": value for name, value in words.items()}

    def run(self, model: Any, generator: torch.Generator, steps: int) -> Tensor:
        self.set_steps(model, steps)
        torch.default_generator.manual_seed(generator.initial_seed())
        if self.settings.on_cuda:
            torch.cuda.manual_seed(generator.initial_seed())
        actions: Tensor = model.predict_action_chunk(self.observe(model))
        return actions


class DiffusionPolicy(Chunk):
    """DDPM, so noise is drawn between steps. Half types are by autocast."""

    name = "diffusion-policy"
    sides = (32, 96, 224)
    stage_names = ("diffusion.unet.forward",)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.steps = settings.steps or self.pick(100, 10, 100)

    def stages(self, model: Any, whole: bool = False) -> Iterator[tuple[str, nn.Module, str]]:
        yield from super().stages(model, whole)
        for index, encoder in enumerate(model.diffusion.rgb_encoder):
            yield f"diffusion.rgb_encoder.{index}.forward", encoder, "forward"

    def create(self) -> Any:
        import_module("diffusers.schedulers.scheduling_ddpm")  # It looks for torchvision, and must not find the mock.
        missing = not find_spec("torchvision")
        if missing:
            sys.modules["torchvision"] = MagicMock()
        try:
            code = upstream("diffusion.modeling_diffusion")
        finally:
            if missing:
                del sys.modules["torchvision"]
        tiny = {"down_dims": (32, 64), "diffusion_step_embed_dim": 16, "horizon": 16, "n_action_steps": 8}
        sizes = self.pick(tiny, {"down_dims": (512, 1024)}, {})
        config = code.DiffusionConfig(**self.features(), **sizes, pretrained_backbone_weights=None)
        with patch.object(code, "torchvision") as torchvision:
            torchvision.models.resnet18 = lambda weights: self._resnet()
            return code.DiffusionPolicy(config)

    def _resnet(self) -> nn.Module:
        """Return ResNet-18's layers from transformers, with two children at the end for LeRobot to drop."""
        widths, depth = ([16, 32], 1) if self.settings.smoke else ([64, 128, 256, 512], 2)
        config = transformers.ResNetConfig(
            embedding_size=widths[0], hidden_sizes=widths, depths=[depth] * len(widths), layer_type="basic"
        )
        network = transformers.ResNetModel(config)
        return nn.Sequential(network.embedder, *network.encoder.stages, nn.Identity(), nn.Identity())

    def set_steps(self, policy: Any, steps: int) -> None:
        policy.diffusion.num_inference_steps = steps

    def observe(self, policy: Any) -> dict[str, Tensor]:
        return self.sensors(policy.config.n_obs_steps)

    def run(self, model: Any, generator: torch.Generator, steps: int) -> Tensor:
        dtype = self.settings.torch_dtype
        with torch.autocast(torch.device(self.settings.device).type, dtype, enabled=dtype is not torch.float32):
            return super().run(model, generator, steps)


class SmolVla(Chunk):
    """A half type applies to the two transformers, as in the published checkpoint."""

    name = "smolvla"
    sides = (128, 512, 512)
    default_steps = 10
    stage_names = ("model.embed_prefix", "model.vlm_with_expert.forward", "model.denoise_step")
    loop_names = ("model.sample_actions",)
    keeps_results = True

    def create(self) -> Any:
        code, halves = upstream("smolvla.modeling_smolvla"), upstream("smolvla.smolvlm_with_expert")
        vision = _transformer(*self.pick((32, 64, 2, 2), (768, 3072, 12, 1), (768, 3072, 12, 12)))
        text = _transformer(*self.pick((64, 128, 4, 2), (960, 2560, 15, 4), (960, 2560, 15, 16)))
        text |= {"num_key_value_heads": self.scaled(5, 2), "head_dim": self.scaled(64, 16), "model_type": "llama"}
        backbone = transformers.SmolVLMConfig(
            vision_config={**vision, "image_size": self.size, "patch_size": 16},
            text_config={**text, "vocab_size": self.pick(SMALL_VOCABULARY, SMALL_VOCABULARY, 49280)},
            scale_factor=4,
            image_token_id=SMALL_VOCABULARY - 1,
            pad_token_id=0,
        )
        config = code.SmolVLAConfig(**self.features(), resize_imgs_with_padding=(self.size, self.size))
        with patch.object(halves, "AutoConfig") as configs, patch.object(halves, "AutoProcessor") as processors:
            configs.from_pretrained.return_value = backbone
            tokenizer = SimpleNamespace(fake_image_token_id=1, global_image_token_id=2)
            processors.from_pretrained.return_value = SimpleNamespace(tokenizer=tokenizer)
            policy = code.SmolVLAPolicy(config)
        policy.model.vlm_with_expert.to(self.settings.torch_dtype)
        return policy

    def set_steps(self, policy: Any, steps: int) -> None:
        policy.config.num_steps = steps


class Pi05(Chunk):
    """bfloat16 is by its own `dtype` setting."""

    name = "pi05"
    sides = (56, 112, 224)
    full_instruction = 200  # Its preprocessor pads to that.
    default_steps = 10
    stage_names = ("model.embed_prefix", "model.paligemma_with_expert.forward", "model.denoise_step")
    loop_names = ("model.sample_actions",)
    keeps_results = True

    def create(self) -> Any:
        code = upstream("pi05.modeling_pi05")
        config = code.PI05Config(
            **self.features(), image_resolution=(self.size, self.size), dtype=self.settings.torch_dtype
        )
        if self.settings.full:
            return code.PI05Policy(config)
        head = self.scaled(256, 16)
        gemmas = {
            "gemma_2b": code.GemmaConfig(self.scaled(2048, 64), 2, self.scaled(16384, 128), 8, 1, head),
            "gemma_300m": code.GemmaConfig(self.scaled(1024, 32), 2, self.scaled(4096, 512), 8, 1, head),
        }
        tower = _transformer(*((32, 64, 2, 2) if self.settings.smoke else (1152, 4304, 16, 2)))
        classes = {name: getattr(code, name) for name in vars(code) if "PiGemma" in name}

        def shrunk(kind: type) -> Any:
            def create(config: Any) -> nn.Module:
                config.get_text_config().vocab_size = SMALL_VOCABULARY
                if hasattr(config, "vision_config"):
                    config.vision_config.update({**tower, "projection_dim": gemmas["gemma_2b"].width})
                return kind(config=config)

            return create

        with patch.multiple(code, get_gemma_config=gemmas.get, **{name: shrunk(c) for name, c in classes.items()}):
            return code.PI05Policy(config)

    def set_steps(self, policy: Any, steps: int) -> None:
        policy.config.num_inference_steps = steps


class Groot(Chunk):
    """GR00T N1.7. bfloat16 is by its own `use_bf16` setting, on weights of that type."""

    name = "groot"
    sides = (64, 256, 256)
    default_steps = 4
    stage_names = tuple(
        f"_groot_model.{name}.forward"
        for name in (
            *("backbone.visual", "backbone.language_model"),
            *(f"action_head.{part}" for part in ("vl_self_attention", "action_encoder", "model", "action_decoder")),
        )
    )
    loop_names = (*stage_names[:2], "_groot_model.action_head.get_action")
    keeps_results = True

    def create(self) -> Any:
        code, parts = upstream("groot.modeling_groot"), upstream("groot.groot_n1_7")
        backbone, head = parts._cosmos_reason2_qwen3_vl_config(), parts.GR00TN17Config(dtype="float32")
        backbone.text_config.update({"dtype": torch.float32, "num_hidden_layers": self.pick(2, 2, head.select_layer)})
        if not self.settings.full:
            marks = ("image_token_id", "video_token_id", "vision_start_token_id")
            backbone.update({name: SMALL_VOCABULARY - 1 - index for index, name in enumerate(marks)})
            backbone.text_config.update({"vocab_size": SMALL_VOCABULARY, "bos_token_id": 1, "eos_token_id": 2})
            backbone.vision_config.update({"depth": 2, "deepstack_visual_indexes": [0]})
            head.max_num_embodiments = 2
            head.diffusion_model_cfg.update(num_layers=4)
            head.vl_self_attention_cfg.update(num_layers=1)
        if self.settings.smoke:
            backbone.text_config.update({**_transformer(64, 128, 2, 2), "num_key_value_heads": 1})
            backbone.vision_config.update(dict(hidden_size=32, intermediate_size=64, num_heads=2, out_hidden_size=64))  # noqa: C408
            head.backbone_embedding_dim, head.hidden_size, head.input_embedding_dim = 64, 32, 32
            head.diffusion_model_cfg.update(num_attention_heads=2, attention_head_dim=16, output_dim=32)
            head.vl_self_attention_cfg.update(num_attention_heads=2, attention_head_dim=32)
        with patch.object(parts, "_cosmos_reason2_qwen3_vl_config", return_value=backbone):
            network = parts.GR00TN17(head, load_backbone_weights=False)
        dtype = self.settings.torch_dtype
        config = code.GrootConfig(**self.features(), use_bf16=dtype is torch.bfloat16, dtype=torch.float32)
        with patch.object(code.GR00TN17, "from_pretrained", return_value=network):
            return code.GrootPolicy(config).to(dtype)

    def set_steps(self, policy: Any, steps: int) -> None:
        policy._groot_model.action_head.num_inference_timesteps = steps

    def observe(self, policy: Any) -> dict[str, Tensor]:
        backbone, batch, device = policy._groot_model.backbone.model.config, self.settings.batch, self.settings.device
        side, images = self.size // 16, len(self.cameras)  # Four patches of 16 pixels a side make one token.
        pictures = ([backbone.vision_start_token_id] + [backbone.image_token_id] * (side * side // 4)) * images
        tokens = torch.cat([torch.tensor([pictures] * batch, device=device), self.instruction()], dim=1)
        return {
            "input_ids": tokens,
            "attention_mask": torch.ones_like(tokens),
            "pixel_values": torch.randn(batch * images * side * side, 3 * 2 * 16 * 16, device=device),
            "image_grid_thw": torch.tensor([[1, side, side]] * (batch * images), device=device),
            "state": torch.randn(batch, 1, policy._groot_model.config.max_state_dim, device=device),
            "embodiment_id": torch.ones(batch, dtype=torch.long, device=device),
        }


def _transformer(width: int, hidden: int, heads: int, layers: int) -> dict[str, int]:
    return dict(hidden_size=width, intermediate_size=hidden, num_attention_heads=heads, num_hidden_layers=layers)  # noqa: C408
