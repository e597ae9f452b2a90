"""Make a diffusion or flow-matching model faster with one line, and get the same result."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stepfold.errors import FallbackWarning, StepfoldError
from stepfold.reports import Report, StageReport

if TYPE_CHECKING:
    from stepfold.api import accelerate, export, load, report, restore, warmup

__version__ = "0.5.0"
__all__ = [
    "FallbackWarning",
    "Report",
    "StageReport",
    "StepfoldError",
    "accelerate",
    "export",
    "load",
    "report",
    "restore",
    "warmup",
]


def __getattr__(name: str) -> Any:
    # torch takes seconds to import, and the command's --help has no use for it.
    if name in __all__:
        return getattr(import_module("stepfold.api"), name)
    raise AttributeError(f"module 'stepfold' has no attribute {name!r}")
