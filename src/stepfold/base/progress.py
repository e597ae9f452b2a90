"""Tell the user about work that takes long enough to look like a hang."""

import contextlib
import sys
from collections.abc import Iterator

from tqdm import tqdm

from stepfold.base.timing import Stopwatch


def tell(text: str, shown: bool) -> None:
    """Write a line above any progress bar that is running."""
    if shown:
        tqdm.write(f"stepfold: {text}", sys.stderr)


@contextlib.contextmanager
def announce(title: str, shown: bool) -> Iterator[Stopwatch]:
    """Write a line before and after a block."""
    tell(f"{title}...", shown)
    with Stopwatch() as watch:
        yield watch
    tell(f"{title} took {watch.seconds:.1f} s", shown)
