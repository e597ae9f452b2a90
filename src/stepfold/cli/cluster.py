"""Spread a batch over Ray workers. One of them builds, and the others start from what it stored."""

import math
import os
import socket
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from stepfold.base.store import Store
from stepfold.cli.batch import Task
from stepfold.cli.output import say, table
from stepfold.cli.painter import Painter, Result
from stepfold.cli.recipe import Recipe
from stepfold.cli.speed import Speed
from stepfold.errors import StepfoldError, UsageError, summarise
from stepfold.reports import LossyReport, Report

# One worker makes this many pictures alone. The second shows which inputs and sizes change between requests.
LEADING_PICTURES = 2
# After this many deaths on one picture, or in a row while loading, the cause is taken to lie in the job.
MOST_DEATHS = 3
_CLOCK_SLACK_SECONDS = 2  # File times can be this coarse.
_REMINDER_SECONDS = 120

Entries = dict[str, tuple[str, bytes]]  # labels and contents from a store, by key


class Worker:
    """The actor. Its machine need not share a store with any other."""

    def load(self, recipe: Recipe, speed: Speed) -> str:
        self._store, self._since = Store(speed.cache_dir), time.time() - _CLOCK_SLACK_SECONDS
        self._painter = Painter(recipe, speed)
        return f"{socket.gethostname()}, process {os.getpid()}"

    def paint(
        self, task: Task, built: Entries, search: LossyReport | None, share: bool
    ) -> tuple[Result, Report, Entries]:
        """Take in what another worker has built, make a picture, and return what this one has used if asked to."""
        for key, (label, content) in built.items():
            if self._store.peek(key) != (label, content):
                self._store.put(key, content, label)
        if search and not search.methods:  # A search that finds no plan leaves nothing in the store.
            self._painter.search = search
        result = self._painter.paint(task)
        keys = [entry.key for entry in self._store.entries() if entry.used >= self._since] if share else []
        return result, self._painter.report(), {key: found for key in keys if (found := self._store.peek(key))}


@dataclass(eq=False)
class _Seat:
    """What the driver knows of a worker."""

    actor: Any
    name: str = ""
    task: Task | None = None  # None while it loads or waits
    pictures: int = 0
    report: Report = field(default_factory=lambda: Report([]))


class Cluster:
    def __init__(self, ray: ModuleType, recipe: Recipe, speed: Speed, workers: int | None) -> None:
        if ":" in recipe.device:
            raise UsageError(f"Ray gives each worker its device; write --device {recipe.device.partition(':')[0]}")
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self._size, resources = divide(nodes, recipe.device == "cuda", workers)
        self._ray, self._actor, self._job = ray, ray.remote(**resources)(Worker), (ray.put(recipe), speed)
        self._wanted = workers
        self._seats: list[_Seat] = []
        self._running: dict[Any, _Seat] = {}  # by the reference to what each is working on
        self._idle: list[_Seat] = []
        self._waiting: deque[Task] = deque()
        self._deaths: Counter[Task | None] = Counter()
        self._built: Entries = {}
        self._search: LossyReport | None = None
        self._made = 0

    def paint(self, tasks: list[Task], keep: Callable[[Result], None]) -> str:
        """Pass each task's result to `keep`, in the order that they finish, and return the report."""
        self._waiting.extend(tasks)
        needed = min(self._size, max(1, len(tasks) - LEADING_PICTURES))
        if needed < (self._wanted or 0):
            say(f"--workers {self._wanted} is more than this run can keep busy; starting {needed}")
        try:
            for _ in range(needed):
                self._hire()
            while self._made < len(tasks):
                self._assign()
                done, _ = self._ray.wait(list(self._running), timeout=_REMINDER_SECONDS)
                if done and (result := self._collect(done[0])):
                    self._assign()
                    keep(result)
                elif not done and not any(seat.task for seat in self._running.values()):
                    say("no worker is ready: they are loading the model, or waiting for room (see `ray status`)")
        finally:
            for seat in self._seats:
                self._ray.kill(seat.actor)
        return self._summary()

    def _hire(self) -> None:
        seat = _Seat(self._actor.remote())
        self._seats.append(seat)
        self._running[seat.actor.load.remote(*self._job)] = seat

    def _assign(self) -> None:
        leading = self._made < LEADING_PICTURES
        while self._idle and self._waiting and not (leading and any(seat.task for seat in self._running.values())):
            seat = max(self._idle, key=lambda seat: seat.pictures)  # so that the leader stays the same
            self._idle.remove(seat)
            seat.task = self._waiting.popleft()
            head_start = ({}, None) if seat.pictures else (self._built, self._search)
            self._running[seat.actor.paint.remote(seat.task, *head_start, leading)] = seat

    def _collect(self, reference: Any) -> Result | None:
        seat, errors = self._running.pop(reference), self._ray.exceptions
        try:
            answer = self._ray.get(reference)
        except errors.RayTaskError as error:
            kind = type(error.cause) if isinstance(error.cause, StepfoldError) else StepfoldError
            raise kind(f"on a Ray worker: {summarise(error.cause)}") from error
        except errors.RayError as error:
            self._replace(seat, error)
            return None
        self._idle.append(seat)
        if seat.task is None:
            seat.name, self._deaths[None] = answer, 0
            say(f"a worker is ready on {seat.name}")
            return None
        result, seat.report, built = answer
        self._built, self._search = self._built | built, self._search or seat.report.lossy
        seat.task, seat.pictures, self._made = None, seat.pictures + 1, self._made + 1
        return result

    def _replace(self, seat: _Seat, error: Exception) -> None:
        self._ray.kill(seat.actor)
        self._deaths[seat.task] += 1
        work = f"on seed {seat.task.seed}" if seat.task else "while loading the model"
        if self._deaths[seat.task] >= MOST_DEATHS:
            remedy = "check that each node has stepfold and enough memory, then run the same command to resume"
            raise StepfoldError(f"{MOST_DEATHS} workers died {work} ({summarise(error)}); {remedy}") from error
        say(f"a worker died {work}; starting another")
        if seat.task:
            self._waiting.appendleft(seat.task)
        self._hire()

    def _summary(self) -> str:
        seats = sorted((seat for seat in self._seats if seat.pictures), key=lambda seat: -seat.pictures)
        rows: list[tuple[object, ...]] = [("worker", "pictures", "engine", "eager", "builds")]
        for seat in seats:
            counts = [(stage.engine_calls, stage.eager_calls, stage.builds) for stage in seat.report.stages]
            rows.append((seat.name, seat.pictures, *(sum(count[i] for count in counts) for i in range(3))))
        return f"{table(rows, '<>>>>')}\n\nThe first of these:\n{seats[0].report}"


def divide(nodes: list[dict[str, float]], on_gpus: bool, workers: int | None) -> tuple[int, dict[str, int]]:
    """Return how many workers to start on nodes with these resources, and what each one reserves."""
    kind = "GPU" if on_gpus else "CPU"
    amounts = [amount for node in nodes if (amount := math.floor(node.get(kind, 0)))]
    if (workers or 1) > sum(amounts):
        remedy = "lower --workers" if amounts else "add a node that has one, or change --device"
        raise UsageError(f"the Ray cluster has {sum(amounts)} {kind}s, and each worker needs one; {remedy}")
    if on_gpus:
        return workers or sum(amounts), {"num_gpus": 1}
    # Stored choices and compiled code hold for one number of threads, so every worker gets the same.
    workers = workers or len(amounts)
    each = max(n for n in range(1, max(amounts) + 1) if sum(amount // n for amount in amounts) >= workers)
    return workers, {"num_cpus": each}
