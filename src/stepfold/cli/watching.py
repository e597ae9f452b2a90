"""Watch each request for what a pipeline lets pass: text that is cut off, and numbers that are not finite.

Only tokenizers, schedulers and image processors are touched. The models stay as they are, and so on their engines.
"""

import functools
import inspect
import logging
from collections.abc import Callable, Iterator
from typing import Any

import diffusers
import torch
import transformers

from stepfold.errors import StepfoldError

# What diffusers logs that the command says itself in one line, or that is only about how the command calls it.
_REPEATED = ("input was truncated", "Potential NSFW content")
_INTERNAL = ("Guiders are currently an experimental", "not created using `ComponentSpec`", "kept in float32: []")
_DEFAULTS = ("true_cfg_scale is passed as",)  # One that the user gives is checked.


def around(method: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Return `wrapper(method, ...)` under the method's signature, which pipelines inspect."""
    return functools.update_wrapper(functools.partial(wrapper, method), method)


def parts(pipe: Any) -> Iterator[tuple[str, Any]]:
    """Yield a pipeline's attributes, with those of the pipelines and processors inside it."""
    for name, part in list(vars(pipe).items()):
        yield name, part
        if isinstance(part, (diffusers.DiffusionPipeline, transformers.ProcessorMixin)):
            yield from parts(part)


def schedulers(pipe: Any) -> set[Any]:
    return {part for _, part in parts(pipe) if isinstance(part, diffusers.SchedulerMixin) and hasattr(part, "step")}


def is_denoiser(name: str, model: torch.nn.Module) -> bool:
    return name in ("unet", "transformer") or "timestep" in inspect.signature(model.forward).parameters


class Watch:
    def __init__(self, pipe: Any, name: str, dtype: str) -> None:
        self._name, self._dtype = name, dtype
        self.on_text: Callable[[object], None] = lambda _: None
        self.start()
        # Qwen-Image's pipelines cut the encoder's output shorter than its input.
        length = inspect.signature(pipe.__call__).parameters.get("max_sequence_length")
        template = getattr(pipe, "prompt_template_encode_start_idx", None)
        self._most_tokens = length.default + template if length and length.default and template else None
        for label, part in {id(part): (label, part) for label, part in [("", pipe), *parts(pipe)]}.values():
            if isinstance(part, transformers.PreTrainedTokenizerBase):
                self._watch_tokenizer(label, part)
            elif isinstance(part, diffusers.DiffusionPipeline):
                part.numpy_to_pil = around(part.numpy_to_pil, self._finish)
            elif isinstance(part, diffusers.image_processor.VaeImageProcessor):
                part.postprocess = around(part.postprocess, self._finish)
        for scheduler in schedulers(pipe):
            scheduler.step = around(scheduler.step, self._step)
        for handler in logging.getLogger("diffusers").handlers:
            handler.addFilter(_is_news)

    def start(self) -> None:
        """Begin a request."""
        self.cuts: dict[str, dict[str, str]] = {}  # what each tokenizer has dropped, by text
        self._finite: list[torch.Tensor] = []

    def _watch_tokenizer(self, label: str, tokenizer: Any) -> None:
        kind = type(tokenizer)

        def tokenize(this: Any, text: Any = None, *args: Any, **settings: Any) -> Any:
            self.on_text(text)
            if settings.get("truncation") and (limit := settings.get("max_length") or this.model_max_length):
                special = this.num_special_tokens_to_add() if settings.get("add_special_tokens", True) else 0
                room = min(limit, self._most_tokens or limit) - special
                for item in text if isinstance(text, list) else [text]:
                    ids = kind.__call__(this, item, add_special_tokens=False, verbose=False)["input_ids"]
                    if len(ids) > room:
                        lost = ids[: len(ids) - room] if this.truncation_side == "left" else ids[room:]
                        words = " ".join(this.decode(lost, skip_special_tokens=True).split())
                        words = words if len(words) <= 40 else f"{words[:40]}..."
                        cut = f'{label} keeps {room} of its {len(ids)} tokens and drops "{words}"'
                        self.cuts.setdefault(item, {})[label] = cut
            return kind.__call__(this, text, *args, **{"verbose": False} | settings)

        # Python looks for `__call__` on the class alone.
        tokenizer.__class__ = type(kind.__name__, (kind,), {"__call__": tokenize, "__module__": kind.__module__})

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if isinstance(output := next(iter((*args, *kwargs.values()))), torch.Tensor):
            self._finite.append(output.sum(dtype=torch.float32).isfinite())
            # Reading the answer would make a GPU wait, so there only the first step's is read at once.
            if (output.is_cpu or len(self._finite) == 1) and not self._finite[-1]:
                raise self._failure("denoiser")
        return step(*args, **kwargs)

    def _finish(self, convert: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.check(next(iter((*args, *kwargs.values()))))
        return convert(*args, **kwargs)

    def check(self, result: Any) -> None:
        """Look at a result's numbers before they are clamped and rounded."""
        if not all(self._finite):
            raise self._failure("denoiser")
        if not torch.as_tensor(result).isfinite().all():
            raise self._failure("last step or its decoder")

    def _failure(self, part: str) -> StepfoldError:
        remedy = "lower --guidance and any LoRA's strength, or check the model's files"
        if self._dtype == "float16":
            remedy = "float16 overflows in some models, so use --dtype bfloat16 or float32"
        return StepfoldError(f"{self._name} gave NaN or infinite numbers in its {part}, and no result; {remedy}")


def _is_news(record: logging.LogRecord) -> bool:
    return not any(words in str(record.msg) for words in _REPEATED + _INTERNAL + _DEFAULTS)
