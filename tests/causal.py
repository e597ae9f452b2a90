"""The ways in which video autoencoders pad a convolution's input."""

import torch
from torch.nn import functional as F


def doubled_after_the_first(x):
    first, others = x.split((1, x.shape[2] - 1), 2)
    first = F.interpolate(first.squeeze(2), scale_factor=2.0).unsqueeze(2)
    return torch.cat([first, F.interpolate(others, scale_factor=2.0)], 2)


PADDINGS = {
    "zeros": lambda x: F.pad(x, (1, 1, 1, 1, 2, 0)),
    "one side": lambda x: F.pad(x, (0, 1, 0, 1, 1, 0)),
    "replicate": lambda x: F.pad(x, (1, 1, 1, 1, 2, 0), "replicate"),
    "reflect": lambda x: F.pad(x, (1, 1, 1, 1, 1, 2), "reflect"),
    "repeat": lambda x: torch.cat([x[:, :, :1].repeat(1, 1, 2, 1, 1), x, x[:, :, -1:]], 2),
    "cache": lambda x: F.pad(torch.cat([torch.zeros_like(x[:, :, :1]), x[:, :, -1].unsqueeze(2), x], 2), (1, 1, 1, 1)),
    "every other": lambda x: x.repeat_interleave(3, 2)[:, :, 1::2],
    "interpolate": lambda x: F.pad(doubled_after_the_first(x), (1, 1, 1, 1, 2, 0), "replicate"),
    "interleave": lambda x: F.pad(x.repeat_interleave(2, 3).repeat_interleave(2, 4), (1, 1, 1, 1, 1, 1)),
}
