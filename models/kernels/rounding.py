"""Rounding that is right on average, for errors that would otherwise add up."""

import torch
from torch import Tensor

# 2^21 over the plastic number and its square: multiples of them spread evenly (Roberts' R2).
ROW_NOISE, COLUMN_NOISE = 1583093, 1195041


def round_randomly(exact: Tensor, noise: Tensor, dtype: torch.dtype) -> Tensor:
    """To `dtype`'s precision, in fp32. Noise in the bits to be dropped carries over or does not."""
    dropped = int(torch.finfo(dtype).eps * 2**23) - 1
    return ((exact.view(torch.int32) + (noise & dropped)) & ~dropped).view(torch.float32)


def dither(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds so that the errors cancel along each row and each column."""
    row, column = (torch.arange(n, dtype=torch.int32, device=matrix.device) for n in matrix.shape)
    return round_randomly(matrix, row[:, None] * ROW_NOISE + column * COLUMN_NOISE, dtype)
