"""One matmul for many experts.

`rows` [rows, in] are sorted by expert, and expert e's end at `ends[e]`, a multiple of `block`.
`weight` is [experts, out, in]. What comes out for rows past the last end is undefined.
"""

import torch
from torch import Tensor

NATIVE_BLOCK = 8  # torch's kernel wants every stride to be a multiple of 16 bytes


def block_size(choices: int, experts: int) -> int:
    """Half an average expert's rows: larger blocks pad more, smaller ones copy more weights."""
    half_share = max(choices // experts // 2, 1)
    return min(2 ** (half_share.bit_length() - 1), 512)


def blockwise_matmul(rows: Tensor, weight: Tensor, ends: Tensor, block: int) -> Tensor:
    """A batched matmul with one expert's weight for each block of rows. Runs on any device."""
    firsts = torch.arange(0, len(rows), block, dtype=ends.dtype, device=rows.device)
    owners = (firsts[:, None] >= ends[:-1]).sum(1, dtype=ends.dtype)
    return (rows.unflatten(0, (-1, block)) @ weight.index_select(0, owners).mT).flatten(0, 1)


def native_matmul(rows: Tensor, weight: Tensor, ends: Tensor, block: int) -> Tensor:
    """torch's kernel, which copies no weights and skips the unused rows."""
    return torch._grouped_mm(rows, weight.mT, ends)


def native_matmul_applies(weight: Tensor) -> bool:
    is_aligned = not any(size % NATIVE_BLOCK for size in weight.shape[1:])
    return is_aligned and (weight.dtype == torch.bfloat16 or not torch.compiler.is_compiling())
