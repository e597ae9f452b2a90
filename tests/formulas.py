"""A module made of one function, and the comparison that every test of a rewrite makes."""

import torch
from helpers import error, only, pair
from torch import nn


class Formula(nn.Module):
    def __init__(self, function, *shapes):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(
            torch.randn(shape) / max(1, torch.Size(shape[1:]).numel()) ** 0.5 for shape in shapes
        )

    def forward(self, *inputs):
        return self.function(*inputs, *self.weights)


def rewrite(module, *inputs, limit=2e-5, **options):
    """Return the passes that applied, having compared the engine with the original."""
    fast, reference = pair(module, backend="torch", **options)
    assert error(fast(*inputs), reference(*inputs)) < limit
    assert (only(fast).engine_calls, only(fast).checks) == (1, 1)
    return only(fast).passes
