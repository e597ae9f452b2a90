"""`stepfold generate`: write pictures, then the report."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING

from stepfold.cli import comparison
from stepfold.cli.batch import Batch, Task
from stepfold.cli.output import prepare_folder, say
from stepfold.cli.recipe import Recipe
from stepfold.errors import UsageError

if TYPE_CHECKING:
    from stepfold.cli.painter import Result


def run(arguments: argparse.Namespace) -> None:
    if not arguments.ray and (arguments.workers or arguments.ray_address):
        raise UsageError("--workers and --ray-address need --ray; give that too")
    recipe = Recipe.parse(arguments)
    identity = recipe.identity(), arguments.min_psnr
    batch = Batch(arguments.out, recipe.prompts, arguments.seed, arguments.count, identity)
    sheet = comparison.Comparison(arguments.compare) if arguments.compare else None
    prepare_folder(arguments.out, "--out")
    if arguments.prompts or batch.was_broken:
        batch.resume()
    if batch.finished:
        say(f"{len(batch.finished)} of {len(batch.seeds)} pictures are in {arguments.out} already")

    def keep(result: "Result") -> None:
        for path in batch.save(result.task, result.pictures):
            print(path, flush=True)
        if sheet and result.original:
            sheet.pairs[result.task.seed] = result.original, result.pictures[0]
            if len(sheet.pairs) == min(comparison.ROWS, len(batch.seeds)):
                print(sheet.write(), flush=True)

    if tasks := list(batch.tasks(comparison.ROWS if sheet else 0)):
        print(_paint(arguments, recipe, tasks, keep))
    batch.finish()


def _paint(arguments: argparse.Namespace, recipe: Recipe, tasks: list[Task], keep: Callable[["Result"], None]) -> str:
    """Pass each task's result to `keep`, and return the report."""
    from stepfold.cli.painter import Painter
    from stepfold.cli.speed import Speed

    speed = Speed.parse(arguments, arguments.backend)
    if arguments.ray:
        from stepfold.cli import cluster, connection

        with connection.connect(arguments.ray_address) as ray:
            return cluster.Cluster(ray, recipe, speed, arguments.workers).paint(tasks, keep)
    painter = Painter(recipe, speed)
    for task in tasks:
        keep(painter.paint(task))
    return str(painter.report())
