"""The entries of a policy's input that its loop reads. The others change from frame to frame, and must not matter."""

from dataclasses import dataclass

from torch import Tensor


class Unlisted(Exception):
    """The loop has asked for an entry that is not in the excerpt."""

    def __init__(self, key: str, missing: bool) -> None:
        super().__init__(f"it reads the entry {key!r} of its input")
        self.missing = missing  # The caller left it out.


@dataclass
class Excerpt:
    """Code that asks for another entry, or edits or lists them, fails rather than being misled."""

    entries: dict[str, Tensor]
    listed: tuple[str, ...]

    def __getitem__(self, key: str) -> Tensor:
        if key not in self.entries:
            raise Unlisted(key, key in self.listed)
        return self.entries[key]

    def get(self, key: str, default: object = None) -> Tensor:
        return self[key]
