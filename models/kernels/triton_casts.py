"""`cast_to_fp8` in one pass. Inductor cannot fuse a maximum with a transposed copy."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .casts import cast_to_fp8

TILE = 64, 128, 8  # rows, columns, warps


@cast_to_fp8.register_kernel("cuda")
def triton_cast(
    making: str, parts: list[Tensor], unit: Tensor, dtype: torch.dtype, rows: bool, columns: bool
) -> tuple[Tensor, Tensor, Tensor]:
    parts = [part.contiguous() for part in parts]
    launches = [[part] for part in parts] if making == "join" else [parts]
    height = sum(len(first) for first, *_ in launches)
    span = parts[0].shape[1] // (2 if making.startswith("swiglu") else 1)
    width = 2 * span if making == "swiglu_gradient" else span
    small = unit.new_empty((height, width) if rows else (0, 0), dtype=dtype)
    transposed = unit.new_empty((width, height) if columns else (0, 0), dtype=dtype)
    largest, top = unit.new_zeros(()), 0
    for inputs in launches:
        count = len(inputs[0])
        kernel: Any = _cast[triton.cdiv(span, TILE[1]), triton.cdiv(count, TILE[0])]
        kernel(
            *(*inputs, None, None)[:3],
            unit,
            small[top:] if rows else None,
            transposed[:, top:] if columns else None,
            largest,
            *(count, span, height, width),
            *(making, torch.finfo(dtype).max, TILE[0], TILE[1]),
            num_warps=TILE[2],
        )
        top += count
    return small, transposed, largest


@triton.jit
def _cast(
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    unit: tl.tensor,
    small: tl.tensor,
    transposed: tl.tensor,
    largest: tl.tensor,
    count: int,
    span: int,
    height: int,
    width: int,
    making: tl.constexpr,
    limit: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    row = (tl.program_id(1) * tile_rows + tl.arange(0, tile_rows)).to(tl.int64)[:, None]
    column = (tl.program_id(0) * tile_columns + tl.arange(0, tile_columns))[None, :]
    inside = (row < count) & (column < span)
    scale = 1 / tl.load(unit)
    if making == "join":
        tile = tl.load(first + row * span + column, inside, 0).to(tl.float32)
        most = tl.abs(tile)
    elif making == "softmax_gradient":
        logits = tl.load(first + row * span + column, inside, -float("inf")).to(tl.float32)
        log_sum = tl.load(second + row, row < count, 0)
        target = tl.load(third + row, row < count, -1)
        # exp2 is one instruction, and this kernel has few to spare.
        tile = tl.exp2(tl.minimum(logits - log_sum, 0, tl.PropagateNan.ALL) * 1.4426950408889634)
        tile = tl.where(column == target, tile - 1, tile)
        most = tl.abs(tile)
    else:
        gate = tl.load(first + row * 2 * span + column, inside, 0).to(tl.float32)
        up = tl.load(first + row * 2 * span + span + column, inside, 0).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        if making == "swiglu":
            tile = gate * sigmoid * up
            most = tl.abs(tile)
        else:
            grad = tl.load(second + row * span + column, inside, 0).to(tl.float32) * sigmoid
            tile, of_up = grad * up * (1 + gate * (1 - sigmoid)), grad * gate
            most = tl.maximum(tl.abs(tile), tl.abs(of_up))
            _store(
                of_up * scale, small, transposed, row, span + column, inside, height, width, limit
            )
    _store(tile * scale, small, transposed, row, column, inside, height, width, limit)
    tl.atomic_max(largest, tl.max(most), sem="relaxed")


@triton.jit
def _store(
    tile: tl.tensor,
    small: tl.tensor,
    transposed: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    height: int,
    width: int,
    limit: tl.constexpr,
) -> None:
    tile = tl.clamp(tile, -limit, limit, tl.PropagateNan.ALL)  # or a broken step would be applied
    if small is not None:
        tl.store(small + row * width + column, tile.to(small.dtype.element_ty), inside)
    if transposed is not None:
        tl.store(
            transposed + column.to(tl.int64) * height + row,
            tile.to(transposed.dtype.element_ty),
            inside,
        )
