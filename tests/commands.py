"""Run the command in this process, and compare its pictures with a pipeline's."""

import numpy as np
import torch
from PIL import Image

from stepfold.cli import main
from stepfold.cli.model import Model
from stepfold.cli.parser import make_parser
from stepfold.cli.recipe import Recipe


def stepfold(words, *more):
    """Run a command that must succeed. Arguments that may hold spaces go in `more`."""
    # `auto` may rightly find a tiny stage's original code faster.
    backend = ["--backend", "torch"] if words.startswith("generate") and "--backend" not in words else []
    assert main([*words.split(), *backend, *map(str, more)]) == 0


def model(words, *more):
    """Return the model that `generate` would run, before any acceleration."""
    arguments = ["generate", "--prompt", "cat", "--steps", "2", *words.split(), *map(str, more)]
    return Model(Recipe.parse(make_parser().parse_args(arguments)))


def same(picture, expected):
    """Tell whether a picture, or a file of one, is within rounding of another."""
    actual = np.asarray(picture if isinstance(picture, Image.Image) else Image.open(picture), int)
    return actual.shape == np.shape(expected) and np.abs(actual - np.asarray(expected)).max() <= 1


def original(pipe, seed, **settings):
    torch.manual_seed(seed)
    return pipe(**settings, generator=torch.Generator().manual_seed(seed)).images[0]


def stage_rows(printed):
    """Return each stage's backend, and its counts of engine calls, eager calls and builds, from a printed report."""
    lines = printed[printed.rindex("\nstage ") :].splitlines()[2:]
    rows = [line.split() for line in lines if line.endswith("%")]
    return {name: (backend, *map(int, figures[:3])) for name, backend, *figures in rows}


def on_engines(printed):
    rows = stage_rows(printed)
    return len(rows) > 0 and all(engine and not eager for _, engine, eager, _ in rows.values())
