"""What the text-to-image workloads share: an offline tokenizer, prompts and the call."""

from typing import Any

import diffusers
import tokenizers
import torch
import transformers

from benchmarks.workloads.base import Workload

SPECIAL = ("pad", "bos", "eos", "unk")
WORDS = [f"w{index}" for index in range(1000)]
VOCABULARY = {word: index for index, word in enumerate([*(f"<{name}>" for name in SPECIAL), *WORDS])}
TOKEN_IDS = {f"{name}_token_id": VOCABULARY[f"<{name}>"] for name in ("pad", "bos", "eos")}
NO_CHECKER = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}


def create_tokenizer(max_length: int) -> Any:
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(VOCABULARY, unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<bos> $A <eos>", special_tokens=[(token, VOCABULARY[token]) for token in ("<bos>", "<eos>")]
    )
    special = {f"{name}_token": f"<{name}>" for name in SPECIAL}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=max_length, **special)


def create_ddim(**config: Any) -> Any:
    return diffusers.DDIMScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", clip_sample=False, steps_offset=1, **config
    )


class TextToImage(Workload):
    """A guided request with a new prompt for each image, at the pipeline's default guidance scale."""

    def run(self, model: Any, generator: torch.Generator, steps: int) -> torch.Tensor:
        choices = torch.randint(len(WORDS), (self.settings.batch, self.prompt_tokens - 2), generator=generator)
        prompts = [" ".join(WORDS[index] for index in row) for row in choices.tolist()]
        return self.call(
            model, prompt=prompts, generator=generator, num_inference_steps=steps, height=self.height, width=self.width
        )

    def call(self, pipe: Any, **arguments: Any) -> torch.Tensor:
        return pipe(**arguments, output_type="latent" if self.settings.latent else "pt").images

    def build(self) -> Any:
        pipe = super().build()
        if processor := getattr(pipe, "image_processor", None):
            processor.postprocess = _unprocessed
        return pipe


def _unprocessed(image: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    """Stand in for post-processing, whose clamp would hide errors."""
    return image
