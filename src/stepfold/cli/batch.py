"""Which results a command asks for, and which of them its folder already has.

Each file carries a digest of all that decided it, so the folder itself is the record of a batch's progress.
"""

import contextlib
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from stepfold.cli.containers import KINDS, encode, is_finished
from stepfold.cli.output import write_new
from stepfold.cli.parser import MOST_PICTURES
from stepfold.cli.work import Work
from stepfold.errors import UsageError

_NAME = re.compile(r"seed-(\d+)(-\d+)?")


class Task(NamedTuple):
    prompt: str | None
    seed: int
    compared: bool = False


class Batch:
    def __init__(self, folder: Path, prompts: list[str | None], seed: int, count: int, identity: object) -> None:
        if len(prompts) * count > MOST_PICTURES:
            raise UsageError(f"that makes {len(prompts) * count:,} pictures; split it into runs of {MOST_PICTURES:,}")
        self._folder, self._prompts, self._count, self._identity = folder, prompts, count, _digest(identity)
        self.seeds = range(seed, seed + len(prompts) * count)
        self.finished: dict[int, Path] = {}
        # It exists from the first picture to the last, so finding it means that a run was broken off.
        self._marker = folder / f".stepfold-{_digest(identity, prompts, seed, count)}.unfinished"

    @property
    def was_broken(self) -> bool:
        return self._marker.exists()

    def resume(self) -> None:
        """Count as finished the whole files in the folder that this batch would make."""
        for path in self._folder.iterdir():
            match = path.suffix in KINDS and _NAME.fullmatch(path.stem)
            if match and (seed := int(match[1])) in self.seeds and is_finished(path, self._stamp(seed)):
                self.finished[seed] = path

    def tasks(self, compared: int) -> Iterator[Task]:
        """Yield what is missing. The first few, which are to be compared, are made in any case."""
        for number, seed in enumerate(self.seeds):
            if number < compared or seed not in self.finished:
                yield Task(self._prompt(seed), seed, number < compared)

    def save(self, task: Task, work: Work) -> Iterator[Path]:
        if task.seed in self.finished:
            return
        with contextlib.suppress(OSError):  # Writing the file will say why.
            self._marker.touch()
        for suffix, content in encode(work, task.prompt, task.seed, self._stamp(task.seed)):
            yield write_new(self._folder / f"seed-{task.seed}{suffix}", content)

    def finish(self) -> None:
        self._marker.unlink(missing_ok=True)

    def _prompt(self, seed: int) -> str | None:
        return self._prompts[(seed - self.seeds.start) // self._count]

    def _stamp(self, seed: int) -> str:
        return _digest(self._identity, self._prompt(seed), seed)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
