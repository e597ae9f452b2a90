"""`stepfold.json`, which says what each exported file stands for. docs/export.md describes the format."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

from stepfold import __version__
from stepfold.errors import UsageError, summarise
from stepfold.files.naming import Arguments
from stepfold.graph.expr import holds, names
from stepfold.graph.serial import decode

NAME = "stepfold.json"
FORMAT = 3
_SINCE_FORMAT = {"types": 2, "autocast": 2, "noise": 3, "assumes": 3}


@dataclass
class Entry:
    """One way of calling a stage, and the file for it."""

    file: str
    module: str  # its path within the target
    method: str
    shapes: dict[str, Any]  # of every tensor argument; a dynamic size has a name
    numbers: dict[str, str]  # the name that the guards use for each Python number
    fixed: dict[str, str]  # the other arguments, as text
    guards: Any
    outputs: list[str]
    types: dict[str, str] = field(default_factory=dict)  # as in `Arguments`
    autocast: dict[str, str] = field(default_factory=dict)
    noise: dict[str, Any] = field(default_factory=dict)  # the inputs that stand for random draws; see `files.noise`
    assumes: bool = False  # The file gives NaN for an observation that would take the code another way.

    @property
    def known(self) -> tuple[str, ...]:
        """All that may be given to the file, which takes only what it reads."""
        return *self.shapes, *self.numbers, *self.noise

    def has_form(self, call: Arguments) -> bool:
        """Tell whether a call differs from this way in nothing but sizes and values."""
        given = {name for name in call.values if name in self.numbers or not call.is_default(name)}
        return (
            (self.types, self.autocast) == (call.types, call.autocast)
            and self.fixed == {name: repr(value) for name, value in call.fixed.items()}
            and {*self.shapes, *self.numbers} == {*given, *call.defaults(self.numbers)}
        )

    def is_for(self, call: Arguments) -> bool:
        return self.has_form(call) and not self.misfit(call.defaults(self.numbers) | call.values)

    def misfit(self, values: Mapping[str, Any]) -> str | None:
        """Show the tensors or numbers that the file does not hold for. ONNX cannot say that a size must be even."""
        shapes = {name: tuple(getattr(values[name], "shape", ())) for name in self.shapes if name in values}
        sizes: dict[str, Any] = {}
        for name, shape in shapes.items():
            pairs = list(zip(self.shapes[name], shape, strict=False))
            if len(shape) != len(self.shapes[name]) or any(isinstance(a, int) and a != b for a, b in pairs):
                return f"`{name}` = {shape}"
            sizes |= {symbol: size for symbol, size in pairs if isinstance(symbol, str)}
        numbers = {name: values[name] for name in self.numbers if name in values}
        for name, value in numbers.items():
            if getattr(value, "ndim", 0) and value.numel() != 1:
                return f"`{name}` = {tuple(value.shape)}"
            sizes[self.numbers[name]] = numbers[name] = float(value)
        for guard in self.guards:
            if (read := names(guard)) <= sizes.keys() and not holds((guard,), sizes):
                shown = {name: shape for name, shape in shapes.items() if not read.isdisjoint(self.shapes[name])}
                shown |= {name: value for name, value in numbers.items() if self.numbers[name] in read}
                return ", ".join(f"`{name}` = {value}" for name, value in shown.items())
        return None


def write(folder: Path, stages: Mapping[str, Sequence[Entry]]) -> None:
    """Use the oldest format that can say all that matters. Every release reads format 1."""
    plain = all(len(entries) == 1 and not entries[0].autocast for entries in stages.values())
    loops = any(entry.noise or entry.assumes for entries in stages.values() for entry in entries)
    format, listed = 3 if loops else 1 if plain else 2, dict[str, Any]()
    for name, entries in stages.items():
        items = [{k: v for k, v in asdict(entry).items() if _SINCE_FORMAT.get(k, 1) <= format} for entry in entries]
        listed[name] = items[0] if format == 1 else items
    content = {"format": format, "stepfold": __version__, "stages": listed}
    (folder / NAME).write_text(json.dumps(content, indent=1) + "\n", "utf-8")


def read(folder: Path) -> dict[str, list[Entry]]:
    """Return the entries by stage name, or none if the folder has no manifest."""
    path = folder / NAME
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
        if content["format"] not in range(1, FORMAT + 1):
            raise UsageError(
                f"{path} has format {content['format']}, and this stepfold reads up to {FORMAT}; upgrade it"
            )
        stages = {}
        for name, listed in content["stages"].items():
            first, *others = [listed] if content["format"] == 1 else listed
            stages[name] = [Entry(**item | {"guards": decode(item["guards"], [])}) for item in (first, *others)]
        for entry in (entry for entries in stages.values() for entry in entries):
            # The name is judged, not where it leads: in a download cache, every file is a link out of its folder.
            # Windows's rules are the stricter, with both separators and drives.
            if entry.file in ("", "..") or PureWindowsPath(entry.file).name != entry.file:
                raise UsageError(f"{path} names {entry.file!r}, which is not a file in its folder; export again")
        return stages
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} is damaged ({summarise(error)}); export again, or remove it") from error
