"""`stepfold bench`: time a model on each backend, and write a table, JSON and a plot."""

import argparse
import json
from importlib.util import find_spec

from stepfold import __version__
from stepfold.cli.output import prepare_folder, say, write_new
from stepfold.cli.recipe import Recipe
from stepfold.errors import StepfoldError


def run(arguments: argparse.Namespace) -> None:
    recipe = Recipe.parse(arguments)
    prepare_folder(arguments.out, "--out")
    if not (can_plot := find_spec("matplotlib")):
        say("there will be no plot; for one, run `pip install '.[cli]'` in stepfold's folder")

    import torch

    from stepfold.base import machine
    from stepfold.cli import measuring, results
    from stepfold.cli.model import Model, find_device

    device, speeds = find_device(recipe.device), measuring.contenders(arguments)
    model, rows = Model(recipe), []
    model.pipe.set_progress_bar_config(disable=True)
    if model.make(recipe.prompts[0], 0).is_blocked:  # Settings that the model refuses are no backend's fault.
        say("the model's safety checker blacks out this prompt's picture, and black ones always match; try another")
    try:
        for speed in speeds:
            rows.append(measuring.measure(model, recipe, speed, arguments.runs))
    finally:  # An interrupted run keeps what it has measured.
        if rows:
            print(results.to_table(rows))
            data = {
                "model": recipe.model.name,
                "settings": recipe.settings | {"dtype": recipe.dtype, "offload": recipe.offload},
                "machine": machine.describe(device),
                "versions": {"stepfold": __version__, "torch": str(torch.__version__)},
                "backends": [row.to_dict() for row in rows],
            }
            print(write_new(arguments.out / "bench.json", json.dumps(data, indent=2).encode() + b"\n"))
            if can_plot and any(row.seconds for row in rows):
                title = f"{recipe.model.path.name if recipe.model.path else recipe.model.name}\n{data['machine']}"
                print(write_new(arguments.out / "bench.png", results.to_plot(rows, title)))
    if not any(row.seconds for row in rows):
        raise StepfoldError("no backend ran this model; `stepfold doctor` says which work here")
