"""Where the peers keep their exports and compiled code between races."""

import hashlib
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import platformdirs

from benchmarks import machine
from benchmarks.workloads import Workload


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def folder_for(workload: Workload) -> Path:
    """Name a folder after all that decides the weights and the graphs, the workloads' own source included."""
    package = Path(__file__).parent
    sources = [
        path.read_bytes()
        for path in (package / "policy.py", package / "digits.py", *sorted(package.glob("workloads/*.py")))
    ]
    versions = machine.versions("torch", "diffusers", "transformers", "onnxscript", "pnnx")
    key = digest((replace(workload.settings, size=workload.size, steps=None), versions, sources))
    return platformdirs.user_cache_path("stepfold-benchmarks") / f"{workload.name}-{key}"


def write_once(folder: Path, write: Callable[[Path], None]) -> bool:
    """Have `write` fill `folder`, whole or not at all. Return False if it was there already."""
    if folder.exists():
        return False
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        write(draft)
        draft.rename(folder)
    return True
