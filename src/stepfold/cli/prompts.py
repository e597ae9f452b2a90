"""Read a file of prompts."""

import json
import re
import unicodedata
from pathlib import Path

from stepfold.errors import UsageError

MOST_BYTES = 256 * 2**20
MOST_CHARACTERS = 100_000  # of one prompt

# Text, but with quoting or markup that would end up in the prompts.
_STRUCTURED = (".csv", ".tsv", ".json", ".jsonl", ".rtf", ".html", ".yaml", ".yml")
_BINARY = re.compile(r"[\x00-\x08\x1b]")
# Besides white space: the marks of files that were joined, zero-width spaces, and the end-of-file mark of DOS.
_INVISIBLE = "\ufeff\u200b\x1a"
_REMEDY = "save it as plain UTF-8 text, with a prompt on each line"


def read_prompts(path: Path) -> list[str]:
    """Return the lines that are not blank."""
    if path.suffix.lower() in _STRUCTURED:
        raise UsageError(f"the prompt file {path} is a {path.suffix} file; {_REMEDY}, as a .txt file")
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise UsageError(f"the prompt file {path} is over {MOST_BYTES >> 20} MiB; check the name, or split it")
        text = data.decode(json.detect_encoding(data))  # UTF-8, or what the byte-order mark says
    except OSError as error:
        raise UsageError(f"cannot read the prompt file {path} ({error.strerror}); check --prompts") from error
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"line {number} of the prompt file {path} is not UTF-8; {_REMEDY}") from error
    # These look the same on a screen, and would be different tokens.
    text = unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")
    prompts = []
    for number, line in enumerate(text.splitlines(), 1):
        if _BINARY.search(line):
            raise UsageError(f"line {number} of the prompt file {path} has control characters; {_REMEDY}")
        if len(line) > MOST_CHARACTERS:
            raise UsageError(f"line {number} of the prompt file {path} is over {MOST_CHARACTERS:,} characters; cut it")
        if prompt := line.strip().strip(_INVISIBLE).strip():
            prompts.append(prompt)
    if not prompts:
        raise UsageError(f"the prompt file {path} is empty; write a prompt on each line")
    return prompts
