"""Time whole requests on one backend, in turn with the original model's."""

import argparse
import warnings
from dataclasses import replace

from stepfold import api, backends
from stepfold.base.timing import Stopwatch
from stepfold.cli.comparison import psnr_of
from stepfold.cli.model import Model
from stepfold.cli.output import say
from stepfold.cli.recipe import Recipe
from stepfold.cli.results import Row
from stepfold.cli.speed import Speed
from stepfold.errors import FallbackWarning, StepfoldError
from stepfold.runtime.stage import standing_aside

_WARMUP_PROMPTS = 64
_FIRST_SEED = 1_000_000  # beyond any that a warm-up uses


def contenders(arguments: argparse.Namespace) -> list[Speed]:
    """Return the exact backends, then the last of them with lossy methods if a floor was given."""
    speeds = [Speed.parse(arguments, name) for name in dict.fromkeys(arguments.backend or [*backends.NAMES, "auto"])]
    if arguments.backend:
        for speed in speeds:
            speed.probe(arguments.device)
    exact = [replace(speed, min_psnr=None, search_seconds=None) for speed in speeds]
    return exact + speeds[-1:] * (arguments.min_psnr is not None)


def measure(model: Model, recipe: Recipe, speed: Speed, runs: int) -> Row:
    name = speed.backend if speed.min_psnr is None else f"{speed.backend}, {speed.min_psnr:g} dB"
    row = Row(name)
    try:
        speed.probe(recipe.device)
        say(f"timing {name}")
        with warnings.catch_warnings(action="ignore", category=FallbackWarning):  # The row's note has them.
            with Stopwatch() as watch:
                speed.accelerate(model)
                warmed = speed.warm_up(model, [_prompt(recipe, number) for number in range(_WARMUP_PROMPTS)])
            row.warmup_seconds = watch.seconds
            for seed in range(_FIRST_SEED, _FIRST_SEED + runs):
                # Making a result copies it off the device, which waits for its work.
                with Stopwatch() as original, standing_aside():
                    expected = model.make(_prompt(recipe, seed), seed)
                with Stopwatch() as accelerated:
                    actual = model.make(_prompt(recipe, seed), seed)
                row.original_seconds.append(original.seconds)
                row.seconds.append(accelerated.seconds)
                row.psnr = min(row.psnr, psnr_of(actual, expected))
        row.report = api.report(model.pipe)
        row.report.lossy = lossy = row.report.lossy or warmed.lossy
        notes = [f"{stage.name} ran the original code: {stage.reason}" for stage in row.report.stages if stage.reason]
        notes += speed.displaced(row.report)
        row.note = "; ".join(notes + ([f"the exact plan ran: {lossy.reason}"] if lossy and lossy.reason else []))
    except StepfoldError as error:
        row = Row(name, note=str(error))
    finally:
        api.restore(model.pipe)
    return row


def _prompt(recipe: Recipe, number: int) -> str | None:
    """Return a prompt that no earlier request had. stepfold would skip the text encoder for one that it has seen."""
    prompt = recipe.prompts[number % len(recipe.prompts)]
    return None if prompt is None else f"{number % 9973}, {prompt}"
