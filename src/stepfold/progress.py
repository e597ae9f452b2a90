"""Tell the user about work that takes long enough to look like a hang."""

import contextlib
import sys
import time
from collections.abc import Iterator

from tqdm import tqdm


@contextlib.contextmanager
def announce(title: str, shown: bool) -> Iterator[None]:
    """Write a line before and after a block, above any progress bar that is running."""
    start = time.perf_counter()
    if shown:
        tqdm.write(f"stepfold: {title}...", sys.stderr)
    yield
    if shown:
        tqdm.write(f"stepfold: {title} took {time.perf_counter() - start:.1f} s", sys.stderr)
