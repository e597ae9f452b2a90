"""Graph operations on weights that an offloader lends. Only the `torch` backend runs them."""

from collections.abc import Callable, Sequence

from torch import Tensor

from stepfold.base.tensors import lender_of


class Loan:
    """Some of a lender's tensors. Making one is a graph operation, and so are its methods."""

    _give_back: Callable[[], None] | None = None

    def __init__(self, ticket: Tensor, wanted: Sequence[int]) -> None:
        self._lender, self._wanted = lender_of(ticket), wanted
        if self._lender.early:
            self._fetch()

    def take(self) -> Sequence[Tensor]:
        if not self._lender.early:
            self._fetch()
        self._lender.wait()
        return self._tensors

    def end(self) -> None:
        give_back, self._give_back, self._tensors = self._give_back, None, ()
        if give_back:
            give_back()

    __del__ = end  # An operation has raised.

    def _fetch(self) -> None:
        self._tensors, self._give_back = self._lender.fetch(self._wanted)


def borrowed(ticket: Tensor, index: int, turn: int, alone: bool) -> Tensor:
    """Graph operation: one of a lender's tensors. Those that the original had on one loan have the same `turn`.

    Called like this, it gives a copy. `passes.loans` has an engine read the lender's own memory.
    """
    loan = Loan(ticket, [index])
    try:
        return loan.take()[0].clone()
    finally:
        loan.end()
