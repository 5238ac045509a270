"""CUDA's `log_sum` and `add_product`, which both run at the speed of memory."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .casts import log_sum
from .products import add_product, product

_BLOCK = 4096


@triton.jit
def quick_exp(x: tl.tensor) -> tl.tensor:
    """Two instructions. Inductor's `exp` takes so many that memory has to wait."""
    return tl.exp2(x * 1.4426950408889634)


@log_sum.register_kernel("cuda")
def triton_log_sum(logits: Tensor, count: int) -> Tensor:
    sums = logits.new_empty(len(logits), 1, dtype=torch.float32)
    kernel: Any = _log_sum[(len(logits),)]
    kernel(logits.contiguous(), sums, count, logits.shape[1], _BLOCK)
    return sums


@triton.jit
def _log_sum(
    logits: tl.tensor, sums: tl.tensor, count: tl.constexpr, width: int, block: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    largest, total = -float("inf"), 0.0
    for start in range(0, count, block):
        column = start + tl.arange(0, block)
        some = tl.load(logits + row * width + column, column < width).to(tl.float32)
        some = tl.where(column < count, some, -float("inf"))
        so_far = tl.maximum(largest, tl.max(some))
        total = total * quick_exp(largest - so_far) + tl.sum(quick_exp(some - so_far))
        largest = so_far
    tl.store(sums + row, largest + tl.log(total))


@add_product.register_kernel("cuda")
def triton_add_product(
    total: Tensor,
    is_stale: Tensor,
    rows: Tensor,
    columns: Tensor,
    row_unit: Tensor | None,
    column_unit: Tensor | None,
) -> None:
    if row_unit is None or column_unit is None:
        torch.addmm(total, rows, columns.T, total.dtype, beta=0 if is_stale else 1, out=total)
    elif is_stale:
        torch._scaled_mm(rows, columns.T, row_unit, column_unit, out_dtype=total.dtype, out=total)
    else:  # torch's FP8 matmul cannot add to its output, and its `add_` is slow on mixed types
        kernel: Any = _add[(triton.cdiv(total.numel(), _BLOCK),)]
        kernel(total, product(rows, columns, row_unit, column_unit), total.numel(), _BLOCK)
    is_stale.fill_(False)


@triton.jit
def _add(total: tl.tensor, more: tl.tensor, count: int, block: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    added = tl.load(total + at, at < count).to(tl.float32) + tl.load(more + at, at < count)
    tl.store(total + at, added, at < count)
