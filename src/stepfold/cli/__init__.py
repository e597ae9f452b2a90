"""The `stepfold` command. Nothing heavy is imported until the arguments and the files that they name have been read."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

from stepfold.cli.output import say
from stepfold.cli.parser import make_parser
from stepfold.errors import StepfoldError, UnavailableError, UsageError

# What each extra brings that the commands import.
_EXTRAS = {"diffusers": ("diffusers", "transformers", "PIL"), "ray": ("ray",)}
_DAY = 86_400


def main(argv: Sequence[str] | None = None) -> int:
    cap_hub_timeout()
    try:
        arguments = make_parser().parse_args(argv)
        if getattr(arguments, "ray", False):
            _require_extra("ray")
        if "model" in arguments:
            _require_extra("diffusers")
        import_module(f"stepfold.cli.{arguments.command}").run(arguments)
        sys.stdout.flush()
    except StepfoldError as error:
        say(str(error))
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        say("interrupted")
        return 130
    except BrokenPipeError:  # as in `stepfold cache | head`. Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def cap_hub_timeout() -> None:
    """Mirrors of the hub advise a timeout of decades, which overflows in its client. That reads it on import."""
    if (seconds := os.environ.get("HF_HUB_ETAG_TIMEOUT", "")).isdecimal():
        os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(seconds), _DAY))


def _require_extra(name: str) -> None:
    if not all(map(find_spec, _EXTRAS[name])):
        raise UnavailableError(f"this command needs the {name} extra: `pip install '.[{name}]'` in stepfold's folder")
