"""The settings that the stages of one target share."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stepfold.base.lane import Lanes
from stepfold.base.store import Store
from stepfold.errors import UsageError

_PROVIDERS = {"tensorrt": "TensorrtExecutionProvider", "cuda": "CUDAExecutionProvider", "cpu": "CPUExecutionProvider"}


@dataclass(frozen=True)
class Runtime:
    """What the runtimes are told, and what their engines share."""

    store: Store
    providers: tuple[str, ...] = ()  # of ONNX Runtime; none means to follow the device
    cuda_graphs: bool = True
    workspace_bytes: int | None = None
    arena_bytes: int | None = None
    plugins: tuple[Path, ...] = ()
    lanes: Lanes = field(default_factory=Lanes, compare=False)

    @classmethod
    def parse(
        cls,
        cache_dir: str | os.PathLike[str] | None = None,
        providers: str | Sequence[str] = (),
        cuda_graphs: bool = True,
        workspace_gb: float | None = None,
        arena_gb: float | None = None,
        plugins: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] = (),
    ) -> "Runtime":
        names = [name.strip() for name in (providers.split(",") if isinstance(providers, str) else providers)]
        libraries = [
            Path(path).absolute() for path in ([plugins] if isinstance(plugins, (str, os.PathLike)) else plugins)
        ]
        for path in libraries:
            if not path.is_file():
                raise UsageError(f"the plugin library {path} does not exist; give the path of a shared library")
        limits = (_bytes("workspace_gb", workspace_gb), _bytes("arena_gb", arena_gb))
        chosen = tuple(_PROVIDERS.get(name.lower(), name) for name in names if name)
        return cls(Store(cache_dir), chosen, cuda_graphs, *limits, tuple(libraries))


@dataclass(frozen=True)
class Options:
    backend: str
    runtime: Runtime
    strict: bool = False
    memory: str = "default"
    skip: frozenset[str] = frozenset()
    progress: bool = True
    by_stage: Mapping[str, str] = field(default_factory=dict)  # backends for particular stages and all inside them
    first_choice: str = "torch"  # what `auto` starts on
    rival: str | None = None  # what `auto` races it against at once, on parts of fixed size that take some time
    partition: bool = False  # leave to torch the operations that the backend lacks, rather than the whole stage

    @property
    def store(self) -> Store:
        return self.runtime.store

    @property
    def starts_on(self) -> str:
        return self.first_choice if self.backend == "auto" else self.backend

    def backend_for(self, stage: str) -> str:
        matching = [name for name in self.by_stage if f"{stage}.".startswith(f"{name}.")]
        return self.by_stage[max(matching, key=len)] if matching else self.backend


def _bytes(name: str, gigabytes: float | None) -> int | None:
    if gigabytes is not None and not (isinstance(gigabytes, (int, float)) and 0 < gigabytes < 1e6):
        raise UsageError(f"{name} is {gigabytes!r}; give a positive number of gigabytes")
    return None if gigabytes is None else int(gigabytes * 1e9)
