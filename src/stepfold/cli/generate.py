"""`stepfold generate`: write pictures, then the report."""

import argparse
import io
import itertools
import tempfile
from pathlib import Path
from typing import Any

from stepfold import api, backends
from stepfold.cli.model import Model
from stepfold.errors import StepfoldError, UsageError


def run(arguments: argparse.Namespace) -> None:
    if arguments.backend != "auto":
        backends.get(arguments.backend)
    model, folder = Model(arguments), arguments.out.expanduser()
    memory = "low" if arguments.low_memory else "default"
    api.accelerate(model.pipe, backend=arguments.backend, cache_dir=arguments.cache_dir, memory=memory)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(
            f"cannot write to the folder {folder} ({error.strerror}); choose another with --out"
        ) from error
    for seed in range(arguments.seed, arguments.seed + arguments.count):
        pictures = getattr(model.request(seed), "images", None)
        if pictures is None:
            raise UsageError(f"{arguments.model} does not make pictures; use stepfold.accelerate on it from Python")
        for picture in pictures:
            print(_save(picture, folder, f"seed-{seed}"), flush=True)
    print(api.report(model.pipe))


def _save(picture: Any, folder: Path, stem: str) -> Path:
    """Write a PNG under a name that is not taken."""
    encoded = io.BytesIO()
    picture.save(encoded, "PNG")
    copies = itertools.count(2)
    path = folder / f"{stem}.png"
    while True:
        try:
            with path.open("xb") as file:
                file.write(encoded.getvalue())
        except FileExistsError:
            path = folder / f"{stem}-{next(copies)}.png"
        except OSError as error:
            path.unlink(missing_ok=True)
            raise StepfoldError(
                f"cannot write {path} ({error.strerror}); make room, or choose another --out"
            ) from error
        else:
            return path
