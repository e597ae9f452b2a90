"""An offloader keeps weights away from the device, and lends them for a moment."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from stepfold.base.tensors import LENDER

Lent = tuple[Sequence[Tensor], Callable[[], None]]  # the tensors, and the call that gives them back


class Lender:
    """One of an offloader's units, such as a block or a layer, as it is set up now. Its tensors are ordinary ones."""

    # `fetch` returns while its copies are under way, so it pays to call it during the work before.
    early = False
    # Its memory is reused for the next loan, so no other such loan may be out.
    alone = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.homes, self.stamp = self.look()
        self.layouts: Sequence[Any] | None = None  # of what it lends, once a recorder has seen that

    def look(self) -> tuple[Sequence[Tensor], Hashable]:
        """Return all that decides the lent values: tensors, whose contents are watched, and anything else."""
        raise NotImplementedError

    def fetch(self, wanted: Sequence[int] | None) -> Lent:
        """Have the offloader bring the tensors at these positions, or all. The model's attributes stay as they are.

        A recorder asks for all, and may take other loans meanwhile. So a lender that is `alone` then gives copies.
        """
        raise NotImplementedError

    def wait(self) -> None:
        """Let the copies of an early fetch finish."""

    def is_current(self) -> bool:
        homes, stamp = self.look()
        return stamp == self.stamp and list(map(id, homes)) == list(map(id, self.homes))


def issue_ticket(lender: Lender) -> Tensor:
    """Return an empty tensor that stands for a lender among a call's weights."""
    with torch.inference_mode(False):
        ticket = torch.nn.Parameter(torch.empty(0, dtype=torch.float32, device=lender.device), requires_grad=False)
    vars(ticket)[LENDER] = lender
    return ticket
