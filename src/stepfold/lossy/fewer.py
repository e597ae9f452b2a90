"""See whether a pipeline would keep to the floor by simply taking fewer steps, which is easier than any plan."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from stepfold.lossy.judge import Judge


def advise(pipe: Any, judge: Judge, seeds: Sequence[int], floor: float, steps: int) -> str | None:
    """Try so many steps with the pipeline's own sampler, and with UniPC if that fits it."""
    own = getattr(pipe, "scheduler", None)
    solvers = [kind for kind in getattr(own, "compatibles", ()) if kind.__name__ == "UniPCMultistepScheduler"]
    for kind in dict.fromkeys([type(own), *solvers]) if hasattr(own, "from_config") else ():
        # Some pipelines pass what only their own sampler takes, or count on the steps that they asked for.
        with contextlib.suppress(TypeError, IndexError, ValueError), _sampling(pipe, kind, steps):
            trial = judge.score({}, seeds, floor)
            if len(trial.scores) == len(seeds) and trial.holds(floor):
                return f"{kind.__name__} with {steps} steps keeps to the floor too, and is faster"
    return None


@contextlib.contextmanager
def _sampling(pipe: Any, kind: Any, steps: int) -> Iterator[None]:
    """Have a pipeline's requests take so many steps of another scheduler, whatever they ask for."""
    own, scheduler = pipe.scheduler, kind.from_config(pipe.scheduler.config)
    set_timesteps = scheduler.set_timesteps

    def fewer(
        num_inference_steps: Any = None, *args: Any, sigmas: Any = None, timesteps: Any = None, **rest: Any
    ) -> None:
        set_timesteps(steps, *args, **rest)

    scheduler.set_timesteps = fewer
    try:
        vars(pipe)["scheduler"] = scheduler  # An assignment would rewrite the pipeline's configuration.
        yield
    finally:
        vars(pipe)["scheduler"] = own
