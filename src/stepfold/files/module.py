"""An ONNX file or a TensorRT plan, as a module on torch tensors."""

from collections import deque
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from stepfold import backends
from stepfold.backends.onnx_reading import inner_types, read_linked
from stepfold.backends.ports import Runner, Shortcut
from stepfold.base.lru import LRU
from stepfold.base.options import Runtime
from stepfold.base.torch_private import function_mode_at, function_modes
from stepfold.capture.recorder import Recorder
from stepfold.errors import StepfoldError, UsageError, summarise
from stepfold.files.fitting import check_shapes, fit
from stepfold.files.manifest import Entry

PLAN_SUFFIXES = (".plan", ".engine", ".trt")
_MAX_SHAPES = 1024
_NOT_A_MODEL = ("protobuf", "parsing message", "no graph", "have a graph", "opset in the model", "unable to read")


def open_runner(path: Path, device: torch.device, backend: str, runtime: Runtime) -> Runner:
    is_plan = path.suffix.lower() in PLAN_SUFFIXES
    able = ("tensorrt",) if is_plan else ("onnxruntime", "openvino")
    name = able[0] if backend == "auto" else backend
    module: Any = backends.get(name)
    if name not in able:
        raise UsageError(f"{path.name} cannot run on {name}; choose from auto, {', '.join(able)}")
    module.probe(device, runtime)
    try:
        return module.open_file(path, device, runtime) if is_plan else _open_onnx(module, path, device, runtime)
    except StepfoldError:
        raise
    except Exception as error:  # The runtimes' exceptions share no base class.
        text = str(error).lower()
        if any(sign in text for sign in ("external", "no such file", "file_size")):
            cause = "its external data is missing or cut short; keep the data files beside it"
        elif any(sign in text for sign in _NOT_A_MODEL):
            cause = "it is truncated, or is not an ONNX model; fetch or export it again"
        else:
            cause = f"{name} cannot run it; try another backend, or export it again"
        raise UsageError(f"cannot load {path}: {cause} ({summarise(error)})") from error


def _open_onnx(backend: Any, path: Path, device: torch.device, runtime: Runtime) -> Runner:
    try:
        return backend.open_file(path, device, runtime)
    except Exception as error:  # Each runtime refuses links by rules of its own, and with words of its own.
        if isinstance(error, StepfoldError) or (linked := read_linked(path)) is None:
            raise
    return backend.open_file(path, device, runtime, linked)


def _describe(given: Mapping[str, Any]) -> Any:
    try:
        return tuple([(name, x.shape, x.dtype, x.device, x.requires_grad) for name, x in given.items()])
    except AttributeError:  # a number, an array or None
        return None


class FileModule(nn.Module):
    """Inputs go by position or by name. One output is a tensor, and several are a tuple.

    `inputs` and `outputs` describe the file, and `provider` names what runs it.
    """

    def __init__(
        self,
        runner: Runner,
        path: Path,
        device: torch.device,
        entry: Entry | None,
        renamed: Mapping[str, str],
        defaults: Mapping[str, Any],
        ignored: frozenset[str],
    ) -> None:
        super().__init__()
        self.path, self.device, self.entry, self.renamed, self.ignored = path, device, entry, renamed, ignored
        # Some exporters call every file `model.onnx`.
        self.title = f"{path.parent.name}/{path.name}" if path.stem == "model" else path.name
        self.inputs, self.outputs, self.provider = runner.inputs, runner.outputs, runner.provider
        self._runner, self._ports = runner, {port.name: port for port in runner.inputs}
        named = {renamed.get(name, name): value for name, value in defaults.items()}
        self.defaults = {name: value for name, value in named.items() if name in self._ports}
        self._ready = LRU[Any, bool](_MAX_SHAPES)  # calls that the runner can take just as they are
        self._recent: deque[Any] = deque([None] * 3, maxlen=3)
        self._repeat: tuple[tuple[str, ...], Shortcut] | None = None  # for the latest call to come twice running
        self._assumes = bool(entry and entry.assumes)
        self.eval()

    def extra_repr(self) -> str:
        return f"{self.title} on {self.provider}"

    def __deepcopy__(self, memo: dict[int, Any]) -> "FileModule":
        return self

    def refusal(self, problem: str) -> UsageError:
        return UsageError(f"{self.title}: {problem}. Its inputs are {'; '.join(map(str, self.inputs)) or 'none'}")

    def unknown(self, name: str) -> UsageError:
        return self.refusal(f"it cannot take `{name}`; map it with names=, or list it in ignore=")

    @cached_property
    def inner_types(self) -> set[torch.dtype]:
        """The types that it computes in. This reads the whole file, and a plan does not tell."""
        return inner_types(self.path) if self.path.suffix.lower() == ".onnx" and self.path.is_file() else set()

    def stop_recording(self) -> None:
        """A stage that is calling this may be in a dry run, whose tensors have no values until it gives up."""
        for mode in [function_mode_at(i) for i in reversed(range(function_modes()))]:
            if isinstance(mode, Recorder):
                mode.leave(f"a part of it runs from a file, {self.title}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Go round `nn.Module`'s own call where it would do nothing: on cold caches it takes tens of microseconds."""
        state = self.__dict__
        if (
            (repeat := state["_repeat"])
            and repeat[0] == tuple(kwargs)
            and not (state["_forward_hooks"] or state["_forward_pre_hooks"] or "forward" in state)
            and not (_global_forward_hooks or _global_forward_pre_hooks or function_modes())
            and (outputs := repeat[1]((*args, *kwargs.values())))
        ):
            return outputs[0] if len(outputs) == 1 else tuple(outputs)
        return super().__call__(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.stop_recording()
        given = self._by_name(args, kwargs) if args or self.renamed or self.ignored else kwargs
        key = _describe(given)
        outputs = self._run(given, key)
        (recent := self._recent).append((key, tuple(kwargs), torch.is_inference_mode_enabled()))
        repeats = recent[0] != recent[1] == recent[2] and not self._assumes  # A shortcut would not look for NaN.
        if repeats and self._ready.get(key) and len(given) == len(args) + len(kwargs):
            shortcut = self._runner.shortcut(given, outputs) if hasattr(self._runner, "shortcut") else None
            self._repeat = (tuple(kwargs), shortcut) if shortcut else None
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        given = dict(zip(self._ports, args, strict=False))
        if len(args) > len(given):
            raise self.refusal(f"it was given {len(args)} inputs by position")
        for name, value in kwargs.items():
            if (port := self.renamed.get(name, name)) in given:
                raise self.refusal(f"`{name}` was given twice")
            if name not in self.ignored:
                given[port] = value
        return given

    def run(self, given: Mapping[str, Any]) -> list[Tensor]:
        """Run on values named as the file's inputs are."""
        return self._run(given, _describe(given))

    def _run(self, given: Mapping[str, Any], key: Any) -> list[Tensor]:
        outputs = self._compute(given, key)
        if self._assumes and outputs[0].isnan().all():
            raise UsageError(
                f"{self.title} gives NaN: this observation is not finite, or takes the policy's code another way than "
                "the exported one did; export it again after a call like this one"
            )
        return outputs

    def _compute(self, given: Mapping[str, Any], key: Any) -> list[Tensor]:
        try:
            if self._ready.get(key):
                return self._runner(given)
            feeds = self._fit(given)
            batch, most = self._batch(feeds)
            if batch > most:
                return self._run_in_pieces(feeds, batch, -(-batch // most))
            outputs = self._runner(feeds)
        except StepfoldError:
            raise
        except Exception as error:  # The runtimes' exceptions share no base class.
            raise self.refusal(f"it failed on these inputs ({summarise(error)})") from error
        if key and not (self.entry and self.entry.numbers):
            fitted = tuple((name, x.shape, x.dtype, x.device, False) for name, x in feeds.items())
            if set(fitted) == set(key):
                self._ready.put(key, True)
        return outputs

    def _fit(self, given: Mapping[str, Any]) -> dict[str, Tensor]:
        values = {**self.defaults, **{name: value for name, value in given.items() if value is not None}}
        known = {*self._ports, *(self.entry.known if self.entry else ())}
        for name in values.keys() - known:
            raise self.unknown(name)
        if torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in values.values()):
            raise UsageError(f"{self.title} has no gradients; call it under torch.no_grad(), or detach its inputs")
        batch = next((len(values[name]) for name in self._ports if getattr(values.get(name), "ndim", 0) > 1), 1)
        feeds: dict[str, Tensor] = {}
        for name, port in self._ports.items():
            if name in values:
                value = values[name](feeds) if callable(values[name]) else values[name]
                # A vector of one element is a timestep for the whole batch only if its length is the batch's.
                leads = port.shape and any(
                    p.shape and p.shape[0] == port.shape[0] and len(p.shape) > 1 for p in self.inputs
                )
                feeds[name] = fit(port, value, self.device, batch if leads else 1)
            elif not port.optional:
                raise self.refusal(f"`{name}` is missing; pass it, or give it a value in defaults=")
        check_shapes([port for port in self.inputs if port.max_batch is None], feeds)
        if self.entry and (shown := self.entry.misfit(values | feeds)):
            raise UsageError(f"{self.title} does not hold for {shown}; export it again from a call like this one")
        return feeds

    def _batch(self, feeds: Mapping[str, Tensor]) -> tuple[int, int]:
        """Return the batch, and the largest that a plan's profile allows."""
        limited = [port for port in self.inputs if port.max_batch and port.shape and port.shape[0] is None]
        sizes = [(len(feeds[port.name]), port.max_batch or 0) for port in limited if feeds[port.name].ndim]
        return max(sizes, key=lambda pair: pair[0] / pair[1], default=(0, 0))

    def _run_in_pieces(self, feeds: Mapping[str, Tensor], batch: int, count: int) -> list[Tensor]:
        batched = {
            port.name for port in self.inputs if port.shape and port.shape[0] is None and len(feeds[port.name]) == batch
        }
        pieces = {name: x.tensor_split(count) if name in batched else [x] * count for name, x in feeds.items()}
        results = [self._runner({name: parts[i] for name, parts in pieces.items()}) for i in range(count)]
        for port, parts in zip(self.outputs, zip(*results, strict=True), strict=True):
            if not parts[0].ndim or sum(map(len, parts)) != batch:
                raise self.refusal(
                    f"a batch of {batch} exceeds its profile, and `{port.name}` cannot be put together from pieces"
                )
        return [torch.cat(parts) for parts in zip(*results, strict=True)]
