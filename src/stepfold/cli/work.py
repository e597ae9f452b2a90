"""What one request has made."""

from dataclasses import dataclass

import numpy as np
from PIL.Image import Image


@dataclass(frozen=True)
class Work:
    pictures: list[Image]  # or a video's frames
    fps: float | None = None  # of a video
    sound: np.ndarray | None = None  # channels x samples, with full scale at 1
    sample_rate: int = 0
    is_blocked: bool = False  # whether the model's safety checker has blacked out a picture

    def arrays(self) -> list[object]:
        """Return it for `warmup`. A video is a batch of one, since its frames are no independent samples of quality."""
        seen: list[object] = [np.stack([*map(np.asarray, self.pictures)])[None]] if self.fps else [*self.pictures]
        return seen if self.sound is None else [*seen, self.sound]
