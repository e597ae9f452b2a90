"""Start a request and stop it at the denoiser, to see what the pipeline does with its options.

A run is a list of events: what each tokenizer, model and scheduler was given. An option has an effect if another value
of it changes an event. The changed run stops at that event, and the models answer from memory until then, so each
encoder runs once however many options are tried.
"""

import contextlib
import copy
import functools
import hashlib
import inspect
import io
import logging
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch

from stepfold.cli.watching import Watch, around, is_denoiser, parts, schedulers
from stepfold.errors import StepfoldError

Options = dict[str, Any]
_METHODS = ("forward", "encode", "decode")


class _Stop(BaseException):
    """No `except Exception` in a pipeline catches it."""


@dataclass
class Run:
    options: Options
    events: list[object] = field(default_factory=list)
    denoised: bool = False  # whether it came as far as a denoiser
    batch: int | None = None  # how many samples that was given
    stepped: bool = False
    size: dict[str, int] = field(default_factory=dict)  # what the latents were prepared for
    error: Exception | None = None


class Rehearsal:
    def __init__(self, pipe: Any, watch: Watch, perform: Callable[[Options], object]) -> None:
        self._pipe, self._watch, self._perform = pipe, watch, perform
        self._models = {part: name for name, part in parts(pipe) if isinstance(part, torch.nn.Module)}
        self._denoisers = {model for model, name in self._models.items() if is_denoiser(name, model)}
        self._answers: dict[object, Any] = {}
        # Where several loops follow each other, the first says nothing of what the others use.
        self.is_possible = bool(self._denoisers) and len(schedulers(pipe)) == 1

    def changes(self, run: Run, changes: list[Options], *, thorough: bool = True) -> bool:
        """Tell whether any of these changes to a run's options has an effect.

        Guidance and masks may act only on the denoiser's result. So where nothing has changed before its first call,
        a thorough answer takes one whole step.
        """
        for whole_step in (False, True)[: 1 + thorough]:
            expected = self.run(run.options, whole_step) if whole_step else run
            if any(self.run(run.options | item, whole_step, expected).events != expected.events for item in changes):
                return True
        return False

    def run(self, options: Options, whole_step: bool = False, expected: Run | None = None) -> Run:
        run = Run(options)

        def note(event: object) -> None:
            run.events.append(event)
            if expected and expected.events[len(run.events) - 1 : len(run.events)] != [event]:
                raise _Stop

        def call(model: Any, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            key = (id(model), name, _digest((args, kwargs)))
            note(key)
            if model in self._denoisers:
                samples = [item for item in (*args, *kwargs.values()) if isinstance(item, torch.Tensor | list)]
                run.denoised, run.batch = True, run.batch or next(map(len, samples), None)
                note(_digest(getattr(scheduler, "timesteps", None)))
                if run.stepped or not whole_step:
                    raise _Stop
            elif run.stepped:
                raise _Stop
            if key not in self._answers:
                self._answers[key] = method(*args, **kwargs)
            # Some transformers empty the list that their ControlNet returned.
            return copy.deepcopy(self._answers[key]) if model in self._denoisers else self._answers[key]

        def step(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            note(_digest((args, kwargs)))
            run.denoised = run.stepped = True
            return method(*args, **kwargs)

        def prepare(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(method).bind(*args, **kwargs).arguments
            run.size = {side: given[side] for side in ("width", "height") if given.get(side)}
            return method(*args, **kwargs)

        (scheduler,) = schedulers(self._pipe)
        wrappers: list[tuple[Any, str, Any]] = [(scheduler, "step", step), (self._pipe, "prepare_latents", prepare)]
        for model in self._models:
            wrappers += [(model, name, functools.partial(call, model, name)) for name in _METHODS]
        with contextlib.ExitStack() as stack:
            for owner, name, wrapper in wrappers:
                if callable(method := getattr(owner, name, None)):
                    stack.enter_context(patch.object(owner, name, around(method, wrapper)))
            stack.enter_context(patch.object(self._watch, "on_text", lambda text: note(_digest(text))))
            self._leave_no_trace(stack)
            try:
                self._perform(options)
            except _Stop:
                pass
            except StepfoldError:
                raise
            except Exception as error:  # Pipelines refuse settings with errors of every kind.
                run.error = error
                run.events.append(repr(error))
        return run

    def _leave_no_trace(self, stack: contextlib.ExitStack) -> None:
        # The request itself will give the same warnings.
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))  # progress bars
        for model in self._models:  # SDXL widens its VAE for a call, and would be stopped before narrowing it again.
            stack.callback(_narrow, model, getattr(model, "dtype", None))


def _narrow(model: Any, dtype: torch.dtype | None) -> None:
    if getattr(model, "dtype", None) != dtype:
        model.to(dtype)


def _digest(value: Any) -> object:
    if isinstance(value, torch.Generator):
        value = value.get_state()
    if isinstance(value, torch.Tensor):
        data = value.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
        return value.shape, hashlib.sha256(data.numpy().data).digest()
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, (list, tuple)):
        return tuple(map(_digest, value))
    # What cannot be compared counts as changed, so that no option is refused on a guess.
    return value if value is None or isinstance(value, (str, int, float)) else object()
