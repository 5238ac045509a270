"""Matrix products of `rows @ columns.T`. With units, both factors are FP8 multiples of those."""

import torch
from torch import Tensor


def product(
    rows: Tensor, columns: Tensor, row_unit: Tensor | None, column_unit: Tensor | None
) -> Tensor:
    right = columns.t()  # not `.T`, which dynamo would hoist out of a backward pass and never free
    if row_unit is None or column_unit is None:
        return rows @ right
    # As in Transformer Engine, only the forward pass takes the quicker, coarser accumulator.
    is_forward = rows.dtype == columns.dtype
    return torch._scaled_mm(
        rows, right, row_unit, column_unit, out_dtype=torch.bfloat16, use_fast_accum=is_forward
    )


@torch.library.custom_op("myelin::add_product", mutates_args=("total", "is_stale"))
def add_product(
    total: Tensor,
    is_stale: Tensor,
    rows: Tensor,
    columns: Tensor,
    row_unit: Tensor | None,
    column_unit: Tensor | None,
) -> None:
    """Adds the product to `total`, or replaces a stale one, which saves clearing it."""
    (total.copy_ if is_stale else total.add_)(product(rows, columns, row_unit, column_unit))
    is_stale.fill_(False)
