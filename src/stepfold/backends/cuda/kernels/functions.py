# mypy: allow-untyped-defs
"""Functions of single-precision tiles, for use inside kernels."""

import triton
import triton.language as tl


@triton.jit
def sigmoid(x):
    return 1.0 / (1.0 + tl.exp2(-1.4426950408889634 * x))


@triton.jit
def activate(x, KIND: tl.constexpr):
    if KIND == "relu":
        return tl.where(x < 0.0, 0.0, x)
    elif KIND == "silu":
        return x * sigmoid(x)
    elif KIND == "gelu_tanh":
        return x * sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
    elif KIND == "gelu_half":
        # The normal distribution's logit, fitted: within 3e-6 of GELU, at a third of the cost of erf.
        s = x * x
        tail = -2.4972252808568897e-4 + s * (-6.116216380765857e-5 + s * 2.2381732718972046e-6)
        return x * sigmoid(x * (1.5956562722502061 + s * (0.07293758081496896 + s * tail)))
    else:
        tl.static_assert(KIND == "gelu")
        return 0.5 * x * (1.0 + tl.erf(0.7071067811865476 * x))


@triton.jit
def finish(first, second, bias, output, n, KIND: tl.constexpr, GATE: tl.constexpr):
    """Give a linear layer's tile its bias and activation. With a gate, `second` is the tile `n` outputs further on."""
    if bias is not None:
        first += tl.load(bias + output, output < n).to(tl.float32)
        if GATE is not None:
            second += tl.load(bias + n + output, output < n).to(tl.float32)
    if KIND is None:
        return first
    elif GATE is None:
        return activate(first, KIND)
    elif GATE == 0:
        return activate(first, KIND) * second
    else:
        return first * activate(second, KIND)


@triton.jit
def row_sum(x, inside):
    return tl.sum(tl.where(inside, x, 0.0), 1, keep_dims=True)


@triton.jit
def row_max(x, inside):
    """A NaN is the largest value, as it is for torch."""
    largest = tl.max(tl.where(inside, x, float("-inf")), 1, keep_dims=True)
    return largest + row_sum(x, inside & (x != x))


@triton.jit
def rms_norm(x, inside, width, eps):
    return x * tl.rsqrt(row_sum(x * x, inside) / width + eps)


@triton.jit
def layer_norm(x, inside, width, eps):
    centred = x - row_sum(x, inside) / width
    # What rounding left of the mean goes too. In a flat row it is all that there is, and the scale would magnify it.
    return rms_norm(centred - row_sum(centred, inside) / width, inside, width, eps)


@triton.jit
def quarter_turn(x, column, DISTANCE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Turn each pair (a, b) of columns this far apart into (-b, a)."""
    pairs = tl.reshape(tl.broadcast_to(x, (ROWS, COLUMNS)), (ROWS, COLUMNS // (2 * DISTANCE), 2, DISTANCE))
    swapped = tl.reshape(tl.flip(pairs, 2), (ROWS, COLUMNS))
    return tl.where((column & DISTANCE) == 0, -swapped, swapped)
