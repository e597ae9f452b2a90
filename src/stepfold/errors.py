"""The exceptions and warnings that stepfold raises."""

from importlib import import_module
from types import ModuleType

NOT_FINITE = "the engine gave infinities or NaNs"


class StepfoldError(Exception):
    """The base of every error that stepfold raises."""


class UsageError(StepfoldError):
    """An argument that stepfold cannot work with."""


class UnavailableError(StepfoldError):
    """A backend or an extra that cannot run on this machine."""


class StageError(StepfoldError):
    """A stage that cannot be recorded, or whose engine failed its check."""


class MismatchError(StageError):
    """An engine's result is not the original's."""


class FallbackWarning(UserWarning):
    """A stage runs its original code."""


def summarise(error: BaseException) -> str:
    """Return one line that says what went wrong."""
    while error.__cause__ and type(error).__module__.startswith("torch.onnx"):  # Its own text only lists next steps.
        error = error.__cause__
    line = next((line.strip() for line in str(error).splitlines() if line.strip()), "")
    return line if isinstance(error, StepfoldError) else f"{type(error).__name__}: {line[:300]}"


def require(package: str) -> ModuleType:
    """Import an optional package, or say how to install it."""
    try:
        return import_module(package)
    except ImportError as error:
        raise UnavailableError(
            f"{package} cannot be imported ({summarise(error)}); install it with `pip install {package}`"
        ) from error
