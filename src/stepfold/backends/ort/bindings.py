"""Find ONNX Runtime. Its wheels for the CPU, CUDA, DirectML and so on own the same files, and pip does not mind."""

from importlib import import_module, metadata
from types import ModuleType

from torch.torch_version import TorchVersion

from stepfold.errors import UnavailableError, summarise

FLOOR = "1.26"  # the first whose results have `__dlpack__`
CPU_WHEEL, GPU_WHEEL = "onnxruntime", "onnxruntime-gpu"


def library(on_gpu: bool = False) -> ModuleType:
    """Import it, or say how to get it. `on_gpu` decides which wheel is advised."""
    try:
        # Uninstalling one wheel of two leaves a folder that imports as an empty package.
        version = (module := import_module("onnxruntime")).__version__
    except (ImportError, AttributeError, OSError) as error:
        if wheels():
            raise UnavailableError(f"ONNX Runtime is damaged ({summarise(error)}); run {reinstall()}") from error
        wheel = GPU_WHEEL if on_gpu else CPU_WHEEL
        raise UnavailableError(f"ONNX Runtime is not installed; run {reinstall(wheel)}") from error
    if TorchVersion(version) < FLOOR:
        found = wheels()
        # Other builds lag behind these two, and may have no release that is new enough.
        others = "".join(f"upgrade {name} if you can, or " for name in found if name not in (CPU_WHEEL, GPU_WHEEL))
        swap = reinstall(GPU_WHEEL if on_gpu or GPU_WHEEL in found else CPU_WHEEL)
        raise UnavailableError(f"ONNX Runtime {version} is older than {FLOOR}; {others}run {swap}")
    return module


def wheels() -> dict[str, str]:
    """Return the version of each wheel that owns the package. Those that a virtual environment hides are left out."""
    owners = [item for item in metadata.distributions() if "\nonnxruntime/__init__.py," in _record(item)]
    beside = [item for item in owners if item.locate_file("") == owners[0].locate_file("")]
    return dict(sorted((item.name.replace("_", "-"), item.version) for item in beside))


def reinstall(wheel: str | None = None) -> str:
    """Return the commands that leave one whole wheel: that given, or else the one that the user went to trouble for.

    Uninstalling only the other would delete the files that they share, and pip would not put them back.
    """
    found = wheels()
    install = f"`pip install {wheel or next((name for name in found if name != CPU_WHEEL), CPU_WHEEL)}`"
    return f"`pip uninstall -y {' '.join(found)}`, then {install}" if found else install


def _record(wheel: metadata.Distribution) -> str:
    return "\n" + (wheel.read_text("RECORD") or "")
