"""Turn a stage and one real call into a graph."""

from stepfold.capture.observe import Observation, observe
from stepfold.capture.record import Capture, number_names
from stepfold.capture.trace import capture

__all__ = ["Capture", "Observation", "capture", "number_names", "observe"]
