"""The ways in which models spell a rotary embedding."""

import torch


def interleaved(x):
    a, b = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return torch.stack([-b, a], -1).flatten(3)


def unbound(x):
    a, b = x.reshape(*x.shape[:-1], 2, -1).unbind(-2)
    return torch.cat([-b, a], -1)


def sliced(x):
    return torch.cat((-x[..., 8:], x[..., :8]), -1)


def near_miss(x):
    return torch.cat((-x[..., :8], x[..., 8:]), -1)


def written(x, cos, sin):
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    result = torch.empty_like(x)
    result[..., 0::2] = a * cos - b * sin
    result[..., 1::2] = a * sin + b * cos
    return result


def stacked(x, cos, sin):
    a, b = x[..., ::2], x[..., 1::2]
    return torch.stack([cos * a - b * sin, b * cos + sin * a], -1).flatten(-2).type_as(x)


def complex_(x, cos, sin):
    numbers = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(numbers * torch.complex(cos.float(), sin.float())).flatten(3).type_as(x)


def reflected(x, cos, sin):
    """Not a rotation."""
    a, b = x[..., ::2], x[..., 1::2]
    return torch.stack([a * cos - b * sin, a * cos + b * sin], -1).flatten(-2).type_as(x)


def swapped(x, cos, sin):
    """A rotation whose results change places."""
    a, b = x[..., ::2], x[..., 1::2]
    result = torch.empty_like(x)
    result[..., 1::2] = a * cos - b * sin
    result[..., 0::2] = a * sin + b * cos
    return result
