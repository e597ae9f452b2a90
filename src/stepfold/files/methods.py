"""Find the method that another exporter's file stands for, and notice if calls go round it."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from stepfold.base.accuracy import LIMITS, relative_error
from stepfold.base.calls import Call, Result
from stepfold.base.libraries import without_fetching
from stepfold.errors import StepfoldError, UsageError
from stepfold.files.module import FileModule
from stepfold.files.state import Copier
from stepfold.runtime import install
from stepfold.runtime.context import standing_aside
from stepfold.runtime.stage import Stage

_PROBE_SIZE, _MAX_WIDTHS = 32, 8


def find_method(like: nn.Module, file: FileModule, named: str | None) -> str:
    """An autoencoder has three. The file's is the one that takes and gives tensors of the same shapes."""
    methods = _main_methods(like)
    found = _fitting(like, methods, file) if len(methods) > 1 and named in (None, *methods) and not file.entry else []
    if named and found and named not in found:
        raise UsageError(f'{file.title} has the shapes of `{found[0]}`, not of `{named}`; pass method="{found[0]}"')
    if named or len(found) == 1:
        return named or found[0]
    if "forward" in (found or methods):  # A `Sentry` speaks up if that is wrong.
        return "forward"
    choices = " or ".join(f'method="{name}"' for name in found or methods or _other_methods(like)) or "method="
    raise UsageError(f"cannot tell which method of {type(like).__name__} {file.title} stands for; pass {choices}")


def watched_methods(module: nn.Module) -> list[str]:
    """Name the methods that someone might call in place of `forward`."""
    return [name for name in dict.fromkeys([*_main_methods(module), *_other_methods(module)]) if name != "forward"]


class Sentry(Stage):
    """Stands on another method of a module whose file was put on `forward` for want of `method=`."""

    __slots__ = ()
    permanent = True

    def __deepcopy__(self, memo: dict[int, Any]) -> "Sentry":
        module, replaced = copy.deepcopy((self.module, self.replaced), memo)
        return memo.get(id(self)) or Sentry(module, self.method, self.tally.name, self.options, replaced)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        value = self.original(*args, **kwargs)
        if not torch.compiler.is_dynamo_compiling():
            forward: Any = install.stages_of(self.module)["forward"]
            if not forward.tally.engine_calls and self._goes_round(forward.source, Call(args, kwargs), value):
                raise UsageError(
                    f"{forward.source.files[0].title} has never run: it was put on `forward`, and the call is to "
                    f'`{self.method}`; load it with method="{self.method}", or with method="forward" if that is meant'
                )
        return value

    def _goes_round(self, source: Any, call: Call, value: Any) -> bool:
        """Tell whether the file could be meant for this call."""
        if self.method in _main_methods(self.module):
            return True
        file = source.files[0]
        ports = [port.name for port in file.inputs if not port.optional]
        if len(ports) != len(call.tensors):
            return False
        file.stop_recording()
        try:
            with torch.no_grad():
                output, tensors = file.run(dict(zip(ports, call.tensors, strict=True)))[0], Result(value, call).tensors
        except StepfoldError:  # It does not take these tensors.
            return False
        alike = [tensor.detach() for tensor in tensors if tensor.shape == output.shape]
        return any(not source.compare or relative_error(output.to(x), x) < max(LIMITS.values()) for x in alike)


def _main_methods(module: nn.Module) -> list[str]:
    return [method for _, (owner, method) in install.sites(module) if owner is module]


def _other_methods(module: nn.Module) -> Iterator[str]:
    """Yield the model's own public methods that may take a tensor. Those of a library's base class are passed over."""
    classes = [kind for kind in type(module).__mro__ if issubclass(kind, nn.Module) and kind is not nn.Module]
    last = max((i for i, kind in enumerate(classes) if "forward" in vars(kind)), default=0)
    for name in (name for kind in classes[: last + 1] for name in vars(kind)):
        function = inspect.getattr_static(type(module), name)
        if inspect.isfunction(function) and not (name.startswith("_") or hasattr(nn.Module, name)):
            for first in list(inspect.signature(function).parameters.values())[1:2]:
                if "Tensor" in str(first.annotation) or first.annotation is first.default is first.empty:
                    yield name


def _fitting(like: nn.Module, methods: Sequence[str], file: FileModule) -> list[str]:
    ports = [port for port in file.inputs if not port.optional]
    if len(ports) != 1 or not (port := ports[0]).shape or len(port.shape) < 2:
        return []
    # Some exporters leave even the channels free.
    widths = sorted({3, *(weight.shape[1] for weight in like.parameters() if weight.ndim > 1)})[:_MAX_WIDTHS]
    for width in (fixed := [size for size in port.shape[1:2] if isinstance(size, int)]) or widths:
        usual = [1, width, *[1] * (len(port.shape) - 4), _PROBE_SIZE, _PROBE_SIZE]
        shape = [size if isinstance(size, int) else other for size, other in zip(port.shape, usual, strict=False)]
        results = {method: _result_shapes(like, method, shape) for method in methods}
        found = _giving(results, file.outputs[0].shape)
        if found and (len(found) > 1 or not fixed):
            try:
                found = _giving(results, file.run({port.name: torch.zeros(shape, dtype=port.dtype)})[0].shape)
            except UsageError:  # It takes another width.
                continue
        if found:
            return found
    return []


def _giving(results: dict[str, list[torch.Size]], declared: Sequence[int | str | None] | None) -> list[str]:
    def fits(shape: torch.Size) -> bool:
        pairs = zip(declared or (), shape, strict=False)
        return len(declared or shape) == len(shape) and all(a == b or not isinstance(a, int) for a, b in pairs)

    return [method for method, shapes in results.items() if any(map(fits, shapes))]


def _result_shapes(like: nn.Module, method: str, shape: Sequence[int]) -> list[torch.Size]:
    """Run a copy with no values, which takes no time. Return nothing if the method does not take this shape."""
    function = getattr(like, method)
    copier = Copier(without_fetching(function.original if isinstance(function, Stage) else function))
    dtype = next((weight.dtype for weight in like.parameters() if weight.is_floating_point()), None)
    empty = copier.copy({id(tensor): torch.empty_like(tensor, device="meta") for tensor in copier.tensors})
    try:
        with standing_aside(), torch.no_grad(), torch.random.fork_rng([]):
            call = Call((torch.empty(shape, dtype=dtype, device="meta"),), {})
            return [tensor.shape for tensor in Result(empty(*call.args), call).tensors]
    except Exception:  # Models raise what they like.
        return []
