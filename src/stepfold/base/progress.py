"""Tell the user about work that takes long enough to look like a hang."""

import contextlib
import sys
import time
from collections.abc import Iterator

from tqdm import tqdm


def tell(text: str, shown: bool) -> None:
    """Write a line above any progress bar that is running."""
    if shown:
        tqdm.write(f"stepfold: {text}", sys.stderr)


@contextlib.contextmanager
def announce(title: str, shown: bool) -> Iterator[None]:
    """Write a line before and after a block."""
    start = time.perf_counter()
    tell(f"{title}...", shown)
    yield
    tell(f"{title} took {time.perf_counter() - start:.1f} s", shown)
