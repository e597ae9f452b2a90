"""Tell the user about work that takes long enough to look like a hang."""

import contextlib
import sys
import threading
from collections.abc import Iterator

from tqdm import tqdm

from stepfold.base.timing import Stopwatch


def tell(text: str, shown: bool) -> None:
    """Write a line above any progress bar that is running."""
    if shown:
        tqdm.write(f"stepfold: {text}", sys.stderr)


@contextlib.contextmanager
def announce(title: str, shown: bool, after: float = 0) -> Iterator[Stopwatch]:
    """Write a line before and after a block; or with `after`, once it has taken that many seconds and at its end."""
    alarm = threading.Timer(after, tell, (f"{title}...", shown))
    alarm.daemon = True
    alarm.start() if after and shown else tell(f"{title}...", shown)
    try:
        with Stopwatch() as watch:
            yield watch
    finally:
        alarm.cancel()
    tell(f"{title} took {watch.seconds:.1f} s", shown and watch.seconds >= after)
