"""The settings that the stages of one target share."""

from dataclasses import dataclass

from stepfold.store import Store


@dataclass(frozen=True)
class Options:
    backend: str
    store: Store
    strict: bool
    memory: str
    skip: frozenset[str]
    progress: bool
