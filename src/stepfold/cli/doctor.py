"""`stepfold doctor`: which backends work here, why the others do not, and what to install."""

import argparse
import platform
import shutil
import tempfile
from importlib import metadata

import torch
from torch import nn

from stepfold import __version__, api, backends
from stepfold.backends.cpu import kernels
from stepfold.backends.ort import bindings
from stepfold.base import machine
from stepfold.base.options import Runtime
from stepfold.base.store import Store
from stepfold.cli import cache
from stepfold.cli.output import prepare_folder, table
from stepfold.errors import StepfoldError, UsageError, summarise

# What each is for, the extra that installs it, and the names that it is published under.
_PACKAGES = (
    ("the openvino backend", "openvino", ("openvino",)),
    ("the tensorrt backend", "tensorrt", ("tensorrt", "tensorrt-rtx")),
    ("generate, bench and export", "diffusers", ("diffusers",)),
    ("text encoders", "diffusers", ("transformers",)),
    ("LoRAs", "diffusers", ("peft",)),
    ("video and sound files", "cli", ("av",)),
    ("GGUF files", "cli", ("gguf",)),
    ("bench's plot", "cli", ("matplotlib",)),
    ("generate --ray", "ray", ("ray",)),
)


def run(arguments: argparse.Namespace) -> None:
    store = Store(arguments.cache_dir)
    print(f"stepfold {__version__}, Python {platform.python_version()}, torch {torch.__version__}\n")
    wheels = bindings.wheels()
    names = tuple(wheels) or (bindings.GPU_WHEEL if torch.cuda.is_available() else bindings.CPU_WHEEL,)
    rows = [_package("the onnxruntime backend and ONNX files", name, (name,)) for name in names]
    print(table(rows + [_package(*row) for row in _PACKAGES], "<<<"))
    if len(wheels) > 1:
        print(f"\n{' and '.join(wheels)} have overwritten each other's files; run {bindings.reinstall()}")
    print(f"\nStore: {cache.describe(store)}")
    try:
        prepare_folder(store.directory, "STEPFOLD_CACHE")
    except UsageError as error:
        print(f"Every run will build afresh: {error}")

    devices = [torch.device("cpu"), *(torch.device("cuda", i) for i in range(torch.cuda.device_count()))]
    working = 0
    for description, device in {machine.describe(device): device for device in devices}.items():
        print(f"\n{device}: {description.removeprefix('cpu ')}, {machine.available(device) / 2**30:.1f} GiB free")
        for name in backends.NAMES:
            try:
                outcome = _examine(name, device, arguments.quick)
                working += 1
            except Exception as error:  # A broken runtime can fail in any way.
                outcome = f"no: {summarise(error)}"
            print(f"  {name:<12} {outcome}", flush=True)
    if not kernels.supported():
        print("\nstepfold's own CPU kernels need x86 with AVX2, so the torch backend uses torch's here.")
    if len(devices) == 1:
        print(f"\nNo GPU: {_why_no_gpu()}")
    if not working:
        raise StepfoldError("no backend works here; reinstall torch and stepfold in a new environment")


def _package(purpose: str, extra: str, names: tuple[str, ...]) -> tuple[str, str, str]:
    for name in names:
        for found in metadata.distributions(name=name):
            return name, found.version, f"for {purpose}"
    return names[0], "missing", f"for {purpose}: `pip install '.[{extra}]'` in stepfold's folder"


def _examine(name: str, device: torch.device, quick: bool) -> str:
    """Build and run a small model, from an empty store. A runtime can import and still lack its libraries."""
    with tempfile.TemporaryDirectory(prefix="stepfold-") as folder, torch.no_grad():
        backends.get(name).probe(device, Runtime.parse(folder))
        if quick:
            return "found"
        model = nn.Sequential(nn.Linear(32, 32), nn.SiLU()).to(device).eval()
        api.accelerate(model, backend=name, cache_dir=folder, strict=True, progress=False)
        model(torch.randn(4, 32, device=device))
        (stage,) = api.report(model).stages
        api.restore(model)
    if not stage.engine_calls:
        raise StepfoldError(stage.reason or "the original code ran")
    return f"works{f' on {stage.provider}' if stage.provider else ''}, error {stage.error:.0e}"


def _why_no_gpu() -> str:
    driver = shutil.which("nvidia-smi")
    if torch.version.cuda is None:
        return "this build of torch has no CUDA" + ("; install one from pytorch.org" if driver else "")
    if not driver:
        return "no NVIDIA driver was found; install one if this machine has a card"
    return f"check that the driver supports CUDA {torch.version.cuda} (`nvidia-smi`), and check CUDA_VISIBLE_DEVICES"
