"""Which pictures a command asks for, and which of them its folder already has.

Each PNG carries a digest of all that decided it, so the folder itself is the record of a batch's progress.
"""

import contextlib
import hashlib
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from stepfold.cli.output import write_new
from stepfold.cli.parser import MOST_PICTURES
from stepfold.errors import UsageError

_NAME = re.compile(r"seed-(\d+)(-\d+)?\.png")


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
        """Count as finished the whole pictures in the folder that this batch would make."""
        for path in self._folder.iterdir():
            if (match := _NAME.fullmatch(path.name)) and (seed := int(match[1])) in self.seeds:
                with contextlib.suppress(OSError, SyntaxError, ValueError), Image.open(path, formats=["PNG"]) as file:
                    if file.info.get("stepfold") == self._stamp(seed):
                        file.verify()
                        self.finished[seed] = path

    def tasks(self, compared: int) -> Iterator[Task]:
        """Yield what is missing. The first few, which are to be compared, are made in any case."""
        for number, seed in enumerate(self.seeds):
            if number < compared or seed not in self.finished:
                yield Task(self._prompt(seed), seed, number < compared)

    def save(self, task: Task, pictures: list[Image.Image]) -> Iterator[Path]:
        if task.seed in self.finished or not pictures:
            return
        with contextlib.suppress(OSError):  # Writing the picture will say why.
            self._marker.touch()
        notes = PngInfo()
        for name, text in (("prompt", task.prompt), ("seed", str(task.seed)), ("stepfold", self._stamp(task.seed))):
            if text is not None:
                notes.add_text(name, text)
        for picture in pictures:
            encoded = io.BytesIO()
            picture.save(encoded, "PNG", pnginfo=notes)
            yield write_new(self._folder / f"seed-{task.seed}.png", encoded.getvalue())

    def finish(self) -> None:
        self._marker.unlink(missing_ok=True)

    def _prompt(self, seed: int) -> str | None:
        return self._prompts[(seed - self.seeds.start) // self._count]

    def _stamp(self, seed: int) -> str:
        return _digest(self._identity, self._prompt(seed), seed)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
