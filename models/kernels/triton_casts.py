"""CUDA's `make` and `make_in_fp8`.

Inductor cannot fuse a maximum with a transposed copy, and takes twice as long over the gradients.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import rounding
from .casts import make, make_in_fp8
from .triton_sums import quick_exp

TILE = 64, 64  # rows and columns
WIDE_TILE = 8, 256  # where nothing is transposed
_ROW_NOISE, _COLUMN_NOISE = tl.constexpr(rounding.ROW_NOISE), tl.constexpr(rounding.COLUMN_NOISE)


@make.register_kernel("cuda")
def triton_make(making: str, parts: list[Tensor]) -> Tensor:
    count, span, width = _sizes(making, parts[0])
    matrix, (rows, columns) = parts[0].new_empty(count, width), WIDE_TILE
    kernel: Any = _in_its_own_type[(triton.cdiv(span, columns) * triton.cdiv(count, rows),)]
    kernel(*_inputs(parts), matrix, count, span, width, making, rows, columns)
    return matrix


@make_in_fp8.register_kernel("cuda")
def triton_make_in_fp8(
    making: str, parts: list[Tensor], unit: Tensor, dtype: torch.dtype, rows: bool, columns: bool
) -> tuple[Tensor, Tensor, Tensor]:
    launches = [[part] for part in parts] if making == "join" else [parts]
    height, (_, span, width) = sum(len(each[0]) for each in launches), _sizes(making, parts[0])
    small = unit.new_empty((height, width) if rows else (0, 0), dtype=dtype)
    transposed = unit.new_empty((width, height) if columns else (0, 0), dtype=dtype)
    largest, top = unit.new_zeros(()), 0
    warps = 8 if making == "swiglu_gradient" else 4  # it holds the most in registers
    for inputs in launches:
        count = len(inputs[0])
        outputs = small[top:] if rows else None, transposed[:, top:] if columns else None, largest
        constants = making, torch.finfo(dtype).max, *TILE
        sizes = count, span, height, width
        kernel: Any = _in_fp8[(triton.cdiv(span, TILE[1]) * triton.cdiv(count, TILE[0]),)]
        kernel(*_inputs(inputs), unit, *outputs, *sizes, *constants, num_warps=warps)
        top += count
    return small, transposed, largest


def _sizes(making: str, first: Tensor) -> tuple[int, int, int]:
    """The rows, the columns that the tiles cover, and the columns of the result."""
    span = first.shape[1] // (2 if making.startswith("swiglu") else 1)
    return len(first), span, 2 * span if making == "swiglu_gradient" else span


def _inputs(parts: list[Tensor]) -> list[Tensor | None]:
    return [*(part.contiguous() for part in parts), None, None][:3]


@triton.jit
def _tile(span: int, rows: tl.constexpr, columns: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    across = tl.cdiv(span, columns)
    row = tl.program_id(0) // across * rows + tl.arange(0, rows)
    column = tl.program_id(0) % across * columns + tl.arange(0, columns)
    return row.to(tl.int64)[:, None], column[None, :]


@triton.jit
def _in_its_own_type(
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    matrix: tl.tensor,
    count: int,
    span: int,
    width: int,
    making: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    row, column = _tile(span, tile_rows, tile_columns)
    tile, more = _make(first, second, third, row, column, count, span, making)
    inside = (row < count) & (column < span)
    tl.store(matrix + row * width + column, tile, inside)
    if making == "swiglu_gradient":
        tl.store(matrix + row * width + span + column, more, inside)


@triton.jit
def _in_fp8(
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
    pair, column = _tile(span, tile_rows // 2, tile_columns)
    even, more_even = _make(first, second, third, 2 * pair, column, count, span, making)
    odd, more_odd = _make(first, second, third, 2 * pair + 1, column, count, span, making)
    if making == "softmax_gradient":
        even = _dither(even, third, 2 * pair, column, count)
        odd = _dither(odd, third, 2 * pair + 1, column, count)
    # Halved like this, a multiple of 16 is known to be one of 8, and stores can be wide.
    inside, scale = (pair < count // 16 * 8) & (column < span), 1 / tl.load(unit)
    most = _store(even, odd, scale, small, transposed, pair, column, inside, height, width, limit)
    if making == "swiglu_gradient":
        column += span
        even, odd = more_even, more_odd
        more = _store(
            even, odd, scale, small, transposed, pair, column, inside, height, width, limit
        )
        most = tl.maximum(most, more)
    tl.atomic_max(largest, tl.max(most), sem="relaxed")


@triton.jit
def _make(
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    count: int,
    span: int,
    making: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile of the matrix and, for SwiGLU's gradient, the tile `span` columns to its right."""
    inside = (row < count) & (column < span)
    if making == "join":
        tile = tl.load(first + row * span + column, inside, 0).to(tl.float32)
        more = tile
    elif making == "softmax_gradient":
        logits = tl.load(first + row * span + column, inside, -float("inf")).to(tl.float32)
        log_sum = tl.load(second + row, row < count, 0)
        target = tl.load(third + row, row < count, -1)
        tile = quick_exp(tl.minimum(logits - log_sum, 0, tl.PropagateNan.ALL))
        tile = tl.where(column == target, tile - 1, tile)
        more = tile
    else:
        gate = tl.load(first + row * 2 * span + column, inside, 0).to(tl.float32)
        up = tl.load(first + row * 2 * span + span + column, inside, 0).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        if making == "swiglu":
            tile = gate * sigmoid * up
            more = tile
        else:
            grad = tl.load(second + row * span + column, inside, 0).to(tl.float32) * sigmoid
            tile, more = grad * up * (1 + gate * (1 - sigmoid)), grad * gate
    return tile, more


@triton.jit
def _dither(
    tile: tl.tensor, targets: tl.tensor, row: tl.tensor, column: tl.tensor, count: int
) -> tl.tensor:
    """As `rounding.dither` does. A GPU's NaN is kept aside, or it would carry over into zero."""
    dropped: tl.constexpr = 2**21 - 1  # pyright: ignore
    target = tl.load(targets + row, row < count, -1).to(tl.int32)
    of_row = row.to(tl.int32) * _ROW_NOISE + _ROW_NOISE // 2 - target * _COLUMN_NOISE
    noise = (of_row + column * _COLUMN_NOISE) & dropped
    bits = (tile.to(tl.int32, bitcast=True) + noise) & (-1 - dropped)
    return tl.where(tile == tile, bits.to(tl.float32, bitcast=True), tile)


@triton.jit
def _store(
    even: tl.tensor,
    odd: tl.tensor,
    scale: tl.tensor,
    small: tl.tensor,
    transposed: tl.tensor,
    pair: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    height: int,
    width: int,
    limit: tl.constexpr,
) -> tl.tensor:
    """Returns the magnitudes."""
    dtype: tl.constexpr = tl.float8e4nv if limit == 448 else tl.float8e5  # pyright: ignore
    # NaN must survive, or a broken step would be applied.
    low = tl.clamp(even * scale, -limit, limit, tl.PropagateNan.ALL).to(dtype)
    high = tl.clamp(odd * scale, -limit, limit, tl.PropagateNan.ALL).to(dtype)
    if small is not None:
        tl.store(small + 2 * pair * width + column, low, inside)
        tl.store(small + (2 * pair + 1) * width + column, high, inside)
    if transposed is not None:
        both = pack_pairs(even * scale, odd * scale, limit)
        pairs = transposed.to(tl.pointer_type(tl.uint16))
        tl.store(pairs + column.to(tl.int64) * (height // 16 * 8) + pair, both, inside)
    return tl.maximum(tl.abs(even), tl.abs(odd))


@triton.jit
def pack_pairs(low: tl.tensor, high: tl.tensor, limit: tl.constexpr) -> tl.tensor:
    """Two FP8 values in 16 bits. Triton 3.6's assembler gets any shuffle of such bytes wrong."""
    kind: tl.constexpr = "e4m3x2" if limit == 448 else "e5m2x2"  # pyright: ignore
    code: tl.constexpr = f"cvt.rn.satfinite.{kind}.f32 $0, $2, $1;"  # pyright: ignore
    return tl.inline_asm_elementwise(code, "=h,f,f", [low, high], tl.uint16, True, 1)  # pyright: ignore
