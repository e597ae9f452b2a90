"""Check each part that the libraries load from a folder, and find the variant that its files are in."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

from diffusers import ModelMixin
from transformers import PreTrainedModel

from stepfold.cli.weights.ledger import Ledger
from stepfold.errors import UsageError

_FILE = re.compile(r"(?:diffusion_pytorch_model|pytorch_model|model)(?:\.([\w-]+))?\.(?:safetensors|bin)")
_SHARD = re.compile(r"-\d+-of-\d+")
_MOST_PRECISE_FIRST = ("fp32", "fp16", "bf16")


@contextlib.contextmanager
def checking_parts(ledger: Ledger) -> Iterator[None]:
    """A pipeline's loader takes one variant for all of its parts, and gives no account of their keys."""
    with contextlib.ExitStack() as stack:
        for kind in (ModelMixin, PreTrainedModel):
            checked = _checked(vars(kind)["from_pretrained"].__func__, ledger)
            stack.enter_context(patch.object(kind, "from_pretrained", classmethod(checked)))
        yield


def _checked(load: Callable[..., Any], ledger: Ledger) -> Callable[..., Any]:
    def from_pretrained(kind: type, location: Any, *args: Any, **options: Any) -> Any:
        folder = Path(location, options.get("subfolder") or "")
        options["variant"] = options.get("variant") or _variant(folder, ledger)
        # The libraries' own errors for a wrong shape point to the log, or advise random weights.
        options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
        model, info = load(kind, location, *args, **options)
        part = kind.__name__ if folder.name == Path(ledger.source.location).name else folder.name
        ledger.unused(ledger.loaded(part, info))
        return model

    return from_pretrained


def _variant(folder: Path, ledger: Ledger) -> str | None:
    found = {match[1] for path in folder.glob("*") if (match := _FILE.fullmatch(_SHARD.sub("", path.name)))}
    if not found or None in found:
        return None
    if precise := next((name for name in _MOST_PRECISE_FIRST if name in found), None):
        return precise
    if len(found) > 1:
        raise UsageError(f"{ledger.source} has {folder.name} as {' and as '.join(sorted(found))}; keep only one there")
    return found.pop()
