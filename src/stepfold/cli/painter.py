"""Make the results of a batch, in the command's own process or in a cluster's worker."""

from dataclasses import replace
from typing import NamedTuple

from stepfold import api
from stepfold.cli.batch import Task
from stepfold.cli.model import Model
from stepfold.cli.recipe import Recipe
from stepfold.cli.speed import Speed
from stepfold.cli.work import Work
from stepfold.reports import LossyReport, Report
from stepfold.runtime.stage import standing_aside


class Result(NamedTuple):
    task: Task
    work: Work
    original: Work | None  # what the model makes without stepfold, if the task compares them
    notes: list[str]  # for the user, who does not see what a worker prints


class Painter:
    def __init__(self, recipe: Recipe, speed: Speed) -> None:
        speed.probe(recipe.device)
        self._notes: list[str] = []
        self._model, self._prompts, self._speed = Model(recipe, self._notes.append), recipe.prompts, speed
        self.search: LossyReport | None = None  # its outcome, once there has been one
        speed.accelerate(self._model)

    def paint(self, task: Task) -> Result:
        if self._speed.min_psnr is not None and self.search is None:
            self.search = self._speed.warm_up(self._model, self._prompts).lossy
        work, original = self._model.make(task.prompt, task.seed), None
        if task.compared and not work.is_blocked:
            with standing_aside():
                original = self._model.make(task.prompt, task.seed)
        notes, self._notes[:] = self._notes + self._speed.displaced(self.report()), []
        return Result(task, work, original, notes)

    def report(self) -> Report:
        report = api.report(self._model.pipe)
        return replace(report, lossy=report.lossy or self.search)
