"""What a graph assumes about the values that its code looked at."""

from torch import Tensor

from stepfold.errors import StageError

# The number of a guard that the code did not make, such as one on the range of an index.
UNNUMBERED = -1


class GuardError(StageError):
    """The original would have seen another value at its read with this `number`."""

    def __init__(self, number: int) -> None:
        super().__init__("a value that its code looks at is not the one that was recorded")
        self.number = number


def guard(holds: Tensor, number: int) -> None:
    """Graph operation: stop unless a 0-d tensor is true."""
    if not holds:
        raise GuardError(number)
