"""See whether a pipeline would keep to the floor by simply taking fewer steps, which is easier than any plan."""

import contextlib
import functools
import inspect
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from stepfold.errors import summarise
from stepfold.lossy.judge import Judge


def advise(pipe: Any, judge: Judge, seeds: Sequence[int], floor: float, steps: int) -> str | None:
    """Try so many steps with the pipeline's own sampler, and with UniPC if that fits it."""
    own = getattr(pipe, "scheduler", None)
    solvers = [kind for kind in getattr(own, "compatibles", ()) if kind.__name__ == "UniPCMultistepScheduler"]
    for kind in dict.fromkeys([type(own), *solvers]) if hasattr(own, "from_config") else ():
        try:
            with _sampling(pipe, kind, steps):
                if judge.score({}, seeds, floor).holds(floor):
                    return f"{kind.__name__} with {steps} steps keeps to the floor too, and is faster"
        except Exception as error:  # The time is up, or the pipeline counts on the steps that it asked for.
            logging.getLogger("stepfold").info("Fewer steps of %s were not tried: %s", kind.__name__, summarise(error))
    return None


@contextlib.contextmanager
def _sampling(pipe: Any, kind: Any, steps: int) -> Iterator[None]:
    """Have a pipeline's requests take so many steps of another scheduler, whatever they ask for."""
    own, scheduler = pipe.scheduler, kind.from_config(pipe.scheduler.config)
    set_timesteps, step = scheduler.set_timesteps, scheduler.step
    known = inspect.signature(step).parameters

    def fewer(num_inference_steps: Any = None, *args: Any, sigmas: Any = None, **rest: Any) -> None:
        set_timesteps(steps, *args, **rest)

    @functools.wraps(step)
    def lenient(*args: Any, **kwargs: Any) -> Any:
        return step(*args, **{name: value for name, value in kwargs.items() if name in known})

    scheduler.set_timesteps, scheduler.step = fewer, lenient
    try:
        vars(pipe)["scheduler"] = scheduler  # An assignment would rewrite the pipeline's configuration.
        yield
    finally:
        vars(pipe)["scheduler"] = own
