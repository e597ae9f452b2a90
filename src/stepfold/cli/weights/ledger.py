"""Name the keys of a file that were not used, and the weights that it lacks."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from stepfold.cli.output import say
from stepfold.cli.sources import Source
from stepfold.cli.weights.scales import SCALES
from stepfold.errors import UsageError

# What published files hold that no program reads when it makes a picture.
INERT = re.compile(
    "|".join(
        [
            # Left from training: a second, averaged copy of the weights, losses and counters.
            r"^model_ema\.|(^|\.)(loss|logvar)(\.|$)|\baccum_|_extra_state$",
            # Tables that follow from the config.
            r"^(betas|\w*alphas_cumprod\w*|posterior_\w+|lvlb_weights|(denoiser|model_sampling)\.(log_)?sigmas)$",
            r"\bposition_ids\.diff$|\b(position_ids|attn_mask|inv_freq|pos_embed|pos_embedder\.\w+|per_channel_statistics\.[\w-]+)$",
            # What else a text encoder was made for, the layer that SD 2 skips, and tokenizers.
            r"\b(logit_scale|text_projection(\.weight)?|spiece_model)$|\b(lm_head|vision_model|visual_projection)\.",
            r"\bcls\.(predictions|seq_relationship)\.|^cond_stage_model\.model\.transformer\.resblocks\.23\.",
            # The prompt that training puts in place of a dropped one, and a norm that Lumina's family never calls.
            r"\by_embedding$|\bnorm_final\.weight$",
        ]
    )
)
_SHOWN = 3


@dataclass(frozen=True)
class Ledger:
    source: Source
    skip_unused: bool
    remedy: str

    def unused(self, keys: Iterable[str]) -> None:
        if not (found := [key for key in keys if not INERT.search(key)]):
            return
        if scales := [key for key in found if key.endswith(SCALES)]:  # Without them the weights mean nothing.
            remedy = "give its fp16 or bf16 files, or give it as one checkpoint with --base"
            raise UsageError(
                f"{self.source} has scales of quantised weights that are not read ({_some(scales)}); {remedy}"
            )
        problem = f"{self.source} has {_count(found, 'key')} that the model cannot use ({_some(found)})"
        if not self.skip_unused:
            raise UsageError(f"{problem}; {self.remedy}, or give --skip-unused to do without them")
        say(f"{problem}; going on without them")

    def missing(self, part: str, names: Collection[str]) -> None:
        if names:
            raise UsageError(f"{self.source} lacks {_count(names, 'weight')} of {part} ({_some(names)}); {self.remedy}")

    def misshapen(self, part: str, shapes: Mapping[str, tuple[Iterable[int], Iterable[int]]]) -> None:
        """Take the shape that was found and the one that was expected, by name."""
        if shapes:
            found, expected = (" x ".join(map(str, shape)) for shape in shapes[min(shapes)])
            example = f"{min(shapes)!r} is {found}, not {expected}"
            problem = f"{self.source} has {_count(shapes, 'weight')} of another shape than {part}'s ({example})"
            raise UsageError(f"{problem}; {self.remedy}")

    def loaded(self, part: str, info: Mapping[str, Any]) -> list[str]:
        """Take what `from_pretrained` gives for `output_loading_info`, and return the keys that it did not use."""
        self.misshapen(part, {name: (found, expected) for name, found, expected in info["mismatched_keys"]})
        # BERT's pooler, which some text encoders are saved without, is read by no pipeline.
        self.missing(part, [name for name in info["missing_keys"] if not name.startswith("pooler.")])
        return [f"{part}.{key}" for key in info["unexpected_keys"]]


def _count(items: Collection[str], noun: str) -> str:
    return f"{len(items):,} {noun}{'s' * (len(items) != 1)}"


def _some(names: Collection[str]) -> str:
    """Name the first, the last and one between, since keys that belong together sort together."""
    ordered = sorted(names)
    shown = dict.fromkeys(ordered[(len(ordered) - 1) * i // (_SHOWN - 1)] for i in range(_SHOWN))
    return ", ".join(map(repr, shown)) + " and more" * (len(ordered) > _SHOWN)
