"""`stepfold.json`, which says what each exported file stands for. docs/export.md describes the format."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from stepfold import __version__
from stepfold.errors import UsageError, summarise
from stepfold.graph.serial import decode

NAME = "stepfold.json"
FORMAT = 1


@dataclass
class Entry:
    file: str
    module: str  # its path within the target
    method: str
    shapes: dict[str, Any]  # of every tensor argument; a dynamic size has a name
    numbers: dict[str, str]  # the name that the guards use for each Python number
    fixed: dict[str, str]  # the other arguments, as text
    guards: Any
    outputs: list[str]


def write(folder: Path, entries: Mapping[str, Entry]) -> None:
    content = {
        "format": FORMAT,
        "stepfold": __version__,
        "stages": {name: asdict(item) for name, item in entries.items()},
    }
    (folder / NAME).write_text(json.dumps(content, indent=1) + "\n", "utf-8")


def read(folder: Path) -> dict[str, Entry]:
    """Return the entries by stage name, or none if the folder has no manifest."""
    path = folder / NAME
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
        if content["format"] != FORMAT:
            raise UsageError(f"{path} has format {content['format']}, and this stepfold reads {FORMAT}; upgrade it")
        entries = {
            name: Entry(**item | {"guards": decode(item["guards"], [])}) for name, item in content["stages"].items()
        }
        for entry in entries.values():
            # The name is judged, not where it leads: in a download cache, every file is a link out of its folder.
            # Windows's rules are the stricter, with both separators and drives.
            if entry.file in ("", "..") or PureWindowsPath(entry.file).name != entry.file:
                raise UsageError(f"{path} names {entry.file!r}, which is not a file in its folder; export again")
        return entries
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} is damaged ({summarise(error)}); export again, or remove it") from error
