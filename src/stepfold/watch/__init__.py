"""Notice any change to a stage: to its weights, attributes, hooks or code."""

from stepfold.watch.snapshot import Snapshot

__all__ = ["Snapshot"]
