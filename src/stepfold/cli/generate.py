"""`stepfold generate`: write pictures, videos or sounds, then the report."""

import argparse
import textwrap
from collections.abc import Callable
from typing import TYPE_CHECKING

from stepfold.cli import comparison
from stepfold.cli.batch import Batch, Task
from stepfold.cli.containers import KINDS
from stepfold.cli.output import prepare_folder, say
from stepfold.cli.recipe import Recipe
from stepfold.errors import StepfoldError, UsageError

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
        kind = KINDS[next(iter(batch.finished.values())).suffix]
        say(f"{len(batch.finished)} of {len(batch.seeds)} {kind} are in {arguments.out} already")

    tasks = list(batch.tasks(comparison.ROWS if sheet else 0))
    awaited, told, blocked = {task.seed for task in tasks if task.compared}, set[str](), list[int]()

    def keep(result: "Result") -> None:
        for note in result.notes:
            if note not in told:  # Each worker has the same things to say.
                told.add(note)
                say(note)
        if result.work.is_blocked:
            blocked.append(result.task.seed)
        else:
            for path in batch.save(result.task, result.work):
                print(path, flush=True)
        if sheet and result.task.compared:
            awaited.remove(result.task.seed)
            if result.original:
                sheet.pairs[result.task.seed] = result.original, result.work
            if sheet.pairs and not awaited:
                print(sheet.write(), flush=True)

    if tasks:
        print(_paint(arguments, recipe, tasks, keep))
    if blocked:
        seeds = textwrap.shorten(", ".join(map(str, sorted(blocked))), 60, placeholder=" ...")
        cause = f"the model's safety checker blacked out {len(blocked)} of {len(batch.seeds)} pictures (seed {seeds})"
        raise StepfoldError(f"{cause}, and those are not saved; change the prompt or --seed")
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
