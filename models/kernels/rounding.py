"""Rounding that is right on average, for errors that would otherwise add up."""

import torch
from torch import Tensor

# Of e5m2's 21 dropped bits: sixteen rows step evenly through them, columns by the golden ratio.
ROW_NOISE, COLUMN_NOISE = 2**17, 1296111


def round_randomly(exact: Tensor, noise: Tensor, dtype: torch.dtype) -> Tensor:
    """To `dtype`'s precision, in fp32. Noise in the bits to be dropped carries over or does not."""
    dropped = int(torch.finfo(dtype).eps * 2**23) - 1
    return ((exact.view(torch.int32) + (noise & dropped)) & ~dropped).view(torch.float32)


def dither(gradient: Tensor, target: Tensor) -> Tensor:
    """Rounds a softmax's gradient to e5m2's precision, so that the errors cancel.

    Every layout rounds alike: each cuts tokens at multiples of 16, and columns count from the
    row's `target`.
    """
    row, column = (torch.arange(n, dtype=torch.int32, device=target.device) for n in gradient.shape)
    noise = row[:, None] * ROW_NOISE + (column - target.int()) * COLUMN_NOISE + ROW_NOISE // 2
    return round_randomly(gradient, noise, torch.float8_e5m2)
