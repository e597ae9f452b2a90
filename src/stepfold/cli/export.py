"""`stepfold export`: perform one request, then write each stage that it called."""

import argparse

from stepfold.cli.output import prepare_folder
from stepfold.cli.recipe import Recipe
from stepfold.errors import UsageError


def run(arguments: argparse.Namespace) -> None:
    # A picture to start from skips a share of the steps.
    arguments.steps = arguments.steps or (None if arguments.image else 2)
    recipe = Recipe.parse(arguments)
    if len(recipe.prompts) > 1:
        raise UsageError(f"export performs one request, and {arguments.prompts} has more; give one with --prompt")
    prepare_folder(arguments.out, "--out")

    from stepfold import api
    from stepfold.backends.formats import probe_format
    from stepfold.base.options import Runtime
    from stepfold.cli.model import Model, find_device

    probe_format(arguments.format, find_device(recipe.device), Runtime.parse(arguments.cache_dir))
    model = Model(recipe)
    api.accelerate(model.pipe, backend="torch", cache_dir=arguments.cache_dir, memory="low", progress=True)
    model.request(recipe.prompts[0], 0)
    for path in api.export(model.pipe, arguments.out, format=arguments.format, dynamic=arguments.dynamic):
        print(path)
